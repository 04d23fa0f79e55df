"""Models whose forward pass takes gradients, or asks whether there are any."""

import copy

import pytest
import torch
from torch import nn

import shardwright as sw
from checks import may_gather
from ranks import on_ranks
from regression import check_step, mlp, prepare, regression_batch


class Forces(nn.Module):
    """The slope of an energy that it computes."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, input):
        energy = positions = input.clone().requires_grad_()
        for layer in self.layers:
            energy = 3 * layer(energy)
        return torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


@pytest.mark.parametrize("parallel", ["dp=4", "fsdp=4", "dp=2,tp=2", "fsdp=2,tp=2", "auto"])
@on_ranks(4)
def test_a_forward_pass_that_takes_gradients(parallel):
    in_blocks = nn.Sequential(Forces(mlp()), Forces(mlp()))
    for reference in (Forces(mlp(), mlp()), in_blocks):
        model = prepare(reference, parallel)
        for _ in range(2):
            check_step(model, reference, regression_batch(rows=7), micro_batch=1)


class HiddenSlope(Forces):
    def forward(self, input):
        hidden = self.layers[0](input)
        return torch.autograd.grad(self.layers[1](hidden).sum(), hidden, create_graph=True)[0]


class Transformed(Forces):
    def forward(self, input):
        return torch.func.grad(lambda x: self.layers[1](self.layers[0](x)).sum())(input) + input


class BranchesOnWeights(Forces):
    def forward(self, input):
        return super().forward(input if self.layers[0](input).isfinite().all() else -input)


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2"])
@pytest.mark.parametrize("kind", ["hidden", "transformed", "branching"])
@on_ranks(2)
def test_other_ways_of_taking_them(kind, parallel):
    kinds = {"hidden": HiddenSlope, "transformed": Transformed, "branching": BranchesOnWeights}
    reference = kinds[kind](mlp(), mlp())
    model = prepare(reference, parallel)
    for _ in range(2):
        with may_gather():
            check_step(model, reference, regression_batch(), micro_batch=2)


class MixesInTraining(nn.Linear):
    def forward(self, input):
        output = super().forward(input).tanh()
        return output - output.mean(0) if self.is_learning(output) else output


@on_ranks(2)
def test_mixing_that_only_happens_with_gradients_is_seen():
    for is_learning in (lambda _: torch.is_grad_enabled(), lambda output: output.requires_grad):
        reference = nn.Sequential(MixesInTraining(4, 4), mlp())
        reference[0].is_learning = is_learning
        with torch.no_grad():
            model = sw.parallelize(copy.deepcopy(reference), regression_batch(), "dp=2")
        assert sw.plan_of(model).mixes_samples
        with may_gather():
            check_step(model, reference, regression_batch())
