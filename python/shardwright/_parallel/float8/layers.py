"""Having layers multiply in FP8, and gathering their weights in it."""

import importlib.util

import torch
from torch import nn

from shardwright._model.info import ModelInfo
from shardwright._parallel.fsdp.units import Unit

_FIRST_CAPABILITY = (8, 9)


def check_float8(device_type: str) -> None:
    if importlib.util.find_spec("torchao") is None:
        raise ImportError("FP8 needs torchao: pip install 'shardwright[float8]'")
    if device_type == "cuda" and torch.cuda.get_device_capability() < _FIRST_CAPABILITY:
        raise ValueError(f"the {torch.cuda.get_device_name()} has no FP8 products; use bf16")


def use_float8(model: nn.Module, layers: list[nn.Module], info: ModelInfo) -> None:
    """Changes the layers' products, and the gathers of weights that nothing else reads."""
    from shardwright._parallel.float8.products import WEIGHT_DTYPE, Float8Forward

    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for layer in layers:
        assert isinstance(layer, nn.Linear)
        layer.forward = Float8Forward(layer)  # type: ignore[method-assign]
        is_only_multiplied = names.get(id(layer.weight)) in info.only_multiplied
        if (
            is_only_multiplied
            and not info.path_depends_on_data
            and (unit := Unit.owning(layer.weight))
        ):
            unit.round_gathers_of(layer.weight, WEIGHT_DTYPE)
