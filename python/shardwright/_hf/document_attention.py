"""Attention within each document of a packed row, for Hugging Face models.

The documents are read off the model's own mask function, in time linear in the tokens. Whatever is
not causal within documents keeps its dense mask, so the result is always that of "sdpa".
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._hf import masks
from shardwright._hf.mask_spans import spans_of


class _DocumentMask(masks.DeferredMask):
    def __init__(self, documents: _C.PackedDocuments, dense: Callable[[], torch.Tensor]) -> None:
        super().__init__(dense)
        self.documents = documents

    @dynamo.untraced
    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        dropout: float,
        scaling: float | None,
    ) -> torch.Tensor | None:
        if key.shape[2] != query.shape[2] or _has_split_rows(query):
            return None
        return self.documents.attend(query, key, value, dropout, scaling)


def _find_documents(given: dict[str, Any]) -> _C.PackedDocuments | None:
    if (spans := spans_of(given)) is None or not spans.is_packed:
        return None
    length, device = given["q_length"], torch.device(given.get("device", "cpu"))
    begins = spans.begins_document.flatten()
    documents = list(itertools.pairwise([*begins.nonzero().flatten().tolist(), len(begins)]))
    lengths = [end - begin for begin, end in documents]
    is_whole = spans.sees_whole_document.flatten()[[end - 1 for _, end in documents]].tolist()
    if device.type != "cpu":
        if all(is_whole):
            return _C.PackedDocuments(lengths, [], None, device)
        slides = spans.first_keys is not None
        return _C.PackedDocuments(lengths, [], given.get("local_size"), device) if slides else None

    def mask_within(begin: int, end: int) -> Any:
        tokens = torch.arange(end - begin, device=device) + begin % length
        row, head = torch.tensor([begin // length, 0], device=device)
        return given["mask_function"](
            row.view(1, 1, 1, 1), head, tokens.view(1, 1, -1, 1), tokens.view(1, 1, 1, -1)
        )

    within = [
        None if whole else mask_within(*document)
        for document, whole in zip(documents, is_whole, strict=True)
    ]
    return _C.PackedDocuments(lengths, within, None, device)


def _make_mask(usual: Callable[..., Any], /, **given: Any) -> Any:
    may_be_packed = (
        masks.is_square(given)
        and given.get("allow_is_causal_skip") is False
        and given.get("attention_mask") is None
    )
    documents = may_be_packed and _find_documents(given)
    return _DocumentMask(documents, lambda: usual(**given)) if documents else usual(**given)


def _has_split_rows(tensor: torch.Tensor) -> bool:
    if len(tensor) == 1 or not _C.is_distributed(tensor):
        return False
    return any(parts for _, parts, _ in _C.layout_of(tensor).to_tuple()[0][0])


def attend_by_document(model: nn.Module) -> bool:
    """Makes a model attend within each document of a packed row, without a dense mask.

    A row then costs the sum of its documents' squares, and no result changes. It takes effect when
    the model is given `position_ids` that restart, no attention mask and no cache. Flash attention
    and cp do the same by themselves.

    Args:
        model: A Hugging Face model that uses "sdpa" attention.

    Returns:
        Whether the model now attends by document.

    Example: docs/guides/uneven-documents.md#use-the-parts-on-their-own
    """
    masks.defer_masks(model, _make_mask, overrides=False)
    owners = masks.hugging_face_models_in(model)
    return bool(owners) and all(
        masks.defers_masks(owner)
        or "flash" in str(owner.config.get_text_config()._attn_implementation)
        for owner in owners
    )
