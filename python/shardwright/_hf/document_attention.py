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
from shardwright._hf import masks


class _DocumentMask(masks.DeferredMask):
    def __init__(self, documents: _C.PackedDocuments, dense: Callable[[], torch.Tensor]) -> None:
        super().__init__(dense)
        self.documents = documents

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


def _find_documents(
    allows: Callable[..., torch.Tensor],
    rows: int,
    length: int,
    window: int | None,
    device: torch.device,
) -> _C.PackedDocuments | None:
    row, head = (
        torch.arange(rows, device=device).view(-1, 1, 1, 1),
        torch.zeros((), dtype=torch.long, device=device),
    )
    token = torch.arange(length, device=device)

    def sees(other: torch.Tensor) -> torch.Tensor:
        """Whether each token sees its entry of `other`."""
        keys = other.clamp(0, length - 1).view(-1, 1, length, 1)
        return allows(row, head, token.view(1, 1, -1, 1), keys).expand(rows, 1, -1, 1)[:, 0, :, 0]

    begins = ~sees(token - 1)
    # Planning runs on distributed stand-ins, and must not see samples being cut up.
    if _C.is_distributed(begins) or begins.is_meta:
        return None
    is_packed = begins.any()
    begins = begins | (token == 0)
    starts = (token * begins).cummax(1).values
    strays = (sees(token + 1) & (token < length - 1)) | (sees(starts - 1) & (starts > 0))
    is_causal = is_packed & ~(strays | ~sees(token)).any()
    oldest = starts.maximum(token + 1 - (window or length))
    slides = (sees(oldest) & ~(sees(oldest - 1) & (oldest > 0))).all()
    # The host waits for the device once.
    facts = torch.stack(torch.broadcast_tensors(is_causal, slides, begins, sees(starts)))
    is_causal, slides, begins, sees_start = facts.flatten(1).cpu()
    if not is_causal[0]:
        return None
    bounds = [*begins.nonzero().flatten().tolist(), rows * length]
    spans = list(itertools.pairwise(bounds))
    lengths = [end - begin for begin, end in spans]
    # A sliding window shows in a last token that does not see the first.
    is_whole = sees_start[[end - 1 for _, end in spans]].tolist()
    if device.type != "cpu":
        if all(is_whole) or slides[0]:
            return _C.PackedDocuments(lengths, [], None if all(is_whole) else window, device)
        return None

    def mask_within(begin: int, end: int) -> torch.Tensor:
        own = token[begin % length :][: end - begin]
        return allows(
            row[begin // length][None], head, own.view(1, 1, -1, 1), own.view(1, 1, 1, -1)
        )

    own = [
        None if whole else mask_within(*span) for span, whole in zip(spans, is_whole, strict=True)
    ]
    return _C.PackedDocuments(lengths, own, None, device)


def _make_mask(usual: Callable[..., Any], /, **given: Any) -> Any:
    may_be_packed = (
        masks.is_square(given)
        and given.get("allow_is_causal_skip") is False
        and given.get("attention_mask") is None
        and not given.get("use_vmap")
    )
    documents = may_be_packed and _find_documents(
        given["mask_function"],
        given["batch_size"],
        given["q_length"],
        given.get("local_size"),
        torch.device(given.get("device", "cpu")),
    )
    return _DocumentMask(documents, lambda: usual(**given)) if documents else usual(**given)


def _has_split_rows(tensor: torch.Tensor) -> bool:
    if len(tensor) == 1 or not _C.is_distributed(tensor):
        return False
    return any(parts for _, parts, _ in _C.layout_of(tensor).to_tuple()[0][0])


def attend_by_document(model: nn.Module) -> bool:
    """Makes a packed row cost the sum of its documents' squares, and returns whether it does.

    It changes no result. It applies to Hugging Face models that use "sdpa" attention, when they are
    given `position_ids` that restart, no attention mask and no cache. Flash attention and cp
    do so by themselves.
    """
    masks.defer_masks(model, _make_mask, overrides=False)
    owners = masks.hugging_face_models_in(model)
    return bool(owners) and all(
        masks.defers_masks(owner)
        or "flash" in str(owner.config.get_text_config()._attn_implementation)
        for owner in owners
    )
