"""Attention with sinks or a soft cap under cp, which Hugging Face models write out as products.

Each such model has an eager function of its own. Tiles take its place only once a trial has shown
that it computes what they do.
"""

import copy
import inspect
import math
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from shardwright._compat import dynamo
from shardwright._hf import masks
from shardwright._hf.context_attention import TiledMask
from shardwright._hf.interface import hugging_face_models_in, wrap_functions

dynamo.trace_when_called(__file__)

_SINKS = "s_aux"
_TRIAL_TOKENS = 5
_tried: weakref.WeakKeyDictionary[nn.Module, dict[Any, bool]] = weakref.WeakKeyDictionary()


def _made_up(*shape: int) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _gives_usual_result(
    function: Callable[..., Any],
    module: nn.Module,
    value_shape: torch.Size,
    query_shape: torch.Size,
    keywords: Mapping[str, Any],
) -> bool:
    """Compares the function with the formula of the tiles, on a few made-up tokens."""
    heads, key_heads, width = query_shape[1], value_shape[1], query_shape[3]
    scale, cap = keywords.get("scaling") or width**-0.5, keywords.get("softcap")
    query, key = _made_up(2, 2, heads, _TRIAL_TOKENS, width) / math.sqrt(scale * width**0.5)
    key, value = key[:, :key_heads], _made_up(2, key_heads, _TRIAL_TOKENS, value_shape[3])
    # The second row's scores are large enough to show a cap that no keyword tells of.
    query[1, ..., 0] = key[1, ..., 0] = math.sqrt(30 / scale)
    mask = torch.full((_TRIAL_TOKENS,) * 2, torch.finfo(query.dtype).min).triu(1)[None, None]

    scores = query @ key.repeat_interleave(heads // key_heads, 1).mT * scale
    scores = (cap * (scores / cap).tanh() if cap else scores) + mask
    total = scores.logsumexp(-1, keepdim=True)
    # It has no other weight, so a function that reads one raises.
    alone = copy.copy(module)
    given = {name: own for name, own in keywords.items() if not torch.is_tensor(own)}
    weights = {name: own for name, own in module._parameters.items() if own is None}
    if (sinks := keywords.get(_SINKS)) is not None:
        given[_SINKS] = _made_up(heads)
        weights |= {name: given[_SINKS] for name, own in module._parameters.items() if own is sinks}
        total = total.logaddexp(given[_SINKS].view(-1, 1, 1))
    vars(alone).update(_parameters=weights, _buffers={}, _modules={})
    expected = (scores - total).exp() @ value.repeat_interleave(heads // key_heads, 1)
    with suppress(Exception):
        result = function(alone, query, key, value, mask, **given)[0]
        return bool(torch.allclose(result.transpose(1, 2), expected, rtol=0, atol=1e-4))
    return False


def _suits_tiles(
    function: Callable[..., Any],
    module: nn.Module,
    query: torch.Tensor,
    value: torch.Tensor,
    keywords: Mapping[str, Any],
) -> bool:
    config, sinks = getattr(module, "config", None), keywords.get(_SINKS)
    wants_weights = keywords.get("output_attentions", getattr(config, "output_attentions", False))
    if wants_weights or keywords.get("dropout") or query.dim() != 4 or value.dim() != 4:
        return False
    tensors = {name: own for name, own in keywords.items() if torch.is_tensor(own)}
    others = [name for name in tensors if name != _SINKS]
    if any(tensors[name].is_floating_point() and tensors[name].dim() for name in others):
        return False
    if query.shape[1] % value.shape[1] or (sinks is not None and sinks.shape != query.shape[1:2]):
        return False
    known = _tried.setdefault(module, {})
    kind = keywords.get("scaling"), keywords.get("softcap"), *tensors
    if kind not in known:
        # A new thread is in no mode: no capture, autocast or recomputation sees the trial.
        with ThreadPoolExecutor(1) as thread:
            trial = thread.submit(
                _gives_usual_result, function, module, value.shape, query.shape, keywords
            )
        is_named = not inspect.signature(function).parameters.keys().isdisjoint(others)
        known[kind] = trial.result() and not is_named
    return known[kind]


def _attend(usual: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    mask: Any = arguments[4] if len(arguments) == 5 else keywords.get("attention_mask")
    is_deferred = isinstance(mask, TiledMask)
    if torch.compiler.is_compiling():
        if is_deferred:
            return dynamo.eagerly(_attend, usual, *arguments, **keywords)
    elif len(arguments) in (4, 5) and (is_deferred or masks.stands_for_tiles(mask)):
        module, query, key, value = arguments[:4]
        others = {name: own for name, own in keywords.items() if name != "attention_mask"}
        if _suits_tiles(usual, module, query, value, others):
            result = _attend_by_tiles(query, key, value, mask, others)
            if result is not None:
                return result, None
        if is_deferred:
            return usual(module, query, key, value, mask.dense(), **others)
    return usual(*arguments, **keywords)


def _attend_by_tiles(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    keywords: Mapping[str, Any],
) -> torch.Tensor | None:
    sinks = keywords.get(_SINKS)
    if isinstance(mask, TiledMask):
        # Without a sink, a query that sees nothing gets the mean of all values in the row.
        if sinks is None and mask.may_hide_all_keys:
            return None
        return mask.attend(
            query, key, value, 0, keywords.get("scaling"), keywords.get("softcap"), sinks
        )
    # A capture needs only the shapes, and to see which weights are read.
    result = nn.functional.scaled_dot_product_attention(
        query, key.to(query.dtype), value.to(query.dtype), mask.to(query.dtype), enable_gqa=True
    )
    result = result if sinks is None else result + sinks.to(result.dtype).view(-1, 1, 1)
    return result.transpose(1, 2).contiguous()


def adapt_eager_attention(model: nn.Module) -> list[Any]:
    """Lets the Hugging Face models in it with sinks or a cap take deferred masks under "eager".

    Returns those models.
    """
    return [
        owner
        for owner in hugging_face_models_in(model)
        if owner.config._attn_implementation == "eager"
        and any(
            getattr(module, name, None) is not None
            for module in owner.modules()
            for name in ("sinks", "attn_logit_softcapping")
        )
        and wrap_functions(owner, {"eager_attention_forward": _attend})
    ]
