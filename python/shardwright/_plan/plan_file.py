"""A plan as JSON that a person can read and diff. docs/planner.md has the format."""

import json
from collections.abc import Iterable
from typing import Any

from shardwright._model.boundaries import AXES, Boundary
from shardwright._plan.plan_fields import DEGREES, PlanFields, Stages, check_plan
from shardwright._plan.schedules import PipelineSchedule
from shardwright._tensor.layout import Axis, AxisPart, Factor, Layout

FORMAT = "shardwright-plan"
VERSION = 3


def _lines(entries: Iterable[Any], depth: int = 1) -> str:
    """Writes a list with a line for each entry, which keeps the file's diffs short."""
    indent = "  " * depth
    lines = ",\n".join(f"{indent}  {json.dumps(entry)}" for entry in entries)
    return f"[\n{lines}\n{indent}]"


def _object(fields: dict[str, str], depth: int) -> str:
    indent = "  " * depth
    return (
        "{\n"
        + ",\n".join(f"{indent}  {json.dumps(key)}: {text}" for key, text in fields.items())
        + f"\n{indent}}}"
    )


def _encode_layout(layout: Layout) -> list[list[dict[str, Any]]]:
    def encode(factor: Factor) -> dict[str, Any]:
        axes = [vars(axis) if isinstance(axis, AxisPart) else axis for axis in factor.axes]
        fields = {"extent": factor.extent, "axes": axes, "sizes": factor.sizes}
        return {key: value for key, value in fields.items() if value}

    return [[encode(factor) for factor in factors] for factors in layout.dims]


def encode_plan(plan: PlanFields) -> str:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "parallel": plan.parallel,
        "degrees": {
            name: plan.degrees[name] for name in DEGREES if name in AXES or plan.degrees[name] > 1
        },
        "order": plan.order,
        **({"zero_stage": plan.zero_stage} if plan.gathered_by else {}),
        **({"head_ways": plan.head_ways} if plan.degrees["cp"] > 1 else {}),
        **({"offload": plan.offload} if plan.offload else {}),
        "micro_batch": plan.micro_batch,
        "mixes_samples": plan.mixes_samples,
    }
    fields = {key: json.dumps(value) for key, value in header.items()}
    if plan.recomputed:
        fields["recompute"] = json.dumps("selective" if plan.recomputes_selectively else "full")
        fields["recomputed"] = _lines(plan.recomputed)
    if stages := plan.stages:
        schedule = stages.schedule if isinstance(stages.schedule, str) else stages.schedule.rows
        fields["pipeline"] = _object(
            {"schedule": json.dumps(schedule), "stages": _lines(stages.modules, 2)}, 1
        )
    if plan.gathered_by:
        # A list, because the order matters.
        fields["gathered_by"] = _lines(plan.gathered_by.items())
    if plan.activations:
        fields["activations"] = _lines(
            {
                "module": path,
                "output" if is_output else "input": index,
                "layout": _encode_layout(layout),
            }
            for path, is_output, index, layout in plan.activations
        )
    if plan.experts:
        fields["experts"] = _lines(plan.experts)
    if plan.kernel_functions:
        fields["kernel_functions"] = _lines(plan.kernel_functions)
    if plan.kernel_modules:
        fields["kernel_modules"] = _lines(plan.kernel_modules)
    if plan.operators:
        fields["operators"] = _lines(plan.operators)
    parameters = {
        name: json.dumps({"shape": shape, "layout": _encode_layout(plan.layouts[name])})
        for name, shape in plan.shapes.items()
    }
    return _object({**fields, "parameters": _object(parameters, 1)}, 0) + "\n"


def _decode_factor(fields: dict[str, Any]) -> Factor:
    axes: list[Axis] = [
        AxisPart(**axis) if isinstance(axis, dict) else axis for axis in fields.get("axes", [])
    ]
    return Factor(fields.get("extent"), axes, fields.get("sizes"))


def _decode_layout(dims: Any) -> Layout:
    return Layout(*([*map(_decode_factor, factors)] for factors in dims))


def _texts(value: Any, what: str) -> tuple[str, ...]:
    if type(value) is not list or not all(type(name) is str for name in value):
        raise ValueError(f"its {what} are not lists of names")
    return tuple(value)


def _decode_boundary(fields: Any) -> Boundary:
    index = fields["input"] if "input" in fields else fields["output"]
    if type(index) is not int or index < 0 or type(fields["module"]) is not str:
        raise ValueError(f"its activation {fields} has no module's name or no index")
    return Boundary(
        fields["module"], "input" not in fields, index, _decode_layout(fields["layout"])
    )


def _decode_stages(fields: Any) -> Stages:
    schedule = fields["schedule"]
    return Stages(
        schedule if isinstance(schedule, str) else PipelineSchedule(schedule),
        tuple(_texts(paths, "stages") for paths in fields["stages"]),
    )


def _decode(document: Any) -> PlanFields:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it does not say "format": "{FORMAT}"')
    if document["version"] != VERSION:
        raise ValueError(
            f"it has format version {document['version']!r}, and this Shardwright reads only "
            f"{VERSION}. Make the plan again"
        )
    degrees = {name: document["degrees"].get(name, 1) for name in DEGREES}
    if not all(type(degree) is int and 1 <= degree <= 2**20 for degree in degrees.values()):
        raise ValueError(f"its degrees {degrees} are not rank counts")
    if (mode := document.get("recompute", "full")) not in ("full", "selective"):
        raise ValueError(f"its recompute is {mode!r}, not 'full' or 'selective'")
    parameters = document["parameters"]
    plan = PlanFields(
        degrees,
        {name: tuple(entry["shape"]) for name, entry in parameters.items()},
        {name: _decode_layout(entry["layout"]) for name, entry in parameters.items()},
        document["mixes_samples"],
        document.get("zero_stage", 3),
        dict(document.get("gathered_by", ())),
        _decode_stages(document["pipeline"]) if "pipeline" in document else None,
        _texts(document["order"], "axes"),
        document["micro_batch"],
        _texts(document.get("recomputed", []), "recomputed modules"),
        mode == "selective",
        tuple(map(_decode_boundary, document.get("activations", ()))),
        _texts(document.get("operators", []), "operators"),
        document.get("head_ways", 1),
        _texts(document.get("experts", []), "experts"),
        _texts(document.get("kernel_functions", []), "kernel functions"),
        _texts(document.get("kernel_modules", []), "kernel modules"),
        _texts(document.get("offload", []), "offloads"),
    )
    check_plan(plan)
    return plan


def decode_plan(text: str | bytes) -> PlanFields:
    try:
        return _decode(json.loads(text))
    except KeyError as error:
        raise ValueError(f"not a valid plan: it lacks {error}") from error
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ValueError(f"not a valid plan: {error}") from error
