"""What a sample costs, and which rank should run it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwright import _C
from shardwright._parallel.state import find_state


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, torch.Tensor | np.ndarray) else list(values)


def balance(
    costs: Sequence[float],
    ranks: int,
    *,
    current: Sequence[int] | None = None,
    sizes: Sequence[int] | None = None,
    tolerance: float = 0.0,
    min_gain: float = 0.0,
) -> list[int]:
    """Returns a rank for each sample, so that the slowest rank has the least work.

    Args:
        costs: The work of each sample, in any unit.
        ranks: The number of ranks.
        current: The rank that has each sample now. If it is given, as little as possible is moved.
        sizes: What it costs to move each sample. By default all count alike.
        tolerance: The fraction by which the slowest rank may take longer, if less then moves.
        min_gain: Nothing moves unless the slowest rank would gain this fraction of its time.

    Example: docs/guides/uneven-documents.md#use-the-parts-on-their-own
    """
    if current is None and sizes is not None:
        raise ValueError("sizes only count where samples move; pass `current` too")
    homes = [] if current is None else _as_list(current)
    moved = [1] * len(homes) if sizes is None else _as_list(sizes)
    return _C.balance_samples(_as_list(costs), ranks, homes, moved, tolerance, min_gain)


class Cost(NamedTuple):
    linear: float
    quadratic: float

    def of(self, length: int) -> float:
        return length * (self.linear + self.quadratic * length)


def _setting(config: Any, names: str, default: int = 0) -> int:
    for name in names.split():
        value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        if isinstance(value, int) and value > 0:
            return value
    return default


def _products_of_config(config: Any) -> Cost:
    """Counts the multiplications in a forward pass, with attention's causal half."""
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    elif isinstance(config, Mapping):
        config = config.get("text_config") or config
    setting = functools.partial(_setting, config)
    hidden = setting("hidden_size n_embd d_model dim")
    if not hidden:
        raise ValueError(
            "cost is (linear, quadratic), or a model's config with a hidden size, not "
            f"{type(config).__name__}"
        )
    heads = setting("num_attention_heads n_head n_heads num_heads")
    head_size = setting("head_dim", hidden // max(heads, 1))
    key_size = setting("qk_nope_head_dim") + setting("qk_rope_head_dim") or head_size
    both_sizes = key_size + setting("v_head_dim", head_size)
    projections = hidden * both_sizes * (heads + setting("num_key_value_heads", heads))
    if latent := setting("kv_lora_rank"):
        queries = heads * key_size
        query_rank = setting("q_lora_rank")
        projections = query_rank * (hidden + queries) or hidden * queries
        projections += latent * (hidden + heads * both_sizes)
        projections += hidden * heads * (both_sizes - key_size)
    # Models that call it the intermediate size mostly have a gate too.
    inner = 3 * setting("intermediate_size") or 2 * setting("n_inner ffn_dim d_ff", 4 * hidden)
    if experts := setting("num_experts_per_tok"):
        inner = (3 * setting("moe_intermediate_size") or inner) * (
            experts + setting("n_shared_experts")
        )
    layers = setting("num_hidden_layers n_layer n_layers num_layers", 1)
    linear = layers * (projections + hidden * inner) + hidden * setting("vocab_size")
    return Cost(linear, layers * heads * both_sizes / 2)


def _cost_of_config(config: Any) -> Cost:
    linear, quadratic = _products_of_config(config)
    return Cost(1.0, quadratic / linear)


def _media_costs_of_config(config: Any) -> dict[str, float]:
    is_mapping = isinstance(config, Mapping)
    vision = config.get("vision_config") if is_mapping else getattr(config, "vision_config", None)
    setting = functools.partial(_setting, vision)
    if not (hidden := setting("embed_dim hidden_size")):
        return {}
    # An encoder without a size for its images is given their patches.
    patches = (setting("image_size") // setting("patch_size", 16)) ** 2 or 1
    layer = 2 * hidden * (2 * hidden + setting("intermediate_size", 4 * hidden) + patches)
    products = patches * layer * setting("num_hidden_layers depth", 1)
    try:
        cost = products / _products_of_config(config).linear
    except ValueError:
        return {}
    return {"pixel_values": cost} | ({"pixel_values_videos": cost} if patches == 1 else {})


def media_costs_from(given: Any, model: Any) -> dict[str, float]:
    """Returns for each field with pixels what one entry of its first dimension costs, in tokens."""
    if given is not None:
        return {} if isinstance(given, tuple | list) else _media_costs_of_config(given)
    costs = _media_costs_of_config(getattr(model, "config", None))
    state = None if model is None else find_state(model)
    if (info := state and state.info) and info.flops and info.flops.with_weights:
        costs |= {name: flops / info.flops.with_weights for name, flops in info.media_flops.items()}
    return costs


def cost_from(given: Any, model: Any) -> Cost:
    """Returns the cost that is given, or else the model's. Without either it is the length."""
    if given is None:
        state = None if model is None else find_state(model)
        if (flops := state and state.info and state.info.flops) and flops.with_weights:
            # Causal attention skips half of the keys.
            return Cost(1.0, flops.for_each_key / 2 / flops.with_weights)
        try:
            return _cost_of_config(getattr(model, "config", None))
        except ValueError:
            return Cost(1.0, 0.0)
    if not isinstance(given, tuple | list):
        return _cost_of_config(given)
    if len(given) != 2 or not all(0 <= factor < math.inf for factor in given) or not any(given):
        raise ValueError(f"cost is (linear, quadratic), neither negative nor both 0, not {given!r}")
    return Cost(float(given[0]), float(given[1]))
