"""Counting the tokens that chose each expert, and evening those loads out."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._hf.adapters import is_left_out_of_adapter
from shardwright._hf.experts import find_experts
from shardwright._parallel.state import ParallelState, find_state, state_in_step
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
    """Returns how many tokens of all ranks chose each expert in the last step.

    Every rank must call it.

    Args:
        model: A parallelized model.

    Returns:
        By the name of each layer of experts, a tensor of counts. A model without experts gives an
        empty dict.

    Example: docs/guides/experts.md
    """
    state, layers = _planned_state(model), find_experts(model)
    loads = _of_all_ranks(state, layers, state.expert_loads, _ALL_TOKENS) if layers else {}
    return {path: load.cpu() for path, load in loads.items()}


def selection_biases(model: nn.Module) -> dict[str, tuple[torch.Tensor, list[str]]]:
    """Returns by name each router's bias and its layers, or raises if they cannot be balanced."""
    info = (state := _planned_state(model)).info
    if info is None or not info.selection_biases:
        raise ValueError(
            "this model's routers have no selection bias that can be balanced. It must have one "
            "entry for each expert of a layer that ep could deal out, and change which experts are "
            "chosen but not their weights. Use the auxiliary loss, with output_router_logits=True."
        )
    inner = dynamo.uncompiled(model)
    tensors = dict([*inner.named_parameters(), *inner.named_buffers()])
    biases: dict[str, tuple[torch.Tensor, list[str]]] = {}
    for name, path in info.selection_biases:
        if (dtype := tensors[name].dtype).itemsize < 4:
            raise ValueError(
                f"{name} is {dtype}, in which small steps are rounded away. Keep it in fp32."
            )
        if (
            isinstance(tensors[name], nn.Parameter)
            and (dtype := state.gathered_dtype or dtype).itemsize < 4
        ):
            raise ValueError(
                f"{name} is a parameter, so the router gets it in {dtype}, in which small steps "
                "are rounded away. Make it a buffer, or use autocast in the place of mp_policy."
            )
        if is_left_out_of_adapter(model, name):
            raise ValueError(
                f"{name} would change, but a saved adapter would not have it. Add its module to "
                "the adapter's modules_to_save."
            )
        biases.setdefault(name, (tensors[name], []))[1].append(path)
    return biases


@torch.no_grad()
def balance_experts(model: nn.Module, rate: float = 1e-3) -> None:
    """Moves each router's selection bias against its experts' loads, as DeepSeek-V3 does.

    It counts the tokens of all training steps of `forward_backward` since the last call, without
    padding. Every rank must call it, after the optimizer's step.

    Args:
        model: A parallelized mixture of experts whose routers have such a bias.
        rate: An expert's bias falls by this much if more tokens than the mean have chosen it, and
            rises by as much if fewer have.

    Example: docs/guides/experts.md#balancing-by-the-routers-bias
    """
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
        raise ValueError(f"rate is a number of at least 0, such as 1e-3, not {rate!r}")
    state, biases = _planned_state(model), selection_biases(model)
    if state_in_step() is not None:
        raise RuntimeError("balance_experts cannot run inside forward_backward; call it afterwards")
    if state.unbalanced_loads is None:
        raise RuntimeError(
            "balance_experts has no loads: forward_backward has not computed gradients since "
            "the last call, and only it counts tokens"
        )
    layers = find_experts(dynamo.uncompiled(model))
    loads = _of_all_ranks(state, layers, state.unbalanced_loads, _REAL_TOKENS)
    state.unbalanced_loads = None
    for bias, paths in biases.values():
        load = torch.stack([loads[path] for path in paths]).sum(0)
        # In integers, so that no rounding decides for an expert that is near the mean.
        direction = (load.sum() - load * len(load)).sign()
        bias.add_(direction.view(bias.shape).to(bias.device, bias.dtype), alpha=rate)


def keep_loads(state: ParallelState) -> None:
    """Adds the last step's loads to those that balance_experts will use."""
    kept = state.unbalanced_loads or {}
    state.unbalanced_loads = kept | {
        layer: load + kept.get(layer, 0) for layer, load in state.expert_loads.items()
    }
