"""Training a parallel model beside a plain one."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import make_batch
from shardwright import _C


@contextlib.contextmanager
def settings(**values):
    sw.set_auto_parallel_context(**values)
    try:
        yield
    finally:
        sw.reset_auto_parallel_context()


@contextlib.contextmanager
def overlapping_from(size):
    usual = _C.least_overlapped_bytes()
    _C.set_least_overlapped_bytes(size)
    try:
        yield
    finally:
        _C.set_least_overlapped_bytes(usual)


def own_rows(batch):
    return {
        name: value.chunk(dist.get_world_size())[dist.get_rank()] for name, value in batch.items()
    }


def check_step(model, reference, batch, micro_batch=None, rows_together=None, **tolerance):
    """`rows_together` is the reference's micro-batch, where that changes the result."""
    for network in (model, reference):
        network.zero_grad()
    loss = sw.forward_backward(model, batch, micro_batch=micro_batch)
    rows, expected = len(batch["labels"]), 0
    live = (batch["labels"][:, 1:] != -100).sum(1)
    for first in range(0, rows, rows_together or rows):
        own = slice(first, first + (rows_together or rows))
        part = {
            name: value[own] if torch.is_tensor(value) else value for name, value in batch.items()
        }
        if live[own].sum():
            expected = expected + reference(**part).loss * live[own].sum() / live.sum()
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference, **tolerance)


def train_side_by_side(model, reference, steps=5, rows=5, micro_batch=1):
    """Clipped AdamW steps with accumulation and unequal token counts, at changing lengths."""
    models = (model, reference)
    # A larger epsilon keeps Adam from magnifying the rounding in gradients that should be zero.
    optimizers = [torch.optim.AdamW(network.parameters(), 1e-2, eps=1e-4) for network in models]
    schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5) for optimizer in optimizers]
    for step in range(steps):
        batch = make_batch(rows, 8 + step, seed=step)
        loss = sw.forward_backward(model, batch, micro_batch=micro_batch)
        expected = reference(**batch).loss
        expected.backward()
        assert_same(loss, expected.detach())
        assert_same_gradients(model, reference)
        norms = [nn.utils.clip_grad_norm_(network.parameters(), 0.5) for network in models]
        assert_same(*norms, rtol=1e-4, atol=0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            schedule.step()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs, rtol=0, atol=1e-4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 7), nn.Linear(7, 4)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.scale * self.down(self.up(x).tanh())


class Network(nn.Module):
    """`path` says which blocks run, and how often."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(4, 2)

    def forward(self, x, path=(0, 1, 2)):
        for index in path:
            x = self.blocks[index](x)
        return self.head(x)


def mean_square(output, batch=None):
    return output.square().mean()
