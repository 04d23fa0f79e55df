"""Context parallel for Hugging Face models, whose masks would otherwise be built whole.

Attention without a mask needs nothing from here: dispatch sees that its tokens are split.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._hf import masks
from shardwright._hf.host_copies import host_copy_of
from shardwright._hf.mask_spans import spans_of
from shardwright._tensor.tensor import whole


class _TiledMask(masks.DeferredMask):
    def __init__(self, tiles: _C.AttentionMask, length: int, dense: Callable[[], Any]) -> None:
        super().__init__(dense)
        self.tiles, self.length = tiles, length

    @dynamo.untraced
    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        dropout: float,
        scaling: float | None,
    ) -> torch.Tensor | None:
        fits = query.shape[2] == key.shape[2] == self.length
        if not fits or not _C.is_in_context(query, key, value):
            return None
        result = _C.attend_in_context(query, key, value, self.tiles, dropout, scaling)
        return result.transpose(1, 2).contiguous()


def _spans_for_tiles(given: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns each query's first key and the keys that are no padding, if they say all."""
    padding, length = given.get("attention_mask"), given["q_length"]
    if padding is not None and padding.shape[-1] != length:
        return None
    if (spans := spans_of(given)) is None or spans.first_keys is None:
        return None
    if padding is None:
        return spans.first_keys, torch.ones(1, length, dtype=torch.bool, device="cpu")
    live = host_copy_of(padding)
    return spans.first_keys, (padding.cpu() if live is None else live).bool()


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
        return usual(**given | masks.NO_SKIPS | queries | keys)

    # Ranks ask for different blocks, so those must not be made of tensors that need them all.
    if _C.is_distributed(block(0, 1, 0, 1)):
        return usual(**given)
    length = given["q_length"]
    tiles = _C.AttentionMask(block, _spans_for_tiles(given))
    return _TiledMask(tiles, length, lambda: block(0, length, 0, length))


def attend_in_context(model: nn.Module) -> None:
    masks.defer_masks(model, _make_mask, overrides=True)
