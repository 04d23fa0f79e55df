"""Counting the tokens that chose each expert."""

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.experts import find_experts
from shardwright._parallel.state import find_state
from shardwright._tensor.tensor import whole


def expert_loads(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns by layer how many tokens of all ranks chose each expert in the last step.

    Every rank must call it. A model without experts gives an empty dict.
    """
    state, layers = find_state(model), find_experts(model)
    if state is None or state.replicas.compute_plain:
        raise ValueError("experts are counted only in a model that parallelize has planned")
    if not layers:
        return {}
    counts = [len(module.down_proj) for module in layers.values()]
    own = [
        torch.zeros(count, dtype=torch.long, device="cpu") + state.expert_loads.get(id(module), 0)
        for module, count in zip(layers.values(), counts, strict=True)
    ]
    mesh = state.job_mesh
    pending = [_C.Partial()] * len(mesh.grid.shape)
    total = whole(_C.from_local(torch.cat(own).to(mesh.device), mesh, pending, None, False, ()))
    return dict(zip(layers, total.cpu().split(counts), strict=True))
