"""Each rule, on even, uneven, empty and pending layouts, forward and backward."""

import random

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from checks import (
    S0,
    P,
    R,
    assert_same,
    check_function,
    counting,
    kinds,
    line,
    may_gather,
    spread,
    square,
)
from ranks import on_ranks

INDEX = torch.tensor([[2, 0], [1, 2]])
attention = F.scaled_dot_product_attention

CASES = {
    "add": (lambda a, b: torch.add(a, b, alpha=2) - 1, (4, 6), (6,)),
    "subtract": (lambda a, b: 1 - (a - b), (3, 1), (3, 5)),
    "multiply": (lambda a, b: a * b * 3, (2, 3, 4), (3, 1)),
    "divide": (lambda a, b: a / (b.abs() + 1), (5, 3), (5, 3)),
    "activations": (lambda a: (F.gelu(a), F.silu(a), a.relu(), a.tanh(), a.sigmoid()), (5, 3)),
    "where": (lambda a, b: torch.where(a > 0, a, b).masked_fill(b > 1, 2), (4, 3), (4, 3)),
    "casts": (lambda a: (a.double(), (a * 3).long(), a.bool()), (4, 3)),
    "like": (lambda a: (torch.ones_like(a), a.new_zeros(4, 3), a.new_full((2,), 3)), (4, 3)),
    "sum": (lambda a: (a.sum(), a.sum(0), a.sum((0, 2), keepdim=True)), (3, 4, 5)),
    "mean": (lambda a: (a.mean(), a.mean(-1), a.mean((0, 1), keepdim=True)), (3, 1, 5)),
    "extrema": (lambda a: (a.max(), a.amin(0), a.amax(1), a.argmax(), *a.max(0)), (2, 3)),
    "logical": (lambda a: ((a > 1).any(), (a > -1).all(0), (a > 0).sum()), (3, 5)),
    "norms": (lambda a: [torch.linalg.vector_norm(a, p, 0) for p in (1, 2, 3, torch.inf)], (3, 5)),
    "spread": (lambda a: (a.var(0), a.std(), a.logsumexp(1)), (3, 5)),
    "softmax": (lambda a: (a.softmax(0), a.log_softmax(1), a.cumsum(1)), (3, 5)),
    "sort": (lambda a: (*a.sort(0), *a.topk(2)), (3, 5)),
    "triangle": (lambda a: (a.tril(), a.flip(0)), (2, 3, 3)),
    "reshape": (
        lambda a: [a.reshape(size) for size in [(24,), (2, 12), (2, 3, 4), (1, 4, 6, 1), (8, 3)]],
        (6, 4),
    ),
    "uneven reshape": (lambda a: (a.reshape(15), a.reshape(3, 5), a.t().reshape(-1)), (5, 3)),
    "permute": (lambda a: (a.permute(2, 0, 1).flatten(1), a.mT.contiguous()), (2, 3, 4)),
    "squeeze": (lambda a: (a.squeeze(), a.unsqueeze(1), a.expand(3, 2, 5, 4)), (2, 1, 4)),
    "slice": (lambda a: (a[1:3], a[:, 3:], a[::2, -1], a[2], a[:0], *a.unbind(1)), (4, 6)),
    "split": (lambda a: (*a.chunk(3, 1), *a.split([1, 3]), *a.split(4, 1)), (4, 6)),
    "join": (
        lambda a, b: (torch.cat([a, b]), torch.cat([a, b[:, :1]], 1), torch.stack([a, b], 1)),
        (3, 4),
        (3, 4),
    ),
    "pad": (lambda a: F.pad(a, (1, 2), value=3), (3, 4)),
    "index": (lambda a: (a[:, INDEX], a[INDEX, :, INDEX], a.index_select(1, INDEX[0])), (3, 4, 5)),
    "embedding": (lambda a: F.embedding(INDEX, a, padding_idx=1), (3, 4)),
    "linear": (F.linear, (2, 3, 4), (5, 4), (5,)),
    "addmm": (lambda a, b, c: torch.addmm(a, b, c, beta=2), (3,), (2, 5), (5, 3)),
    "matmul": (torch.matmul, (2, 3, 2, 4), (3, 4, 5)),
    "vectors": (lambda a, b: (a @ b, b @ b), (3, 5), (5,)),
    "layer_norm": (lambda a, b, c: F.layer_norm(a, (5,), b, c), (3, 2, 5), (5,), (5,)),
    "rms_norm": (lambda a, b: F.rms_norm(a, (5,), b), (3, 2, 5), (5,)),
    "convolution": (lambda a, b, c: F.conv2d(a, b, c, padding=1), (2, 1, 4, 8), (2, 1, 3, 3), (2,)),
    "channels": (
        lambda a, b, c: (
            F.conv1d(a, b[:, :1], c, groups=4),
            F.conv1d(a, b, c, stride=2),
            F.conv_transpose1d(a, b, c),
        ),
        (2, 4, 5),
        (4, 4, 3),
        (4,),
    ),
    "batch_norm": (lambda a, b, c: F.batch_norm(a, None, None, b, c, True), (5, 4, 3), (4,), (4,)),
    "pooling": (lambda a: (F.adaptive_max_pool3d(a, 2), F.avg_pool3d(a, 2)), (4, 4, 3, 4, 4)),
    "group_norm": (lambda a, b, c: F.group_norm(a, 4, b, c), (4, 8, 3), (8,), (8,)),
    "mse_loss": (
        lambda a, b: (
            F.mse_loss(a, b),
            F.huber_loss(a, b),
            F.smooth_l1_loss(a, b, reduction="sum"),
        ),
        (5, 3),
        (5, 3),
    ),
    "attention": (attention, (2, 3, 4, 8), (2, 3, 5, 8), (2, 3, 5, 8), (1, 3, 4, 5)),
    "grouped attention": (
        lambda *inputs: attention(*inputs, is_causal=True, enable_gqa=True),
        (1, 6, 4, 8),
        (1, 2, 4, 8),
        (1, 2, 4, 8),
    ),
    "in place": (lambda a, b: a.clone().add_(b).mul_(2).clamp_(max=1), (3, 4), (4,)),
    "in-place views": (lambda a: a.clone().t_().unsqueeze_(0).transpose_(0, 2), (3, 4)),
    "no rule": (lambda a: (a[a > 0], a.nonzero(), a.diagonal(), a.roll(1), a.prod(0)), (5, 3)),
}


def random_layouts(generator, shapes, mesh):
    layouts = [
        [generator.choice([R, P, *map(sw.Shard, range(len(shape)))]) for _ in range(mesh.ndim)]
        for shape in shapes
    ]
    if len(layouts) > 1 and generator.random() < 0.3:
        layouts[generator.randrange(len(layouts))] = None
    return layouts


@pytest.mark.parametrize("name", CASES)
@on_ranks(4)
def test_operator(name):
    function, *shapes = CASES[name]
    generator = random.Random(name)
    for mesh in [line()] * 6 + [square()] * 10:
        tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        layouts = random_layouts(generator, shapes, mesh)
        try:
            with may_gather() if name == "no rule" else torch.enable_grad():
                check_function(function, tensors, mesh, layouts)
        except Exception as error:
            raise AssertionError(f"{layouts} on {mesh}") from error


@on_ranks(2)
def test_splits_that_agree_need_no_collective():
    x = sw.distribute_tensor(torch.randn(2, 3, 8), line(), [R])
    fused = sw.distribute_tensor(
        torch.randn(8, 36),
        line(),
        sw.Layout(None, (sw.Factor(3), sw.Factor(axes="tp", sizes=(8, 4)))),
    )
    output = sw.distribute_tensor(
        torch.randn(12, 8), line(), sw.Layout(sw.Factor(axes="tp", sizes=(8, 4)), None)
    )
    with sw.record_collectives() as records:
        heads = [part.view(2, 3, 3, 4).transpose(1, 2) for part in (x @ fused).split(12, -1)]
        result = attention(*heads).transpose(1, 2).flatten(2) @ output
        assert (result * 2 + result).placements == (P,)
    assert records == []


@on_ranks(2)
def test_a_pending_sum_is_reduced_once_until_it_changes():
    tensor = spread(counting(2, 3), line(), [P])
    with sw.record_collectives() as records:
        assert_same(tensor.exp(), counting(2, 3).exp())
        assert_same(tensor.t().sin(), counting(2, 3).t().sin())
        assert_same(tensor[1].square(), counting(2, 3)[1].square())
        tensor.full_tensor().zero_()
        assert_same(tensor, counting(2, 3))
    assert kinds(records) == ["all_reduce"]
    assert tensor.placements == (P,)
    tensor.mul_(2)
    assert_same(tensor, counting(2, 3) * 2)
    tensor.to_local().add_(1)
    assert_same(tensor, counting(2, 3) * 2 + 2)


@on_ranks(2)
def test_a_pending_norm_keeps_its_sign():
    tensor = sw.distribute_tensor(counting(4), line(), [S0])
    assert_same(tensor.norm().neg_(), -counting(4).norm())


@on_ranks(2)
def test_split_batches_are_never_gathered():
    x = sw.distribute_tensor(torch.randn(6, 4, 8, 8), line(), [S0]).requires_grad_()
    index = sw.distribute_tensor(torch.randint(8, (6, 4, 8, 3)), line(), [S0])
    network = torch.nn.Sequential(
        torch.nn.Conv2d(4, 4, 3, padding=1),
        torch.nn.BatchNorm2d(4),
        torch.nn.MaxPool2d(2),
        torch.nn.GroupNorm(2, 4),
        torch.nn.Upsample(scale_factor=2),
    )
    sw.distribute_module(network, line())
    with sw.record_collectives() as records:
        y = network(x)
        picked = [
            y.topk(2).values,
            y.sort().values,
            y.gather(3, index),
            y[:, INDEX],
            y.index_select(2, INDEX[0]),
            y.softmax(0),
            y.std(0),
        ]
        sum(tensor.square().sum() for tensor in picked).backward()
    assert set(kinds(records)) == {"all_reduce"}
    assert max(record.bytes for record in records) <= x[0].numel() * 4


@on_ranks(2)
def test_pooling_in_one_dimension_without_gradients():
    pooled = torch.max_pool1d(sw.distribute_tensor(counting(4, 2, 6), line(), [S0]), 2)
    assert_same(pooled, torch.max_pool1d(counting(4, 2, 6), 2))


@on_ranks(2)
def test_an_operator_without_a_rule_warns_once():
    tensor = sw.distribute_tensor(counting(4), line(), [S0])
    with pytest.warns(UserWarning, match="no rule for this call of aten::_unique") as caught:
        results = [torch._unique(tensor)[0] for _ in range(2)]
    assert len(caught) == 1
    assert_same(results[1], counting(4))


@on_ranks(2)
def test_errors_are_those_of_one_process():
    tensor = sw.distribute_tensor(counting(6, 2), line(), [S0])
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        tensor.t().view(-1)
    with may_gather(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        tensor @ tensor


@on_ranks(4)
def test_an_error_that_one_rank_sees_is_raised_on_all():
    def rows(tensor):
        return sw.distribute_tensor(tensor, line(), [S0])

    last_is_bad = torch.tensor([[0], [0], [1], [7]])
    matrices = torch.eye(2) * torch.tensor([1.0, 1, 0, 1]).view(4, 1, 1)
    for error, message, call in [
        (
            RuntimeError,
            "index 7 is out of bounds.*rank 3",
            lambda: rows(counting(4, 2)).gather(1, rows(last_is_bad)),
        ),
        (
            RuntimeError,
            "index 7 is out of bounds",
            lambda: rows(counting(4, 2)).scatter(1, last_is_bad, 0),
        ),
        (IndexError, "index 7 is out of bounds", lambda: rows(counting(2, 2))[:, last_is_bad]),
        (RuntimeError, "ZeroDivisionError.*rank 0", lambda: 5 // rows(last_is_bad)),
        (
            RuntimeError,
            "between 0 and 1",
            lambda: F.binary_cross_entropy(rows(counting(4) / 3), torch.ones(4)),
        ),
        (torch.linalg.LinAlgError, "singular", lambda: torch.linalg.inv(rows(matrices))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_same(rows(counting(4)), counting(4))
