"""Which attention implementation a Hugging Face language model is trained with."""

import copy
from typing import Any

import torch

from shardwright._hf.causal_lm import class_for

# The compiled kernel's products need this many features in a head.
_LEAST_FLEX_HEAD_DIM = 16


def _has_soft_cap(config: Any) -> bool:
    return getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None


def _objection(config: Any, name: str, device_type: str) -> str | None:
    """Returns why an implementation that transformers accepts still cannot train the model."""
    text = config.get_text_config()
    if name.startswith("paged|"):
        return "it serves only generation"
    if name == "sdpa" and _has_soft_cap(config):
        return "it would leave out the soft cap on this model's attention scores"
    if name != "flex_attention":
        return None
    if device_type == "cpu":
        return "it has no backward pass on CPUs"
    if getattr(text, "attention_dropout", 0):
        return f"it has no dropout, and this model's attention_dropout is {text.attention_dropout}"
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    if head_dim < _LEAST_FLEX_HEAD_DIM:
        return f"it needs {_LEAST_FLEX_HEAD_DIM} features in a head, and this model has {head_dim}"
    return None


def _refusal(model_class: Any, config: Any, name: str) -> str | None:
    """Returns what transformers has against it, which it says only when a model is built."""
    try:
        with torch.device("meta"):
            model_class._from_config(copy.deepcopy(config), attn_implementation=name)
    except (ValueError, ImportError, OSError, KeyError) as error:
        return str(error).strip().rstrip(".")
    return None


def choose_attention(config: Any, name: str | None, device_type: str) -> None:
    """Sets the attention implementation in a causal language model's config.

    `name`, or else the one that the config already has, is checked, and a ValueError says why it
    cannot be used. By default a model takes "sdpa" if that computes it exactly. Otherwise it takes
    "flex_attention" on CUDA, whose memory is linear in the tokens, and "eager" elsewhere.
    """
    model_class = class_for(config)
    if name := name or config._attn_implementation:
        if reason := _objection(config, name, device_type) or _refusal(model_class, config, name):
            raise ValueError(
                f"cannot train this {config.model_type} model with the attention implementation "
                f"'{name}': {reason}. 'eager' suits every model."
            )
        config._attn_implementation = name
    elif not model_class._supports_sdpa or _has_soft_cap(config):
        takes_flex = (
            device_type == "cuda"
            and model_class._supports_flex_attn
            and _objection(config, "flex_attention", device_type) is None
        )
        config._attn_implementation = "flex_attention" if takes_flex else "eager"
