"""Converting to and from PyTorch's own DeviceMesh and DTensor."""

from typing import Any

import torch

from shardwright import _C
from shardwright._compat.device_mesh import all_slices_of, root_mesh_of
from shardwright._tensor.derived_meshes import own_slice
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.tensor import DTensor

# It lets a mesh that has come from PyTorch go back as itself. Ours are never freed.
_pytorch_meshes: dict[_C.Mesh, Any] = {}


def _shardwright_mesh(theirs: Any) -> DeviceMesh:
    root, names = root_mesh_of(theirs), theirs.mesh_dim_names
    # A slice must stay one, to be combined with the other slices of its root.
    if root is theirs or not names:
        ours = DeviceMesh(theirs.device_type, theirs.mesh, mesh_dim_names=names)
    elif set(names) <= set(root.mesh_dim_names):
        ours = _shardwright_mesh(root)[names]
    else:
        parent = _shardwright_mesh(root)
        ours = parent._derived(own_slice(all_slices_of(theirs), names, parent._handle))
        ours._handle.connect()
    _pytorch_meshes[ours._handle] = theirs
    return ours


def _pytorch_mesh(ours: DeviceMesh) -> Any:
    from torch.distributed.device_mesh import DeviceMesh as PyTorchMesh

    if ours._handle in _pytorch_meshes:
        return _pytorch_meshes[ours._handle]
    if not torch.distributed.is_initialized():
        raise ValueError("PyTorch's meshes need a process group; start the program with torchrun")
    ours._expect_member()
    if any((ours.mesh.diff(dim=axis) < 0).any() for axis in range(ours.ndim)):
        raise ValueError(f"PyTorch needs ranks that ascend along each axis, unlike {ours}")
    root, names = DeviceMesh._of(ours._handle.root), ours.mesh_dim_names
    if root.ndim > ours.ndim and names and sorted(axes := ours._handle.root_axes) == list(axes):
        theirs = _pytorch_mesh(root)[names]
    else:
        groups = [ours.get_group(axis) for axis in range(ours.ndim)]
        theirs = PyTorchMesh.from_group(
            groups if ours.ndim > 1 else groups[0],
            ours.device_type,
            ours.mesh,
            mesh_dim_names=names or (tuple(map(str, range(ours.ndim))) if ours.ndim > 1 else None),
        )
    _pytorch_meshes[ours._handle] = theirs
    return theirs


def from_pytorch(value: Any) -> Any:
    """Converts one of PyTorch's meshes or distributed tensors to Shardwright's.

    Every rank must call it. A tensor shares its shard's memory and its gradient with the result.
    Along an axis where it is neither plainly split nor a pending sum, it is replicated first.

    Args:
        value: A `DeviceMesh` or a `DTensor` of PyTorch.

    Example: docs/guides/migrating.md#from-pytorch
    """
    from torch.distributed import tensor as pytorch

    if isinstance(value, pytorch.DeviceMesh):
        return _shardwright_mesh(value)
    if not isinstance(value, pytorch.DTensor):
        raise TypeError(f"expected PyTorch's DTensor or DeviceMesh, not a {type(value).__name__}")

    def is_sum(placement: Any) -> bool:
        return type(placement) is pytorch.Partial and placement.reduce_op == "sum"

    theirs: list[Any] = [
        placement if type(placement) is pytorch.Shard or is_sum(placement) else pytorch.Replicate()
        for placement in value.placements
    ]
    ours = [
        _C.Shard(placement.dim)
        if placement.is_shard()
        else _C.Partial()
        if is_sum(placement)
        else _C.Replicate()
        for placement in theirs
    ]
    if tuple(theirs) != value.placements:
        value = value.redistribute(placements=theirs)
    local = value.to_local(
        grad_placements=[
            pytorch.Replicate() if is_sum(placement) else placement for placement in theirs
        ]
    )
    return DTensor.from_local(local, _shardwright_mesh(value.device_mesh), ours, shape=value.shape)


def to_pytorch(value: Any) -> Any:
    """Converts one of Shardwright's meshes or distributed tensors to PyTorch's.

    Every rank must call it. A tensor shares its shard's memory and its gradient with the result.
    Pending reductions are carried out first, and a ragged split becomes `Shard(0)`.

    Args:
        value: A `DeviceMesh` or a distributed tensor of Shardwright.

    Example: docs/guides/migrating.md#from-pytorch
    """
    from torch.distributed import tensor as pytorch

    if isinstance(value, DeviceMesh):
        return _pytorch_mesh(value)
    if not _C.is_distributed(value):
        raise TypeError(f"expected a distributed tensor or a mesh, not a {type(value).__name__}")
    mesh = _pytorch_mesh(value.device_mesh)
    ours = [
        _C.Shard(0)
        if isinstance(placement, _C.RaggedShard)
        else placement
        if placement.is_shard()
        else _C.Replicate()
        for placement in value.placements
    ]
    theirs = [
        pytorch.Shard(placement.dim) if isinstance(placement, _C.Shard) else pytorch.Replicate()
        for placement in ours
    ]
    moved = value.redistribute(placements=ours)
    return pytorch.DTensor.from_local(
        moved.to_local(), mesh, theirs, shape=moved.shape, stride=moved.stride()
    )
