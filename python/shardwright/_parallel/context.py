"""Context parallel for Hugging Face models, whose masks would otherwise be built whole.

Attention without a mask needs nothing from here: dispatch sees that its tokens are split.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._parallel import masks
from shardwright._tensor import whole

_NO_SKIPS = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class _TiledMask(masks.DeferredMask):
    def __init__(self, tiles: _C.AttentionMask, length: int, dense: Callable[[], Any]) -> None:
        super().__init__(dense)
        self.tiles, self.length = tiles, length


def _make_mask(usual: Callable[..., Any], /, **given: Any) -> Any:
    if not masks.is_square(given) or given["q_length"] == 1:
        return usual(**given)
    if given.get("attention_mask") is not None:
        given["attention_mask"] = whole(given["attention_mask"])
    if masks.may_be_left_out(given):
        return None

    def block(first_query: int, query_end: int, first_key: int, key_end: int) -> Any:
        queries = {"q_offset": first_query, "q_length": query_end - first_query}
        keys = {"kv_offset": first_key, "kv_length": key_end - first_key}
        return usual(**given | _NO_SKIPS | queries | keys)

    # Ranks ask for different blocks, so those must not be made of tensors that need them all.
    if _C.is_distributed(block(0, 1, 0, 1)):
        return usual(**given)
    length = given["q_length"]
    return _TiledMask(_C.AttentionMask(block), length, lambda: block(0, length, 0, length))


def _attend(
    usual: Callable[..., Any],
    /,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> Any:
    if isinstance(attention_mask, _TiledMask):
        is_usual = all(others.get(name) is None for name in ("position_bias", "softcap"))
        fits = query.shape[2] == key.shape[2] == attention_mask.length
        if is_usual and fits and _C.is_in_context(query, key, value):
            result = _C.attend_in_context(query, key, value, attention_mask.tiles, dropout, scaling)
            return result.transpose(1, 2).contiguous(), None
        attention_mask = attention_mask.dense()
    return usual(module, query, key, value, attention_mask, dropout, scaling, **others)


def attend_in_context(model: nn.Module) -> None:
    replaced = ("sdpa", masks.BY_DOCUMENT)
    masks.replace_attention(model, replaced, masks.IN_CONTEXT, _attend, _make_mask)
