"""A distributed tensor in ordinary PyTorch code."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from checks import S0, S1, P, R, assert_same, check_function, counting, kinds, line, may_gather
from ranks import on_ranks


def test_plain_tensors_are_unchanged():
    tensor = torch.ones(2)
    assert not isinstance(tensor, sw.DTensor)
    for name in ("to_local", "full_tensor", "redistribute", "placements", "device_mesh"):
        assert not hasattr(tensor, name)
        assert not hasattr(torch.Tensor, name)
    assert repr(tensor) == "tensor([1., 1.])"
    assert torch.Tensor.tolist is torch._C.TensorBase.tolist
    assert pickle.loads(pickle.dumps(tensor)).tolist() == copy.deepcopy(tensor).tolist() == [1, 1]
    tensor.placements = "mine"
    assert tensor.placements == "mine"


def test_plain_tensors_still_compile():
    def function(tensor):
        return tensor.new_tensor([1.0]) + tensor * hasattr(tensor, "to_local")

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1)) == 1


def test_one_process_needs_no_job():
    tensor = sw.distribute_tensor(counting(3), sw.init_device_mesh("cpu", (1,)), [S0])
    assert isinstance(tensor, sw.DTensor)
    assert tensor.sum().item() == 6


@on_ranks(2)
def test_printing_needs_no_other_rank():
    parameter = torch.nn.Parameter(sw.distribute_tensor(counting(4), line(), [S0]))
    with sw.record_collectives() as records:
        text = str(parameter)
        assert "SumBackward0" in repr(parameter.sum())
    assert records == []
    assert ["[1., 2.]", "[3., 4.]"][dist.get_rank()] in text
    assert "Layout('tp')" in text
    assert f"{parameter.sum():.1f}" == "10.0"


@on_ranks(2)
def test_conversions_and_copies():
    tensor = sw.distribute_tensor(counting(3), line(), [S0])
    assert tensor.tolist() == tensor.numpy().tolist() == [1, 2, 3]
    assert tensor.new_tensor([1]).dtype == tensor.new(2).dtype == torch.float32
    clone = copy.deepcopy(tensor).add_(1)
    assert clone.placements == (S0,)
    file = io.BytesIO()
    torch.save({"tensor": tensor}, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()))["tensor"], counting(3))
    with pytest.raises(NotImplementedError, match="to_local"):
        tensor.untyped_storage()


@on_ranks(2)
def test_modes():
    weight = sw.distribute_tensor(torch.randn(4, 4, requires_grad=True), line(), [S0])
    with torch.no_grad():
        assert not (weight @ weight).requires_grad
    with torch.inference_mode():
        assert not weight.t().is_inference()
        result = (weight.t() * 2).view(4, 2, 2).add_(1)
        assert result.is_inference()
        assert_same(result, (weight.full_tensor().t() * 2 + 1).view(4, 2, 2))
    with torch.autocast("cpu", torch.bfloat16):
        product = weight @ weight
    assert product.dtype == torch.bfloat16
    product.sum().backward()
    assert weight.grad.dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_checkpointing(reentrant):
    def block(x, up, down):
        return checkpoint(lambda x: ((x @ up).relu() @ down).tanh(), x, use_reentrant=reentrant)

    tensors = [torch.randn(3, 4), torch.randn(4, 5), torch.randn(5, 4)]
    check_function(block, tensors, line(), [None, [S1], [S0]])


@on_ranks(2)
def test_second_derivatives_and_own_functions():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, gradient):
            return gradient * 3 * context.saved_tensors[0] ** 2

    def penalty(x, weight):
        return torch.autograd.grad(Cube.apply(x @ weight).sum(), weight, create_graph=True)[0]

    check_function(penalty, [torch.randn(4, 3), torch.randn(3, 2)], line(), [[S0], [R]])


@on_ranks(2)
def test_own_operators_and_c10d():
    @torch.library.custom_op("tests::reverse", mutates_args=(), device_types="cpu")
    def reverse(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy()[::-1].copy())

    split = sw.distribute_tensor(counting(4), line(), [S0])
    with may_gather():
        assert_same(reverse(split), counting(4).flip(0))
    replicated = sw.distribute_tensor(counting(2), line(), [R])
    dist.all_reduce(replicated)
    assert_same(replicated, counting(2) * 2)
    with pytest.raises(RuntimeError, match="pass its to_local"):
        dist.all_reduce(split)


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adagrad": {},
    "RMSprop": {"centered": True},
    "NAdam": {},
    "Adafactor": {},
}
FUSED = ["SGD", "Adam", "AdamW", "Adagrad"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in OPTIMIZERS for kind in ("plain", "foreach")]
    + [(name, "fused") for name in FUSED],
)
@on_ranks(4)
def test_stock_optimizers_and_clipping(name, kind):
    shapes, layouts = [(5, 3), (2, 6), (4,), ()], [[S0], [S1], [R], [R]]
    plain = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    split = [
        torch.nn.Parameter(sw.distribute_tensor(tensor, line(), layout))
        for tensor, layout in zip(plain, layouts, strict=True)
    ]
    options = {
        "lr": 0.1,
        **OPTIMIZERS[name],
        **({"foreach": False} if kind == "plain" else {kind: True}),
    }
    norms = []
    for parameters in (plain, split):
        optimizer = getattr(torch.optim, name)(parameters, **options)
        for _ in range(3):
            optimizer.zero_grad()
            sum(parameter.sin().sum() for parameter in parameters).backward()
            with sw.record_collectives() as clipping:
                norms.append(
                    torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=kind != "plain").item()
                )
            with sw.record_collectives() as stepping:
                optimizer.step()
    assert norms[3:] == pytest.approx(norms[:3], rel=1e-5)
    assert kinds(clipping) == ["all_reduce"]
    assert stepping == [] or name == "Adafactor"
    for ours, theirs in zip(split, plain, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("order", [1, 2, 3, float("inf")])
@on_ranks(4)
def test_clipping_by_other_norms_and_by_value(order):
    plain = [torch.nn.Parameter(torch.zeros(shape)) for shape in [(2, 3), (5,)]]
    split = [torch.nn.Parameter(sw.distribute_tensor(tensor, line(), [S0])) for tensor in plain]
    norms = []
    for parameters in (plain, split):
        sum((tensor * counting(*tensor.shape)).sum() for tensor in parameters).backward()
        torch.nn.utils.clip_grad_value_(parameters, 5.5)
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, 1.0, order))
    assert_same(norms[1], norms[0])
    assert_same(split[0].grad, plain[0].grad)


@on_ranks(2)
def test_a_leaf_gets_its_gradient_in_its_own_layout():
    leaf = sw.distribute_tensor(counting(3, 2).requires_grad_(), line(), [R])
    seen = []
    leaf.register_hook(lambda gradient: seen.append(gradient.placements))
    product = sw.distribute_tensor(counting(4, 3), line(), [S0]) @ leaf
    assert product.sum().placements == (P,)
    product.sum().backward()
    assert seen == [(R,)]
    assert_same(leaf.grad.to_local(), counting(4, 3).sum(0)[:, None].expand(3, 2))
