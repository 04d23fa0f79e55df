"""What PyTorch's DeviceMesh keeps private in torch 2.11 to 2.16."""

from typing import Any


def root_mesh_of(mesh: Any) -> Any:
    """Returns the mesh that this one was sliced from, or itself."""
    return mesh._get_root_mesh()


def all_slices_of(mesh: Any) -> Any:
    """Returns the ranks of this mesh, and of those that other ranks have in its place."""
    return mesh._layout.remap_to_tensor(mesh._rank_map)
