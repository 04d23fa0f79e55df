"""Device meshes, with the methods of PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from shardwright import _C
from shardwright._job.devices import local_device
from shardwright._job.job import Job, current_job

_entered: ContextVar[tuple[DeviceMesh, ...]] = ContextVar("shardwright_meshes", default=())


class DeviceMesh:
    """Ranks arranged on a grid: any of the job's ranks, in any order.

    Every rank of the mesh must construct it. Other ranks may, and then hold nothing of its tensors.
    """

    _handle: _C.Mesh

    def __init__(
        self, device_type: str, mesh: Any, *, mesh_dim_names: Sequence[str] | None = None
    ) -> None:
        ranks = torch.atleast_1d(torch.as_tensor(mesh, device="cpu"))
        if ranks.numel() > 0 and (ranks.is_floating_point() or ranks.dtype == torch.bool):
            raise TypeError(f"a mesh holds integer ranks, not {ranks.dtype}")
        grid = _C.Grid(ranks.shape, ranks.flatten().tolist(), list(mesh_dim_names or ()))
        job = current_job(device_type)
        self._handle = _C.Mesh.get(job.communicator, grid, local_device(device_type))
        # Groups are made now, while all members are here, so that get_group never has to wait.
        self._handle.connect()

    @classmethod
    def _of(cls, handle: _C.Mesh) -> DeviceMesh:
        mesh = cls.__new__(cls)
        mesh._handle = handle
        return mesh

    @property
    def device_type(self) -> str:
        return self._handle.device.type

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._handle.grid.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mesh(self) -> torch.Tensor:
        return torch.tensor(self._handle.grid.ranks, dtype=torch.int, device="cpu").view(self.shape)

    @property
    def mesh_dim_names(self) -> tuple[str, ...] | None:
        return tuple(self._handle.grid.names) or None

    def size(self, mesh_dim: int | str | None = None) -> int:
        return math.prod(self.shape) if mesh_dim is None else self.shape[self._axis(mesh_dim)]

    def get_rank(self) -> int:
        return self._handle.rank

    def get_coordinate(self) -> tuple[int, ...] | None:
        return tuple(self._handle.coordinate) if self._handle.is_member else None

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        self._expect_member()
        return self._handle.coordinate[self._axis(mesh_dim)]

    def get_group(self, mesh_dim: int | str | None = None) -> Any:
        """Returns the c10d process group along one axis, which numbers its ranks in order."""
        self._expect_member()
        ranks = self._handle.sub_mesh([self._axis(mesh_dim)]).grid.ranks
        return current_job(self.device_type).group(ranks)

    def __getitem__(self, mesh_dim_names: str | Sequence[str]) -> DeviceMesh:
        """Returns the sub-mesh of the named axes that this rank is in."""
        names = [mesh_dim_names] if isinstance(mesh_dim_names, str) else mesh_dim_names
        for name in names:
            if name not in self._handle.grid.names:
                raise KeyError(f"{self} has no axis named {name!r}")
        return DeviceMesh._of(self._handle.sub_mesh([self._axis(name) for name in names]))

    def __enter__(self) -> DeviceMesh:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self._handle.same_as(other._handle)

    def __hash__(self) -> int:
        return hash((self.shape, self._handle.grid.ranks[0]))

    def __deepcopy__(self, memo: dict[int, Any]) -> DeviceMesh:
        return self

    def __repr__(self) -> str:
        names = f", mesh_dim_names={self.mesh_dim_names}" if self.mesh_dim_names else ""
        return f"DeviceMesh({self.device_type!r}, {self.mesh.tolist()}{names})"

    def _axis(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None and self.ndim > 1:
            raise ValueError(f"{self} has several axes; say which with mesh_dim")
        return axis_index(self._handle.grid, mesh_dim or 0)

    def _expect_member(self) -> None:
        if not self._handle.is_member:
            raise ValueError(f"rank {self.get_rank()} is not in {self}")


def axis_index(grid: _C.Grid, axis: int | str) -> int:
    if isinstance(axis, str):
        return grid.axis_named(axis)
    count = len(grid.shape)
    if not -count <= axis < count:
        raise ValueError(f"a mesh of {count} axes has no axis {axis}")
    return axis % count


def init_device_mesh(
    device_type: str, mesh_shape: Sequence[int], *, mesh_dim_names: Sequence[str] | None = None
) -> DeviceMesh:
    """Makes a mesh of ranks 0, 1, 2 and so on. It joins the job first if the program has not."""
    if any(size < 1 for size in mesh_shape):
        raise ValueError(f"a mesh cannot have the shape {tuple(mesh_shape)}")
    ranks = torch.arange(math.prod(mesh_shape), device="cpu").view(tuple(mesh_shape))
    return DeviceMesh(device_type, ranks, mesh_dim_names=mesh_dim_names)


def mesh_or_current(mesh: DeviceMesh | None) -> DeviceMesh:
    if isinstance(mesh, DeviceMesh):
        return mesh
    if mesh is not None:
        kind = type(mesh)
        raise TypeError(f"expected a shardwright.DeviceMesh, not {kind.__module__}.{kind.__name__}")
    if not _entered.get():
        raise ValueError("no device mesh: pass one, or call this inside `with mesh:`")
    return _entered.get()[-1]


@functools.cache
def lone_mesh(device: torch.device) -> _C.Mesh:
    """Returns a mesh that belongs to no job, on which one rank can compute alone."""
    return _C.Mesh.get(Job(None).communicator, _C.Grid([1], [0], []), device)
