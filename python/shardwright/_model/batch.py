"""A batch is a dict of a model's keyword arguments. Its tensors' first dimension counts samples."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from shardwright._compat.pytree import tree_leaves, tree_map

Batch: TypeAlias = Mapping[str, Any]


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def count_rows(batch: Batch) -> int:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a batch is a dict of the model's keyword arguments, not a {type(batch).__name__}"
        )
    sizes = [len(value) for value in tree_leaves(dict(batch)) if _has_rows(value)]
    if not sizes or sizes[0] == 0:
        raise ValueError("the batch holds no tensor with at least one row")
    if _has_rows(batch.get("input_ids")):
        return len(batch["input_ids"])
    # A tensor of one row, such as shared position_ids, is broadcast against the others.
    return next((size for size in sizes if size != 1), 1)


def main_input_of(model: torch.nn.Module, batch: Batch) -> str | None:
    """The argument that is split. The others are sliced to fit what it leads to."""
    rows = count_rows(batch)
    others = sorted(batch, key=lambda name: name.endswith(("mask", "position_ids", "type_ids")))
    for name in [getattr(model, "main_input_name", ""), "inputs_embeds", *others]:
        value = batch.get(name)
        if name != "labels" and isinstance(value, torch.Tensor) and value.shape[:1] == (rows,):
            return name
    return None


def shared_inputs(batch: Batch) -> set[str]:
    """The arguments that this batch shows to have no row for each sample, such as a mask."""
    rows = count_rows(batch)
    return {
        name for name, value in batch.items() if _has_rows(value) and len(value) not in (1, rows)
    }


def map_samples(batch: Batch, rows: int, change: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    """Applies `change` to the tensors that have one row for each sample."""
    changed: dict[str, Any] = tree_map(
        lambda value: change(value) if _has_rows(value) and len(value) == rows else value,
        dict(batch),
    )
    return changed


def map_tensors(batch: Batch, change: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    changed: dict[str, Any] = tree_map(
        lambda value: change(value) if isinstance(value, torch.Tensor) else value, dict(batch)
    )
    return changed
