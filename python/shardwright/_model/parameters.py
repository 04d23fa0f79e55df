"""Facts about a model's parameters that need no capture."""

import torch
from torch import nn


def is_left_out(parameter: torch.Tensor) -> bool:
    """Returns whether it has MindSpore's mark for a parameter that each rank has its own of."""
    return vars(parameter).get("layerwise_parallel", False) is True


def can_be_cut(parameter: torch.Tensor) -> bool:
    """Returns whether it has elements along a dimension, which sharding can then divide."""
    return parameter.dim() > 0 and parameter.numel() > 0


def find_ties(model: nn.Module) -> tuple[tuple[str, ...], ...]:
    """Returns all the names of each parameter that has several."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return tuple(tuple(tied) for tied in names.values() if len(tied) > 1)


def shared_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns by name the parameters that the ranks share, which are all but those left out."""
    return {name: weight for name, weight in model.named_parameters() if not is_left_out(weight)}
