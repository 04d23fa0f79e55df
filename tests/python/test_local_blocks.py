"""In a step of data parallel, blocks run on plain tensors, and nothing else shows it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from checks import assert_same_gradients
from ranks import on_ranks


class Block(nn.Module):
    def __init__(self, dropout=0.0, writes=False):
        super().__init__()
        self.layer, self.dropout, self.writes, self.saw = nn.Linear(6, 6), dropout, writes, set()

    def forward(self, rows):
        self.saw.add((isinstance(rows, sw.DTensor), isinstance(self.layer.weight, sw.DTensor)))
        assert isinstance(self.layer.weight, nn.Parameter) or not torch.is_grad_enabled()
        return F.dropout(self.layer(rows.relu_() if self.writes else rows), self.dropout), rows


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(6, 6)
        self.blocks = nn.ModuleList([Block(**options), Block()])

    def forward(self, rows):
        rows = self.first(rows)
        for block in self.blocks:
            result, same = block(rows)
            assert same is rows
            rows = result * rows
        return rows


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
    assert seen_in_step(model) == [PLAIN, PLAIN]
    mean_square(reference(**BATCH), None).backward()
    assert_same_gradients(model, reference)
    assert [isinstance(one, sw.DTensor) for one in hooked] == [True]


@on_ranks(2)
def test_random_numbers_and_hooks_keep_a_block_distributed():
    model = sw.parallelize(Model(dropout=0.5), BATCH, "dp=2")
    assert seen_in_step(model) == [DISTRIBUTED, PLAIN]
    stored = sw.parallelize(Model(dropout=0.5), BATCH, sw.plan_of(model))
    assert seen_in_step(stored) == [DISTRIBUTED, PLAIN]
    model.blocks[1].layer.register_forward_hook(lambda *_: None)
    assert seen_in_step(model) == [DISTRIBUTED, DISTRIBUTED]
