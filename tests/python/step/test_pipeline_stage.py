"""Stages that the user has cut, and schedules as data."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, square
from ranks import on_ranks

CLASSES = [
    sw.ScheduleGPipe,
    sw.Schedule1F1B,
    sw.ScheduleInterleaved1F1B,
    sw.ScheduleInterleavedZeroBubble,
    sw.ScheduleLoopedBFS,
    sw.ScheduleZBVZeroBubble,
    sw.ScheduleDualPipeV,
]


def layers(count):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.ReLU(inplace=index > 0), nn.Linear(4, 4)) for index in range(count))
    )


def own_stage(model, **options):
    return sw.PipelineStage(model[dist.get_rank()], dist.get_rank(), len(model), "cpu", **options)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", CLASSES)
@on_ranks(lambda size, kind: size)
def test_schedules_match_one_process(size, kind):
    rank = dist.get_rank()
    second = 2 * size - 1 - rank if kind in CLASSES[-2:] else size + rank
    own = [rank] if kind in CLASSES[:2] else [rank, second]
    for transport in ("plain", "batched", "edges"):
        model, reference = layers(size * len(own)), layers(size * len(own))
        stages = [sw.PipelineStage(model[index], index, len(model), "cpu") for index in own]
        schedule = kind(stages if len(own) > 1 else stages[0], 2, F.mse_loss, transport=transport)
        is_last = any(stage.is_last for stage in stages)
        # No zero_grad, changing lengths, and five rows in two micro-batches.
        for rows, length in [(4, 3), (4, 5), (5, 3)]:
            x, target = torch.randn(2, rows, length, 4)
            losses = []
            output = schedule.step(
                *[x][: rank == 0], target=target if is_last else None, losses=losses
            )
            F.mse_loss(reference(x), target).backward()
            assert len(losses) == (2 if is_last else 0)
            for found in (output, schedule.eval(x)):
                assert_same(found, reference(x).detach() if is_last else None)
        for index in own:
            assert_same_gradients(model[index], reference[index])


@pytest.mark.parametrize(
    ("name", "kind"), [("looped-bfs", "ScheduleLoopedBFS"), ("dualpipe-v", "ScheduleDualPipeV")]
)
def test_orders_are_pytorchs(name, kind):
    from torch.distributed import pipelining

    for ranks, count in [(1, 2), (2, 4), (3, 7), (4, 8), (5, 23), (8, 20)]:
        theirs = SimpleNamespace(pp_group_size=ranks, _n_microbatches=count, _stages=[None] * 2)
        for rank, row in enumerate(sw.PipelineSchedule.named(name, ranks, count).rows):
            actions = getattr(pipelining, kind)._calculate_single_rank_operations(theirs, rank)
            parts = [
                part for action in actions if action for part in action.sub_actions or [action]
            ]
            assert row.split() == list(map(str, parts))


@on_ranks(2)
def test_later_arguments_stand_where_pytorchs_do():
    model, reference, rank = layers(4), layers(4), dist.get_rank()
    x, target = torch.randn(2, 10, 4)
    for kind, own, specs in [
        (sw.ScheduleLoopedBFS, [rank, 2 + rank], [None]),
        (sw.ScheduleDualPipeV, [rank, 3 - rank], [None] * 3),
    ]:
        model.zero_grad(), reference.zero_grad()
        stages = [sw.PipelineStage(model[index], index, 4, "cpu") for index in own]
        kind(stages, 5, F.mse_loss, *specs, False, max_active_stages=2).step(x, target=target)
        (5 * F.mse_loss(reference(x), target)).backward()
        for index in own:
            assert_same_gradients(model[index], reference[index])
        with pytest.raises(NotImplementedError, match="autograd"):
            kind(stages, 5, backward_requires_autograd=False)


@on_ranks(2)
def test_a_batch_that_is_cut_already():
    model, reference, rank = layers(4), layers(4), dist.get_rank()
    x, target = torch.randn(2, 10, 4)
    weights, sizes = torch.rand(10, 1), [5, 2, 3]

    def loss_fn(output, target, weights, count):
        return (weights * (output - target).square()).sum() / count

    stages = [sw.PipelineStage(model[index], index, 4, "cpu") for index in (rank, 2 + rank)]
    schedule = sw.ScheduleLoopedBFS(stages, 3, loss_fn, scale_grads=False)
    cut = {
        "arg_mbs": [(rows,) for rows in x.split(sizes)],
        "target_mbs": list(target.split(sizes)),
        "loss_kwarg_mbs": [{"weights": rows} for rows in weights.split(sizes)],
    }
    for is_last in (False, True):
        schedule.step(**cut, loss_kwargs={"count": 20}, finalize_gradients=is_last)
    loss_fn(reference(x), target, weights, 10).backward()
    for index in (rank, 2 + rank):
        assert_same_gradients(model[index], reference[index])
    for mistake, text in [
        ({"target": target}, "either the whole batch"),
        ({"arg_mbs": cut["arg_mbs"][:2]}, "2 entries for 3"),
        ({"arg_mbs": list(x.split(sizes))}, "one tuple for each"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=text):
            schedule.step(**cut | mistake)


@on_ranks(2)
def test_ties_and_live_labels():
    reference = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    reference[1].weight = reference[0].weight
    model = copy.deepcopy(reference)
    stage = own_stage(model, tied={"table": model[0].weight})
    schedule = sw.Schedule1F1B(stage, 2, F.cross_entropy if stage.is_last else None)
    ids, labels = torch.tensor([1, 2, 3, 4]), torch.tensor([-100, 5, 6, 0])
    for _ in range(2):
        schedule.step(ids, target=labels)
        F.cross_entropy(reference(ids), labels).backward()
        assert_same_gradients(model, reference)
    with torch.no_grad():
        model[0].weight.add_(dist.get_rank())
    with pytest.raises(ValueError, match="different values"):
        sw.Schedule1F1B(stage, 2, F.cross_entropy)


def token_losses(output, labels):
    return F.cross_entropy(output.transpose(1, 2), labels, reduction="none")


def token_mean(output, labels):
    return F.cross_entropy(output.flatten(0, 1), labels.flatten())


def masked_by(mask_of):
    def loss(output, labels):
        mask = mask_of(labels)
        return (token_losses(output, labels) * mask).sum() / mask.sum().clamp(min=1)

    return loss


MEANS = [
    token_mean,
    lambda output, labels: 0.5 * token_mean(output, labels).float() / 3,
    lambda output, labels: token_mean(output[:, :-1], labels[:, 1:]),
    lambda output, labels: token_losses(output, labels)[labels != -100].mean(),
    lambda output, labels: (token_losses(output, labels).sum(1) / (labels >= 0).sum(1)).mean(),
    lambda output, labels: output.square().mean() + output.abs().sum() / len(output),
    masked_by(lambda labels: labels != -100),
]
OTHER_LOSSES = [
    lambda output, labels: token_losses(output, labels).sum(),
    lambda output, labels: token_mean(output, labels).sqrt(),
    lambda output, labels: token_mean(output, labels) + output.square().mean(),
    lambda output, labels: F.cross_entropy(output.transpose(1, 2), labels, torch.arange(1.0, 5)),
    masked_by(lambda labels: labels > 1),
]
N = -100
LABELS = torch.tensor(
    [[N, N, 2, 3, 1], [N, 0, 1, 2, N], [N, N, N, N, 3], [1, 2, 3, 0, 2], [2, 2, N, N, N]]
)


@on_ranks(2)
def test_a_loss_gives_the_whole_batchs_gradient_or_pytorchs():
    x = torch.linspace(-2, 2, 100).sin().view(5, 5, 4)
    for loss_fn in MEANS + OTHER_LOSSES:
        model, reference = layers(2), layers(2)
        schedule = sw.Schedule1F1B(own_stage(model), 2, loss_fn)
        for labels in (LABELS, LABELS.flip(0), LABELS[1:]):
            inputs, count = x[: len(labels)], 1 if loss_fn in MEANS else 2
            schedule.step(inputs, target=labels)
            parts = zip(inputs.tensor_split(count), labels.tensor_split(count), strict=True)
            (sum(loss_fn(reference(rows), own) for rows, own in parts) / count).backward()
            assert_same_gradients(model[dist.get_rank()], reference[dist.get_rank()])


@on_ranks(2)
def test_a_mean_whose_mask_shows_only_later_is_refused():
    schedule = sw.Schedule1F1B(own_stage(layers(2)), 2, masked_by(lambda labels: labels > 0))
    with pytest.raises(Exception, match="Pass scale_grads=False"):
        schedule.step(torch.ones(3, 2, 4), target=torch.tensor([[1, 2], [3, 1], [0, 2]]))


class Several(nn.Linear):
    def forward(self, x, kept=None, *, scale):
        if kept is None:
            return super().forward(x), {
                "order": x.argsort(),
                "text": "a" * 5000,
                "x": x * self.bias,
            }
        return super().forward(x).gather(1, kept["order"]) * scale * len(kept["text"]) + kept["x"]


@on_ranks(2)
def test_several_tensors_and_other_values_cross():
    reference = nn.ModuleList([Several(4, 4), Several(4, 4)])
    model = copy.deepcopy(reference)
    rows = ["0F1 0F0 0I0 0B1 0W0", "1F0 1F1 1B1 1B0"]
    schedule = sw.ScheduleCustom(own_stage(model), sw.PipelineSchedule(rows), F.l1_loss)
    x, target = torch.randn(2, 4, 4)
    schedule.step(x, target=target, scale=0.001)
    F.l1_loss(reference[1](*reference[0](x, scale=0.001), scale=0.001), target).backward()
    assert_same_gradients(model[dist.get_rank()], reference[dist.get_rank()])


@pytest.mark.parametrize("inner", ["tp", "fsdp"])
@on_ranks(4)
def test_beside_other_pipelines(inner):
    mesh = square()
    place, replica = mesh.get_coordinate()
    model, reference = layers(2), layers(2)
    x, target = torch.randn(2, 8, 4)
    F.mse_loss(reference(x), target).backward()
    if inner == "tp":
        # The split result of the first stage crosses as it is.
        style = sw.RowwiseParallel() if place else sw.ColwiseParallel()
        sw.parallelize_module(model[place][1], mesh["tp"], style)
    else:
        sw.fully_shard(model[place], mesh=mesh["tp"])
        x, target = x.chunk(2)[replica], target.chunk(2)[replica]
    stage = sw.PipelineStage(model[place], place, 2, "cpu", group=mesh["dp"].get_group())
    schedule = sw.PipelineSchedule.named("zb-h1", 2, 4)
    sw.ScheduleCustom(stage, schedule, F.mse_loss, transport="edges").step(x, target=target)
    assert_same_gradients(model[place], reference[place])


@on_ranks(2)
def test_errors_reach_every_rank():
    model = layers(2)
    for group, error in [([0, 0], ValueError), ([0, 1.0], TypeError), ([0, 2], ValueError)]:
        with pytest.raises(error):
            own_stage(model, group=group)
    with pytest.raises(ValueError, match="the schedule has stages"):
        sw.Schedule1F1B(own_stage(model, group=[1, 0]), 2)
    schedule = sw.Schedule1F1B(own_stage(model), 2, F.mse_loss)
    with pytest.raises((ValueError, RuntimeError), match="1 rows do not make 2"):
        schedule.step(*[torch.ones(1, 4)][: dist.get_rank() == 0], target=torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        schedule.step(torch.ones(2, 3), target=torch.ones(2, 4))


def test_schedules_that_cannot_finish_are_refused():
    for rows, message in [
        (["0F0 0B0 0F1 0B1", "1F1 1B1 1F0 1B0"], "would deadlock"),
        (["0F0 0B0", "1F0"], "lacks 1B0"),
        (["0F0 0I0"], "lacks 0W0"),
        (["0F0 0X0"], "0X0"),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.PipelineSchedule(rows)


def test_simulation_and_search():
    costs = [sw.StageCost(weight_activations=0.5)] * 4
    plain = sw.PipelineSchedule.named("1f1b", 4, 8).simulate(costs)
    assert (plain.makespan, plain.peak_activations) == (33, [4, 3, 2, 1])
    assert plain.bubble_rate == pytest.approx(3 / 11)
    found = sw.PipelineSchedule.search(costs, 8, 8, steps_overlap=True).simulate(costs)
    assert found.longest_span == 24
    assert max(found.peak_activations) <= 8
