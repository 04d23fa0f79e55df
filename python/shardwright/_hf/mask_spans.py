"""Reading the structure of a causal mask off its function, on the host and in linear time."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from shardwright import _C
from shardwright._hf.host_copies import NotOnHostError, OnHost


@dataclass(frozen=True)
class Spans:
    """A mask that is causal within documents. Its tensors are (rows, tokens), on the host."""

    is_packed: bool
    begins_document: torch.Tensor
    sees_whole_document: torch.Tensor
    """Whether each token sees the first of its document, which a sliding window hides."""
    first_keys: torch.Tensor | None
    """The first key that each token sees, if only its document and the window decide that."""


def _probe(given: dict[str, Any]) -> Spans | None:
    rows, length, window = given["batch_size"], given["q_length"], given.get("local_size")
    row = torch.arange(rows, device="cpu").view(-1, 1, 1, 1)
    token = torch.arange(length, device="cpu")

    def sees(other: torch.Tensor) -> torch.Tensor:
        """Returns whether each token sees its entry of `other`."""
        keys = other.clamp(0, length - 1).view(-1, 1, length, 1)
        seen: torch.Tensor = given["mask_function"](row, token[0], token.view(1, 1, -1, 1), keys)
        return seen.expand(rows, 1, -1, 1)[:, 0, :, 0]

    begins = ~sees(token - 1)
    # Planning runs on tracing tensors, and must not see samples being cut up.
    if _C.is_distributed(begins) or begins.is_meta:
        return None
    is_packed = bool(begins.any())
    begins = begins | (token == 0)
    starts = (token * begins).cummax(1).values
    strays = (sees(token + 1) & (token < length - 1)) | (sees(starts - 1) & (starts > 0))
    if (strays | ~sees(token)).any():
        return None
    oldest = starts.maximum(token + 1 - (window or length))
    sees_start = sees(starts)
    sees_more = (sees(oldest - 1) & (oldest > 0)) | (sees_start & (oldest > starts))
    slides = (sees(oldest) & ~sees_more).all()
    return Spans(is_packed, begins, sees_start, oldest if slides else None)


def spans_of(given: dict[str, Any]) -> Spans | None:
    """Returns the spans of a square mask with these arguments, apart from its padding.

    `transformers` sets `use_vmap` for a mask with a model's own patterns, which have none.
    """
    if given.get("use_vmap") or "mask_function" not in given:
        return None
    try:
        with nullcontext() if torch.device(given.get("device", "cpu")).type == "cpu" else OnHost():
            return _probe(given)
    except NotOnHostError:
        return None
