"""Made-up weights with which a rehearsal runs the stages of other ranks, once."""

import math
from collections.abc import Collection

import torch
from torch import nn

from shardwright import _C
from shardwright._model.slots import dressed_as
from shardwright._plan.plan import Plan, layouts_on

_USUAL_DEVIATION = 0.02


def made_up_weights(
    model: nn.Module, plan: Plan, mesh: _C.Mesh, plain: Collection[str], dtype: torch.dtype | None
) -> dict[int, torch.Tensor]:
    """Returns substitutes for all parameters, which share the memory of the largest.

    Those in `plain` are not distributed. `dtype` is the one in which weights are gathered.
    """
    layouts, substitutes = layouts_on(plan, mesh.grid), {}
    largest = max(layout.largest_local_count for layout in layouts.values())
    noise: dict[torch.dtype, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        own = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        if own not in noise:
            noise[own] = torch.zeros(largest, dtype=own, device=mesh.device)
            if own.is_floating_point:
                noise[own].normal_(std=_USUAL_DEVIATION)
        unset = _C.unset_tensor(layouts[name], mesh, own, torch.device("meta"))
        shape = _C.local_of(unset, False, None).shape
        weight = noise[own][: math.prod(shape)].view(shape)
        if name not in plain:
            weight = _C.from_local(weight, mesh, layouts[name], parameter.shape, True, ())
        # What a stage sends must ask for its gradient, as it would in the real job.
        weight = weight.detach().requires_grad_(own.is_floating_point)
        substitutes[id(parameter)] = dressed_as(parameter, weight)
    return substitutes
