"""From a model's annotations, or a stored plan, to what the core's planner must keep."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from shardwright import _C
from shardwright._model import annotations
from shardwright._model.annotations import Strategy, Use, layout_over_tp
from shardwright._model.boundaries import Boundary
from shardwright._model.info import CapturedModel
from shardwright._plan.modes import Degrees
from shardwright._plan.plan import Plan
from shardwright._plan.plan_fields import tp_grid
from shardwright._tensor.layout import Layout, to_shaped


class Annotated:
    """Collects the strategies that sw.shard has put on a model."""

    def __init__(self, model: nn.Module, uses: Sequence[Use] = ()) -> None:
        self.parameters = annotations.annotated_parameters(model)
        self.edges = [
            (path, is_output, index, strategy)
            for path, own in annotations.annotated_modules(model).items()
            for is_output, strategies in ((False, own.inputs), (True, own.outputs))
            for index, strategy in enumerate(strategies)
            if strategy is not None
        ]
        self.uses = uses
        self._all: list[tuple[str, Strategy, bool]] = [
            *((name, strategy, True) for name, strategy in self.parameters.items()),
            *((path or "the model", strategy, False) for path, _, _, strategy in self.edges),
            *((use.name, use.strategy, use.is_parameter) for use in uses),
        ]

    def __bool__(self) -> bool:
        return bool(self._all)

    def conflict_with(self, degrees: Degrees) -> str | None:
        for name, strategy, is_parameter in self._all:
            replicas, parts = annotations.parts_asked(strategy, is_parameter)
            if replicas not in (1, degrees["dp"] * degrees["fsdp"]) or degrees["tp"] % (parts or 1):
                return (
                    f"the strategy {strategy} of {name} does not fit "
                    f"{_C.describe_degrees(dict(degrees))}. "
                    "An activation's first number counts replicas, and all others must divide tp."
                )
        return None

    def allowed(self, candidates: Sequence[Degrees], takes_least: bool) -> list[Degrees]:
        """Returns the candidates that fit the annotations; with `takes_least`, of the least tp."""
        fitting = [degrees for degrees in candidates if self.conflict_with(degrees) is None]
        if not fitting:
            raise ValueError(self.conflict_with(max(candidates, key=lambda degrees: degrees["tp"])))
        if any(annotations.parts_asked(*entry[1:])[1] is None for entry in self._all):
            return [degrees for degrees in fitting if degrees["tp"] > 1] or fitting
        least = min(degrees["tp"] for degrees in fitting) if takes_least else math.inf
        return [degrees for degrees in fitting if degrees["tp"] <= least]

    def layouts(self, tp: int) -> dict[str, Layout]:
        return {
            name: layout_over_tp(strategy, tp, True) for name, strategy in self.parameters.items()
        }

    def boundaries(self, tp: int) -> list[Boundary]:
        return [Boundary(*edge[:3], layout_over_tp(edge[3], tp, False)) for edge in self.edges]

    def laid_over(self, plan: Plan) -> Plan:
        if conflict := self.conflict_with(plan.degrees):
            raise ValueError(conflict)
        tp = plan.degrees["tp"]
        boundaries = {
            boundary[:3]: boundary for boundary in (*plan.activations, *self.boundaries(tp))
        }
        return replace(
            plan,
            layouts={**plan.layouts, **self.layouts(tp)},
            activations=tuple(boundaries.values()),
        )

    def check_shapes(self, captured: CapturedModel) -> None:
        for path, is_output, index, strategy in self.edges:
            name = f"{'result' if is_output else 'argument'} {index} of {path or 'the model'}"
            for call in (call for call in captured.calls if call.path == path):
                values = call.outputs if is_output else list(call.inputs.values())
                if index >= len(values):
                    raise ValueError(
                        f"sw.shard has a strategy for {name}, "
                        f"which has only {len(values)} tensors there"
                    )
                if values[index] >= 0:
                    annotations.expect_dims(name, strategy, captured.graph.shape_of(values[index]))
        for use in self.uses:
            annotations.expect_dims(
                f"a tensor of {use.name}", use.strategy, captured.graph.shape_of(use.value)
            )


def pins_for(
    captured: CapturedModel, tp: int, layouts: Mapping[str, Layout], boundaries: Sequence[Boundary]
) -> _C.Annotations:
    graph, grid = captured.graph, tp_grid(tp)
    end = graph.node_count()
    parameters = {
        value: to_shaped(layouts[name], grid, graph.shape_of(value))
        for value, name in enumerate(captured.parameter_names)
        if name in layouts
    }
    calls: dict[str, list[int]] = {}
    for index, call in enumerate(captured.calls):
        calls.setdefault(call.path, []).append(index)
    constraints = []

    def add(value: int, nodes: tuple[int, int], layout: Layout, *place: int) -> None:
        # At run time too, a layout that was made for another shape is left out.
        try:
            shaped = to_shaped(layout, grid, graph.shape_of(value))
        except ValueError:
            return
        constraints.append(_C.Constraint(value, nodes, shaped, place[0], bool(place[1]), place[2]))

    for path, is_output, index, layout in boundaries:
        for number in calls.get(path, ()):
            call = captured.calls[number]
            values = call.outputs if is_output else list(call.inputs.values())
            nodes = (call.nodes.stop, end) if is_output else (call.nodes.start, call.nodes.stop)
            if index < len(values) and values[index] >= 0:
                add(values[index], nodes, layout, number, is_output, index)
    for use in captured.uses:
        nodes = use.first_node, end if use.end_node is None else use.end_node
        add(use.value, nodes, layout_over_tp(use.strategy, tp, use.is_parameter), -1, False, 0)
    return _C.Annotations(parameters, constraints)
