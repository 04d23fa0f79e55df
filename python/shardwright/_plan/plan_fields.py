"""The data of a plan and its checks, on which both `Plan` and its file format are built."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shardwright import _C
from shardwright._model.boundaries import AXES, Boundary
from shardwright._plan.schedules import PipelineSchedule
from shardwright._tensor.layout import AxisPart, Layout, to_shaped

DEGREES = ("pp", "dp", "fsdp", "cp", "tp", "ep")
# What can be laid over the ranks in any order. cp lies within fsdp, and ep has no ranks of its own.
ORDER = ("pp", "dp", "fsdp", "tp")

OFFLOADS = ("activations", "parameters")


def tp_grid(tp: int) -> _C.Grid:
    """Returns the grid of one replica's ranks."""
    return _C.Grid([1, tp], range(tp), AXES)


@dataclass(frozen=True)
class Stages:
    """A pipeline: the modules of each stage, in the order in which they run."""

    schedule: str | PipelineSchedule
    modules: tuple[tuple[str, ...], ...]

    def describe(self, recomputed: Sequence[str]) -> list[str]:
        name = self.schedule if isinstance(self.schedule, str) else "given"
        lines = [f"{len(self.modules)} stages, on the {name} schedule:"]
        for stage, paths in enumerate(self.modules):
            count = len(set(paths) & set(recomputed))
            span = paths[0] if len(paths) == 1 else f"{paths[0]} to {paths[-1]}"
            lines.append(f"  stage {stage}: {span}" + (f"; {count} recomputed" if count else ""))
        return lines if len(lines) <= 17 else [*lines[:5], "  ...", *lines[-4:]]


@dataclass(frozen=True)
class PlanFields:
    """The fields of a `Plan` that are stored.

    `mixes_samples` names the operator through which samples affect each other, if there is one. The
    batch then stays one distributed tensor, instead of each replica running its own part.

    `layouts` are those that modules compute with. Under fsdp, `gathered_by` lists for each module
    the parameters that it gathers. Those that a module is the first to list share its flat buffers.

    `order` lays the degrees over the ranks, outermost first. `activations` are moved at the edges
    of modules. `operators` tells people what follows from those and from `layouts`.

    Under cp, `head_ways` ranks deal out the heads, and the rest form a ring. Under ep, the
    parameters in `experts` are also split along their first dimension.

    The model's own kernels run on whole local tensors. `kernel_functions` has the qualified names
    of the `autograd.Function`s that launch them, and `kernel_modules` the modules that do so
    without one.
    """

    degrees: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]
    layouts: Mapping[str, Layout]
    mixes_samples: str | None = None
    zero_stage: int = 3
    gathered_by: Mapping[str, Sequence[str]] = field(default_factory=dict)
    stages: Stages | None = None
    order: tuple[str, ...] = ORDER
    micro_batch: int | None = None
    recomputed: tuple[str, ...] = ()
    recomputes_selectively: bool = False
    activations: tuple[Boundary, ...] = ()
    operators: tuple[str, ...] = field(default=(), compare=False)
    head_ways: int = 1
    experts: tuple[str, ...] = ()
    kernel_functions: tuple[str, ...] = ()
    kernel_modules: tuple[str, ...] = ()
    offload: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "degrees", dict.fromkeys(DEGREES, 1) | dict(self.degrees))

    @property
    def parallel(self) -> str:
        """The degrees in the form that `parallelize` takes, such as "dp=2,tp=2"."""
        return _C.describe_degrees(dict(self.degrees))

    @property
    def rank_count(self) -> int:
        return math.prod(self.degrees.values()) // self.degrees["ep"]


def shard_count(plan: PlanFields) -> int:
    """Returns over how many ranks a sharded parameter lies. Those of cp take part."""
    return plan.degrees["fsdp"] * plan.degrees["cp"]


def _is_over_tp_alone(layout: Layout) -> bool:
    axes = [axis for factors in layout.dims for factor in factors for axis in factor.axes]
    names = {axis.axis if isinstance(axis, AxisPart) else axis for axis in axes}
    return not layout.pending and not layout.ragged and names <= {"tp", 1, -1}


def _check_spreading(plan: PlanFields) -> None:
    degrees, ways = plan.degrees, plan.head_ways
    if type(ways) is not int or ways < 1 or degrees["cp"] % ways:
        raise ValueError(f"head_ways must divide cp={degrees['cp']}, but is {ways!r}")
    if degrees["dp"] * shard_count(plan) % degrees["ep"]:
        raise ValueError(f"ep must divide the product of dp, fsdp and cp in {plan.parallel}")
    if (degrees["ep"] > 1) != bool(plan.experts):
        raise ValueError("an ep degree and a list of experts go together")
    for name in plan.experts:
        if not plan.shapes.get(name) or any(factor.axes for factor in plan.layouts[name].dims[0]):
            raise ValueError(f"ep needs {name} to be a parameter whose first dimension is whole")


def check_micro_batch(size: int | None) -> None:
    if size is not None and (type(size) is not int or not 1 <= size < 2**62):
        raise ValueError(f"micro_batch is a positive number of samples, not {size!r}")


def check_plan(plan: PlanFields) -> None:
    listed = {name for names in plan.gathered_by.values() for name in names}
    if plan.gathered_by and (odd := listed ^ set(plan.shapes)):
        raise ValueError(f"gathered_by and the parameters disagree on {min(odd)}")
    if plan.zero_stage not in (1, 2, 3):
        raise ValueError(f"zero_stage is 1, 2 or 3, not {plan.zero_stage!r}")
    if plan.stages and (plan.degrees["pp"] == 1 or not all(plan.stages.modules)):
        raise ValueError("stages need a pp degree, and at least one module each")
    if sorted(plan.order) != sorted(ORDER):
        raise ValueError(f"order must name each of {ORDER} once, but is {plan.order}")
    if not set(plan.offload) <= set(OFFLOADS):
        raise ValueError(f"offload names some of {OFFLOADS}, not {plan.offload}")
    _check_spreading(plan)
    check_micro_batch(plan.micro_batch)
    grid = tp_grid(plan.degrees["tp"])
    for name, shape in plan.shapes.items():
        to_shaped(plan.layouts[name], grid, shape)
    for name, layout in [
        *plan.layouts.items(),
        *((boundary.module, boundary.layout) for boundary in plan.activations),
    ]:
        if not _is_over_tp_alone(layout):
            raise ValueError(f"{name} may only be split over tp, but is {layout}")
