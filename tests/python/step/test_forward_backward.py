"""parallelize and forward_backward on hand-written models."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds, may_gather
from ranks import on_ranks
from regression import check_step, mlp, prepare, regression_batch, squared_error
from training import Network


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


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("lazy", None)

    def forward(self, input):
        return self.function(self, input)


def add_to_total(module, x):
    module.total.add_(x.detach().sum())
    return x


MIXING = {
    "centered": lambda _, x: x - x.mean(),
    "integer count": lambda _, x: x / (x > 0).sum(),
    "peak": lambda _, x: x / x.abs().max().item(),
    "buffer": add_to_total,
}


@pytest.mark.parametrize("name", MIXING)
@on_ranks(2)
def test_a_statistic_of_the_batch_is_noticed(name):
    reference = mlp(Applying(MIXING[name]))
    model = prepare(reference, "dp=2")
    check_step(model, reference, regression_batch())
    assert_same(model[1].total, reference[1].total)


@on_ranks(2)
def test_mixing_can_be_declared():
    reference = mlp(Applying(lambda _, x: x / len(x)))
    model = sw.parallelize(copy.deepcopy(reference), regression_batch(), mixes_samples=True)
    check_step(model, reference, regression_batch())


class RootLoss(nn.Linear):
    def forward(self, input, labels):
        return {"loss": F.mse_loss(super().forward(input), labels).sqrt()}


@on_ranks(2)
def test_a_models_own_loss_that_is_not_a_mean():
    reference, batch = RootLoss(4, 4), regression_batch()
    model = prepare(reference, "dp=2")
    reference(**batch)["loss"].backward()
    sw.forward_backward(model, batch)
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_loss_function_can_state_its_divisor():
    def masked(output, batch):
        mask = batch["labels"] > 1
        return (
            F.cross_entropy(output, batch["labels"], reduction="none") * mask
        ).sum() / mask.sum(), mask.sum()

    reference = mlp()
    batch = {"input": torch.randn(4, 4), "labels": torch.tensor([2, 3, 0, 2])}
    model = prepare(reference, "dp=2")
    masked(reference(batch["input"]), batch)[0].backward()
    sw.forward_backward(model, batch, masked)
    assert_same_gradients(model, reference)
    check_step(model, reference, batch, lambda *given: masked(*given)[0])


@on_ranks(2)
def test_a_teacher_inside_the_loss_function():
    reference, teacher = mlp(), mlp()
    model, parallel_teacher = prepare(reference, "dp=2"), prepare(teacher, "dp=2")

    def distill(output, batch):
        chosen = parallel_teacher if isinstance(output, sw.DTensor) else teacher
        return F.mse_loss(output, chosen(batch["input"]).detach())

    check_step(model, reference, regression_batch(5), distill)


@on_ranks(2)
def test_a_trainable_tensor_outside_the_model_is_refused():
    model, scale = prepare(mlp(), "dp=2"), nn.Parameter(torch.ones(()))
    with pytest.raises(ValueError, match="outside the model"):
        sw.forward_backward(model, regression_batch(), lambda output, _: (output * scale).mean())


class Mixer(nn.Linear):
    def forward(self, input, table):
        return super().forward(input) @ table


@on_ranks(2)
def test_an_input_without_a_row_for_each_sample_is_not_sliced():
    reference, table = Mixer(4, 4), torch.randn(4, 4)
    model = prepare(reference, "dp=2", {**regression_batch(2), "table": table})
    batch = {**regression_batch(4), "table": table}
    squared_error(reference(batch["input"], table), batch).backward()
    sw.forward_backward(model, batch, squared_error)
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_post_accumulate_hooks_see_the_whole_gradient_once():
    reference = mlp()
    model, seen = prepare(reference, "dp=2"), []
    model[0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    for step in range(2):
        check_step(model, reference, regression_batch(), micro_batch=1)
        assert len(seen) == step + 1
        assert_same(seen[-1], reference[0].bias.grad)


def fill_lazily(module, x):
    if module.lazy is None:
        module.lazy = x.new_ones(5)
    return x * module.lazy


@on_ranks(2)
def test_planning_leaves_no_trace_in_the_model():
    reference = mlp(Applying(fill_lazily))
    check_step(prepare(reference, "tp=2"), reference, regression_batch())


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@on_ranks(2)
def test_recurrent_layers(layer):
    reference = nn.Sequential(layer(4, 4, batch_first=True), Applying(lambda _, x: x[0]))
    batch = {"input": torch.randn(4, 3, 4), "labels": torch.randn(4, 3, 4)}
    with may_gather():
        check_step(prepare(reference, "dp=2", batch), reference, batch)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.b, self.unused = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, input, choice):
        return (self.a if choice[0] == 0 else self.b)(self.trunk(input))


@on_ranks(2)
def test_a_branch_on_the_first_row_is_that_of_the_whole_batch():
    reference, batch = Branching(), {**regression_batch(2), "choice": torch.tensor([0, 1])}
    model = prepare(reference, "dp=2", batch)
    squared_error(reference(batch["input"], batch["choice"]), batch).backward()
    sw.forward_backward(model, batch, squared_error)
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_replicas_may_use_different_parameters():
    reference, batch = Branching(), {**regression_batch(2), "choice": torch.tensor([0, 1])}
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2", mixes_samples=False)
    rows = [reference(batch["input"][[row]], [row]) for row in (0, 1)]
    squared_error(torch.cat(rows), batch).backward()
    sw.forward_backward(model, batch, squared_error)
    assert_same_gradients(model, reference)


class BranchesOnWeights(nn.Linear):
    def forward(self, input):
        self.bias.data.mul_(0.5)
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
            hook = model[0].weight.register_hook(lambda _, seen=seen: seen.append(list(records)))
            run()
            hook.remove()
        assert kinds([record for record in seen[-1] if record.bytes > 100]) == ["all_reduce"]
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


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_weights_that_a_hook_derives(parallel):
    def build():
        torch.manual_seed(0)
        model = mlp()
        nn.utils.weight_norm(model[0])
        prune.l1_unstructured(model[2], "weight", 0.4)
        return model

    model, reference = sw.parallelize(build(), regression_batch(), parallel), build()
    for _ in range(2):
        with may_gather():
            check_step(model, reference, regression_batch(), micro_batch=2)


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "pp=2", "tp=2"])
@on_ranks(2)
def test_a_micro_batch_whose_divisor_is_zero(parallel):
    def masked_mean(output, batch):
        live = batch["labels"]
        return (output.square().sum(1) * live).sum() / live.sum(), live.sum()

    model, reference = Network(), Network()
    batch = {"x": torch.randn(4, 4), "labels": torch.tensor([1.0, 0, 0, 1])}
    sw.parallelize(model, batch, parallel)
    for _ in range(2):
        loss = sw.forward_backward(model, batch, masked_mean, 1)
        expected, _ = masked_mean(reference(batch["x"]), batch)
        expected.backward()
        assert_same(loss, expected.detach())
        assert_same_gradients(model, reference)
