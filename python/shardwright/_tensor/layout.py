"""Layouts as users write them: by axis name, and for any shape that fits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardwright import _C
from shardwright._tensor.mesh import axis_index


@dataclass(frozen=True)
class AxisPart:
    """Names a part of a mesh axis, for a split into fewer pieces than the axis has ranks.

    A rank holds the piece at the position `coordinate // stride % size`.

    Args:
        axis: The name or the index of the axis.
        size: The number of pieces.
        stride: How many neighbouring ranks hold the same piece.

    Example: docs/reference/tensors.md#layouts
    """

    axis: str | int
    size: int
    stride: int = 1


Axis: TypeAlias = str | int | AxisPart
Axes: TypeAlias = Axis | Sequence[Axis] | None


def _as_axes(axes: Axes) -> tuple[Axis, ...]:
    if axes is None:
        return ()
    listed = tuple(axes) if isinstance(axes, tuple | list) else (axes,)
    for axis in listed:
        if not isinstance(axis, str | int | AxisPart):
            raise TypeError(f"a mesh axis is a name, an index or an AxisPart, not {axis!r}")
    return listed


@dataclass(frozen=True, init=False)
class Factor:
    """Describes one factor of a tensor's dimension in a `Layout`, either whole or split.

    A dimension of 2304 features can be seen as 3 times 768, for example, with only the 768 split.

    Args:
        extent: The length of the factor. None takes what the dimension's other factors leave.
        axes: The mesh axis or axes that split it, outermost first. None leaves it whole.
        sizes: Each rank's share. By default the factor is chunked, axis by axis. The sizes may go
            round the ranks several times: (4, 4, 1, 1, 1, 1) gives each of two ranks its half of 8
            queries, 2 keys and 2 values.

    Example: docs/reference/tensors.md#layouts
    """

    extent: int | None
    axes: tuple[Axis, ...]
    sizes: tuple[int, ...] | None

    def __init__(
        self, extent: int | None = None, axes: Axes = None, sizes: Sequence[int] | None = None
    ) -> None:
        if sizes is not None and extent not in (None, sum(sizes)):
            raise ValueError(f"the sizes {tuple(sizes)} do not add up to the extent {extent}")
        if extent is not None and extent < 0:
            raise ValueError(f"a factor cannot have the extent {extent}")
        object.__setattr__(self, "extent", extent if sizes is None else sum(sizes))
        object.__setattr__(self, "axes", _as_axes(axes))
        object.__setattr__(self, "sizes", None if sizes is None else tuple(sizes))


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """Says how a tensor lies on a mesh, with one entry for each of the tensor's dimensions.

    It can stand wherever placements can, and can also express strided and uneven splits. Mesh axes
    that the layout does not name hold replicas.

    Args:
        *dims: For each dimension, None to keep it whole, a mesh axis or a `Factor`, or a tuple of
            either with the outermost first.
        pending: Pairs of a reduction and its axes, in the order in which they apply.
        ragged: A pair of a mesh axis and a `RaggedShard`.

    Example: docs/reference/tensors.md#layouts
    """

    dims: tuple[tuple[Factor, ...], ...]
    pending: tuple[tuple[str, tuple[Axis, ...]], ...]
    ragged: tuple[Axis, _C.RaggedShard] | None

    def __init__(
        self,
        *dims: Axes | Factor | Sequence[Factor],
        pending: Sequence[tuple[str, Axes]] = (),
        ragged: tuple[Axis, _C.RaggedShard] | None = None,
    ) -> None:
        reductions = tuple((name, _as_axes(axes)) for name, axes in pending)
        object.__setattr__(self, "dims", tuple(map(_as_factors, dims)))
        object.__setattr__(self, "pending", reductions)
        object.__setattr__(self, "ragged", ragged and tuple(ragged))

    def __repr__(self) -> str:
        entries = [repr(_shortest_entry(factors)) for factors in self.dims]
        entries += [f"pending={self.pending!r}"] if self.pending else []
        entries += [f"ragged={self.ragged!r}"] if self.ragged else []
        return f"Layout({', '.join(entries)})"


def _as_factors(entry: Any) -> tuple[Factor, ...]:
    listed = entry if isinstance(entry, tuple | list) else [entry]
    if listed and all(isinstance(item, Factor) for item in listed):
        return tuple(listed)
    return (Factor(None, entry),)


def _shortest_entry(factors: tuple[Factor, ...]) -> object:
    if len(factors) > 1:
        return factors
    if factors[0].extent is not None:
        return factors[0]
    axes = factors[0].axes
    return axes if len(axes) > 1 else axes[0] if axes else None


def _extents(factors: tuple[Factor, ...], size: int) -> list[int]:
    stated = [factor.extent for factor in factors if factor.extent is not None]
    rest = size // max(math.prod(stated), 1)
    extents = [rest if factor.extent is None else factor.extent for factor in factors]
    if len(factors) - len(stated) > 1 or math.prod(extents) != size:
        raise ValueError(f"the factors {factors} do not make up a dimension of {size}")
    return extents


def to_shaped(layout: Layout, grid: _C.Grid, shape: Sequence[int]) -> _C.ShapedLayout:
    """Resolves a layout's axis names and open extents for one mesh and one shape."""
    if len(layout.dims) != len(shape):
        raise ValueError(f"{layout} needs one entry for each dimension of {tuple(shape)}")

    def part(axis: Axis) -> tuple[int, int, int]:
        if isinstance(axis, AxisPart):
            return axis_index(grid, axis.axis), axis.size, axis.stride
        index = axis_index(grid, axis)
        return index, grid.shape[index], 1

    dims = [
        [
            (extent, list(map(part, factor.axes)), factor.sizes)
            for factor, extent in zip(factors, _extents(factors, size), strict=True)
        ]
        for factors, size in zip(layout.dims, shape, strict=True)
    ]
    pending = [(name, list(map(part, axes))) for name, axes in layout.pending]
    ragged = None
    if layout.ragged:
        axis, split = layout.ragged
        ragged = (part(axis), len(split.dims), split.local_units)
    return _C.ShapedLayout(grid, (dims, pending, ragged))


def from_shaped(shaped: _C.ShapedLayout, grid: _C.Grid) -> Layout:
    def axis(part: tuple[int, int, int]) -> Axis:
        index, size, stride = part
        name = grid.names[index] if grid.names else index
        return name if size == grid.shape[index] else AxisPart(name, size, stride)

    dims, pending, ragged = shaped.to_tuple()
    return Layout(
        *(
            [
                Factor(extent if len(factors) > 1 else None, list(map(axis, parts)), sizes)
                for extent, parts, sizes in factors
                if len(factors) == 1 or extent > 1 or parts
            ]
            for factors in dims
        ),
        pending=[(name, list(map(axis, parts))) for name, parts in pending],
        ragged=ragged and (axis(ragged[0]), _C.RaggedShard(range(ragged[1]), ragged[2])),
    )
