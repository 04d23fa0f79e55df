"""A step's random numbers are the same under every layout and for every micro-batch."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from checks import S0, assert_same, line
from ranks import on_ranks
from shardwright._parallel.randomness import loss_randomness
from shardwright._tensor.tensor import whole

ROWS, LENGTH, WIDTH = 6, 4, 8


def by_row(x):
    path = (torch.rand(len(x), 1, 1) < 0.7) * x.new_empty(len(x), 1, 1).bernoulli_(0.8)
    noise = torch.randn_like(torch.ones(x.shape)) + torch.randint(3, (len(x), LENGTH, 1))
    return F.dropout(x, 0.2) * path + noise


def shared(x):
    scale = random.random() + np.random.rand()
    return x * scale if torch.rand(()) < 0.5 else x.sin() * torch.randn(()) * scale


def across_rows(x):
    order = torch.multinomial(torch.ones(WIDTH), WIDTH)[torch.randperm(WIDTH)]
    noise = torch.randn(WIDTH) + torch.from_numpy(np.random.rand(len(x), 1, 1)).float()
    return F.dropout(x.transpose(0, 1), 0.2).transpose(0, 1)[..., order] * noise


def seeded_by_itself(x):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return x * torch.rand(())


class Block(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.draw = draw

    def forward(self, x):
        return x + self.draw(self.down(self.up(x).tanh()))


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 9)
        self.blocks, self.draw = nn.ModuleList(Block(draw) for _ in range(3)), draw

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = x + self.draw(block(x)) / 4
        return {"loss": F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())}


IDS = torch.randint(9, (2, ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS[0], "labels": IDS[1]}


def results_of(model, seed=3, **options):
    # Only the first rank's seed of torch counts.
    torch.manual_seed(seed + 10 * dist.get_rank())
    random.seed(dist.get_rank())
    np.random.seed(dist.get_rank())
    model.zero_grad()
    loss = sw.forward_backward(model, BATCH, **options)
    assert random.random() == random.Random(dist.get_rank()).random()
    return [whole(loss), *(whole(parameter.grad).clone() for parameter in model.parameters())]


def assert_alike(results, expected):
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("draw", [by_row, shared])
@on_ranks(2)
def test_no_layout_and_no_micro_batch_changes_a_draw(draw):
    first = sw.parallelize(Model(draw), BATCH, "tp=2")
    assert sw.plan_of(first).mixes_samples is None
    expected = results_of(first)
    assert results_of(first, seed=4)[0] != expected[0]
    for parallel, recompute in [("dp=2", "full"), ("fsdp=2", "none"), ("pp=2", "full")]:
        model = sw.parallelize(Model(draw), BATCH, parallel, recompute=recompute)
        for micro_batch in (1, 2, None):
            assert_alike(results_of(model, micro_batch=micro_batch), expected)
    assert_alike(results_of(sw.fully_shard(Model(draw)), micro_batch=2), expected)


@on_ranks(2)
def test_other_draws_are_made_for_the_whole_batch():
    results = []
    for parallel in ("tp=2", "dp=2", "pp=2"):
        model = sw.parallelize(Model(across_rows), BATCH, parallel, mixes_samples=True)
        results.append(results_of(model, micro_batch=ROWS))
        assert_alike(results[-1], results[0])


@on_ranks(2)
def test_a_model_that_seeds_itself_gets_pytorchs_numbers():
    model = sw.parallelize(Model(seeded_by_itself), BATCH, "dp=2")
    assert_same(results_of(model)[0], Model(seeded_by_itself)(**BATCH)["loss"].detach())


@on_ranks(2)
def test_a_compiled_block_draws_as_an_eager_one():
    torch.compiler.reset()
    model = sw.parallelize(Model(by_row), BATCH, "dp=2")
    expected = results_of(model)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    assert_alike(results_of(model), expected)


@on_ranks(2)
def test_a_loss_draws_by_its_seed_alone():
    def draws(tensor, seed):
        with loss_randomness(torch.device("cpu"), seed):
            tensors = F.dropout(tensor), torch.randn_like(tensor), torch.rand(3)
            return [*map(whole, tensors), random.random(), np.random.randn()]

    def outer_draws():
        return torch.rand(()).item(), random.random(), np.random.randn()

    plain, outer = torch.ones(5, 4), []
    split = sw.distribute_tensor(plain, line(), [S0])
    for runs_loss in (False, True):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(dist.get_rank())
        outer_draws()
        if runs_loss:
            torch.testing.assert_close(draws(split, 7), draws(plain, 7), rtol=0, atol=0)
            assert not draws(plain, 8)[1].equal(draws(plain, 7)[1])
        outer.append(outer_draws())
    assert outer[0] == outer[1]
