"""Warm steps follow a program, and stay right when a replica leaves it or fails in it."""

import contextlib
import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import build, make_batch
from ranks import on_ranks
from shardwright import _C
from shardwright._parallel.state import state_of
from training import Network, mean_square, settings

USUAL = [0, 1, 2, -1]


class RoutedByRow(Network):
    """Each row lists the blocks that it goes through."""

    def forward(self, x, paths):
        return super().forward(x, [index for index in paths[0].tolist() if index >= 0])


def routed_batch(paths):
    torch.manual_seed(len(paths))
    return {"x": torch.randn(len(paths), 4).double(), "paths": torch.tensor(paths)}


def agreements_of_step(model, reference, batch, micro_batch=1, loss_fn=mean_square, update=True):
    """Also compares the step with one process's, row by row."""
    before = _C.agreement_count()
    loss = sw.forward_backward(model, batch, loss_fn, micro_batch)
    count = _C.agreement_count() - before
    rows = [
        {name: value[[row]] if torch.is_tensor(value) else value for name, value in batch.items()}
        for row in range(len(batch["x"]))
    ]
    expected = torch.stack([mean_square(reference(**row)) for row in rows]).mean()
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)
    for network in (model, reference):
        if update:
            torch.optim.SGD(network.parameters(), 0.1).step()
        network.zero_grad()
    return count


def routed(parallel, **options):
    """Returns a warm model, whose capture is taken to have missed that it branches on the data."""
    model, reference = RoutedByRow().double(), RoutedByRow().double()
    batch = routed_batch([USUAL] * 8)
    sw.parallelize(model, batch, parallel, mixes_samples=False, **options)
    state_of(model).info = replace(state_of(model).info, path_depends_on_data=False)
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
    [("fsdp=4", 3), ("fsdp=4", 1), ("dp=2,fsdp=2", 3), ("fsdp=2,tp=2", 3)],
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
def test_freezing_between_steps():
    model, reference = routed("fsdp=2")
    for trains in (False, True):
        for network in (model, reference):
            network.blocks[:2].requires_grad_(trains)
        for _ in range(2):
            agreements_of_step(model, reference, routed_batch([USUAL] * 4))


@pytest.mark.parametrize("zero_stage", [1, 2])
@on_ranks(2)
def test_one_ranks_write_reaches_a_unit_that_the_program_leaves_out(zero_stage):
    model, reference = routed("fsdp=2", zero_stage=zero_stage)
    # The optimizer then leaves the last block alone, after one more gather of it.
    agreements_of_step(model, reference, routed_batch([USUAL] * 2), update=False)
    agreements_of_step(model, reference, routed_batch([[0, 1]] * 2))
    with torch.no_grad():
        if dist.get_rank() == 0:
            model.blocks[2].up.weight.to_local().mul_(2)
        reference.blocks[2].up.weight.copy_(model.blocks[2].up.weight.full_tensor())
    agreements_of_step(model, reference, routed_batch([USUAL] * 2))


@pytest.mark.parametrize("by_hand", [False, True])
@on_ranks(2)
def test_paths_that_depend_on_the_data_beside_a_collective_of_the_users(by_hand):
    model, reference = RoutedByRow().double(), RoutedByRow().double()
    if by_hand:
        for module in (*model.blocks, model):
            sw.fully_shard(module)
    else:
        sw.parallelize(model, routed_batch([USUAL] * 2), "fsdp=2", mixes_samples=False)

    def with_metric(output, batch):
        dist.all_reduce(output.detach().sum())
        return mean_square(output)

    for paths in ([[0, 1]] * 2, [[0, 1]] * 2, [[0, 1], [0, 2]]):
        agreements_of_step(model, reference, routed_batch(paths), loss_fn=with_metric)


class RoutedBySize(Network):
    def forward(self, x):
        again = 0 * self.blocks[0](self.blocks[1](x)) if len(x) == 1 else 0
        return super().forward(x + again)


@pytest.mark.parametrize("schedule", ["1f1b", ["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"]])
@on_ranks(4)
def test_a_pipelines_replicas_with_other_shapes_take_other_paths(schedule):
    model, reference = RoutedBySize().double(), RoutedBySize().double()
    schedule = schedule if isinstance(schedule, str) else sw.PipelineSchedule(schedule)
    example = {"x": torch.randn(8, 4).double()}
    sw.parallelize(model, example, "pp=2,fsdp=2", cuts=["blocks.2"], schedule=schedule)
    for rows in (8, 8, 7, 3):
        agreements_of_step(model, reference, {"x": torch.randn(rows, 4).double()}, 2)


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
