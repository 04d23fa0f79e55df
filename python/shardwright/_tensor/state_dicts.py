"""Making `load_state_dict(assign=True)` keep a distributed model's parameters.

A new parameter would be unknown to the flat buffers, the pipeline and the reduction of gradients,
and would lie as the state dict has it. So the values are copied, and each parameter is assigned to
itself. That also keeps its ties, and the optimizers that hold it.
"""

from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.modules import is_assigning, load_pre_hooks, stored_tensors


@torch.no_grad()
def _copy_instead(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    *reports: Any,
) -> None:
    if not is_assigning(metadata):
        return
    for name, own in stored_tensors(module).items():
        given = state.get(key := prefix + name)
        # PyTorch reports the first two, and a tensor on meta has nothing to keep.
        if not isinstance(given, torch.Tensor) or given.shape != own.shape or own.is_meta:
            continue
        if given.dtype == own.dtype:
            state[key] = own.copy_(given)
        elif _C.is_distributed(own):
            state[key] = own
            reports[-1].append(
                f"{key} is distributed as {own.dtype}, and cannot be assigned {given.dtype}. "
                "Convert the model before it is distributed, or load without assign=True."
            )


def keep_tensors_on_load(model: nn.Module) -> None:
    for module in model.modules():
        if stored_tensors(module) and _copy_instead not in load_pre_hooks(module):
            module.register_load_state_dict_pre_hook(_copy_instead)
