"""Runs PyTorch's operator database through distributed tensors: `make opinfo`.

Each sample runs on several layouts, forward, backward and in place, beside plain PyTorch.
"""

import argparse
import collections
import datetime
import random
import re
import sys
import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from checks import whole
from layouts import random_layout

ENTRIES = {
    entry.full_name: entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")
}
KINDS = ("even", "uneven", "pending", "mixed")
# Of a result's largest value. Split sums add in another order.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-8}


@dataclass
class Outcome:
    runs: int = 0
    settled_in_double: int = 0
    """Runs that differ in float32, as ill-conditioned ones do, and agree in float64."""
    wrong: list = field(default_factory=list)
    refusals: collections.Counter = field(default_factory=collections.Counter)
    gathered_for: set = field(default_factory=set)
    """The operators that had no rule."""


def _pending(tensor, mesh):
    """Shares that add up exactly, so that ties and roundings stay where they are."""
    if tensor.dtype == torch.bool:
        return sw.distribute_tensor(tensor, mesh, [sw.Partial()] * mesh.ndim)
    lent = tensor.where((2 * tensor).isfinite(), 0)
    index = mesh.mesh.flatten().tolist().index(dist.get_rank())
    share = tensor + lent if index == 0 else 0 - lent if index == 1 else torch.zeros_like(tensor)
    return sw.DTensor.from_local(share, mesh, [sw.Partial()] * mesh.ndim)


def _split(tensor, mesh, kind, generator):
    if kind == "pending":
        return _pending(tensor, mesh)
    dims = [None] * tensor.dim()
    if kind == "mixed":
        layout = random_layout(
            generator, mesh, tensor.shape, reductions=("max",)[: not tensor.is_complex()]
        )
    else:
        for axis in range(mesh.ndim):
            free = [dim for dim, entry in enumerate(dims) if entry is None]
            count = mesh.size(axis)
            if not free:
                break
            if kind == "even":
                dims[
                    generator.choice([dim for dim in free if tensor.size(dim) % count == 0] or free)
                ] = axis
                continue
            dim = generator.choice(free)
            cuts = sorted(generator.randint(0, tensor.size(dim)) for _ in range(count - 1))
            sizes = torch.tensor([0, *cuts, tensor.size(dim)]).diff().tolist()
            dims[dim] = sw.Factor(axes=axis, sizes=sizes)
        layout = sw.Layout(*dims)
    return sw.distribute_tensor(tensor, mesh, layout, src_data_rank=None)


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _evaluate(function, sample, convert, in_place, shapes_only):
    """Results, the inputs afterwards, and gradients, all as plain values."""

    def prepare(tensor):
        copy = convert(tensor.detach().clone(memory_format=torch.contiguous_format))
        return copy.requires_grad_(tensor.requires_grad and not in_place)

    inputs = pytree.tree_map_only(torch.Tensor, prepare, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(1)
    results = sample.output_process_fn_grad(output := function(inputs[0], *inputs[1], **inputs[2]))
    values = {"result": output, "input": _tensors(inputs)}
    values = pytree.tree_map_only(
        torch.Tensor, lambda tensor: whole(tensor.detach()).clone(), values
    )
    if shapes_only:
        return pytree.tree_map_only(torch.Tensor, torch.zeros_like, values)
    leaves = [tensor for tensor in _tensors(inputs) if tensor.requires_grad]
    results = [tensor for tensor in _tensors(results) if tensor.requires_grad]
    if leaves and results:
        weights = [
            torch.arange(tensor.numel()).cos().view(tensor.shape).to(tensor.dtype)
            for tensor in results
        ]
        weights = [
            convert(weight) if isinstance(result, sw.DTensor) else weight
            for weight, result in zip(weights, results, strict=True)
        ]
        gradients = torch.autograd.grad(results, leaves, weights, allow_unused=True)
        values["gradient"] = pytree.tree_map_only(torch.Tensor, whole, gradients)
    return values


def _difference(actual, expected, dtype):
    if actual.keys() != expected.keys():
        return "a gradient is missing"
    for name in expected:
        ours, theirs = pytree.tree_leaves(actual[name]), pytree.tree_leaves(expected[name])
        if len(ours) != len(theirs):
            return f"another number of {name}s"
        for value, other in zip(ours, theirs, strict=True):
            if not isinstance(other, torch.Tensor | float | complex):
                if value != other:
                    return f"{name} {value} is not {other}"
                continue
            reference = torch.as_tensor(other).to_dense()
            limits = {}
            if reference.is_floating_point() or reference.is_complex():
                finite = reference.to(torch.cdouble).abs().nan_to_num(0, 0)
                precision = max(TOLERANCES[dtype], 4 * torch.finfo(reference.dtype).eps)
                limits = {
                    "rtol": 0,
                    "atol": precision * max(finite.flatten().tolist(), default=0)
                    + TOLERANCES[dtype] / 100,
                }
            try:
                torch.testing.assert_close(value, other, equal_nan=True, **limits)
            except (AssertionError, TypeError) as error:
                return f"{name}: {' '.join(str(error).split())[:160]}"
    return None


class _NoticeRandomness(TorchDispatchMode):
    is_random = False

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.is_random |= torch.Tag.nondeterministic_seeded in operator.tags
        return operator(*arguments, **keywords or {})


def _draws_random_numbers(function, sample, in_place):
    with _NoticeRandomness() as mode:
        _evaluate(function, sample, lambda tensor: tensor, in_place, True)
    return mode.is_random


class _Run:
    """One sample on one kind of layout. The seed gives the same layouts each time."""

    def __init__(self, entry, sample, in_place, mesh, kind, seed):
        self.entry, self.sample, self.in_place = entry, sample, in_place
        self.mesh, self.kind, self.seed = mesh, kind, seed
        self.function = entry.inplace_variant if in_place else entry
        self.layouts = []

    def evaluate(self, convert, dtype):
        def cast(tensor):
            return convert(tensor.to(dtype) if tensor.dtype == torch.float32 else tensor)

        return _evaluate(
            self.function, self.sample, cast, self.in_place, "empty" in self.entry.name
        )

    def problem(self, dtype):
        generator, self.layouts = random.Random(self.seed), []

        def convert(tensor):
            # After the first operand, some stay plain or lie otherwise.
            kind = (
                generator.choice([self.kind] * 4 + ["even", "plain"]) if self.layouts else self.kind
            )
            split = tensor if kind == "plain" else _split(tensor, self.mesh, kind, generator)
            self.layouts.append(
                (tuple(tensor.shape), None if kind == "plain" else sw.layout_of(split))
            )
            return split

        actual = self.evaluate(convert, dtype)
        problem = _difference(actual, self.evaluate(lambda tensor: tensor, dtype), dtype)
        if problem and _draws_random_numbers(self.function, self.sample, self.in_place):
            alone = sw.DeviceMesh("cpu", [dist.get_rank()])
            expected = self.evaluate(lambda tensor: sw.distribute_tensor(tensor, alone), dtype)
            return _difference(actual, expected, dtype)
        return problem

    def __str__(self):
        arguments = pytree.tree_map_only(
            torch.Tensor, lambda _: "_", (self.sample.args, self.sample.kwargs)
        )
        return f"{self.entry.full_name}{' in place' * self.in_place} {arguments} on {self.layouts}"


def _on_any_rank(condition):
    flag = torch.tensor(bool(condition))
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return flag.item()


def _check_run(outcome, run):
    try:
        run.evaluate(lambda tensor: tensor, torch.float32)
    except Exception:
        return  # Plain PyTorch refuses it too.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            problem = run.problem(torch.float32)
        except dist.DistError as error:
            raise RuntimeError(str(run)) from error
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}"
            outcome.refusals[reason] += 1
            if "INTERNAL ASSERT" in reason or "expected a shard" in reason:
                outcome.wrong.append(f"{reason}; {run}")
            return
    outcome.runs += 1
    for warning in caught:
        outcome.gathered_for.update(
            re.findall(r"no rule for this call of (\S+),", str(warning.message))
        )
    if not _on_any_rank(problem):
        return
    # Only a difference in values can be one of rounding.
    if _on_any_rank(run.problem(torch.float64)) or (problem and "not close" not in problem):
        outcome.wrong.append(f"{problem}; {run}")
    else:
        outcome.settled_in_double += 1


def check_entry(name, mesh, sample_limit, seed=0):
    """None if the entry has no sample whose tensors are all dense."""
    entry, outcome = ENTRIES[name], Outcome()
    generator = random.Random(f"{name} {seed}")
    previous = torch.is_warn_always_enabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        samples = [
            sample
            for sample in entry.sample_inputs(
                "cpu", torch.float32, requires_grad=entry.supports_autograd
            )
            if {tensor.layout for tensor in _tensors((sample.input, sample.args, sample.kwargs))}
            == {torch.strided}
        ]
        torch.set_warn_always(True)
        try:
            for sample in generator.sample(samples, min(sample_limit, len(samples))):
                for in_place in [False, True] if entry.inplace_variant else [False]:
                    for kind in KINDS:
                        _check_run(
                            outcome, _Run(entry, sample, in_place, mesh, kind, generator.random())
                        )
        finally:
            torch.set_warn_always(previous)
    return outcome if outcome.runs or outcome.refusals else None


def _report(outcomes, verbose):
    refused = {name: outcome for name, outcome in outcomes.items() if outcome.refusals}
    wrong = {name: outcome for name, outcome in outcomes.items() if outcome.wrong}
    running = [name for name in outcomes if name not in refused and name not in wrong]
    gathering = [name for name in running if outcomes[name].gathered_for]
    for name in gathering if verbose else []:
        print(f"gathers  {name}: {' '.join(sorted(outcomes[name].gathered_for))}")
    for name, outcome in refused.items():
        reason = outcome.refusals.most_common(1)[0][0]
        print(
            f"refused  {name} ({outcome.refusals.total()} of "
            f"{outcome.refusals.total() + outcome.runs}): {reason}"
        )
    for name, outcome in wrong.items():
        print(f"WRONG    {name} ({len(outcome.wrong)}): {outcome.wrong[0]}")
    settled = {
        name: outcome.settled_in_double
        for name, outcome in outcomes.items()
        if outcome.settled_in_double
    }
    print(f"runs that differ in float32 and agree in float64: {settled}")
    print(
        f"{len(outcomes)} entries, {sum(outcome.runs for outcome in outcomes.values())} runs: "
        f"{len(running)} run on every sample ({len(running) / len(outcomes):.1%}), "
        f"{len(running) - len(gathering)} of them by rules alone; {len(refused)} refused, "
        f"{len(wrong)} wrong"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the entries' names")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="the most for each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="list the entries that gather")
    options = parser.parse_args()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
    count = dist.get_world_size()
    mesh = sw.init_device_mesh("cpu", (2, 2) if count == 4 else (count,))
    outcomes = {}
    for name in filter(re.compile(options.only).search, ENTRIES):
        if outcome := check_entry(name, mesh, options.samples, options.seed):
            by_rank = [None] * count
            dist.all_gather_object(by_rank, outcome)
            outcome.wrong = [problem for other in by_rank for problem in other.wrong]
            if any(other.runs != outcome.runs for other in by_rank):
                outcome.wrong.append("some ranks raised, and others did not")
            outcomes[name] = outcome
    if dist.get_rank() == 0:
        _report(outcomes, options.verbose)
    dist.destroy_process_group()
    return 1 if any(outcome.wrong for outcome in outcomes.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
