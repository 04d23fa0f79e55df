"""What gets past a sharded module's call: writes to its weights, and graphs of earlier calls."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import build, make_batch
from ranks import on_ranks
from training import Network, mean_square

WRITES = {
    "in place": lambda weight: weight.data.clamp_(-0.1, 0.1),
    "to a view": lambda weight: weight.data.view(-1)[:3].zero_(),
    "to a detached alias": lambda weight: weight.detach().data.mul_(2),
    "to a view's data": lambda weight: weight.t().data.mul_(2),
    "to a detached view's data": lambda weight: weight[1:].detach().data.mul_(2),
    "assigned": lambda weight: setattr(weight, "data", weight.data * 2),
    "assigned its own memory": lambda weight: setattr(
        weight, "data", weight.data[:1].expand(weight.shape)
    ),
}
READS = [
    lambda weight: weight.t().data.sum() + weight.detach().numpy().sum(),
    lambda weight: weight.data.abs().max(),
    lambda weight: setattr(weight, "data", weight.data.float()),
]
WAYS = ["fully_shard", "fsdp=4", "fsdp=2,tp=2", "fsdp=2,pp=2"]


class Touches(nn.Linear):
    touch = None

    def forward(self, x):
        if self.touch:
            self.touch(self.weight)
        return super().forward(x)


def touching_network():
    model = Network()
    model.blocks[1].up = Touches(4, 7)
    return model


def shard_in_way(way, model, blocks, batch):
    if way != "fully_shard":
        return sw.parallelize(model, batch, way)
    for module in [*blocks, model]:
        sw.fully_shard(module)
    return model


@pytest.mark.parametrize("way", WAYS)
@on_ranks(4)
def test_a_write_through_data_is_refused_and_changes_nothing(way):
    model, reference, batch = touching_network(), touching_network(), {"x": torch.randn(8, 4)}
    shard_in_way(way, model, model.blocks, batch)
    mean_square(reference(**batch)).backward()
    for write in WRITES.values():
        model.blocks[1].up.touch = write
        with pytest.raises(RuntimeError, match=r"written to its parameter|another (rank|stage)"):
            sw.forward_backward(model, batch, mean_square)
        for read in READS:
            model.blocks[1].up.touch = read
            model.zero_grad()
            sw.forward_backward(model, batch, mean_square)
            assert_same_gradients(model, reference)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_write_through_numpy_is_refused_in_a_call_and_kept_while_unsharded(stage):
    def write(weight):
        weight.detach().numpy()[0] = 0.25

    model, reference = sw.fully_shard(touching_network(), zero_stage=stage), touching_network()
    model.unshard()
    for network in (model, reference):
        write(network.head.weight)
    model.reshard()
    assert_same(model(torch.ones(1, 4)), reference(torch.ones(1, 4)))
    model.blocks[1].up.touch = write
    with pytest.raises(RuntimeError, match="written to its parameter"):
        model(torch.ones(1, 4))


@pytest.mark.parametrize("way", ["dp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_without_sharding_a_write_through_data_is_kept(way):
    for write in WRITES.values():
        model, reference, batch = touching_network(), touching_network(), {"x": torch.randn(8, 4)}
        sw.parallelize(model, batch, way)
        for network in (model, reference):
            network.blocks[1].up.touch = write
        for _ in range(2):
            sw.forward_backward(model, batch, mean_square, micro_batch=8)
            mean_square(reference(**batch)).backward()
            assert_same(model.blocks[1].up.weight, reference.blocks[1].up.weight)
            assert_same_gradients(model, reference)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_a_write_through_data_is_kept_while_unsharded(stage):
    for write in WRITES.values():
        model, reference = sw.fully_shard(Network(), zero_stage=stage), Network()
        model.unshard()
        for network in (model, reference):
            write(network.head.weight)
        model.reshard()
        assert_same(model.head.weight, reference.head.weight)
        assert_same(model(torch.ones(1, 4)), reference(torch.ones(1, 4)))


def exchange_weights(model, x):
    first, other = model.blocks[0].up.weight, model.blocks[1].up.weight
    first.data, other.data = other.data, first.data


def evaluate_with_other_weights(model, x):
    kept = [weight.data for weight in model.parameters()]
    for weight in model.parameters():
        weight.data = torch.full_like(weight, 0.25)
    output = model(x).detach()
    for weight, values in zip(model.parameters(), kept, strict=True):
        weight.data = values
    return output


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_data_that_was_taken_before_an_assignment_keeps_its_values(stage):
    model, reference, x = sw.fully_shard(Network(), zero_stage=stage), Network(), torch.randn(3, 4)
    optimizers = {
        network: torch.optim.SGD(network.parameters(), 0.5) for network in (model, reference)
    }
    for change in (exchange_weights, evaluate_with_other_weights):
        model.unshard()
        outputs = [change(network, x) for network in (model, reference)]
        model.reshard()
        torch.testing.assert_close(*outputs)
        for _ in range(2):
            for network, optimizer in optimizers.items():
                optimizer.zero_grad()
                mean_square(network(x)).backward()
                optimizer.step()
            assert_same_gradients(model, reference)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("next_call", ["reshard", "forward", "step"])
@on_ranks(2)
def test_a_write_to_an_outdated_copy_does_not_undo_a_step(stage, next_call):
    model, reference, x = sw.fully_shard(Network(), zero_stage=stage), Network(), torch.randn(4, 4)
    optimizers = {
        network: torch.optim.SGD(network.parameters(), 0.5) for network in (model, reference)
    }
    model.unshard()
    for network, optimizer in optimizers.items():
        mean_square(network(x)).backward()
        optimizer.step()
    model.head.weight.data.clamp_(-9, 9)
    calls = {
        "reshard": model.reshard,
        "forward": lambda: model(x),
        "step": lambda: sw.forward_backward(model, {"x": x}, mean_square),
    }
    with pytest.raises(RuntimeError, match="cannot be combined"):
        calls[next_call]()
    model.reshard()
    assert_same(model(x), reference(x))


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_ranks_that_write_different_values_end_with_one_model(stage):
    model, reference, x = sw.fully_shard(Network(), zero_stage=stage), Network(), torch.randn(3, 4)
    model.unshard()
    model.head.weight.data.add_(dist.get_rank())
    model.reshard()
    reference.head.weight.data = model.head.weight.full_tensor()
    assert_same(model(x), reference(x))


@on_ranks(2)
def test_a_write_in_bf16_rounds_no_other_element():
    model = sw.fully_shard(Network(), mp_policy=sw.MixedPrecisionPolicy(torch.bfloat16))
    reference = Network()
    model.unshard()
    for network in (model, reference):
        network.head.weight.data[0, 0] = 0.5
    model.reshard()
    assert torch.equal(model.head.weight.full_tensor(), reference.head.weight)


@on_ranks(2)
def test_a_write_in_the_backward_pass_is_refused_by_the_next_call():
    model, x = sw.fully_shard(Network()), torch.randn(3, 4)

    def halve_later(module, inputs, _):
        weight = module.weight
        inputs[0].register_hook(lambda gradient: (weight.data.mul_(0.5), gradient)[1])

    with model.head.register_forward_hook(halve_later):
        mean_square(model(x)).backward()
    with pytest.raises(RuntimeError, match="written to its parameter"):
        model(x)


@on_ranks(2)
def test_another_dtype_is_refused_while_unsharded():
    model, reference, x = sw.fully_shard(Network()), Network(), torch.randn(3, 4)
    model.unshard()
    model.double()
    with pytest.raises(RuntimeError, match="cannot change its dtype"):
        model.reshard()
    for network in (model, reference):
        mean_square(network(x)).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("way", ["fully_shard", "fsdp=2"])
@on_ranks(2)
def test_backward_through_the_caches_of_earlier_calls(way):
    model, reference, batch = build("llama"), build("llama"), make_batch(2, 8)
    shard_in_way(way, model, model.model.layers, batch)
    for network in (model, reference):
        cache = None
        for piece in batch["input_ids"].split(3, 1):
            output = network(input_ids=piece, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
        mean_square(output.logits).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("way", ["fully_shard", "fsdp=2"])
@on_ranks(2)
def test_a_backward_pass_towards_some_parameters(way):
    model, reference, x = Network(), Network(), torch.randn(4, 4)
    shard_in_way(way, model, model.blocks, {"x": x})
    for network in (model, reference):
        chosen = [network.blocks[1].up.weight, network.head.bias]
        mean_square(network(x)).backward(inputs=chosen)
    assert_same_gradients(model, reference)
    with pytest.raises(RuntimeError, match=r"backward\(inputs"):
        torch.autograd.grad(model(x).sum(), model.head.weight, allow_unused=True)


class Stores(nn.Linear):
    def forward(self, x):
        self.penalty, self.row = super().forward(x).square().mean(), self.weight[0]
        return super().forward(x)


def storing_network():
    reference = nn.Sequential(nn.Linear(4, 4), Stores(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model = copy.deepcopy(reference)
    return shard_in_way("fully_shard", model, model, None), reference


@on_ranks(2)
def test_backward_through_what_an_earlier_call_has_stored():
    (model, reference), x = storing_network(), torch.randn(3, 4)
    for network in (model, reference):
        network(x)
        (network[1].penalty * network(x + 1).sum()).backward()
    assert_same_gradients(model, reference)


@pytest.mark.skipif(
    not hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"),
    reason="this torch cannot give an emptied storage a message",
)
@on_ranks(2)
def test_reading_a_weight_that_is_not_gathered_says_so():
    (model, reference), x = storing_network(), torch.randn(3, 4)
    model(x)
    for read in (model[1].penalty.backward, lambda: model[1].row * 2):
        with pytest.raises(RuntimeError, match="while it is not gathered"):
            read()
    for network in (model, reference):
        network.zero_grad()
        mean_square(network(x)).backward()
    assert_same_gradients(model, reference)
