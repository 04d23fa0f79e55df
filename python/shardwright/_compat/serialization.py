"""Where `torch.save` puts each tensor's bytes, which is private in torch 2.11 to 2.16."""

from typing import Any

import torch

from shardwright._compat.pytree import tree_leaves, tree_map_only


def save_without_data(value: Any, path: str) -> list[int]:
    """Saves nested tensors as holes in the file, and returns where each begins, in their order."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    shapes = [(own.shape, own.dtype) for own in tree_leaves(value) if torch.is_tensor(own)]
    with FakeTensorMode():
        holes = iter([torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in shapes])
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(tree_map_only(torch.Tensor, lambda _: next(holes), value), path)
    with FakeTensorMode():
        stored = tree_leaves(torch.load(path, weights_only=False))
    storages: list[Any] = [own.untyped_storage() for own in stored if torch.is_tensor(own)]
    return [storage._checkpoint_offset for storage in storages]
