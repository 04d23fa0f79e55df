"""Samples as sources give them, and as the loader keeps them."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

Sample: TypeAlias = dict[str, torch.Tensor]
# How much each sample has of each budget, by the budget's name.
Sizes: TypeAlias = dict[str, list[int]]

IDS = "input_ids"
# The budget that counts the samples themselves.
SAMPLES = "samples"
MASK = "attention_mask"
POSITIONS = "position_ids"
LABELS = "labels"
SHIFTED_LABELS = "shift_labels"
# With a field's name after it, this keeps the negative number that the field was padded with.
PADDING_OF = "the padding of "


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    if not isinstance(name, str):
        raise ValueError(f"a sample's fields are named by strings, not by {name!r}")
    try:
        # NumPy's arrays may be read-only, or of a type that torch computes little with.
        tensor = torch.tensor(value) if isinstance(value, np.ndarray) else torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"a sample's '{name}' is neither text nor a tensor: {error}") from error
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"a sample's '{name}' is sparse or nested, and only dense tensors travel")
    is_index = name in (IDS, LABELS, SHIFTED_LABELS) and not (
        tensor.is_floating_point() and tensor.numel()
    )
    return tensor.detach().to("cpu", torch.long if is_index else None)


def is_by_token(name: str, tensor: torch.Tensor, budgets: Collection[str]) -> bool:
    return name == IDS or (tensor.dim() == 1 and name not in budgets)


def as_sample(given: Any, budgets: Collection[str]) -> Sample:
    """Converts a sample to tensors, leaving out text and the tokens that its mask calls padding."""
    fields = given if isinstance(given, Mapping) else {IDS: given}
    sample = {
        name: _as_tensor(name, value)
        for name, value in fields.items()
        if value is not None and not isinstance(value, str | bytes)
    }
    if IDS not in sample or sample[IDS].dim() != 1:
        shapes = {name: list(tensor.shape) for name, tensor in sample.items()}
        raise ValueError(
            f"a sample is a sequence of tokens, or a dict with one as '{IDS}', but this "
            f"{type(given).__name__} has {shapes or 'no numbers'}"
        )
    if POSITIONS in sample and sample[POSITIONS].dim() != 1:
        raise ValueError(
            f"a sample's '{POSITIONS}' can only be a vector. Leave them out, and the model makes "
            "those that have several parts."
        )
    by_token = [name for name, tensor in sample.items() if is_by_token(name, tensor, budgets)]
    for name in by_token:
        if len(sample[name]) != len(sample[IDS]):
            raise ValueError(
                f"a sample has {len(sample[IDS])} tokens, but {len(sample[name])} of '{name}'. A "
                "vector needs an entry for each token, unless `budgets` names it."
            )
    if MASK in sample:
        if MASK not in by_token:
            raise ValueError(f"a sample's '{MASK}' can only be a vector that marks its padding")
        is_live = sample.pop(MASK).bool()
        for name in (name for name in by_token if name != MASK):
            padding, sample[name] = sample[name][~is_live], sample[name][is_live]
            if len(padding) and not padding.is_floating_point() and padding[0] == padding[-1] < 0:
                sample[PADDING_OF + name] = padding[0]
    return sample


def with_a_row_each(collated: Any) -> Any:
    """Restores a row for each sample where PyTorch's default collation has transposed lists."""
    if isinstance(collated, Mapping):
        return {name: with_a_row_each(value) for name, value in collated.items()}
    if isinstance(collated, list | tuple) and collated and all(map(torch.is_tensor, collated)):
        return torch.stack(list(collated), 1)
    return collated


def samples_in(batch: Any, budgets: Collection[str]) -> list[Sample]:
    """Returns the samples of a list, or the rows of a collated batch."""
    if isinstance(batch, Mapping):
        columns = {
            name: value
            for name, value in batch.items()
            if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        }
        counts = {name: len(value) for name, value in columns.items()}
        if len(set(counts.values())) != 1:
            raise ValueError(
                f"a collated batch needs a row of each field for each sample, but has {counts}. "
                "Give lists of samples (collate_fn=list), or batch_size if this is one sample."
            )
        batch = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
    return [as_sample(sample, budgets) for sample in batch]


def sizes_of(samples: list[Sample], budgets: Collection[str]) -> Sizes:
    def amount(sample: Sample, name: str) -> int:
        return len(torch.atleast_1d(sample[name])) if name in sample else int(name == SAMPLES)

    return {name: [amount(sample, name) for sample in samples] for name in budgets}
