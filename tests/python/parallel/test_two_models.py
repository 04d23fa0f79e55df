"""A second model beside the one that trains: a copy, a moving average, and a frozen teacher."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.optim import swa_utils

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import build, make_batch
from ranks import on_ranks
from training import Network, check_step, mean_square, own_rows, settings

PAIRS = ["dp=2", "fsdp=2", "tp=2", "pp=2"]
MIXES = ["fsdp=2,tp=2", "pp=2,fsdp=2", "pp=2,tp=2", "dp=2,pp=2"]


def network_under(layout, seed=0):
    model = Network(seed)
    if layout == "fully_shard":
        for module in [*model.blocks, model]:
            sw.fully_shard(module)
    elif layout != "plain":
        sw.parallelize(model, {"x": torch.zeros(8, 4)}, layout)
    return model


def assert_same_weights(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours.detach(), theirs.detach())


def each(write):
    def write_all(target, source):
        for pair in zip(target.parameters(), source.parameters(), strict=True):
            write(*pair)

    return write_all


def as_lists(write):
    return lambda target, source: write(list(target.parameters()), list(source.parameters()))


TRANSFERS = [
    each(lambda target, source: target.lerp_(source, 0.25)),
    each(lambda target, source: target.data.mul_(0.5).add_(source.data, alpha=0.5)),
    as_lists(lambda targets, sources: torch._foreach_lerp_(targets, sources, 0.25)),
    each(lambda target, source: target.data.copy_(source * 2)),
    each(lambda target, source: setattr(target, "data", source.data * 3)),
    each(lambda target, source: torch.mul(source, 4, out=target)),
    as_lists(torch._foreach_copy_),
    each(lambda target, source: target.add_(source.square().sum())),
    lambda target, source: target.load_state_dict(source.state_dict()),
]


@pytest.mark.parametrize(("size", "layouts"), [(2, [*PAIRS, "fully_shard"]), (4, MIXES[:3])])
@on_ranks(lambda size, layouts: size)
def test_weights_go_from_any_layout_to_any_other(size, layouts):
    x, layouts = torch.randn(4, 4), ["plain", *layouts]
    sources = [network_under(layout, 1) for layout in layouts]
    for layout in layouts:
        target = network_under(layout)
        for source in sources:
            expected, plain_source = Network(), Network(1)
            target.load_state_dict(expected.state_dict())
            with torch.no_grad():
                for transfer in TRANSFERS:
                    transfer(target, source)
                    transfer(expected, plain_source)
                    assert_same_weights(target, expected)
                assert_same(target(x), expected(x))


@on_ranks(2)
def test_a_plain_total_gets_the_numbers_of_all_stages():
    totals = [torch.zeros(()), torch.zeros(())]
    for total, model in zip(totals, (network_under("pp=2"), Network()), strict=True):
        for weight in model.parameters():
            total += weight.detach().norm()
    assert_same(*totals)


@pytest.mark.parametrize("layout", [*PAIRS, "fully_shard", *MIXES])
@on_ranks(lambda layout: 4 if layout in MIXES else 2)
def test_a_moving_average_follows_the_training(layout):
    model, reference, x = network_under(layout), Network(), torch.randn(8, 4)
    functions = [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)}]
    averages = {
        network: [swa_utils.AveragedModel(network, **function) for function in functions]
        for network in (model, reference)
    }
    for _ in range(3):
        sw.forward_backward(model, {"x": x}, mean_square)
        mean_square(reference(x)).backward()
        for network, own in averages.items():
            torch.optim.SGD(network.parameters(), 0.2).step()
            network.zero_grad()
            for average in own:
                average.update_parameters(network)
        with torch.no_grad():
            for ours, theirs in zip(*averages.values(), strict=True):
                assert_same(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("llama", "fsdp=2", {"zero_stage": 1, "loss_chunk": 4, "recompute": "full"}),
        ("llama-9-heads", "pp=2,fsdp=2", {}),
        ("llama-9-heads", "pp=2,tp=2", {}),
        ("mixtral", "fsdp=2,ep=2", {}),
        ("llama", "fsdp=2,cp=2", {}),
    ],
)
@on_ranks(lambda name, layout, options: 2 if layout in ("fsdp=2", "fsdp=2,ep=2") else 4)
def test_a_copy_trains_apart_from_its_original(name, layout, options):
    batch, reference = make_batch(), build(name)
    model = sw.parallelize(build(name), batch, layout, **options)
    check_step(model, reference, batch)
    twin, twin_reference = copy.deepcopy(model), copy.deepcopy(reference)
    with torch.no_grad():
        for weight in [*twin.parameters(), *twin_reference.parameters()]:
            weight.mul_(0.5)
    for _ in range(2):
        check_step(twin, twin_reference, batch)
        check_step(model, reference, batch)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(twin)


@pytest.mark.parametrize("zero_stage", [1, 3])
@on_ranks(2)
def test_weights_that_were_put_aside_for_an_evaluation_come_back(zero_stage):
    model, x = sw.fully_shard(Network(), zero_stage=zero_stage), torch.randn(3, 4)
    kept = [weight.data for weight in model.parameters()]
    for weight, other in zip(model.parameters(), Network(1).parameters(), strict=True):
        weight.data = other.data
    assert_same(model(x), Network(1)(x))
    for weight, values in zip(model.parameters(), kept, strict=True):
        weight.data = values
    assert_same(model(x), Network()(x))
    with pytest.raises(RuntimeError, match=r"parameter\.data\.copy_"):
        model.head.bias.data = torch.zeros(8)[:2]


class Student(Network):
    def forward(self, x, soft, centre, temperature):
        return F.kl_div(
            (super().forward(x) / temperature).log_softmax(-1),
            (soft - centre).softmax(-1),
            reduction="batchmean",
        )


@pytest.mark.parametrize(("size", "layouts"), [(2, PAIRS), (4, MIXES[:3])])
@on_ranks(lambda size, layouts: size)
def test_a_teachers_outputs_go_into_the_batch(size, layouts):
    x = torch.randn(7, 4)

    def batch_from(teacher):
        soft = teacher.requires_grad_(False)(x)
        return {"x": x, "soft": soft, "centre": soft.mean(0), "temperature": 1 + soft.abs().mean()}

    reference = Student()
    expected = reference(**batch_from(Network(1)))
    expected.backward()
    teachers = [network_under(layout, 1) for layout in layouts]
    for layout in layouts:
        student = sw.parallelize(Student(), batch_from(teachers[-1]), layout)
        for teacher in teachers:
            student.zero_grad()
            loss = sw.forward_backward(student, batch_from(teacher), lambda output, _: output)
            assert_same(loss, expected.detach())
            assert_same_gradients(student, reference)
            assert_same(student(**batch_from(teacher)), expected)


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "fully_shard", "data_parallel"])
@on_ranks(2)
def test_a_frozen_call_before_the_backward_pass_loses_no_gradient(layout):
    """An adapter library freezes the adapters while the model serves as its own reference."""
    reference, rows = Network(0), torch.randn(8, 4)
    mean_square(reference(rows)).backward()
    if layout == "data_parallel":
        with settings(parallel_mode=layout, gradients_mean=True):
            model = network_under("dp=2")
    else:
        model = network_under(layout)
    own = own_rows({"x": rows})["x"] if layout in ("fully_shard", "data_parallel") else rows
    loss = mean_square(model(own))
    model.requires_grad_(False)(own)
    model.requires_grad_(True)
    loss.backward()
    assert_same_gradients(model, reference)
