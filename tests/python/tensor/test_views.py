"""Writes through views, and to their bases, behave as in one process."""

import itertools
import random

import pytest
import torch

import shardwright as sw
from checks import (
    S0,
    S1,
    P,
    R,
    assert_same,
    check_function,
    counting,
    line,
    may_gather,
    spread,
    square,
)
from layouts import random_layout
from ranks import on_ranks

VIEWS = {
    "rows": lambda tensor: tensor[1:3],
    "row": lambda tensor: tensor[1],
    "column": lambda tensor: tensor[:, 0],
    "nested": lambda tensor: tensor[1:].t()[::2].detach(),
    "misaligned": lambda tensor: tensor.view(3, 4),
    "chunk": lambda tensor: tensor.chunk(2)[1],
    "diagonal": lambda tensor: tensor.diagonal(),
}


@pytest.mark.parametrize("name", VIEWS)
@on_ranks(4)
def test_writes_reach_both_ways(name):
    for placements in itertools.product([R, S0, S1, P], repeat=2):
        plain, split = counting(4, 3), spread(counting(4, 3), square(), placements)
        with may_gather():
            views = [(VIEWS[name](base), VIEWS[name](base)) for base in (plain, split)]
        for base, (view, _) in zip((plain, split), views, strict=True):
            view.add_(10)
            base.mul_(2)
            view.clamp_(max=33)
            base.data.sub_(1)
        assert_same(split, plain)
        assert_same(views[1][0], views[0][0])
        assert_same(views[1][1], views[0][1])


def _random_view(generator, tensor):
    if tensor.dim() == 0 or tensor.numel() == 0:
        return lambda x: x.unsqueeze(0)
    dim, other = generator.randrange(tensor.dim()), generator.randrange(tensor.dim())
    start, step = generator.randrange(tensor.size(dim)), generator.randint(1, 2)
    choices = [
        lambda x: x.select(dim, start),
        lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
        lambda x: x.transpose(dim, other),
        lambda x: x.unsqueeze(dim),
        lambda x: x.squeeze(),
        lambda x: x.narrow(dim, 0, start + 1),
        lambda x: x.unflatten(dim, (-1, 2 - x.size(dim) % 2)),
        lambda x: x.diagonal(0, dim, other) if dim != other else x.view_as(x),
        # These two copy or not, as the strides have it.
        lambda x: x.reshape(-1),
        lambda x: x.contiguous(),
    ]
    return generator.choice(choices)


def _random_write(generator, tensor):
    values = torch.randn(tensor.shape, dtype=torch.float64)
    return generator.choice(
        [
            lambda x, convert: x.add_(convert(values)),
            lambda x, convert: x.mul_(convert(values)),
            lambda x, convert: x.copy_(convert(values)),
            lambda x, convert: x.masked_fill_(convert(values) > 0, 3),
            lambda x, convert: x.clamp_(max=0.5),
            lambda x, convert: x.fill_(2),
        ]
    )


@on_ranks(4)
def test_random_programs_of_views_and_writes():
    generator = random.Random(11)
    for _ in range(150):
        mesh = generator.choice([line(), square()])

        def split(tensor, mesh=mesh):
            layout = random_layout(generator, mesh, tensor.shape, ("sum", "avg"))
            return sw.distribute_tensor(tensor, mesh, layout, src_data_rank=None)

        plain = torch.randn(4, 3, 6, dtype=torch.float64, requires_grad=True)
        leaves = [plain, split(plain)]
        pairs = [[leaf.clone() for leaf in leaves]]
        for _ in range(8):
            theirs, ours = generator.choice(pairs)
            if generator.random() < 0.6:
                view = _random_view(generator, theirs)
                pairs.append([view(theirs), view(ours)])
            else:
                write = _random_write(generator, theirs)
                write(theirs, lambda values: values)
                write(ours, split)
        for theirs, ours in pairs:
            assert_same(ours, theirs)
        for side in zip(*pairs, strict=True):
            sum(tensor.sin().sum() for tensor in side).backward()
        assert_same(leaves[1].grad, plain.grad)


@on_ranks(2)
def test_one_call_writes_several_views_of_one_base():
    plain, split = counting(4, 2), sw.distribute_tensor(counting(4, 2), line(), [S0])
    for base in (plain, split):
        lower = base[2:]
        torch._foreach_add_([base[0], lower[0], base[:, 1][1], lower[1]], 10)
    assert_same(split, plain)


@on_ranks(2)
def test_one_call_writes_the_same_elements_twice():
    for placement in (S0, P):
        plain, split = counting(4), spread(counting(4), line(), [placement])
        for base in (plain, split):
            torch._foreach_mul_([base[1:3], base, base], [2.0, 3.0, 5.0])
        assert_same(split, plain)


@on_ranks(2)
def test_batch_norm_updates_split_statistics():
    plain = [torch.zeros(3), torch.ones(3)]
    split = [sw.distribute_tensor(tensor, line(), [S0]) for tensor in plain]
    for statistics in (plain, split):
        torch.nn.functional.batch_norm(counting(4, 3), *statistics, training=True)
    assert_same(split[0], plain[0])
    assert_same(split[1], plain[1])


@on_ranks(4)
def test_gradients_through_writes():
    def overwrite(first, second):
        result = first * 1
        view = result[:, 1:]
        result[1] = second
        view.mul_(second[1:])
        result.view(-1).relu_()
        return result, view

    for first, second in itertools.product([[R], [S0], [S1], [P]], [[S0], None]):
        check_function(overwrite, [torch.randn(4, 3), torch.randn(3)], line(), [first, second])


@on_ranks(2)
def test_a_write_through_a_view_keeps_the_gradient_split():
    leaf = sw.distribute_tensor(counting(4, 6).requires_grad_(), line(), [S0])
    with sw.record_collectives() as records:
        result = leaf * 2
        result[:, 1:4].mul_(3)
        result.sum().backward()
    assert records == []
    assert_same(leaf.grad, torch.tensor([2.0, 6, 6, 6, 2, 2]).expand(4, 6))


@on_ranks(2)
def test_plain_targets_and_out_arguments():
    split = sw.distribute_tensor(counting(4, 2), line(), [S0])
    assert_same(torch.zeros(4, 2).copy_(split).add_(split), counting(4, 2) * 2)
    for out in (torch.empty(0), split.new_empty(0), torch.empty_like(split)):
        with may_gather():
            assert torch.add(split, 1, out=out) is out
        assert_same(out, counting(4, 2) + 1)


@on_ranks(2)
def test_autograd_notices_a_write_to_a_saved_shard():
    leaf = sw.distribute_tensor(counting(4).requires_grad_(), line(), [S0])
    result = leaf.square().sum()
    with torch.no_grad():
        leaf.to_local().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()
