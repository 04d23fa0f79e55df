"""Making distributed tensors, and moving them between layouts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from shardwright import _C
from shardwright._tensor.layout import Layout, from_shaped, to_shaped
from shardwright._tensor.mesh import DeviceMesh, mesh_or_current

Placements: TypeAlias = Layout | Sequence[_C.Placement]


def layout_request(
    placements: Placements | None, mesh: _C.Mesh, shape: Sequence[int]
) -> _C.ShapedLayout | Sequence[_C.Placement]:
    if isinstance(placements, Layout):
        return to_shaped(placements, mesh.grid, shape)
    return [_C.Replicate()] * len(mesh.grid.shape) if placements is None else placements


def _local_of(tensor: torch.Tensor, whole: bool, gradient: Placements | None) -> torch.Tensor:
    if gradient is None:
        return _C.local_of(tensor, whole, None)
    return _C.local_of(tensor, whole, layout_request(gradient, _C.mesh_of(tensor), tensor.shape))


class _DTensorType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return _C.is_distributed(instance)


class DTensor(metaclass=_DTensorType):
    """Recognises a distributed tensor, and lists the methods that it adds to a plain one.

    The type of a distributed tensor is `torch.Tensor` or `nn.Parameter`, so ask `isinstance(x,
    DTensor)`. Make one with `distribute_tensor` or `DTensor.from_local`.

    Example: docs/reference/tensors.md
    """

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError("make a distributed tensor with distribute_tensor or DTensor.from_local")

    @staticmethod
    def from_local(
        local_tensor: torch.Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Placements | None = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """Joins the ranks' shards into one distributed tensor, differentiably.

        Args:
            local_tensor: This rank's shard.
            device_mesh: The mesh. The default is that of the enclosing `with mesh:`.
            placements: How the shards lie, as placements or a `Layout`. The default is replicated.
            run_check: Whether replicas take the first one's data.
            shape: The shape of the whole. Without it, the ranks ask each other for their extents,
                which may be uneven. A `Layout` needs it.
            stride: It is accepted and not needed.
        """
        mesh = mesh_or_current(device_mesh)._handle
        if shape is None and isinstance(placements, Layout):
            raise ValueError("from_local needs shape= to go with a Layout")
        request = layout_request(placements, mesh, shape or ())
        result = _C.from_local(local_tensor, mesh, request, shape, run_check, ())
        if run_check and mesh.is_member:
            _copy_first_replica(result)
        return result

    def to_local(self: Any, *, grad_placements: Placements | None = None) -> torch.Tensor:
        """Returns this rank's shard, which shares memory with the tensor.

        Args:
            grad_placements: How the gradient that comes back for the shard lies, if not as the
                tensor does.
        """
        return _local_of(self, False, grad_placements)

    def full_tensor(self: Any, *, grad_placements: Placements | None = None) -> torch.Tensor:
        """Gathers the whole value as a plain tensor. Every rank of the mesh must call this.

        Args:
            grad_placements: How the gradient that comes back lies, if it is not replicated.
        """
        return _local_of(self, True, grad_placements)

    def redistribute(
        self: Any,
        device_mesh: DeviceMesh | None = None,
        placements: Placements | None = None,
        *,
        async_op: bool = False,
    ) -> torch.Tensor:
        """Returns the same value in another layout, or on another mesh, differentiably.

        Args:
            device_mesh: The new mesh. The default is the tensor's own.
            placements: The new placements, or a `Layout`.
            async_op: It changes nothing.
        """
        if placements is None:
            raise ValueError("redistribute needs placements or a Layout")
        mesh = _C.mesh_of(self) if device_mesh is None else mesh_or_current(device_mesh)._handle
        if isinstance(placements, Layout):
            return _C.redistribute(self, mesh, to_shaped(placements, mesh.grid, self.shape))
        return _C.redistribute(self, mesh, placements)

    @property
    def placements(self: Any) -> tuple[_C.Placement, ...]:
        """A placement for each axis of the mesh. It raises for a layout that needs `layout_of`."""
        return _C.placements_of(self)

    @property
    def device_mesh(self: Any) -> DeviceMesh:
        """The mesh that the tensor lies on."""
        return DeviceMesh._of(_C.mesh_of(self))


def _copy_first_replica(tensor: torch.Tensor) -> None:
    mesh = _C.mesh_of(tensor)
    dims, pending, ragged = _C.layout_of(tensor).to_tuple()
    used = [part for factors in dims for _, parts, _ in factors for part in parts]
    used += [part for _, parts in pending for part in parts] + ([ragged[0]] if ragged else [])
    axes = sorted(set(range(len(mesh.grid.shape))) - {axis for axis, _, _ in used})
    if axes:
        local = _C.local_of(tensor.detach(), False, None).data
        local.copy_(mesh.sub_mesh(axes).broadcast(local))


def distribute_tensor(
    tensor: torch.Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
    *,
    src_data_rank: int | None = 0,
) -> torch.Tensor:
    """Splits a whole tensor over a mesh, and returns it as a new leaf.

    Args:
        tensor: The whole tensor.
        device_mesh: The mesh. The default is that of the enclosing `with mesh:`.
        placements: How it should lie, as placements or a `Layout`. The default is replicated.
        src_data_rank: The index in the mesh of the rank whose data counts. With None, each rank
            slices its own tensor, and nothing is sent.

    Example: docs/reference/tensors.md
    """
    mesh = mesh_or_current(device_mesh)._handle
    request = layout_request(placements, mesh, tensor.shape)
    if _C.is_distributed(tensor):
        return _C.redistribute(tensor.detach(), mesh, request).requires_grad_(tensor.requires_grad)
    return _C.distribute(tensor, mesh, request, src_data_rank)


def describe_redistribution(
    tensor: torch.Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
) -> str:
    """Lists the steps that `tensor.redistribute` would take, a line each, and moves nothing.

    Args:
        tensor: A distributed tensor.
        device_mesh: The new mesh. The default is the tensor's own.
        placements: The new placements, or a `Layout`.

    Example: docs/reference/tensors.md#redistribution
    """
    if placements is None:
        raise ValueError("describe_redistribution needs placements or a Layout")
    mesh = _C.mesh_of(tensor) if device_mesh is None else mesh_or_current(device_mesh)._handle
    return _C.describe_redistribution(tensor, mesh, layout_request(placements, mesh, tensor.shape))


def layout_of(tensor: torch.Tensor) -> Layout:
    """Returns a distributed tensor's `Layout`, even one that placements cannot express.

    Args:
        tensor: A distributed tensor.

    Example: docs/reference/tensors.md
    """
    return from_shaped(_C.layout_of(tensor), _C.mesh_of(tensor).grid)


@contextmanager
def implicit_replication() -> Iterator[None]:
    """Does nothing, because plain operands always count as replicated here.

    It exists so that code for PyTorch's DTensor runs unchanged.

    Example: docs/reference/tensors.md#making-tensors
    """
    yield


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Gathers a distributed tensor, and returns a plain one as it is."""
    return _C.local_of(tensor, True, None) if _C.is_distributed(tensor) else tensor
