"""To and from PyTorch's own DeviceMesh and DTensor."""

from typing import Any

import torch

from shardwright import _C
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.tensor import DTensor

# So that a mesh that has come from PyTorch goes back as itself. Ours are never freed.
_their_meshes: dict[_C.Mesh, Any] = {}


def _our_mesh(theirs: Any) -> DeviceMesh:
    root, names = theirs._get_root_mesh(), theirs.mesh_dim_names
    # A slice must stay one, to be combined with the other slices of its root.
    if root is not theirs and names and set(names) <= set(root.mesh_dim_names):
        ours = _our_mesh(root)[names]
    else:
        ours = DeviceMesh(theirs.device_type, theirs.mesh, mesh_dim_names=names)
    _their_meshes[ours._handle] = theirs
    return ours


def _their_mesh(ours: DeviceMesh) -> Any:
    from torch.distributed.device_mesh import DeviceMesh as TheirMesh

    if ours._handle in _their_meshes:
        return _their_meshes[ours._handle]
    if not torch.distributed.is_initialized():
        raise ValueError("PyTorch's meshes need a process group; start the program with torchrun")
    ours._expect_member()
    if any((ours.mesh.diff(dim=axis) < 0).any() for axis in range(ours.ndim)):
        raise ValueError(f"PyTorch needs ranks that ascend along each axis, unlike {ours}")
    root, names = DeviceMesh._of(ours._handle.root), ours.mesh_dim_names
    if root.ndim > ours.ndim and names and sorted(axes := ours._handle.root_axes) == list(axes):
        theirs = _their_mesh(root)[names]
    else:
        groups = [ours.get_group(axis) for axis in range(ours.ndim)]
        theirs = TheirMesh.from_group(
            groups if ours.ndim > 1 else groups[0],
            ours.device_type,
            ours.mesh,
            mesh_dim_names=names or (tuple(map(str, range(ours.ndim))) if ours.ndim > 1 else None),
        )
    _their_meshes[ours._handle] = theirs
    return theirs


def from_pytorch(value: Any) -> Any:
    """Our counterpart of one of PyTorch's meshes or distributed tensors. Every rank must call it.

    A tensor shares its shard's memory and its gradient. Along an axis where it is neither plainly
    split nor a pending sum, it is replicated first.
    """
    from torch.distributed import tensor as pytorch

    if isinstance(value, pytorch.DeviceMesh):
        return _our_mesh(value)
    if not isinstance(value, pytorch.DTensor):
        raise TypeError(f"expected PyTorch's DTensor or DeviceMesh, not a {type(value).__name__}")

    def is_sum(placement: Any) -> bool:
        return type(placement) is pytorch.Partial and placement.reduce_op == "sum"

    theirs: list[Any] = [
        one if type(one) is pytorch.Shard or is_sum(one) else pytorch.Replicate()
        for one in value.placements
    ]
    ours = [
        _C.Shard(one.dim) if one.is_shard() else _C.Partial() if is_sum(one) else _C.Replicate()
        for one in theirs
    ]
    if tuple(theirs) != value.placements:
        value = value.redistribute(placements=theirs)
    local = value.to_local(
        grad_placements=[pytorch.Replicate() if is_sum(one) else one for one in theirs]
    )
    return DTensor.from_local(local, _our_mesh(value.device_mesh), ours, shape=value.shape)


def to_pytorch(value: Any) -> Any:
    """PyTorch's counterpart of one of our meshes or distributed tensors. Every rank must call it.

    A tensor shares its shard's memory and its gradient. Pending reductions are carried out first,
    and a ragged split becomes `Shard(0)`.
    """
    from torch.distributed import tensor as pytorch

    if isinstance(value, DeviceMesh):
        return _their_mesh(value)
    if not _C.is_distributed(value):
        raise TypeError(f"expected a distributed tensor or a mesh, not a {type(value).__name__}")
    mesh = _their_mesh(value.device_mesh)
    ours = [
        _C.Shard(0)
        if isinstance(one, _C.RaggedShard)
        else one
        if one.is_shard()
        else _C.Replicate()
        for one in value.placements
    ]
    theirs = [
        pytorch.Shard(one.dim) if isinstance(one, _C.Shard) else pytorch.Replicate() for one in ours
    ]
    moved = value.redistribute(placements=ours)
    return pytorch.DTensor.from_local(
        moved.to_local(), mesh, theirs, shape=moved.shape, stride=moved.stride()
    )
