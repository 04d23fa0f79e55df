"""load_state_dict(assign=True) on distributed models."""

import copy

import pytest
import torch
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, line, square
from models import build, make_batch
from ranks import on_ranks
from training import Network, check_step, mean_square, train_side_by_side


def changed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2,tp=2", "pp=2,fsdp=2"])
@on_ranks(lambda parallel: 2 * parallel.count("="))
def test_a_parallelized_model_trains_on(parallel):
    model, reference = sw.parallelize(build("gpt2"), make_batch(), parallel), build("gpt2")
    check_step(model, reference, make_batch())
    model.zero_grad(), reference.zero_grad()
    before = list(model.parameters())
    model.load_state_dict(copy.deepcopy(changed(reference).state_dict()), assign=True)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    train_side_by_side(model, reference, steps=2)


class Normalised(Network):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        return super().forward(x - self.shift)


@pytest.mark.parametrize("source", ["whole", "shards", "rows"])
@on_ranks(4)
def test_a_model_on_meta_is_sharded_and_then_assigned(source):
    mesh, reference = square(), Normalised(1)
    with torch.device("meta"):
        model = Normalised()
    plan = {"up": sw.ColwiseParallel(), "down": sw.RowwiseParallel(use_local_output=True)}
    sw.parallelize_module(model.blocks[0], mesh["tp"], plan)
    for module in (*model.blocks, model):
        sw.fully_shard(module, mesh=mesh["dp"])
    state = copy.deepcopy(reference.state_dict())
    for name, own in model.named_parameters():
        if source == "shards":
            state[name] = sw.distribute_tensor(state[name], own.device_mesh, own.placements)
        elif source == "rows" and own.dim():
            state[name] = sw.distribute_tensor(state[name], line(), [sw.Shard(0)])
    for name, value in state.items():
        model.load_state_dict({name: value}, strict=False, assign=True)
    x = torch.randn(3, 4)
    for network in (model, reference):
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for _ in range(2):
            optimizer.step()
            mean_square(network(x)).backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_model_on_meta_is_assigned_and_then_parallelized():
    reference, batch = Normalised(1), {"x": torch.randn(4, 4)}
    with torch.device("meta"):
        model = Normalised()
    model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=True)
    sw.forward_backward(sw.parallelize(model, batch, "fsdp=2"), batch, mean_square)
    mean_square(reference(**batch)).backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_parts_copies_and_mistakes():
    policy = sw.MixedPrecisionPolicy(torch.bfloat16)
    model, reference = copy.deepcopy(sw.fully_shard(Network(), mp_policy=policy)), Network(1)
    model.unshard()
    model.load_state_dict(reference.state_dict(), assign=True)
    assert_same(model.head.weight, reference.head.weight, rtol=0, atol=0)
    model.head.load_state_dict((head := nn.Linear(4, 2)).state_dict(), assign=True)
    for other, text in [(nn.Linear(4, 2).half(), "without assign"), (nn.Linear(4, 3), "size")]:
        with pytest.raises(RuntimeError, match=text):
            model.head.load_state_dict(other.state_dict(), assign=True)
    assert_same(model.head.weight, head.weight, rtol=0, atol=0)
    mean_square(model(torch.randn(2, 4))).backward()


@on_ranks(2)
def test_a_hand_written_plan_takes_the_tensors_that_it_is_assigned():
    plan = {"up": sw.ColwiseParallel(), "down": sw.RowwiseParallel(use_local_output=True)}
    source, reference, x = Network(1).double(), Network(1).double(), torch.randn(3, 4).double()
    with torch.device("meta"):
        model = Network()
    for network in (model, source):
        sw.parallelize_module(network.blocks[0], line(), plan)
    model.load_state_dict(source.state_dict(), assign=True)
    assert model.blocks[0].up.weight.placements == (sw.Shard(0),)
    for network in (model, reference):
        mean_square(network(x)).backward()
    assert_same_gradients(model, reference)
