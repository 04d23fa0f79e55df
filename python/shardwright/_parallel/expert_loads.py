"""Counting the tokens that chose each expert, and evening those loads out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.experts import find_experts
from shardwright._parallel.state import ParallelState, find_state
from shardwright._tensor.tensor import whole

# The rows of a layer's loads.
_ALL_TOKENS, _REAL_TOKENS = 0, 1


def _planned_state(model: nn.Module) -> ParallelState:
    state = find_state(model)
    if state is None or state.replicas.compute_plain:
        raise ValueError("experts are counted only in a model that parallelize has planned")
    return state


def _of_all_ranks(
    state: ParallelState, layers: Mapping[str, Any], loads: Mapping[int, torch.Tensor], row: int
) -> dict[str, torch.Tensor]:
    mesh, counts = state.job_mesh, [len(module.down_proj) for module in layers.values()]
    own = [
        loads[id(module)][row]
        if id(module) in loads
        else torch.zeros(count, dtype=torch.long, device=mesh.device)
        for module, count in zip(layers.values(), counts, strict=True)
    ]
    pending = [_C.Partial()] * len(mesh.grid.shape)
    total = whole(_C.from_local(torch.cat(own), mesh, pending, None, False, ()))
    return dict(zip(layers, total.split(counts), strict=True))


def expert_loads(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns by layer how many tokens of all ranks chose each expert in the last step.

    Every rank must call it. A model without experts gives an empty dict.
    """
    state, layers = _planned_state(model), find_experts(model)
    loads = _of_all_ranks(state, layers, state.expert_loads, _ALL_TOKENS) if layers else {}
    return {path: load.cpu() for path, load in loads.items()}
