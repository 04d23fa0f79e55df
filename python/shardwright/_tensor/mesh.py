"""Device meshes, with the methods of PyTorch's."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from shardwright import _C
from shardwright._job.devices import local_device
from shardwright._job.job import Job, current_job
from shardwright._tensor.derived_meshes import joined, own_slice, slices_of

_entered: ContextVar[tuple[DeviceMesh, ...]] = ContextVar("shardwright_meshes", default=())


@dataclass
class _Lineage:
    """What a mesh shares with those that are derived from it."""

    root: _C.Mesh
    # By name, the meshes that `_flatten` has made.
    flattened: dict[str, _C.Mesh] = field(default_factory=dict)
    # By their ranks, the groups that `from_group` has been given.
    groups: dict[tuple[int, ...], Any] = field(default_factory=dict)


class DeviceMesh:
    """Arranges ranks on a grid: any of the job's ranks, in any order.

    Every rank of the mesh must construct it. Other ranks may, and then hold nothing of its tensors.
    `mesh["tp"]` is the sub-mesh along an axis, and within `with mesh:` it is the default mesh.

    Args:
        device_type: Such as "cpu" or "cuda".
        mesh: The ranks, as nested lists or a tensor.
        mesh_dim_names: A name for each axis.
        backend_override: For each axis, it may name only the job's backend or "fake".

    Example: docs/reference/tensors.md#meshes
    """

    _handle: _C.Mesh
    _lineage: _Lineage

    def __init__(
        self,
        device_type: str,
        mesh: Any,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend_override: Iterable[Any] | None = None,
    ) -> None:
        ranks = torch.atleast_1d(torch.as_tensor(mesh, device="cpu"))
        if ranks.numel() > 0 and (ranks.is_floating_point() or ranks.dtype == torch.bool):
            raise TypeError(f"a mesh holds integer ranks, not {ranks.dtype}")
        grid = _C.Grid(ranks.shape, ranks.flatten().tolist(), list(mesh_dim_names or ()))
        job = current_job(device_type)
        _expect_own_backend(backend_override or ())
        self._handle = _C.Mesh.get(job.communicator, grid, local_device(device_type))
        self._lineage = _Lineage(self._handle)
        # Groups are made now, while all members are here, so that get_group never has to wait.
        self._handle.connect()

    @classmethod
    def _of(cls, handle: _C.Mesh, lineage: _Lineage | None = None) -> DeviceMesh:
        mesh = cls.__new__(cls)
        mesh._handle, mesh._lineage = handle, lineage or _Lineage(handle.root)
        return mesh

    @staticmethod
    def from_group(
        group: Any,
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> DeviceMesh:
        """Makes the mesh of a process group's ranks. All of them must call it.

        `get_group` returns the given groups, while distributed tensors use groups of their own.

        Args:
            group: A process group, or a list with this rank's group along each axis.
            device_type: Such as "cpu" or "cuda".
            mesh: The ranks on their grid, which a list of groups needs.
            mesh_dim_names: A name for each axis, which a list of groups needs too.
        """
        is_list = not isinstance(group, dist.ProcessGroup)
        groups = list(group) if is_list else [group]
        if is_list and (not groups or mesh is None or mesh_dim_names is None):
            raise ValueError("a list of process groups has one or more, a mesh and mesh_dim_names")
        members = [dist.get_process_group_ranks(group) for group in groups]
        ranks = torch.as_tensor(members[0] if mesh is None else mesh, device="cpu")
        own = (ranks == dist.get_rank()).nonzero().flatten().tolist()
        lines = [ranks[(*own[:axis], slice(None), *own[axis + 1 :])] for axis in range(ranks.dim())]
        if len(own) != len(groups) or list(map(sorted, members)) != [
            sorted(line.tolist()) for line in lines
        ]:
            raise ValueError(
                f"the mesh {ranks.tolist()} does not have the groups {members} as its axes"
            )
        result = DeviceMesh(device_type, ranks, mesh_dim_names=mesh_dim_names)
        result._lineage.groups = dict(zip(map(tuple, map(sorted, members)), groups, strict=True))
        return result

    @property
    def device_type(self) -> str:
        """The kind of device, such as "cpu" or "cuda"."""
        return self._handle.device.type

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks along each axis."""
        return tuple(self._handle.grid.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def mesh(self) -> torch.Tensor:
        """The ranks, as a tensor of the mesh's shape."""
        return torch.tensor(self._handle.grid.ranks, dtype=torch.int, device="cpu").view(self.shape)

    @property
    def mesh_dim_names(self) -> tuple[str, ...] | None:
        """The names of the axes, or None if they have none."""
        return tuple(self._handle.grid.names) or None

    def size(self, mesh_dim: int | str | None = None) -> int:
        """Returns the number of ranks.

        Args:
            mesh_dim: The index or the name of the axis to count along. By default all ranks count.
        """
        return math.prod(self.shape) if mesh_dim is None else self.shape[self._axis(mesh_dim)]

    def get_rank(self) -> int:
        """Returns this process's rank in the whole job."""
        return self._handle.rank

    def get_coordinate(self) -> tuple[int, ...] | None:
        """Returns this rank's position along each axis, or None if it is not in the mesh."""
        return tuple(self._handle.coordinate) if self._handle.is_member else None

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        """Returns this rank's position along one axis.

        Args:
            mesh_dim: The index or the name of the axis. A mesh of one axis needs none.
        """
        self._expect_member()
        return self._handle.coordinate[self._axis(mesh_dim)]

    def get_group(self, mesh_dim: int | str | None = None) -> Any:
        """Returns the c10d process group along one axis, which numbers its ranks in order.

        Args:
            mesh_dim: The index or the name of the axis. A mesh of one axis needs none.
        """
        self._expect_member()
        if isinstance(mesh_dim, str) and mesh_dim in self._lineage.flattened:
            ranks = self._named_axis(mesh_dim).grid.ranks
        else:
            ranks = self._handle.sub_mesh([self._axis(mesh_dim)]).grid.ranks
        given = self._lineage.groups.get(tuple(sorted(ranks)))
        return current_job(self.device_type).group(ranks) if given is None else given

    def get_all_groups(self) -> list[Any]:
        """Returns the c10d process group along each axis."""
        return [self.get_group(axis) for axis in range(self.ndim)]

    def __getitem__(self, mesh_dim_names: str | Sequence[str]) -> DeviceMesh:
        """Returns the sub-mesh of the named axes that this rank is in."""
        names = [mesh_dim_names] if isinstance(mesh_dim_names, str) else mesh_dim_names
        if set(names) <= set(self._handle.grid.names):
            return self._derived(self._handle.sub_mesh([self._axis(name) for name in names]))
        return DeviceMesh._concatenate([self._derived(self._named_axis(name)) for name in names])

    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: Any = None
    ) -> DeviceMesh:
        """Merges all axes into one, by whose name the root can be sliced from then on.

        Every rank of the root must call it. The default name joins those of the axes with "_".
        """
        _expect_own_backend([backend_override])
        if not (names := self.mesh_dim_names):
            raise RuntimeError(f"{self} needs mesh_dim_names to be flattened")
        name = mesh_dim_name or "_".join(names)
        if names == (name,):
            return self
        handle = own_slice(slices_of(self._handle).flatten(1), [name], self._handle)
        if name in self._lineage.root.grid.names or (
            self._lineage.flattened.setdefault(name, handle) is not handle
        ):
            raise ValueError(f"{name!r} already names other ranks of this mesh; pass another name")
        handle.connect()
        return self._derived(handle)

    def _unflatten(
        self,
        dim: int | str,
        mesh_sizes: Sequence[int],
        mesh_dim_names: Sequence[str],
        backend_override: Mapping[Any, Any] | None = None,
    ) -> DeviceMesh:
        """Divides one axis into several. Every rank of the root must call it."""
        _expect_own_backend((backend_override or {}).values())
        axis, names = self._axis(dim), self._handle.grid.names
        if len(mesh_sizes) != len(mesh_dim_names) or len(names) < self.ndim - 1:
            raise RuntimeError(f"each axis needs a name, both of {self} and of {mesh_sizes}")
        if math.prod(mesh_sizes) != self.shape[axis] or min(mesh_sizes, default=0) < 1:
            raise ValueError(f"{self.shape[axis]} ranks cannot form axes of {tuple(mesh_sizes)}")
        names[axis : axis + 1] = mesh_dim_names
        slices = slices_of(self._handle).unflatten(axis + 1, tuple(mesh_sizes))
        handle = own_slice(slices, names, self._handle)
        handle.connect()
        return self._derived(handle)

    @staticmethod
    def _concatenate(device_mesh_list: Sequence[DeviceMesh]) -> DeviceMesh:
        """Returns the mesh with the axes of all of these, which are parts of one root."""
        first, *rest = device_mesh_list
        handle = first._handle
        for mesh in rest:
            if (longer := joined(handle, mesh._handle)) is None:
                raise RuntimeError(f"{device_mesh_list} overlap, or are parts of different meshes")
            handle = longer
        return first._derived(handle)

    def _get_root_mesh(self) -> DeviceMesh:
        return self._derived(self._lineage.root)

    def _derived(self, handle: _C.Mesh) -> DeviceMesh:
        return DeviceMesh._of(handle, self._lineage)

    def _named_axis(self, name: str) -> _C.Mesh:
        if name in self._handle.grid.names:
            return self._handle.sub_mesh([self._axis(name)])
        flattened = self._lineage.flattened.get(name)
        if flattened is None or not set(flattened.grid.ranks) <= set(self._handle.grid.ranks):
            raise KeyError(f"{self} has no axis named {name!r}")
        return flattened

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


def _expect_own_backend(overrides: Iterable[Any]) -> None:
    """Accepts the job's own backend, and "fake", by which PyTorch saves a group that is unused."""
    for override in overrides:
        name, options = override if isinstance(override, tuple) else (override, None)
        # It reads like "cpu:gloo,cuda:nccl".
        own = re.split("[:,]", dist.get_backend_config())[1::2] if dist.is_initialized() else [name]
        if options is not None or name not in (None, "fake", *own):
            raise NotImplementedError(
                f"every axis uses the job's backend with its options, and not {override!r}. Leave "
                "backend_override out."
            )


def axis_index(grid: _C.Grid, axis: int | str) -> int:
    if isinstance(axis, str):
        return grid.axis_named(axis)
    count = len(grid.shape)
    if not -count <= axis < count:
        raise ValueError(f"a mesh of {count} axes has no axis {axis}")
    return axis % count


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: Mapping[Any, Any] | None = None,
) -> DeviceMesh:
    """Makes a mesh of the ranks 0, 1, 2 and so on. It joins the job first if the program has not.

    Args:
        device_type: Such as "cpu" or "cuda".
        mesh_shape: The number of ranks along each axis. Ranks are neighbours along the last.
        mesh_dim_names: A name for each axis.
        backend_override: By axis, it may name only the job's backend or "fake".

    Example: docs/reference/tensors.md
    """
    if any(size < 1 for size in mesh_shape):
        raise ValueError(f"a mesh cannot have the shape {tuple(mesh_shape)}")
    ranks = torch.arange(math.prod(mesh_shape), device="cpu").view(tuple(mesh_shape))
    overrides = (backend_override or {}).values()
    return DeviceMesh(device_type, ranks, mesh_dim_names=mesh_dim_names, backend_override=overrides)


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
