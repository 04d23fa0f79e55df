"""Warm steps follow a program, and stay right when a replica leaves it or fails in it."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import build, make_batch
from ranks import on_ranks
from shardwright import _C
from training import Network, mean_square, settings

USUAL = [0, 1, 2, -1]


class RoutedByRow(Network):
    """Each row lists the blocks that it goes through."""

    def forward(self, x, paths):
        return super().forward(x, [index for index in paths[0].tolist() if index >= 0])


def routed_batch(paths):
    torch.manual_seed(len(paths))
    return {"x": torch.randn(len(paths), 4).double(), "paths": torch.tensor(paths)}


def agreements_of_step(model, reference, batch, micro_batch=1):
    """Also compares the step with one process's, row by row."""
    before = _C.agreement_count()
    loss = sw.forward_backward(model, batch, mean_square, micro_batch)
    count = _C.agreement_count() - before
    rows = [
        {name: value[[row]] if torch.is_tensor(value) else value for name, value in batch.items()}
        for row in range(len(batch["x"]))
    ]
    expected = torch.stack([mean_square(reference(**row)) for row in rows]).mean()
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)
    for each in (model, reference):
        torch.optim.SGD(each.parameters(), 0.1).step()
        each.zero_grad()
    return count


def routed(parallel, **options):
    model, reference, batch = (
        RoutedByRow().double(),
        RoutedByRow().double(),
        routed_batch([USUAL] * 8),
    )
    if parallel == "by hand":
        for module in (*model.blocks, model):
            sw.fully_shard(module)
    else:
        sw.parallelize(model, batch, parallel, mixes_samples=False, **options)
    assert agreements_of_step(model, reference, batch) > 2
    assert agreements_of_step(model, reference, batch) == 2
    return model, reference


@pytest.mark.parametrize(
    ("parallel", "zero_stage"),
    [("fsdp=4", 3), ("fsdp=4", 2), ("fsdp=4", 1), ("dp=2,fsdp=2", 3), ("fsdp=2,tp=2", 3)],
)
@on_ranks(4)
def test_replicas_that_skip_blocks_or_micro_batches_need_not_negotiate(parallel, zero_stage):
    model, reference = routed(parallel, zero_stage=zero_stage)
    skipping = [USUAL, [0, 2, -1, -1], [-1] * 4, [1, 2, -1, -1], [2, -1, -1, -1], USUAL, USUAL]
    for paths in (skipping, skipping[:2]):
        assert agreements_of_step(model, reference, routed_batch(paths)) == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("parallel", "zero_stage"),
    [("fsdp=4", 3), ("fsdp=4", 1), ("dp=2,fsdp=2", 3), ("fsdp=2,tp=2", 3), ("by hand", 3)],
)
@on_ranks(4)
def test_replicas_that_leave_the_program(parallel, zero_stage, seed):
    model, reference = routed(parallel, zero_stage=zero_stage)
    draws, counts = random.Random(seed), []
    for others in (1, 3, 0, 0):
        paths = [USUAL] * 8
        for row in draws.sample(range(8), others):
            paths[row] = draws.choice([[2, 1, 0, 2], [2, 0, 1, 0], [0, 1, 2, 0]])
        counts.append(agreements_of_step(model, reference, routed_batch(paths)))
    # At stage 1 every unit is there anyway, so no order leaves the program.
    assert (counts[0] > 2) == (zero_stage == 3)


@pytest.mark.parametrize("parallel", ["fsdp=4", "pp=2,fsdp=2"])
@on_ranks(4)
def test_a_new_path_for_all_is_learnt(parallel):
    model, reference, batch = (
        Network().double(),
        Network().double(),
        {"x": torch.randn(8, 4).double()},
    )
    sw.parallelize(model, batch, parallel, **({"cuts": ["blocks.1"]} if "pp" in parallel else {}))
    for path in ([0, 2], [0, 2, 1, 2, 1]):
        counts = [agreements_of_step(model, reference, batch | {"path": path}) for _ in range(3)]
        # The first stage's path stays the same.
        assert counts[0] > 2 or dist.get_rank() < 2
        assert counts[2] == 2


@on_ranks(2)
def test_freezing_and_holding_between_steps():
    model, reference = routed("by hand")
    batch = routed_batch([USUAL] * 4)
    for trains in (False, True):
        for each in (model, reference):
            each.blocks[:2].requires_grad_(trains)
        for _ in range(2):
            agreements_of_step(model, reference, batch)
    model.blocks[1].unshard()
    sw.forward_backward(model, batch, mean_square)
    model.blocks[1].reshard()
    mean_square(reference(**batch)).backward()
    assert_same_gradients(model, reference)


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise KeyError("on purpose")


@contextlib.contextmanager
def failing(module, rank, call, in_backward):
    calls = itertools.count()

    def fail(_, __, output):
        if dist.get_rank() != rank or next(calls) != call:
            return None
        if in_backward:
            return FailsInBackward.apply(output)
        raise KeyError("on purpose")

    with module.register_forward_hook(fail), pytest.raises(Exception, match="on purpose"):
        yield


@pytest.mark.parametrize("period", [1, 2])
@pytest.mark.parametrize("parallel", ["dp=4", "fsdp=4", "dp=2,fsdp=2", "pp=2,dp=2", "pp=2,fsdp=2"])
@on_ranks(4)
def test_a_failure_in_a_warm_step_changes_no_gradient(parallel, period):
    model, reference, batch = (
        Network().double(),
        Network().double(),
        {"x": torch.randn(8, 4).double()},
    )
    with settings(grad_accumulation_step=period):
        sw.parallelize(model, batch, parallel)
    for call, in_backward in itertools.product((0, 1), (False, True)):
        for _ in range(period):
            with failing(model.head, 3, call, in_backward):
                sw.forward_backward(model, batch, mean_square, 1)
            # Neither does an evaluation, which is no step of the period.
            with torch.no_grad():
                sw.forward_backward(model, batch, mean_square, 1)
            sw.forward_backward(model, batch, mean_square, 1)
            mean_square(reference(**batch)).backward()
        assert_same_gradients(model, reference)


@on_ranks(2)
def test_an_optimizer_in_the_backward_pass_of_a_pipeline():
    model, reference, batch = (
        Network().double(),
        Network().double(),
        {"x": torch.randn(4, 4).double()},
    )
    sw.parallelize(model, batch, "pp=2")

    def update(parameter):
        parameter.data -= parameter.grad
        parameter.grad = None

    for parameter in (*model.parameters(), *reference.parameters()):
        parameter.register_post_accumulate_grad_hook(update)
    sw.forward_backward(model, batch, mean_square)
    mean_square(reference(**batch)).backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs)


@on_ranks(2)
def test_a_step_cannot_run_inside_another():
    model = sw.parallelize(build("llama"), make_batch(), "dp=2")
    inner = sw.parallelize(nn.Linear(4, 2), {"input": torch.ones(2, 4)}, "dp=2")

    def loss_fn(output, batch):
        return sw.forward_backward(inner, {"input": torch.ones(2, 4)}, mean_square)

    with pytest.raises(RuntimeError, match="inside another forward_backward"):
        sw.forward_backward(model, make_batch(), loss_fn)
