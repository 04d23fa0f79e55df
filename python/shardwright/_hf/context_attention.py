"""Context parallel for Hugging Face models, whose masks would otherwise be built whole.

Attention without a mask needs nothing from here: dispatch sees that its tokens are split.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._hf import masks
from shardwright._hf.host_copies import host_copy_of
from shardwright._hf.mask_spans import spans_of
from shardwright._tensor.tensor import whole


class _Spans(NamedTuple):
    """Each query sees the live keys from its first one up to itself."""

    first_keys: torch.Tensor
    live_keys: torch.Tensor
    reach: int | None
    """Under a window, the most earlier keys that a query sees."""


class TiledMask(masks.DeferredMask):
    def __init__(
        self, block: Callable[..., Any], spans: _Spans | None, length: int, dense: Callable[[], Any]
    ) -> None:
        super().__init__(dense)
        self.tiles, self.spans, self.length = _C.AttentionMask(block, spans), spans, length

    @functools.cached_property
    def may_hide_all_keys(self) -> bool:
        """Returns False if every query is known to see some key."""
        if self.spans is None:
            return True
        places = torch.arange(self.length, device="cpu")
        latest_live = places.where(self.spans.live_keys, -1).cummax(1).values
        return bool((latest_live < self.spans.first_keys).any())

    @dynamo.untraced
    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        dropout: float,
        scaling: float | None,
        cap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        fits = query.shape[2] == key.shape[2] == self.length
        if not fits or not _C.is_in_context(query, key, value):
            return None
        result = _C.attend_in_context(query, key, value, self.tiles, dropout, scaling, cap, sinks)
        return result.transpose(1, 2).contiguous()


def _spans_for_tiles(given: dict[str, Any]) -> _Spans | None:
    """Returns the mask's spans, if they say all."""
    padding, length = given.get("attention_mask"), given["q_length"]
    if padding is not None and padding.shape[-1] != length:
        return None
    if (spans := spans_of(given)) is None or spans.first_keys is None:
        return None
    reach = given["local_size"] - 1 if given.get("local_size") else None
    if padding is None:
        live = torch.ones(1, length, dtype=torch.bool, device="cpu")
    elif (copy := host_copy_of(padding)) is not None:
        live = copy.bool()
    else:
        live = padding.cpu().bool()
    return _Spans(spans.first_keys, live, reach)


def _make_mask(usual: Callable[..., Any], is_eager: bool, given: dict[str, Any]) -> Any:
    from transformers.masking_utils import sdpa_mask

    if not masks.is_square(given) or given["q_length"] == 1:
        return usual(**given)
    if given.get("attention_mask") is not None:
        given["attention_mask"] = whole(given["attention_mask"])
    if masks.may_be_left_out(given | {"allow_is_causal_skip": False} if is_eager else given):
        return None
    as_booleans: Callable[..., Any] = sdpa_mask if is_eager else usual

    def block(first_query: int, query_end: int, first_key: int, key_end: int) -> Any:
        queries = {"q_offset": first_query, "q_length": query_end - first_query}
        keys = {"kv_offset": first_key, "kv_length": key_end - first_key}
        return as_booleans(**given | masks.NO_SKIPS | queries | keys)

    # Ranks ask for different blocks, so those must not be made of tensors that need them all.
    if _C.is_distributed(block(0, 1, 0, 1)):
        return usual(**given)
    spans = _spans_for_tiles(given)
    return TiledMask(block, spans, given["q_length"], lambda: usual(**given | masks.NO_SKIPS))


def _make_sdpa_mask(usual: Callable[..., Any], /, **given: Any) -> Any:
    return _make_mask(usual, False, given)


def _make_eager_mask(usual: Callable[..., Any], /, **given: Any) -> Any:
    return _make_mask(usual, True, given)


def attend_in_context(model: nn.Module, eager_models: Sequence[Any]) -> None:
    """Defers the masks of the models in it that use "sdpa", and of some that use "eager"."""
    masks.defer_masks(model, _make_sdpa_mask, overrides=True)
    masks.defer_eager_masks(eager_models, _make_eager_mask)
