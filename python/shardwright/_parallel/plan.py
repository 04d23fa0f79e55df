"""What parallelize decided, as a value that can be read, stored and used again."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from shardwright import _C
from shardwright._layout import Axis, AxisPart, Factor, Layout, from_shaped, to_shaped
from shardwright._pipeline.schedules import PipelineSchedule

FORMAT = "shardwright-plan"
VERSION = 1
DEGREES = ("pp", "dp", "fsdp", "tp")
# The first axis holds all replicas. Those that shard one copy of the model are neighbours on it.
AXES = ("dp", "tp")


def grid_for(degrees: Mapping[str, int]) -> _C.Grid:
    shape = [degrees["dp"] * degrees["fsdp"], degrees["tp"]]
    return _C.Grid(shape, range(math.prod(shape)), AXES)


@dataclass(frozen=True)
class Stages:
    """A pipeline: the modules of each stage, in the order in which they run, and those of them that
    are recomputed to save memory."""

    schedule: str | PipelineSchedule
    modules: tuple[tuple[str, ...], ...]
    recomputed: tuple[str, ...] = ()
    micro_batch: int | None = None

    def describe(self) -> list[str]:
        name = self.schedule if isinstance(self.schedule, str) else "given"
        lines = [f"{len(self.modules)} stages, on the {name} schedule:"]
        for stage, paths in enumerate(self.modules):
            count = sum(path in self.recomputed for path in paths)
            span = paths[0] if len(paths) == 1 else f"{paths[0]} to {paths[-1]}"
            lines.append(f"  stage {stage}: {span}" + (f"; {count} recomputed" if count else ""))
        return lines


@dataclass(frozen=True)
class Plan:
    """The degrees of parallelism, and each parameter's shape and layout.

    `mixes_samples` names the operator through which samples affect each other, if there is one. The
    batch then stays one distributed tensor, instead of each replica running its own part.

    `layouts` are those that modules compute with. Under fsdp, `gathered_by` lists for each module
    the parameters that it gathers. Those that a module is the first to list share its flat buffers.
    """

    degrees: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]
    layouts: Mapping[str, Layout]
    mixes_samples: str | None = None
    zero_stage: int = 3
    gathered_by: Mapping[str, Sequence[str]] = field(default_factory=dict)
    stages: Stages | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "degrees", dict.fromkeys(DEGREES, 1) | dict(self.degrees))

    @property
    def parallel(self) -> str:
        """The degrees in the form that `parallelize` takes, such as "dp=2,tp=2"."""
        return _C.describe_degrees(dict(self.degrees))

    def to_json(self) -> str:
        header = {
            "format": FORMAT,
            "version": VERSION,
            "parallel": self.parallel,
            "degrees": {
                name: self.degrees[name]
                for name in DEGREES
                if name in AXES or self.degrees[name] > 1
            },
            **({"zero_stage": self.zero_stage} if self.gathered_by else {}),
            "mixes_samples": self.mixes_samples,
        }
        # One line for each parameter keeps the file readable, and its diffs short.
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
        if self.stages:
            lines.append(f'  "pipeline": {_encode_stages(self.stages)},')
        if self.gathered_by:
            # A list, because the order matters.
            modules = ",\n".join(
                f"    {json.dumps([path, names])}" for path, names in self.gathered_by.items()
            )
            lines += ['  "gathered_by": [', modules, "  ],"]
        parameters = ",\n".join(
            f"    {json.dumps(name)}: "
            + json.dumps({"shape": shape, "layout": _encode_layout(self.layouts[name])})
            for name, shape in self.shapes.items()
        )
        return "\n".join(["{", *lines, '  "parameters": {', parameters, "  }", "}", ""])

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        try:
            return _decode_plan(json.loads(text))
        except KeyError as error:
            raise ValueError(f"not a valid plan: it lacks {error}") from error
        except (TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"not a valid plan: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        try:
            return Plan.from_json(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is {error}") from error

    def __str__(self) -> str:
        grid = grid_for(self.degrees)
        shaped = {
            name: to_shaped(self.layouts[name], grid, self.shapes[name]) for name in self.shapes
        }
        total = sum(map(math.prod, self.shapes.values()))
        held = sum(layout.largest_local_count for layout in shaped.values())
        fsdp = self.degrees["fsdp"]
        kept = -(-held // fsdp) if self.zero_stage == 3 else held
        lines = [
            f"Plan {self.parallel}: a rank holds {'about' if fsdp > 1 else 'at most'} {kept:,} of "
            f"{total:,} parameters."
        ]
        if self.stages:
            lines = [f"Plan {self.parallel} for {total:,} parameters.", *self.stages.describe()]
        if fsdp > 1:
            lines.append(
                f"ZeRO stage {self.zero_stage}; {sum(map(bool, self.gathered_by.values()))} "
                "modules gather their parameters as below."
            )
        if self.mixes_samples and grid.shape[0] > 1:
            lines.append(f"Replicas run as one program: {self.mixes_samples} may mix samples.")
        # Repeated blocks are shown once.
        names: dict[tuple[str, str], list[str]] = {}
        for name, layout in shaped.items():
            pattern = re.sub(r"\.\d+\.", ".*.", name)
            names.setdefault((pattern, layout.describe(grid)), []).append(name)
        rows = [(found[0] if len(found) == 1 else key[0], key[1]) for key, found in names.items()]
        if self.stages and self.degrees["tp"] == 1 == fsdp:
            return "\n".join(lines)
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(lines + [f"  {name:<{width}}  {layout}" for name, layout in rows])


def plan_from_graph(model: nn.Module, graph: _C.Graph, degrees: Mapping[str, int]) -> Plan:
    grid = grid_for(degrees)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    layouts = [
        from_shaped(shaped, grid) for shaped in graph.split_parameters(grid, AXES.index("tp"))
    ]
    return Plan(
        degrees,
        shapes,
        dict(zip(shapes, layouts, strict=True)),
        graph.find_sample_mixing(),
    )


def check_plan_fits(plan: Plan, model: nn.Module, rank_count: int) -> None:
    needed = math.prod(plan.degrees.values())
    if needed != rank_count:
        raise ValueError(f"the plan {plan.parallel} needs {needed} ranks; the job has {rank_count}")
    _check_layouts(plan)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for name in [*shapes, *plan.shapes]:
        if shapes.get(name) != plan.shapes.get(name):
            raise ValueError(
                f"the plan is for another model: {name} is {plan.shapes.get(name, 'absent')} in "
                f"the plan and {shapes.get(name, 'absent')} in the model"
            )
    modules = dict(model.named_modules())
    paths = [*plan.gathered_by, *(chain(*plan.stages.modules) if plan.stages else ())]
    if unknown := [path for path in paths if path not in modules]:
        raise ValueError(f"the plan is for another model: this one has no module {unknown[0]}")


def _check_layouts(plan: Plan) -> None:
    listed = {name for names in plan.gathered_by.values() for name in names}
    if plan.gathered_by and (odd := listed ^ set(plan.shapes)):
        raise ValueError(f"gathered_by and the parameters disagree on {min(odd)}")
    if plan.zero_stage not in (1, 2, 3):
        raise ValueError(f"zero_stage is 1, 2 or 3, not {plan.zero_stage!r}")
    if plan.stages and (plan.degrees["pp"] == 1 or not all(plan.stages.modules)):
        raise ValueError("stages need a pp degree, and at least one module each")
    grid = grid_for(plan.degrees)
    for name, shape in plan.shapes.items():
        dims, pending, ragged = to_shaped(plan.layouts[name], grid, shape).to_tuple()
        axes = {AXES[part[0]] for factors in dims for _, parts, _ in factors for part in parts}
        if pending or ragged or "dp" in axes:
            raise ValueError(f"{name} may only be split over tp, but is {plan.layouts[name]}")


def _encode_stages(stages: Stages) -> str:
    schedule = stages.schedule if isinstance(stages.schedule, str) else stages.schedule.rows
    modules = ",\n".join(f"      {json.dumps(paths)}" for paths in stages.modules)
    return (
        f'{{\n    "schedule": {json.dumps(schedule)},\n'
        f'    "micro_batch": {json.dumps(stages.micro_batch)},\n'
        f'    "recomputed": {json.dumps(stages.recomputed)},\n'
        f'    "stages": [\n{modules}\n    ]\n  }}'
    )


def _decode_stages(fields: Any) -> Stages:
    schedule, size = fields["schedule"], fields["micro_batch"]
    lists = [*fields["stages"], fields["recomputed"]]
    if not all(type(paths) is list and all(type(one) is str for one in paths) for paths in lists):
        raise ValueError("its stages are not lists of module names")
    if size is not None and (type(size) is not int or size < 1):
        raise ValueError(f"its micro_batch is {size!r}")
    return Stages(
        schedule if isinstance(schedule, str) else PipelineSchedule(schedule),
        tuple(map(tuple, fields["stages"])),
        tuple(fields["recomputed"]),
        size,
    )


def _encode_layout(layout: Layout) -> list[list[dict[str, Any]]]:
    def encode(factor: Factor) -> dict[str, Any]:
        axes = [vars(axis) if isinstance(axis, AxisPart) else axis for axis in factor.axes]
        fields = {"extent": factor.extent, "axes": axes, "sizes": factor.sizes}
        return {key: value for key, value in fields.items() if value}

    return [[encode(factor) for factor in factors] for factors in layout.dims]


def _decode_factor(fields: dict[str, Any]) -> Factor:
    axes: list[Axis] = [
        AxisPart(**axis) if isinstance(axis, dict) else axis for axis in fields.get("axes", [])
    ]
    return Factor(fields.get("extent"), axes, fields.get("sizes"))


def _decode_plan(document: Any) -> Plan:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it does not say "format": "{FORMAT}"')
    if document["version"] != VERSION:
        raise ValueError(
            f"it has format version {document['version']!r}, and this Shardwright reads {VERSION}"
        )
    degrees = {name: document["degrees"].get(name, 1) for name in DEGREES}
    if not all(type(degree) is int and 1 <= degree <= 2**20 for degree in degrees.values()):
        raise ValueError(f"its degrees {degrees} are not rank counts")
    parameters = document["parameters"]
    plan = Plan(
        degrees,
        {name: tuple(entry["shape"]) for name, entry in parameters.items()},
        {
            name: Layout(*([*map(_decode_factor, factors)] for factors in entry["layout"]))
            for name, entry in parameters.items()
        },
        document["mixes_samples"],
        document.get("zero_stage", 3),
        dict(document.get("gathered_by", ())),
        _decode_stages(document["pipeline"]) if "pipeline" in document else None,
    )
    _check_layouts(plan)
    return plan
