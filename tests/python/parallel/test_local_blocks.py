"""In a step of data parallel, blocks run on plain tensors, and nothing else shows it."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients
from ranks import on_ranks


class Block(nn.Module):
    def __init__(self, dropout=0.0, writes=False):
        super().__init__()
        self.layer, self.dropout, self.writes, self.saw = nn.Linear(6, 6), dropout, writes, set()

    def forward(self, rows):
        self.saw.add((isinstance(rows, sw.DTensor), isinstance(self.layer.weight, sw.DTensor)))
        assert isinstance(self.layer.weight, nn.Parameter)
        return F.dropout(self.layer(rows.relu_() if self.writes else rows), self.dropout), rows


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(6, 6)
        self.blocks = nn.ModuleList([Block(**options), Block()])
        self.last = nn.Linear(6, 6)

    def forward(self, rows):
        rows = self.first(rows)
        for block in self.blocks:
            result, same = block(rows)
            assert same is rows
            rows = result * rows
        return self.last(rows)


BATCH = {"rows": torch.arange(24.0).view(4, 6).sin()}
PLAIN, DISTRIBUTED = {(False, False)}, {(True, True)}


def mean_square(output, _):
    return output.square().mean()


def seen_in_step(model):
    for block in model.blocks:
        block.saw.clear()
    sw.forward_backward(model, BATCH, mean_square)
    return [block.saw for block in model.blocks]


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2"])
@on_ranks(2)
def test_gradients_even_where_a_block_writes_to_its_input(parallel, writes):
    reference = Model(writes=writes)
    model = sw.parallelize(copy.deepcopy(reference), BATCH, parallel)
    hooked = []
    model.blocks[1].layer.weight.register_hook(lambda gradient: hooked.append(gradient))
    assert seen_in_step(model)[0] == PLAIN
    mean_square(reference(**BATCH), None).backward()
    assert_same_gradients(model, reference)
    assert [isinstance(tensor, sw.DTensor) for tensor in hooked] == [True]


@on_ranks(2)
def test_random_numbers_and_hooks_keep_a_block_distributed():
    model = sw.parallelize(Model(dropout=0.5), BATCH, "dp=2")
    assert seen_in_step(model) == [DISTRIBUTED, DISTRIBUTED]
    stored = sw.parallelize(Model(dropout=0.5), BATCH, sw.plan_of(model))
    assert seen_in_step(stored) == [DISTRIBUTED, DISTRIBUTED]
    stored = sw.parallelize(Model(), BATCH, sw.plan_of(model))
    stored.blocks[0].layer.register_forward_hook(lambda *_: None)
    assert seen_in_step(stored) == [DISTRIBUTED, PLAIN]


class Scripted(nn.Module):
    """Runs the test's own function as its forward pass."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, rows, other=None):
        return self.function(self, rows, other)


def scripted(in_block, around_block):
    def forward(model, rows, _):
        for block in model.blocks:
            rows = around_block(block, model.first(rows))
        return model.last(rows)

    torch.manual_seed(0)
    blocks = nn.ModuleList(Scripted(in_block, layer=nn.Linear(6, 6)) for _ in range(2))
    return Scripted(forward, first=nn.Linear(6, 6), blocks=blocks, last=nn.Linear(6, 6))


def _returns_a_view_too(block, rows, _):
    return (result := block.layer(rows)), result[:, :4]


def _stores_its_result(block, rows, _):
    block.stored = block.layer(rows)
    return block.stored


def _rebinds_its_weight(block, rows, _):
    block.layer.weight.data = block.layer.weight.data.clamp(-0.1, 0.1)
    return block.layer(rows)


def _write_to_second(block, rows):
    first, second = block(rows)
    second.mul_(3)
    return first * rows


# What a block does, and what its caller does.
ALIASING = {
    "a result and its view": (_returns_a_view_too, _write_to_second),
    "a view of an argument": (
        lambda own, rows, _: (own.layer(rows.tanh()), rows[:, 1:]),
        _write_to_second,
    ),
    "a stored result": (_stores_its_result, lambda block, rows: block(rows).mul_(3) + block.stored),
    "an argument and its view": (
        lambda own, rows, other: own.layer(rows.mul_(2) + other),
        lambda block, rows: block(rows, rows.view(-1, 6)),
    ),
    "an argument in a list": (
        lambda own, rows, other: own.layer(other[0].mul_(2) + rows),
        lambda block, rows: block(rows, [rows]),
    ),
    "a weight's data": (_rebinds_its_weight, lambda block, rows: block(rows)),
}


@pytest.mark.parametrize("parallel", ["dp=2", "tp=2"])
@pytest.mark.parametrize("case", ALIASING)
@on_ranks(2)
def test_tensors_that_share_memory(case, parallel):
    model, reference = (scripted(*ALIASING[case]) for _ in range(2))
    sw.parallelize(model, BATCH, parallel)
    for block in model.blocks if parallel == "tp=2" and "data" not in case else ():
        block.compile(backend="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            sw.forward_backward(model, BATCH, mean_square)
            mean_square(reference(**BATCH), None).backward()
    assert_same_gradients(model, reference)
    assert_same(model.blocks[0].layer.weight, reference.blocks[0].layer.weight)
