"""A batch is a dict of a model's keyword arguments. Its tensors' first dimension counts samples."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import torch

from shardwright._compat.pytree import tree_leaves, tree_map

Batch: TypeAlias = Mapping[str, Any]
# The label of a token that counts in no loss.
IGNORED_LABEL = -100
# By the convention of `transformers`, these only describe the main input.
_SIDE_INPUTS = ("attention_mask", "position_ids", "token_type_ids")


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


def per_sample_inputs(batch: Batch) -> list[str]:
    """Returns the arguments that are tensors with a row for each sample."""
    rows = count_rows(batch)
    return [name for name, value in batch.items() if _has_rows(value) and len(value) == rows]


def choose_main_input(
    model: torch.nn.Module, batch: Batch, find_embedded: Callable[[], Collection[str]] = tuple
) -> str | None:
    """Returns the argument to split: the one that the model declares, as Hugging Face's do, or
    else the first that it embeds, or else the largest.

    `find_embedded` returns the inputs that a capture has seen meet a weight on their own.
    """
    names = [name for name in per_sample_inputs(batch) if name != "labels"]
    for declared in (getattr(model, "main_input_name", None), "inputs_embeds"):
        if declared in names:
            return declared
    names = [name for name in names if name not in _SIDE_INPUTS] or names
    embedded = find_embedded() if len(names) > 1 else names
    largest = max(names, key=lambda name: batch[name].numel(), default=None)
    return next((name for name in names if name in embedded), largest)


def shared_inputs(batch: Batch) -> set[str]:
    """Returns the arguments that this batch shows to have no row for each sample."""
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
