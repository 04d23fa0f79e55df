"""sw.shard: layouts that the user lays down for parameters, modules and operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import nn

from shardwright import _C
from shardwright._model.boundaries import AXES, constrained, with_tensors_replaced
from shardwright._tensor.layout import AxisPart, Factor, Layout
from shardwright._tensor.nested import tensors_in

Target = TypeVar("Target")
# A Layout, or for each dimension None, axis names, or a number of parts.
Strategy: TypeAlias = Layout | tuple[Any, ...]
Strategies: TypeAlias = tuple[Strategy | None, ...]
_MARK = "_shardwright_annotation"


@dataclass(frozen=True)
class ModuleAnnotation:
    inputs: Strategies
    outputs: Strategies
    parameters: Mapping[str, Strategy]


@dataclass(frozen=True)
class Use:
    """A tensor that an annotated function took or gave in a capture."""

    name: str
    value: int
    strategy: Strategy
    is_parameter: bool
    first_node: int
    # None for a result.
    end_node: int | None


def _has_counts(strategy: Strategy) -> bool:
    return isinstance(strategy, tuple) and any(type(entry) is int for entry in strategy)


def _axis_names(layout: Layout) -> list[set[Any]]:
    return [
        {
            axis.axis if isinstance(axis, AxisPart) else axis
            for factor in dim
            for axis in factor.axes
        }
        for dim in layout.dims
    ]


def _checked(strategy: Any, is_parameter: bool) -> Strategy:
    if not isinstance(strategy, Layout | tuple | list):
        raise TypeError(
            "a strategy is a Layout, or a tuple with an entry for each dimension, such as "
            f"(None, 'tp') or (1, 2), not {strategy!r}"
        )
    own = strategy if isinstance(strategy, Layout) else tuple(strategy)
    if isinstance(own, tuple) and any(isinstance(entry, int) for entry in own):
        if not all(entry is None or (type(entry) is int and entry >= 1) for entry in own):
            raise ValueError(f"{own} must hold positive numbers of parts, or else axis names")
        return own
    layout = own if isinstance(own, Layout) else Layout(*own)
    if layout.pending or layout.ragged:
        raise ValueError(f"sw.shard takes splits only, not {layout}")
    for dim, names in enumerate(_axis_names(layout)):
        if unknown := names - set(AXES):
            raise ValueError(f"a plan has the axes {AXES}, but {layout} names {unknown.pop()!r}")
        if "dp" in names and (is_parameter or dim > 0):
            raise ValueError(
                f"in {layout}, dp can only split the first dimension of an activation. To shard "
                "parameters over the replicas, give an fsdp degree."
            )
    return layout


def _all_checked(strategies: Any) -> Strategies:
    if strategies is None:
        return ()
    if not isinstance(strategies, tuple | list):
        raise TypeError(f"expected a tuple with a strategy for each tensor, not {strategies!r}")
    return tuple(None if entry is None else _checked(entry, False) for entry in strategies)


def parts_asked(strategy: Strategy, is_parameter: bool) -> tuple[int, int | None]:
    """Returns how many replicas it names, and how many parts of tp, or None for any number."""
    if isinstance(strategy, Layout):
        return 1, None if any("tp" in names for names in _axis_names(strategy)) else 1
    counts = [entry or 1 for entry in strategy]
    return (1, math.prod(counts)) if is_parameter else (counts[0], math.prod(counts[1:]))


def layout_over_tp(strategy: Strategy, tp: int, is_parameter: bool) -> Layout:
    """Returns the strategy's layout within one replica. The plan itself splits the samples."""
    if isinstance(strategy, Layout):

        def without_replicas(factor: Factor) -> Factor:
            axes = [axis for axis in factor.axes if getattr(axis, "axis", axis) != "dp"]
            return factor if len(axes) == len(factor.axes) else Factor(factor.extent, axes)

        return Layout(*([*map(without_replicas, dim)] for dim in strategy.dims))
    entries: list[Any] = []
    stride = tp
    for dim, count in enumerate(entry or 1 for entry in strategy):
        if count == 1 or (dim == 0 and not is_parameter):
            entries.append(None)
            continue
        if stride % count:
            raise ValueError(f"the parts {strategy} do not divide tp={tp}")
        stride //= count
        entries.append("tp" if count == tp else AxisPart("tp", count, stride))
    return Layout(*entries)


_recording: ContextVar[tuple[_C.Capture, list[Use], int] | None] = ContextVar("uses", default=None)


@contextmanager
def recording_uses(capture: _C.Capture, parameter_count: int) -> Iterator[list[Use]]:
    uses: list[Use] = []
    token = _recording.set((capture, uses, parameter_count))
    try:
        yield uses
    finally:
        _recording.reset(token)


def paired(name: str, strategies: Strategies, tensors: Sequence[Any]) -> list[tuple[Any, Strategy]]:
    if len(strategies) > len(tensors):
        raise ValueError(f"{name} has {len(strategies)} strategies for {len(tensors)} tensors")
    return [pair for pair in zip(tensors, strategies, strict=False) if pair[1] is not None]  # type: ignore[misc]


def _annotated(function: Callable[..., Any], inputs: Strategies, outputs: Strategies) -> Any:
    name = f"sw.shard({getattr(function, '__name__', function)})"

    def record(
        arguments: Any, keywords: Any, capture: _C.Capture, uses: list[Use], count: int
    ) -> Any:
        first = capture.node_count()
        taken = paired(name, inputs, [*map(capture.value_of, tensors_in((arguments, keywords)))])
        output = function(*arguments, **keywords)
        given = paired(name, outputs, [*map(capture.value_of, tensors_in(output))])
        end = capture.node_count()
        for pairs, nodes in ((taken, (first, end)), (given, (end, None))):
            uses.extend(
                Use(name, value, strategy, value < count, *nodes)
                for value, strategy in pairs
                if value >= 0
            )
        return output

    def moved(values: Any, strategies: Strategies, mesh: _C.Mesh) -> Any:
        changes = {}
        for tensor, strategy in paired(name, strategies, list(tensors_in(values))):
            # A gathered weight is no nn.Parameter, but no activation has its first parts on tp.
            is_weight = isinstance(tensor, nn.Parameter) or (
                _has_counts(strategy)
                and parts_asked(strategy, False)[0] not in (1, mesh.grid.shape[0])
            )
            layout = layout_over_tp(strategy, mesh.grid.shape[1], is_weight)
            changes[id(tensor)] = constrained(tensor, layout, mesh)
        return with_tensors_replaced(values, changes)

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        if (recording := _recording.get()) is not None:
            return record(arguments, keywords, *recording)
        meshes = (
            _C.mesh_of(tensor)
            for tensor in tensors_in((arguments, keywords))
            if _C.is_distributed(tensor)
        )
        mesh = next((mesh for mesh in meshes if tuple(mesh.grid.names) == AXES), None)
        if mesh is None:
            return function(*arguments, **keywords)
        arguments, keywords = moved((arguments, keywords), inputs, mesh)
        return moved(function(*arguments, **keywords), outputs, mesh)

    return run


def shard(
    target: Target,
    in_strategy: Any = None,
    out_strategy: Any = None,
    parameter_plan: Mapping[str, Any] | None = None,
) -> Target:
    """Lays down how a parameter, a module or a function is split. Call it before `parallelize`.

    The planner keeps such annotations, and chooses the rest. A strategy is a `Layout`, or a tuple
    with an entry for each dimension. That entry is None or "tp", or else the number of parts.

    Args:
        target: A parameter, a module or a function.
        in_strategy: For a parameter, its strategy. Otherwise a tuple with a strategy, or None, for
            each tensor among the arguments.
        out_strategy: Such a tuple for the results.
        parameter_plan: For a module, a strategy for each of the parameters that it names.

    Returns:
        The parameter or the module itself. For a function it returns a wrapper, which the model
        must call in the function's place.

    Example: docs/planner.md#annotations
    """
    if isinstance(target, torch.Tensor):
        if not isinstance(target, nn.Parameter) or out_strategy is not None or parameter_plan:
            raise TypeError(
                "of tensors, sw.shard takes a parameter and one strategy. For an activation, "
                "annotate the module or the function that reads it."
            )
        _expect_plain([target])
        vars(target)[_MARK] = _for_parameter("the parameter", target, in_strategy)
        return target
    inputs, outputs = _all_checked(in_strategy), _all_checked(out_strategy)
    if isinstance(target, nn.Module):
        _expect_plain(list(target.parameters()))
        named = dict(target.named_parameters(remove_duplicate=False))
        if unknown := set(parameter_plan or ()) - set(named):
            raise ValueError(
                f"parameter_plan names '{min(unknown)}', but there are {list(named)[:8]}"
            )
        plan = {
            name: _for_parameter(name, named[name], strategy)
            for name, strategy in (parameter_plan or {}).items()
        }
        vars(target)[_MARK] = ModuleAnnotation(inputs, outputs, plan)
        return target
    if not callable(target) or parameter_plan:
        raise TypeError(f"sw.shard takes a parameter, a module or a function, not {target!r}")
    return cast(Target, _annotated(target, inputs, outputs))


def _expect_plain(parameters: Sequence[torch.Tensor]) -> None:
    if any(map(_C.is_distributed, parameters)):
        raise ValueError("this is already distributed; call sw.shard before parallelize")


def _for_parameter(name: str, parameter: torch.Tensor, strategy: Any) -> Strategy:
    checked = _checked(strategy, True)
    expect_dims(name, checked, parameter.shape)
    return checked


def expect_dims(name: str, strategy: Strategy, shape: Sequence[int]) -> None:
    if len(strategy.dims if isinstance(strategy, Layout) else strategy) != len(shape):
        raise ValueError(f"{name} has the shape {tuple(shape)}, but its strategy is {strategy}")


def annotated_modules(model: nn.Module) -> dict[str, ModuleAnnotation]:
    return {
        path: vars(module)[_MARK] for path, module in model.named_modules() if _MARK in vars(module)
    }


def annotated_parameters(model: nn.Module) -> dict[str, Strategy]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    found = {
        names[id(model.get_submodule(path).get_parameter(name))]: strategy
        for path, annotation in annotated_modules(model).items()
        for name, strategy in annotation.parameters.items()
    }
    return found | {
        name: vars(parameter)[_MARK]
        for name, parameter in model.named_parameters()
        if _MARK in vars(parameter)
    }
