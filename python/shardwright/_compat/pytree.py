"""Walking nested arguments with `torch.utils._pytree`, which is private in torch 2.11 to 2.16.

`transformers` registers its outputs there, so the public `optree` cannot take its place.
"""

from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = ["TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]
