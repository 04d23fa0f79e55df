"""Distributed tensors that are made from a shape."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import tensor as pytorch

import shardwright as sw
from checks import S0, S1, P, R, assert_same, square
from ranks import on_ranks

CALLS = [
    ("zeros", (5, 3), {}),
    ("ones", ([5, 1],), {"dtype": torch.float64, "requires_grad": True}),
    ("ones", (torch.Size([0, 3]),), {}),
    ("full", ((3, 5), 2.5), {"requires_grad": True}),
    ("full", ((3, 5), 7), {}),
    ("full", ((3, 5), True), {}),
]


@on_ranks(4)
def test_shards_are_pytorchs():
    mesh = square()
    theirs = {S0: pytorch.Shard(0), S1: pytorch.Shard(1), R: pytorch.Replicate()}
    for name, arguments, options in CALLS:
        for placements in (None, [S0, S1], [S0, S0], [R, S1], [P, S0]):
            with sw.record_collectives() as records:
                ours = getattr(sw, name)(
                    *arguments, **options, device_mesh=mesh, placements=placements
                )
            expected = getattr(pytorch, name)(
                *arguments,
                **options,
                device_mesh=sw.to_pytorch(mesh),
                placements=[theirs.get(entry, pytorch.Partial()) for entry in placements or ()],
            )
            assert not records
            # A dimension without elements is never split.
            assert ours.placements == tuple(placements or [R, R]) or ours.numel() == 0
            assert (ours.is_leaf, ours.requires_grad) == (True, expected.requires_grad)
            assert_same(ours.to_local(), expected.to_local())
            assert_same(ours, expected.full_tensor())


@on_ranks(4)
def test_other_requests():
    with square() as mesh:
        assert sw.empty(7, 2, placements=[S0, R]).to_local().shape[1:] == (2,)
        assert_same(sw.ones([]), torch.ones([]))
        assert_same(sw.ones(6, 2, placements=sw.Layout(("tp", "dp"), None)), torch.ones(6, 2))
        start = sw.full((), 2.0)
        assert_same(sw.linspace(start, -2, 5, placements=[S0, S0]), torch.linspace(2, -2, 5))
        assert_same(sw.logspace(0, 1, 7, 2, placements=[R, S0]), torch.logspace(0, 1, 7, 2))
        with sw.implicit_replication():
            assert_same(sw.ones(3, placements=[S0, R]) + torch.ones(3), torch.full((3,), 2.0))
        with pytest.raises(ValueError, match="placements"):
            sw.zeros(3, placements=[S0])
    with pytest.raises(ValueError, match="no device mesh"):
        sw.zeros(3)
    with pytest.raises(ValueError, match="strided"):
        sw.zeros(3, layout=torch.sparse_coo, device_mesh=mesh)
    part = sw.ones(5, 3, device_mesh=sw.DeviceMesh("cpu", [0, 3]), placements=[S0])
    assert part.to_local().sum() == {0: 9, 3: 6}.get(dist.get_rank(), 0)


@on_ranks(4)
def test_they_are_leaves_with_the_gradients_of_one_process():
    with square():
        weight = sw.randn(5, 3, requires_grad=True, placements=[R, S0])
        bias = torch.nn.Parameter(sw.full((5,), 0.5, placements=[S0, S0]))
        x = sw.rand(7, 3, placements=[S0, R])
    plain = [leaf.full_tensor().detach().requires_grad_() for leaf in (weight, bias)]
    torch.nn.functional.linear(x, weight, bias).tanh().sum().backward()
    torch.nn.functional.linear(x.full_tensor(), *plain).tanh().sum().backward()
    for leaf, expected in zip((weight, bias), plain, strict=True):
        assert leaf.grad.placements == leaf.placements
        assert_same(leaf.grad, expected.grad)


@on_ranks(4)
def test_random_ones_are_the_same_on_any_layout():
    mesh = square()
    for make, mean, deviation in [(sw.rand, 0.5, 12**-0.5), (sw.randn, 0.0, 1.0)]:
        results = []
        for placements in ([R, R], [S0, S1], [S1, S1]):
            torch.manual_seed(dist.get_rank())
            results.append(make(101, 99, device_mesh=mesh, placements=placements).full_tensor())
        assert all(torch.equal(result, results[0]) for result in results)
        assert not torch.equal(make(101, 99, device_mesh=mesh).full_tensor(), results[0])
        assert abs(results[0].mean() - mean) < 0.04
        assert abs(results[0].std() - deviation) < 0.04
