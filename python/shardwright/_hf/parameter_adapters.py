"""LoRA on a module's own parameters, which `peft` makes for `target_parameters`.

`peft` wraps the module once for each parameter, and parametrizes that in every call. This counts as
a write, which a sharded parameter refuses, so the module is lent the adapted weight instead.

No rank could adapt a whole stack of experts with only some of them. There each wrapper hands itself
down, and the layer applies the adapters to the tokens.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright._compat import dynamo
from shardwright._model.slots import ParameterSlots

# The keyword under which a layer is given its wrappers. A checkpoint keeps it for the second run.
ADAPTERS = "shardwright_adapters"


class Adapter(NamedTuple):
    target: str
    factors: tuple[torch.Tensor, torch.Tensor]
    scale: float


def _active_names(wrapper: Any) -> list[str]:
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def active_adapters(wrappers: Sequence[Any]) -> list[Adapter]:
    return [
        Adapter(
            wrapper.parameter_name,
            (wrapper.lora_A[name].weight, wrapper.lora_B[name].weight),
            wrapper.scaling[name],
        )
        for wrapper in wrappers
        for name in _active_names(wrapper)
    ]


def _with_adapter(weight: torch.Tensor, wrapper: Any, name: str) -> torch.Tensor:
    """peft's own `get_delta_weight` writes to a product, which selective recomputation keeps."""
    if wrapper.num_experts == 1:
        delta = wrapper.lora_B[name].weight @ wrapper.lora_A[name].weight * wrapper.scaling[name]
    elif hasattr(wrapper, "get_delta_factors"):
        left, right, scale = wrapper.get_delta_factors(name)
        delta = left @ right * scale
    else:
        delta = wrapper.get_delta_weight(name)
    adapted: torch.Tensor = weight + delta.to(weight.dtype)
    return adapted


class _Adapted:
    """Replaces the `forward` of one of peft's wrappers."""

    def __init__(self, wrapper: Any, hands_down: bool) -> None:
        self.__wrapped__, self._wrapper, self._hands_down = wrapper.forward, wrapper, hands_down

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        wrapper = self._wrapper
        # In these cases peft adds nothing, or raises.
        if wrapper.disable_adapters or wrapper.merged or keywords.get("adapter_names") is not None:
            return self.__wrapped__(*arguments, **keywords)
        keywords.pop("adapter_names", None)
        if self._hands_down:
            keywords[ADAPTERS] = (*keywords.get(ADAPTERS, ()), wrapper)
            return wrapper.base_layer(*arguments, **keywords)
        adapted = weight = wrapper.get_param()
        for name in _active_names(wrapper):
            adapted = _with_adapter(adapted, wrapper, name)
        with ParameterSlots([wrapper.get_base_layer()]).substituted({id(weight): adapted}):
            return wrapper.base_layer(*arguments, **keywords)


def run_parameter_adapters(model: nn.Module, routed: Mapping[nn.Module, Collection[str]]) -> None:
    """Changes the model's wrappers. `routed` has the matrices of the layers that take ADAPTERS."""
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", ())
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    for wrapper in wrappers:
        # Only peft knows how to add to a quantized weight.
        if wrapper.get_param().element_size() == 1:
            continue
        layer = wrapper.get_base_layer()
        hands_down = (
            wrapper.parameter_name in routed.get(layer, ())
            and wrapper.num_experts > 1
            # Old releases let A read the outputs of a matrix that is stored as in nn.Linear.
            and getattr(wrapper, "_did_swap_in_out_features", False) != layer.is_transposed
        )
        wrapper.forward = _Adapted(wrapper, hands_down)
