"""Attention within each document of a packed row, for Hugging Face models.

The documents are read off the model's own mask function, in time linear in the tokens. Whatever is
not causal within documents keeps its dense mask, so the result is always that of "sdpa".
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardwright import _C

IMPLEMENTATION = "sdpa_by_document"


class _DocumentMask:
    """A model that computes with its mask, and does not just pass it on, gets the dense one."""

    def __init__(self, documents: _C.PackedDocuments, dense: Callable[[], torch.Tensor]) -> None:
        self.documents, self.dense = documents, functools.cache(dense)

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
        arguments, keywords = tree_map_only(cls, lambda one: one.dense(), (arguments, keywords))
        return function(*arguments, **(keywords or {}))


def _find_documents(
    allows: Callable[..., torch.Tensor], rows: int, length: int, device: torch.device
) -> _C.PackedDocuments | None:
    row, head = (
        torch.arange(rows, device=device).view(-1, 1, 1, 1),
        torch.zeros((), dtype=torch.long),
    )
    token = torch.arange(length, device=device)

    def sees(other: torch.Tensor) -> torch.Tensor:
        """Whether each token sees its entry of `other`."""
        keys = other.clamp(0, length - 1).view(-1, 1, length, 1)
        return allows(row, head, token.view(1, 1, -1, 1), keys).expand(rows, 1, -1, 1)[:, 0, :, 0]

    begins = ~sees(token - 1)
    # Planning runs on distributed stand-ins, and must not see samples being cut up.
    if _C.is_distributed(begins) or begins.is_meta or not begins.any():
        return None
    begins = begins | (token == 0)
    starts = (token * begins).cummax(1).values
    strays = (sees(token + 1) & (token < length - 1)) | (sees(starts - 1) & (starts > 0))
    if (strays | ~sees(token)).any():
        return None
    bounds = [*begins.flatten().nonzero().flatten().tolist(), rows * length]
    # A sliding window shows in a last token that does not see the first.
    is_whole = sees(starts).flatten()[[end - 1 for end in bounds[1:]]].tolist()

    def mask_within(begin: int, end: int) -> torch.Tensor:
        own = token[begin % length :][: end - begin]
        return allows(
            row[begin // length][None], head, own.view(1, 1, -1, 1), own.view(1, 1, 1, -1)
        )

    spans = list(itertools.pairwise(bounds))
    return _C.PackedDocuments(
        [end - begin for begin, end in spans],
        [None if one else mask_within(*span) for span, one in zip(spans, is_whole, strict=True)],
    )


def _make_mask(usual: Callable[..., Any], /, **given: Any) -> Any:
    length = given.get("q_length")
    may_be_packed = (
        length is not None
        and length == given.get("kv_length")
        and given.get("allow_is_causal_skip") is False
        and given.get("attention_mask") is None
        and not any(given.get(name) for name in ("q_offset", "kv_offset", "use_vmap"))
        and not torch.compiler.is_compiling()
    )
    documents = may_be_packed and _find_documents(
        given["mask_function"], given["batch_size"], given["q_length"], given.get("device", "cpu")
    )
    return _DocumentMask(documents, lambda: usual(**given)) if documents else usual(**given)


def _has_split_rows(tensor: torch.Tensor) -> bool:
    if len(tensor) == 1 or not _C.is_distributed(tensor):
        return False
    return any(parts for _, parts, _ in _C.layout_of(tensor).to_tuple()[0][0])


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
    if isinstance(attention_mask, _DocumentMask):
        is_usual = all(others.get(name) is None for name in ("position_bias", "softcap"))
        if is_usual and key.shape[2] == query.shape[2] and not _has_split_rows(query):
            documents = attention_mask.documents
            return _C.attend_within_documents(query, key, value, documents, dropout, scaling), None
        attention_mask = attention_mask.dense()
    return usual(module, query, key, value, attention_mask, dropout, scaling, **others)


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for interface, ours in ((AttentionInterface, _attend), (AttentionMaskInterface, _make_mask)):
        interface.register(IMPLEMENTATION, functools.partial(ours, interface()["sdpa"]))


def attend_by_document(model: nn.Module) -> bool:
    """Makes a packed row cost the sum of its documents' squares, and returns whether it does.

    It changes no result. It applies to Hugging Face models that use "sdpa" attention, when they are
    given `position_ids` that restart, no attention mask and no cache. Flash attention does so
    by itself.
    """
    # Without transformers there can be no such model.
    kind = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    owners: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    for owner in owners:
        if owner.config._attn_implementation == "sdpa" and owner._can_set_attn_implementation():
            _register()
            owner.set_attn_implementation({"": IMPLEMENTATION})
    used = {str(owner.config.get_text_config()._attn_implementation) for owner in owners}
    return bool(used) and all(name == IMPLEMENTATION or "flash" in name for name in used)
