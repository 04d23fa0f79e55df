"""Activations that a plan moves into another layout, at the edge of a module."""

import copy
import functools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.pytree import tree_flatten, tree_map_only, tree_unflatten
from shardwright._tensor.layout import Layout, to_shaped
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.overlap import scattering

dynamo.trace_when_called(__file__)

# The axes of a plan's mesh. The first counts through dp, fsdp and cp, so the ranks that shard one
# copy are neighbours on it.
AXES = ("dp", "tp")


class Boundary(NamedTuple):
    """A tensor among a module's arguments or results, and the layout that it is moved into."""

    module: str
    is_output: bool
    position: int
    layout: Layout


@functools.lru_cache(maxsize=1024)
def _shaped(layout: Layout, mesh: _C.Mesh, shape: torch.Size) -> _C.ShapedLayout | None:
    try:
        return to_shaped(layout, mesh.grid, shape)
    except ValueError:
        return None


def constrained(tensor: torch.Tensor, layout: Layout, mesh: _C.Mesh) -> torch.Tensor:
    """Moves the tensor into the layout. One made for another shape is skipped, which is safe."""
    shaped = _shaped(layout, mesh, tensor.shape)
    return (
        tensor if shaped is None or _C.is_shape_only(tensor) else _C.constrain(tensor, mesh, shaped)
    )


def with_tensors_replaced(values: Any, changes: Mapping[int, torch.Tensor]) -> Any:
    """Returns nested values in which each tensor whose id is in `changes` is replaced."""
    if isinstance(values, torch.Tensor):
        return changes.get(id(values), values)
    if all(key == id(tensor) for key, tensor in changes.items()):
        return values
    return tree_map_only(torch.Tensor, lambda tensor: changes.get(id(tensor), tensor), values)


# A graph of the compiler can hold a number, but no layout. Alike blocks get the same numbers.
_targets: list[tuple[Layout, _C.Mesh]] = []


def _number_of(layout: Layout, mesh: _C.Mesh) -> int:
    if (layout, mesh) not in _targets:
        _targets.append((layout, mesh))
    return _targets.index((layout, mesh))


@dynamo.opaque_when_traced
def _constrained_to(tensor: torch.Tensor, target: int) -> torch.Tensor:
    return tensor.clone() if dynamo.is_traced(tensor) else constrained(tensor, *_targets[target])


def _traced_moves(values: Any, targets: Sequence[tuple[int, int]]) -> Any:
    leaves, outline = tree_flatten(values)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    for position, target in targets:
        if position < len(tensors):
            moved = _constrained_to(tensors[position], target)
            leaves = [moved if leaf is tensors[position] else leaf for leaf in leaves]
    return tree_unflatten(leaves, outline)


class _BoundedForward:
    """Wraps a module's `forward`, and moves its arguments and results into their layouts."""

    def __init__(self, module: nn.Module, boundaries: Sequence[Boundary], mesh: _C.Mesh) -> None:
        self.__wrapped__, self._mesh = module.forward, mesh
        self._inputs = [boundary for boundary in boundaries if not boundary.is_output]
        self._outputs = [boundary for boundary in boundaries if boundary.is_output]
        self._columns = module.out_features if isinstance(module, nn.Linear) else None
        self._traced_inputs, self._traced_outputs = (
            tuple((own.position, _number_of(own.layout, mesh)) for own in side)
            for side in (self._inputs, self._outputs)
        )

    def _moved(self, values: Any, boundaries: Sequence[Boundary]) -> Any:
        tensors = list(tensors_in(values))
        changes = {
            id(tensors[position]): constrained(tensors[position], layout, self._mesh)
            for _, _, position, layout in boundaries
            if position < len(tensors)
        }
        return with_tensors_replaced(values, changes)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            if not dynamo.takes_distributed_tensors:
                return dynamo.eagerly(self, *arguments, **keywords)
            arguments, keywords = _traced_moves((arguments, keywords), self._traced_inputs)
            return _traced_moves(self.__wrapped__(*arguments, **keywords), self._traced_outputs)
        if self._inputs:
            arguments, keywords = self._moved((arguments, keywords), self._inputs)
        overlap: Any = nullcontext()
        if self._columns and self._outputs and arguments:
            target = functools.partial(_shaped, self._outputs[0].layout, self._mesh)
            overlap = scattering(arguments[0], self._columns, self._mesh, target)
        with overlap:
            return self._moved(self.__wrapped__(*arguments, **keywords), self._outputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_BoundedForward":
        copied = memo[id(self)] = copy.copy(self)
        copied.__wrapped__ = copy.deepcopy(self.__wrapped__, memo)
        return copied


def install_boundaries(model: nn.Module, boundaries: Sequence[Boundary], mesh: _C.Mesh) -> None:
    by_module: dict[str, list[Boundary]] = {}
    for boundary in boundaries:
        by_module.setdefault(boundary.module, []).append(boundary)
    for path, own in by_module.items():
        module = model.get_submodule(path)
        module.forward = _BoundedForward(module, own, mesh)
