"""The states that a Hugging Face model's cache keeps of its convolutions."""

import functools
import sys
from typing import Any

from shardwright import _C
from shardwright._tensor.layout import Layout
from shardwright._tensor.tensor import layout_of


def _reduced(tensor: Any) -> Any:
    if not _C.is_distributed(tensor) or not (layout := layout_of(tensor)).pending:
        return tensor
    return tensor.redistribute(placements=Layout(*layout.dims))


@functools.cache
def _keep_states_split(layer_class: Any) -> None:
    usual = layer_class.lazy_initialization

    @functools.wraps(usual)
    def initialize(
        layer: Any,
        conv_states: Any = None,
        recurrent_states: Any = None,
        state_idx: int = 0,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        usual(layer, conv_states, recurrent_states, state_idx, *rest, **keywords)
        if conv_states is not None and _C.is_distributed(conv_states):
            layer.conv_states[state_idx] = conv_states.new_zeros(layer.conv_states[state_idx].shape)

    update = layer_class.update_conv_state

    @functools.wraps(update)
    def update_with_sum(layer: Any, conv_states: Any, *rest: Any, **keywords: Any) -> Any:
        # Otherwise the cache would reduce its slice, and the convolution all of it again.
        return update(layer, _reduced(conv_states), *rest, **keywords)

    layer_class.lazy_initialization, layer_class.update_conv_state = initialize, update_with_sum


def keep_convolution_states_split() -> None:
    """They begin as plain zeros, and each write to those would gather the channels."""
    caches = sys.modules.get("transformers.cache_utils")
    if layer_class := getattr(caches, "LinearAttentionLayer", None):
        _keep_states_split(layer_class)
