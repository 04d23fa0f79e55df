"""What a forward pass or a constructor writes is kept, or all ranks raise."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, may_gather
from ranks import on_ranks
from shardwright._parallel.state import state_of
from training import Block, Network, mean_square


def renormalise(module, x):
    module.table(x.sum(1).gt(0).long() + 2 * x[:, 0].gt(0).long())


def average_in_place(module, x):
    module.mean.lerp_(x.mean(0), 0.5)


def average_through_data(module, x):
    module.mean.data.mul_(0.5).add_(x.mean(0))


def assign_data(module, x):
    module.mean.data = module.mean.data * 0.5 + x.mean(0)


def assign_buffer(module, x):
    module.mean = module.mean * 0.5 + x.mean(0)


def grow_buffer(module, x):
    module.history = x.amax(0) if module.history is None else torch.cat([module.history, x.amax(0)])
    module.last = x.amin(0)


def move_codebook(module, x):
    module.table.weight.data.lerp_(x.mean(0), 0.5)


def count(module, x):
    module.mean += 1


FROM_ROWS = [
    renormalise,
    average_in_place,
    average_through_data,
    assign_data,
    assign_buffer,
    grow_buffer,
    move_codebook,
]


class Keeper(Block):
    write = None

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 4, max_norm=1)
        self.mean, self.last = (
            nn.Buffer(torch.zeros(4)),
            nn.Buffer(torch.zeros(4), persistent=False),
        )
        self.register_buffer("history", None)

    def forward(self, x):
        if self.write:
            with torch.no_grad():
                self.write(self, x)
        return super().forward(x + self.mean) + self.table.weight.mean(0)


def keeping_network(write):
    model = Network()
    model.blocks[0] = Keeper()
    model.blocks[0].write = write
    return model


def assert_same_state(model, reference):
    ours, theirs = ({**one.state_dict(), **dict(one.named_buffers())} for one in (model, reference))
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert_same(ours[name], expected)


def compare_steps(model, reference, rows=(6, 6, 6), **options):
    for row_count in rows:
        x = torch.randn(row_count, 4)
        loss = sw.forward_backward(model, {"x": x}, mean_square, **options)
        expected = mean_square(reference(x))
        expected.backward()
        assert_same(loss, expected.detach())
        assert_same_gradients(model, reference)
        assert_same_state(model, reference)


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2", "pp=2", "pp=2,fsdp=2", "dp=2,tp=2"])
@on_ranks(lambda layout: 2 + 2 * layout.count(","))
def test_one_program_keeps_what_it_writes(layout):
    for index, write in enumerate(FROM_ROWS):
        model, reference = keeping_network(write), keeping_network(write)
        options = {"zero_stage": 1 + index % 3} if "fsdp" in layout else {}
        sw.parallelize(model, {"x": torch.randn(6, 4)}, layout, mixes_samples=True, **options)
        assert state_of(model).info.updates_buffers
        with may_gather(), torch.random.fork_rng():
            compare_steps(model, reference, micro_batch=6)
            x = torch.randn(6, 4)
            assert_same(model(x), reference(x))
        assert_same_state(model, reference)


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "dp=2,pp=2"])
@on_ranks(lambda layout: 2 + 2 * layout.count(","))
def test_replicas_that_would_drift_apart_raise(layout):
    batch = {"x": torch.tensor([1.0, -1.0]).repeat_interleave(12).view(6, 4)}
    for write in FROM_ROWS:
        model = sw.parallelize(keeping_network(None), batch, layout)
        sw.forward_backward(model, batch, mean_square)
        model.blocks[0].write = write
        with pytest.raises(RuntimeError, match="mixes_samples=True"):
            sw.forward_backward(model, batch, mean_square)


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "dp=2,pp=2"])
@on_ranks(lambda layout: 2 + 2 * layout.count(","))
def test_a_counter_is_right_even_on_a_replica_without_rows(layout):
    model, reference = keeping_network(count), keeping_network(count)
    sw.parallelize(model, {"x": torch.randn(6, 4)}, layout)
    compare_steps(model, reference, rows=(6, 1, 6), micro_batch=3)


class WritesBetweenModules(Network):
    def __init__(self):
        super().__init__()
        self.blocks.append(Block())
        self.calls, self.peak = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        x = self.blocks[0](x * self.calls.item())
        self.peak.copy_(x.detach().amax(0))
        return super().forward(x, (1, 2, 3))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zb-v"])
@on_ranks(2)
def test_a_write_between_stage_modules_counts_once(schedule):
    model = WritesBetweenModules()
    sw.parallelize(model, {"x": torch.randn(6, 4)}, "pp=2", schedule=schedule)
    model.calls.zero_()
    compare_steps(model, WritesBetweenModules(), micro_batch=6)


@on_ranks(2)
def test_a_write_to_a_weight_of_two_stages_is_refused():
    model, batch = keeping_network(move_codebook), {"x": torch.randn(6, 4)}
    model.blocks[2] = Keeper()
    model.blocks[2].table = nn.Embedding(6, 4)
    model.blocks[2].table.weight = model.blocks[0].table.weight
    sw.parallelize(model, batch, "pp=2", cuts=["blocks.2"])
    with pytest.raises(RuntimeError, match="other stages that use it"):
        sw.forward_backward(model, batch, mean_square, micro_batch=6)


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_an_array_either_writes_to_the_weight_or_is_read_only(layout):
    model, reference, x = Network(), Network(), torch.randn(4, 4)
    sw.parallelize(model, {"x": x}, layout)
    kept = []
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        array = ours.detach().numpy()
        np.testing.assert_array_equal(array, theirs.detach())
        kept.append(array.flags.writeable)
        for target in (array, theirs.detach().numpy()) if kept[-1] else ():
            target *= 2
    assert all(kept) == (layout == "dp=2")
    compare_steps(model, reference, rows=[4])


@pytest.mark.parametrize("zero_stage", [1, 3])
@on_ranks(2)
def test_a_hidden_write_to_one_ranks_shard_reaches_the_others(zero_stage):
    model, reference = sw.fully_shard(Network(), zero_stage=zero_stage), Network()
    x = torch.randn(4, 4)
    for write in (lambda shard: shard.data.mul_(2), lambda shard: shard.numpy().fill(0.1)):
        model(x)
        for weight in model.parameters() if dist.get_rank() == 1 else ():
            write(weight.detach().to_local())
        reference.load_state_dict(model.state_dict())
        assert_same(model(x), reference(x))


def on_meta(change):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.Linear(16, 64))
        change(model)
    return model


IDS = {"input": torch.zeros(4, 3, dtype=torch.long)}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: nn.init.zeros_(model[1].weight),
        lambda model: model[1].weight.data.mul_(0.1),
        lambda model: model[1].weight.data[0].zero_(),
        lambda model: setattr(model[1].weight, "data", torch.eye(16)),
        lambda model: setattr(model[1], "weight", nn.Parameter(torch.eye(16))),
    ],
)
def test_what_a_constructor_wrote_on_meta_is_not_lost_silently(change):
    with pytest.raises(ValueError, match=r"built on meta.*1\.weight.*reset_parameters"):
        sw.parallelize(on_meta(change), IDS)


def test_a_reset_that_repeats_the_constructors_writes_is_accepted():
    def zero_the_middle(model):
        model.reset_parameters = lambda: model[1].weight.data.zero_()
        model.reset_parameters()
        model.double()

    assert not sw.parallelize(on_meta(zero_the_middle), IDS)[1].weight.any()


@pytest.mark.parametrize(("source", "target", "deviation"), [(0, 2, 1), (2, 0, 48**-0.5)])
def test_a_tied_weight_on_meta_is_initialised_by_the_module_that_made_it(source, target, deviation):
    model = on_meta(lambda model: setattr(model[target], "weight", model[source].weight))
    assert sw.parallelize(model, IDS)[0].weight.std().item() == pytest.approx(deviation, rel=0.1)
