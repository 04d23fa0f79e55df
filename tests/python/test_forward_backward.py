"""parallelize and forward_backward on hand-written models."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds, may_gather
from ranks import on_ranks


def squared_error(output, batch):
    return F.mse_loss(output, batch["labels"])


def regression_batch(rows=6, width=4):
    return {"input": torch.randn(rows, width), "labels": torch.randn(rows, width)}


def mlp(*middle, width=4, hidden=5):
    return nn.Sequential(
        nn.Linear(width, hidden, bias=not middle), *middle, nn.Tanh(), nn.Linear(hidden, width)
    )


def check_step(model, reference, batch, loss_fn=squared_error, **options):
    expected = loss_fn(reference(batch["input"]), batch)
    expected.backward()
    assert_same(sw.forward_backward(model, batch, loss_fn, **options), expected.detach())
    assert_same_gradients(model, reference)


def prepare(reference, parallel, batch=None):
    return sw.parallelize(copy.deepcopy(reference), batch or regression_batch(), parallel)


@on_ranks(4)
def test_an_mlp_is_split_by_column_and_then_by_row():
    reference = mlp()
    model = prepare(reference, "dp=2,tp=2")
    assert sw.layout_of(model[0].weight) == sw.Layout("tp", None)
    assert sw.layout_of(model[2].weight) == sw.Layout(None, "tp")
    check_step(model, reference, regression_batch(7), micro_batch=3)


@on_ranks(2)
def test_a_loss_function_is_weighted_by_its_live_labels():
    def shifted(output, batch):
        return F.cross_entropy(
            output[:, :-1].transpose(1, 2), batch["labels"][:, 1:], ignore_index=0
        )

    reference = mlp()
    labels = torch.tensor([[1, 0, 2], [0, 3, 1], [2, 2, 2]])
    batch = {"input": torch.randn(3, 3, 4), "labels": labels}
    check_step(prepare(reference, "dp=2", batch), reference, batch, shifted, micro_batch=1)


@on_ranks(4)
def test_batch_norm_sees_the_whole_batch():
    reference = mlp(nn.BatchNorm1d(5))
    model = prepare(reference, "dp=2,tp=2")
    assert "batch_norm" in sw.plan_of(model).mixes_samples
    with may_gather():
        check_step(model, reference, regression_batch())
    assert_same(model[1].running_var, reference[1].running_var)
    assert model[1].num_batches_tracked == 1


class Centered(nn.Module):
    def forward(self, x):
        return x - x.mean()


@on_ranks(2)
def test_a_statistic_of_the_batch_is_noticed():
    reference = mlp(Centered())
    check_step(prepare(reference, "dp=2"), reference, regression_batch())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.b, self.unused = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, input, choice):
        return (self.a if choice[0] == 0 else self.b)(self.trunk(input))


@on_ranks(2)
def test_replicas_may_use_different_parameters():
    reference, batch = Branching(), {**regression_batch(2), "choice": torch.tensor([0, 1])}
    model = prepare(reference, "dp=2", batch)
    rows = [reference(batch["input"][[row]], [row]) for row in (0, 1)]
    squared_error(torch.cat(rows), batch).backward()
    sw.forward_backward(model, batch, squared_error)
    assert_same_gradients(model, reference)


class BranchesOnWeights(nn.Linear):
    def forward(self, input):
        return super().forward(input) * (2 if self.weight.sum() > 0 else 3)


@on_ranks(2)
def test_a_model_that_branches_on_its_weights():
    reference = BranchesOnWeights(4, 4)
    check_step(prepare(reference, "tp=2"), reference, regression_batch())
    with pytest.raises(RuntimeError, match="without its weights"):
        prepare(BranchesOnWeights(4, 4, device="meta"), "tp=2")


@on_ranks(2)
def test_buckets_leave_while_the_backward_pass_runs():
    batch = regression_batch(width=600)
    model = prepare(mlp(width=600, hidden=600), "dp=2", batch)
    for run in (
        lambda: sw.forward_backward(model, batch, squared_error, micro_batch=1),
        lambda: sw.forward_backward(model, batch, squared_error),
    ):
        with sw.record_collectives() as records:
            seen = []
            hook = model[0].weight.register_hook(lambda _, seen=seen: seen.append(kinds(records)))
            run()
            hook.remove()
        assert seen[-1].count("all_reduce") == 1
        gradient_bytes = sum(parameter.numel() * 4 for parameter in model.parameters())
        assert sum(record.bytes for record in records if record.bytes > 100) == gradient_bytes


@on_ranks(2)
def test_replicas_start_from_rank_zeros_weights():
    reference = mlp()
    torch.manual_seed(dist.get_rank())
    model = sw.parallelize(mlp(), regression_batch(), "dp=2")
    assert_same(model[0].weight.to_local(), reference[0].weight)


@on_ranks(2)
def test_freezing_converting_and_copying_after_parallelize():
    reference = mlp()
    model = prepare(reference, "dp=2")
    for module in (model, reference):
        module[0].requires_grad_(False)
    check_step(model, reference, regression_batch())
    for module in (model, reference):
        module.requires_grad_(True).double()
    batch = {key: value.double() for key, value in regression_batch().items()}
    check_step(model, reference, batch)
    check_step(copy.deepcopy(model), copy.deepcopy(reference), batch)
    model.append(nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="has gained a trainable parameter"):
        sw.forward_backward(model, batch, squared_error)
