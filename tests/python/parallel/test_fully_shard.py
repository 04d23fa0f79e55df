"""fully_shard: each rank runs its own batch on plain tensors, and gradients are averaged."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from checks import S0, assert_same, assert_same_gradients, counting, kinds, line, square
from models import build
from ranks import on_ranks
from training import Network, mean_square, train_side_by_side


def shard_blocks(model, blocks, **options):
    for module in [*blocks, model]:
        sw.fully_shard(module, **options)
    return model


def sharded_network(**options):
    model = Network()
    return shard_blocks(model, model.blocks, **options), Network()


def compare_backward(
    model, reference, run=lambda network, x, rank: mean_square(network(x)), replicas=None
):
    """`run(model, inputs, replica)` gives a replica's loss."""
    index, count = replicas or (dist.get_rank(), dist.get_world_size())
    inputs = torch.randn(count, 3, 4)
    loss = run(model, inputs[index], index)
    loss.backward()
    (sum(run(reference, inputs[rank], rank) for rank in range(count)) / count).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zero_stage": 1},
        {"reshard_after_forward": False},
        {"offload_policy": sw.CPUOffloadPolicy()},
    ],
)
@on_ranks(4)
def test_steps_with_an_optimizer_that_was_built_first(options):
    for mesh in (None, square(), sw.DeviceMesh("cpu", [3, 1, 2, 0])):
        model, reference = Network(), Network()
        optimizers = [
            torch.optim.SGD(network.parameters(), 0.1, 0.9) for network in (model, reference)
        ]
        shard_blocks(model, model.blocks, mesh=mesh, **options)
        for _ in range(3):
            compare_backward(model, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert not isinstance(model(torch.ones(1, 4)), sw.DTensor)
        assert_same(model.head.weight, reference.head.weight)
        assert not torch.equal(reference.head.weight, Network().head.weight)


@on_ranks(2)
def test_replicas_that_start_apart_take_the_first_ranks_weights():
    model = Network(seed=dist.get_rank())
    sw.fully_shard(model, mesh=sw.init_device_mesh("cpu", (2, 1)))
    compare_backward(model, Network(seed=0))


GRADIENTS_OF_KEPT = {
    "itself": lambda kept: kept,
    "a view": lambda kept: kept.view(-1).view(4, 2),
    "an alias": torch.Tensor.detach,
    "a view of an alias": lambda kept: kept.detach().view(4, 2),
    "through NumPy": lambda kept: torch.from_numpy(kept.numpy()),
    "a copy": torch.Tensor.clone,
    "a copy by columns": lambda kept: kept.t().contiguous().t(),
    "part of a copy": lambda kept: torch.cat([-kept, kept])[4:],
}


@pytest.mark.parametrize("kind", GRADIENTS_OF_KEPT)
@on_ranks(2)
def test_a_lone_parameters_gradient_is_not_taken_from_its_other_holders(kind):
    """A unit with one parameter reduces in the gradient's own memory, if nobody else has that."""
    kept = counting(4, 2) * (dist.get_rank() + 1)

    class Given(torch.autograd.Function):
        forward = staticmethod(lambda _, weight: weight.sum())
        backward = staticmethod(lambda _, __: GRADIENTS_OF_KEPT[kind](kept))

    class Lone(nn.Linear):
        def forward(self):
            return Given.apply(self.weight)

    model = sw.fully_shard(Lone(2, 4, bias=False))
    for passes in (1, 2):
        model().backward()
        assert_same(model.weight.grad, counting(4, 2) * 1.5 * passes)
        assert_same(kept, counting(4, 2) * (dist.get_rank() + 1))


@on_ranks(2)
def test_ranks_use_different_blocks_and_one_twice():
    compare_backward(
        *sharded_network(),
        lambda network, x, rank: mean_square(network(x, [(0, 2, 0), (2,)][rank])),
    )


@on_ranks(2)
def test_paths_that_cannot_be_reconciled_stop_every_rank():
    model, _ = sharded_network(mesh=sw.DeviceMesh("cpu", [1, 0]))
    loss = model(torch.ones(1, 4)).sum()
    with pytest.raises(
        RuntimeError, match=r"(?s)cannot be reconciled.*rank 0: .*backward.*rank 1: .*forward"
    ):
        loss.backward() if dist.get_rank() == 0 else model(torch.ones(1, 4))


@on_ranks(2)
def test_accumulation_with_one_reduction_at_the_end():
    model, reference = sharded_network()
    inputs = torch.randn(3, 2, 4)
    for step, rows in enumerate(inputs):
        model.set_requires_gradient_sync(step == 2)
        with sw.record_collectives() as records:
            mean_square(model(rows[dist.get_rank()], (0, 1) if step == 0 else (0,))).backward()
        mean_square(reference(rows, (0, 1) if step == 0 else (0,))).backward()
        assert kinds(records).count("reduce_scatter") == (3 if step == 2 else 0)
    assert_same_gradients(model, reference)


class StoresALoss(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.penalty = (output @ self.weight).square().mean()
        return output


@on_ranks(2)
def test_other_ways_through_the_backward_pass():
    def with_penalty(network, x, rank):
        (slope,) = torch.autograd.grad(network(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().sum() + mean_square(network(x))

    def two_forwards(network, x, rank):
        return (network(x).relu_() * network(x + 1)).sum()

    for run in (with_penalty, two_forwards):
        compare_backward(
            *sharded_network(), lambda network, x, rank, run=run: run(network, x.clone(), rank)
        )
    for reentrant in (False, True):

        def recomputed(network, x, rank, reentrant=reentrant):
            return mean_square(
                checkpoint(network, x.clone().requires_grad_(), use_reentrant=reentrant)
            )

        compare_backward(*sharded_network(), recomputed)
    reference = nn.Sequential(StoresALoss(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model = copy.deepcopy(reference)
    compare_backward(
        shard_blocks(model, model),
        reference,
        lambda network, x, rank: network(x).sum() + network[0].penalty,
    )


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_tied_weights_across_units_with_hugging_faces_checkpointing(reentrant):
    model = build("gpt2").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    shard_blocks(model, [model.transformer.wte, *model.transformer.h, model.lm_head])
    assert model.lm_head.weight is model.transformer.wte.weight
    train_side_by_side(model, build("gpt2"), steps=2)


@on_ranks(4)
def test_with_tensor_parallel_and_clipping_across_meshes():
    mesh, model, reference = square(), Network(), Network()
    plan = {
        "blocks.*.up": sw.ColwiseParallel(),
        "blocks.*.down": sw.RowwiseParallel(use_local_output=True),
    }
    sw.parallelize_module(model, mesh["tp"], plan)
    shard_blocks(model, model.blocks, mesh=mesh["dp"])
    assert model.head.weight.device_mesh != model.blocks[0].up.weight.device_mesh
    optimizers = [
        torch.optim.AdamW(network.parameters(), 0.01, foreach=True)
        for network in (model, reference)
    ]
    for foreach in (True, False):
        compare_backward(model, reference, replicas=(mesh.get_local_rank("dp"), 2))
        assert_same(
            *(
                nn.utils.clip_grad_norm_(network.parameters(), 0.1, foreach=foreach)
                for network in (model, reference)
            )
        )
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("foreach", [True, False])
@on_ranks(4)
def test_clipping_parameters_on_meshes_of_different_ranks(foreach):
    meshes = [sw.DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2, 3], [1, 2, 3])]
    parameters = [sw.distribute_tensor(counting(5), mesh, [S0]).requires_grad_() for mesh in meshes]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    norm = nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
    assert norm.item() == pytest.approx((3 * 55) ** 0.5)
    for parameter, mesh in zip(parameters, meshes, strict=True):
        if mesh.get_coordinate() is not None:
            assert_same(parameter.grad, counting(5) / norm.item())


@on_ranks(2)
def test_bf16_compute_with_fp32_master_weights():
    model, _ = sharded_network(mp_policy=sw.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    inputs, reference = torch.randn(2, 3, 4), Network().bfloat16()
    with sw.record_collectives() as records:
        output = model(inputs[dist.get_rank()])
        output.sum().backward()
    assert (output.dtype, model.head.weight.dtype) == (torch.bfloat16, torch.float32)
    assert {record.kind: record.bytes for record in records if record.bytes in (20, 40)} == {
        "all_gather": 20,
        "reduce_scatter": 40,
    }
    shares = [
        torch.autograd.grad(reference(x.bfloat16()).sum(), list(reference.parameters()))
        for x in inputs
    ]
    for parameter, first, second in zip(model.parameters(), *shares, strict=True):
        assert_same(parameter.grad, (first.float() + second.float()) / 2, rtol=0, atol=0)


@on_ranks(2)
def test_building_on_meta_loading_and_unsharding():
    with torch.device("meta"):
        model, _ = sharded_network(zero_stage=2)
    reference = Network(seed=1)
    model.to_empty(device="cpu").load_state_dict(reference.state_dict())
    compare_backward(model, reference)
    with torch.no_grad():
        for network in (model, reference):
            network.head.weight.data.mul_(2)
        model.blocks[0].up.bias.to_local().zero_()
        reference.blocks[0].up.bias.zero_()
    compare_backward(model, reference)
    model.unshard()
    assert torch.equal(model.head.weight, reference.head.weight)
    model.reshard()
    assert isinstance(model.head.weight, sw.DTensor)


@on_ranks(2)
def test_what_would_be_silently_wrong_is_refused():
    model, reference = sharded_network()
    with pytest.raises(RuntimeError, match="outside the call of the module"):
        model.head(torch.ones(3, 4))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(ValueError, match="already sharded"):
        sw.fully_shard(model)
    with pytest.raises(ValueError, match="never called"):
        sw.fully_shard(reference.blocks)
    with pytest.raises(TypeError, match=r"shardwright\.MixedPrecisionPolicy"):
        sw.fully_shard(reference, mp_policy=torch.bfloat16)
    table = sw.fully_shard(nn.Embedding(4, 4, max_norm=0.1), mesh=line())
    with pytest.raises(RuntimeError, match="written to its parameter"):
        table(torch.tensor([1]))
    compare_backward(model, reference)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(counting(5, 4))

    def forward(self, count):
        return self.rows[:count]


@on_ranks(2)
def test_a_returned_view_of_a_weight_outlives_its_unit():
    reference = nn.ModuleList([Table(), nn.Linear(4, 4)])
    model = sw.fully_shard(Table(), reshard_after_forward=True)
    layer = sw.fully_shard(copy.deepcopy(reference[1]))
    with torch.no_grad():
        assert_same(model(2), counting(2, 4))
    compare_backward(
        nn.ModuleList([model, layer]),
        reference,
        lambda network, x, rank: (network[0](3) * network[1](x)).sum(),
    )


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_state_dicts_while_unsharded(stage):
    model, reference = sw.fully_shard(Network(), zero_stage=stage), Network(seed=1)
    model.unshard(async_op=True).wait()
    model.load_state_dict(reference.state_dict())
    state = model.state_dict()
    model.reshard()
    for name, value in reference.state_dict().items():
        assert_same(state[name], value)
    compare_backward(model, reference)


@on_ranks(2)
def test_gradient_hooks_run_and_other_models_do_not_matter():
    model, reference = sharded_network()
    converted = sharded_network()[0].double()
    for network in (model, reference):
        network.head.weight.register_hook(lambda gradient: gradient * counting(2, 4))
    compare_backward(model, reference)
    with pytest.raises(RuntimeError, match="cannot change its dtype"):
        converted(torch.ones(1, 4).double())


@on_ranks(4, breaks_after=60)
def test_groups_of_replicas_that_skip_different_backward_passes():
    model, _ = sharded_network(mesh=square())
    if dist.get_rank() < 2:
        model(torch.ones(1, 4))
    with pytest.raises(RuntimeError, match="cannot be reconciled"):
        model(torch.ones(1, 4)).sum().backward()


@on_ranks(2)
def test_the_controls_of_a_sharded_module():
    def gradient_and_gathers(change):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        for module in (*model, model):
            sw.fully_shard(module)
        change(model)
        with sw.record_collectives() as records:
            model(torch.ones(2, 4)).sum().backward()
        return model[0].weight.grad.full_tensor(), [record.kind for record in records].count(
            "all_gather"
        )

    usual, gathers = gradient_and_gathers(lambda model: None)
    kept = gradient_and_gathers(lambda model: model.set_reshard_after_forward(False))
    assert kept[0].equal(usual)
    assert kept[1] == 4 < gathers
    summed, _ = gradient_and_gathers(lambda model: model[0].set_gradient_divide_factor(1))
    assert summed.equal(2 * usual)


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
@on_ranks(2)
def test_a_module_whose_weights_have_no_elements(zero_stage):
    def network():
        model = Network()
        # An adapter of rank zero.
        model.blocks[1].up = nn.Linear(4, 0, bias=False)
        model.blocks[1].down = nn.Linear(0, 4)
        return model

    model, reference = network(), network()
    shard_blocks(model, [model.blocks[1].up, *model.blocks], zero_stage=zero_stage)
    for _ in range(2):
        compare_backward(model, reference)
