"""Meshes whose axes are those of others, merged, divided or put side by side.

`mesh["tp"]` is another mesh on each rank, and ranks plan a move between two meshes on the roots
that those are slices of. So a derived mesh gets a root of its own, with the same ranks as the
original's. It is worked out from all of a mesh's *slices*: a tensor of shape `(count, *shape)`.
"""

from collections.abc import Sequence

import torch

from shardwright import _C


def slices_of(mesh: _C.Mesh) -> torch.Tensor:
    """Returns the ranks of this mesh, and of those that the other ranks have in its place."""
    root, axes = mesh.root.grid, mesh.root_axes
    others = [axis for axis in range(len(root.shape)) if axis not in axes]
    ranks = torch.tensor(root.ranks, device="cpu").view(root.shape)
    return ranks.permute(*others, *axes).reshape(-1, *mesh.grid.shape)


def own_slice(slices: torch.Tensor, names: Sequence[str], like: _C.Mesh) -> _C.Mesh:
    """Returns the one of `slices` that this rank is in, with the job and the device of `like`."""
    shape, axes = list(slices.shape[1:]), range(slices.dim() - 1)
    if len(slices) > 1:
        shape, names = [len(slices), *shape], names and ["<slices>", *names]
        axes = range(1, slices.dim())
    grid = _C.Grid(shape, slices.flatten().tolist(), list(names))
    return _C.Mesh.get(like.communicator, grid, like.device).sub_mesh(axes)


def _crossed(outer: torch.Tensor, inner: torch.Tensor) -> torch.Tensor | None:
    """Returns the slices with the axes of both, or None if those do not form a grid."""
    outer_rows = outer.flatten(1).tolist()
    starting_at = {row[0]: row for row in inner.flatten(1).tolist()}
    grids = [
        [starting_at[rank] for rank in row] for row in outer_rows if starting_at.keys() >= set(row)
    ]
    columns = [list(column) for grid in grids for column in zip(*grid, strict=True)]
    if sorted(columns) != sorted(outer_rows):
        return None
    return torch.tensor(grids, device="cpu").view(-1, *outer.shape[1:], *inner.shape[1:])


def joined(first: _C.Mesh, second: _C.Mesh) -> _C.Mesh | None:
    """Returns the mesh with the axes of both, or None if they overlap or are unrelated."""
    if first.root is second.root:
        axes = [*first.root_axes, *second.root_axes]
        return first.root.sub_mesh(axes) if len(set(axes)) == len(axes) else None
    if sorted(first.root.grid.ranks) != sorted(second.root.grid.ranks):
        return None
    if (slices := _crossed(slices_of(first), slices_of(second))) is None:
        return None
    names = [*first.grid.names, *second.grid.names]
    return own_slice(slices, names if len(set(names)) == slices.dim() - 1 else (), first)
