"""LoRA on the stacked weights of experts, which `peft` makes for `target_parameters`.

`peft` wraps the layer once for each weight, and adds the adapters to that weight in every call. No
rank could do so with only some of the experts. So each wrapper hands itself down instead, and the
layer applies the adapters to the tokens.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright._compat import dynamo

# The keyword under which a layer is given its wrappers. A checkpoint keeps it for the second run.
ADAPTERS = "shardwright_adapters"


class Adapter(NamedTuple):
    target: str
    factors: tuple[torch.Tensor, torch.Tensor]
    scale: float


def active_adapters(wrappers: Sequence[Any]) -> list[Adapter]:
    return [
        Adapter(
            wrapper.parameter_name,
            (wrapper.lora_A[name].weight, wrapper.lora_B[name].weight),
            wrapper.scaling[name],
        )
        for wrapper in wrappers
        for name in wrapper.active_adapters
        if name in wrapper.lora_A
    ]


class _HandingDown:
    """Replaces the `forward` of one of peft's wrappers."""

    def __init__(self, wrapper: Any) -> None:
        self.__wrapped__, self._wrapper = wrapper.forward, wrapper

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        wrapper = self._wrapper
        # In these cases peft adds nothing, or raises.
        if wrapper.disable_adapters or wrapper.merged or keywords.get("adapter_names") is not None:
            return self.__wrapped__(*arguments, **keywords)
        keywords.pop("adapter_names", None)
        keywords[ADAPTERS] = (*keywords.get(ADAPTERS, ()), wrapper)
        return wrapper.base_layer(*arguments, **keywords)


def hand_down_adapters(model: nn.Module, matrices: Mapping[nn.Module, Collection[str]]) -> None:
    """Changes the wrappers of these layers' matrices. Any other adapter runs as peft has it."""
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", ())
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    for wrapper in wrappers:
        layer = wrapper.get_base_layer()
        if (
            wrapper.parameter_name in matrices.get(layer, ())
            and wrapper.num_experts > 1
            # Old releases let A read the outputs of a matrix that is stored as in nn.Linear.
            and getattr(wrapper, "_did_swap_in_out_features", False) != layer.is_transposed
        ):
            wrapper.forward = _HandingDown(wrapper)
