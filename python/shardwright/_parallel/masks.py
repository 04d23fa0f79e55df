"""Hugging Face's attention masks, without building them whole."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardwright import _C

BY_DOCUMENT = "sdpa_by_document"
IN_CONTEXT = "sdpa_in_context"


class DeferredMask:
    """A model that computes with its mask, and does not just pass it on, gets the dense one."""

    def __init__(self, dense: Callable[[], torch.Tensor]) -> None:
        self.dense = functools.cache(dense)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.dense()[index]

    def __invert__(self) -> torch.Tensor:
        return ~self.dense()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(
            DeferredMask, lambda one: one.dense(), (arguments, keywords)
        )
        return function(*arguments, **(keywords or {}))


def hugging_face_models_in(model: nn.Module) -> list[Any]:
    # Without transformers there can be no such model.
    kind = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def replace_attention(
    model: nn.Module,
    replaced: Collection[str],
    name: str,
    attend: Callable[..., Any],
    make_mask: Callable[..., Any],
) -> None:
    """Both functions are first given their counterpart of "sdpa"."""
    for owner in hugging_face_models_in(model):
        if owner.config._attn_implementation in replaced and owner._can_set_attn_implementation():
            from transformers import AttentionInterface, AttentionMaskInterface

            for interface, own in (
                (AttentionInterface, attend),
                (AttentionMaskInterface, make_mask),
            ):
                interface.register(name, functools.partial(own, interface()["sdpa"]))
            owner.set_attn_implementation({"": name})


def is_square(given: dict[str, Any]) -> bool:
    """Whether a mask function is asked about all keys for all queries, with none in a cache."""
    length = given.get("q_length")
    has_offset = any(given.get(name) for name in ("q_offset", "kv_offset"))
    return length is not None and length == given.get("kv_length") and not has_offset


def may_be_left_out(given: dict[str, Any]) -> bool:
    """Whether attention needs no more than to know if it is causal."""
    padding, window = given.get("attention_mask"), given.get("local_size")
    return bool(
        (given.get("allow_is_causal_skip", True) or given.get("allow_is_bidirectional_skip"))
        and (window is None or given["kv_length"] < window)
        and (padding is None or (padding.shape[-1] >= given["kv_length"] and padding.all()))
    )


@contextmanager
def masks_as_shapes(mesh: _C.Mesh, least_length: int) -> Iterator[None]:
    """For a capture: the masks of rows that are at least so long get no data."""
    if "transformers.masking_utils" not in sys.modules:
        yield
        return
    from transformers import AttentionMaskInterface

    def make_mask(usual: Callable[..., Any], /, **given: Any) -> Any:
        if not is_square(given) or given["q_length"] < least_length or may_be_left_out(given):
            return usual(**given)
        length = given["q_length"]
        like = torch.empty(given["batch_size"], 1, length, length, device="meta")
        return _C.make_ghost(mesh, like.shape, like.stride(), torch.bool)

    known = AttentionMaskInterface()
    before = {name: known[name] for name in ("sdpa", BY_DOCUMENT, IN_CONTEXT) if name in known}
    try:
        for name, usual in before.items():
            AttentionMaskInterface.register(name, functools.partial(make_mask, usual))
        yield
    finally:
        for name, usual in before.items():
            AttentionMaskInterface.register(name, usual)
