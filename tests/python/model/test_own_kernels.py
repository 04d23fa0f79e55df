"""Models that launch kernels on raw memory, as flash-attn, fla and mamba_ssm do."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, whole
from kernel_models import ScanModel, Square, launch, launches, memory
from models import make_batch
from ranks import on_ranks
from training import check_step, mean_square


def rows_scanned():
    return {shape[0] for name, shape in launches if name == "scan"}


@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        *((parallel, {}) for parallel in ("dp=2", "fsdp=2", "tp=2", "pp=2", "auto")),
        ("fsdp=2", {"recompute": "full"}),
        ("tp=2", {"sequence_parallel": True}),
    ],
)
@on_ranks(2)
def test_gradients_match_one_process(parallel, options):
    reference, batch = ScanModel(), make_batch(6)
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel, **options)
    plan = sw.plan_of(model)
    assert plan.kernel_functions == ("HalveInPlace", "Scan", "Square")
    assert plan.kernel_modules == ("layers.0.gate", "layers.1.gate")
    assert plan.mixes_samples is None
    check_step(model, reference, batch)
    if parallel in ("dp=2", "fsdp=2"):
        launches.clear()
        sw.forward_backward(model, batch)
        assert rows_scanned() == {3}


@on_ranks(2)
def test_context_parallel_gathers_the_tokens_and_says_so():
    reference, batch = ScanModel(), make_batch()
    with warnings.catch_warnings(record=True) as caught:
        model = sw.parallelize(copy.deepcopy(reference), batch, "cp=2")
    assert dist.get_rank() > 0 or "Square needs the tokens" in str(caught[0].message)
    check_step(model, reference, batch)


@pytest.mark.parametrize("parallel", ["fsdp=2,tp=2", "pp=2,tp=2"])
@on_ranks(4)
def test_a_model_on_meta(parallel):
    with torch.device("meta"):
        model = ScanModel()
    reference, batch = ScanModel(), make_batch()
    sw.parallelize(model, batch, parallel)
    reference.load_state_dict({name: whole(tensor) for name, tensor in model.state_dict().items()})
    check_step(model, reference, batch)


@pytest.mark.parametrize(
    ("options", "culprit"), [({"scan_axis": 0}, "Scan"), ({"gate_axes": (0, 2)}, "Gate")]
)
@on_ranks(2)
def test_replicas_run_as_one_if_a_kernel_mixes_rows(options, culprit):
    """No gradient passes through the gate's maximum."""
    reference, batch = ScanModel(**options), make_batch()
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2")
    assert sw.plan_of(model).mixes_samples == culprit
    check_step(model, reference, batch)


class CenteredGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return launch("copy", lambda x: x, values)

    @staticmethod
    def backward(context, gradient):
        return launch("center", lambda g: g - g.mean(0), gradient)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        return self.second(self.function(self.first(x)))


def test_a_kernel_may_mix_rows_in_its_backward_pass_alone():
    model = sw.parallelize(Between(CenteredGradient.apply), {"x": torch.randn(4, 4)}, "dp=1")
    assert sw.plan_of(model).mixes_samples == "CenteredGradient"


def test_a_branch_on_values_is_no_kernel():
    def branch(hidden):
        return Square.apply(hidden) if hidden.isfinite().all() else hidden

    plan = sw.plan_of(sw.parallelize(Between(branch), {"x": torch.randn(4, 4)}, "dp=1"))
    assert (plan.kernel_functions, plan.kernel_modules) == (("Square",), ())


class HalfOnly(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        assert values.dtype == torch.bfloat16
        return launch("copy", lambda x: x, values.float()).bfloat16()

    @staticmethod
    def backward(context, gradient):
        return gradient


def test_a_kernel_may_need_the_half_precision_of_autocast():
    model = sw.parallelize(Between(HalfOnly.apply), {"x": torch.randn(4, 4)}, "dp=1")
    assert sw.plan_of(model).kernel_functions == ("HalfOnly",)


def test_a_broken_kernel_raises_its_own_error():
    def broken(hidden):
        raise KeyError("no such configuration")

    with pytest.raises(KeyError, match="no such configuration"):
        sw.parallelize(Between(broken), {"x": torch.randn(4, 4)}, "dp=1")


def test_a_second_derivative_is_refused():
    batch = {"x": torch.randn(4, 4)}
    model = sw.parallelize(Between(Square.apply), batch, "dp=1")
    with pytest.raises(RuntimeError, match=r"Square .* no second derivative"):
        torch.autograd.grad(model(**batch).sum(), model.first.weight, create_graph=True)


@on_ranks(2)
def test_a_stored_plan_names_the_kernels():
    reference, batch = ScanModel(), make_batch()
    plan = sw.plan_of(sw.parallelize(copy.deepcopy(reference), batch, "tp=2"))
    assert "HalveInPlace, Scan, Square, layers.*.gate." in str(plan)
    model = sw.parallelize(copy.deepcopy(reference), batch, sw.Plan.from_json(plan.to_json()))
    assert sw.plan_of(model) == plan
    check_step(model, reference, batch)


@on_ranks(2)
def test_a_plain_call_with_split_rows():
    reference, batch = ScanModel(), make_batch()
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2")
    losses = [network(**batch).loss for network in (model, reference)]
    for loss in losses:
        loss.backward()
    assert_same(*losses)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("parallel", ["dp=2", "tp=2"])
@on_ranks(2)
def test_a_compiled_model(parallel):
    reference, batch = ScanModel(), make_batch()
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.compile(backend="eager")
        check_step(model, reference, batch)


@functools.cache
def import_late():
    class Late(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return launch("negate", lambda x: -x, values)

        @staticmethod
        def backward(context, gradient):
            return launch("negate", lambda g: -g, gradient)

    return Late


@on_ranks(2)
def test_a_kernel_that_is_imported_on_first_use():
    """Only rank 0 has run the model when the plan is applied."""
    reference, batch = Between(lambda x: import_late().apply(x)), {"x": torch.randn(4, 4)}
    model = sw.parallelize(copy.deepcopy(reference), batch, "tp=2")
    assert sw.plan_of(model).kernel_functions == ("import_late.<locals>.Late",)
    sw.forward_backward(model, batch, mean_square)
    mean_square(reference(**batch)).backward()
    assert_same_gradients(model, reference)


class FillsArgument(torch.autograd.Function):
    @staticmethod
    def forward(context, values, signs):
        memory(signs)[...] = memory(values) > 0
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class ReadsFilledArgument(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 6)

    def forward(self, x):
        hidden = self.linear(x)
        signs = torch.zeros_like(hidden)
        return FillsArgument.apply(hidden, signs) * signs


@pytest.mark.parametrize("parallel", ["dp=2", "tp=2"])
@on_ranks(2)
def test_a_split_argument_keeps_what_a_kernel_wrote_through_its_address(parallel):
    rows, reference = torch.randn(6, 4), ReadsFilledArgument()
    model = sw.parallelize(ReadsFilledArgument(), {"x": rows}, parallel)
    for network in (model, reference):
        mean_square(network(rows)).backward()
    assert reference.linear.weight.grad.any()
    assert_same_gradients(model, reference)
