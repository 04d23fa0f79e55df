"""Random numbers depend on the seed and on an element's position, and on nothing else."""

import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from checks import S0, S1, R, assert_same, kinds, line, may_gather, square
from layouts import random_layout
from ranks import on_ranks

# How to draw from a tensor of ones, and the mean and the deviation to expect.
DRAWS = {
    "normal": (lambda x: x.normal_(2, 3), 2, 3),
    "randn_like": (torch.randn_like, 0, 1),
    "normal of tensors": (lambda x: torch.normal(x * 2, x * 3), 2, 3),
    "uniform": (lambda x: x.uniform_(-1, 2), 0.5, math.sqrt(0.75)),
    "rand_like": (torch.rand_like, 0.5, math.sqrt(1 / 12)),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.5),
    "bernoulli": (lambda x: torch.bernoulli(x / 5), 0.2, 0.4),
    "exponential": (lambda x: x.exponential_(2), 0.5, 0.5),
    "cauchy": (lambda x: x.cauchy_(1, 2).sub_(1).abs_().lt_(2), 0.5, 0.5),
    "log_normal": (lambda x: x.log_normal_(1, 2).log_(), 1, 2),
    "geometric": (lambda x: x.geometric_(0.5), 2, math.sqrt(2)),
    "integers": (lambda x: torch.randint_like(x, 3, 6), 4, math.sqrt(2 / 3)),
    "wide integers": (lambda x: x.long().random_() / 2.0**63, 0.5, math.sqrt(1 / 12)),
    "kaiming": (nn.init.kaiming_uniform_, 0, 0.2),
    "truncated": (lambda x: nn.init.trunc_normal_(x, a=-1, b=1), 0, 0.5396),
}


def alone():
    return sw.DeviceMesh("cpu", [dist.get_rank()])


def seed_first_rank(mesh):
    sw.manual_seed(7 if dist.get_rank() == mesh.mesh.min() else 8)


@pytest.mark.parametrize("name", DRAWS)
@on_ranks(4)
def test_a_distribution_gives_the_same_bits_on_every_layout(name):
    draw, mean, deviation = DRAWS[name]
    generator, shape = random.Random(name), (80, 50)

    def sample(mesh, layout):
        ones = sw.distribute_tensor(torch.ones(shape), mesh, layout)
        seed_first_rank(mesh)
        with sw.record_collectives() as records:
            result = draw(ones)
        assert all(record.bytes <= 8 for record in records)
        return result.full_tensor()

    expected = sample(alone(), [R])
    assert expected.mean().item() == pytest.approx(mean, abs=0.06 * deviation)
    assert expected.std().item() == pytest.approx(deviation, rel=0.08)
    for mesh in [line(), square(), square()["dp"]] * 3:
        assert torch.equal(sample(mesh, random_layout(generator, mesh, shape, ())), expected)


@on_ranks(4)
def test_attention_dropout_under_recomputation():
    inputs = [torch.randn(2, heads, 6, 8) for heads in (4, 2, 2)]

    def block(*tensors):
        attended = F.scaled_dot_product_attention(*tensors, dropout_p=0.3, enable_gqa=True)
        return F.dropout(attended, 0.5)

    def run(mesh, placements, function):
        leaves = [
            sw.distribute_tensor(tensor, mesh, placements).requires_grad_() for tensor in inputs
        ]
        seed_first_rank(mesh)
        result = function(*leaves)
        result.square().sum().backward()
        return [tensor.full_tensor() for tensor in (result, *(leaf.grad for leaf in leaves))]

    expected = run(alone(), [R], block)
    for placements in ([S0, S1], [R, S1], [sw.Shard(2), R]):
        for reentrant in (False, True):
            actual = run(
                square(),
                placements,
                lambda *tensors, r=reentrant: checkpoint(block, *tensors, use_reentrant=r),
            )
            assert torch.equal(actual[0] == 0, expected[0] == 0)
            torch.testing.assert_close(actual, expected)


@on_ranks(2)
def test_an_operator_without_a_rule_draws_the_same_on_every_rank():
    def sample(mesh):
        weights = sw.distribute_tensor(torch.ones(6, 50), mesh, [S0])
        seed_first_rank(mesh)
        with may_gather():
            return weights.multinomial(2).to_local()

    assert_same(sample(line()), sample(alone()))


@on_ranks(2)
def test_no_rank_generates_the_whole_tensor():
    # Rank 0 holds a thousand of 2**40 elements. Rank 1 only pretends to hold the rest.
    huge = torch.empty(2**40, device="meta")
    for layout in (
        [sw.RaggedShard((0,), (1, 2**30))],
        sw.Layout(sw.Factor(axes=0, sizes=(1024, 2**40 - 1024))),
    ):
        shard = sw.distribute_tensor(huge, line(), layout, src_data_rank=None).to_local()
        if dist.get_rank() == 0:
            shard = torch.empty(shard.shape)
        tensor = sw.DTensor.from_local(shard, line(), layout, shape=huge.shape)
        with sw.record_collectives() as records:
            tensor.normal_()
        assert kinds(records) == ["broadcast"]
        assert shard.is_meta or shard.std().item() == pytest.approx(1, abs=0.1)


@on_ranks(2)
def test_the_random_kernel_of_accelerators_gives_the_cpus_bits():
    generator, key = random.Random(0), 2**64 - 12345
    for _ in range(20):
        layout = random_layout(generator, line(), (3, 4, 6), ())
        like = sw.distribute_tensor(torch.empty(3, 4, 6), line(), layout)
        assert torch.equal(
            sw._C.counter_uniform(key, like, True), sw._C.counter_uniform(key, like, False)
        )
