"""Operators and their dispatch, which are private in torch 2.11 to 2.16."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "jit_cuda_kernel", "overload_of"]

# Distributed tensors have this key.
DISTRIBUTED_KEY = torch._C.DispatchKey.PrivateUse3


def without_dispatch_modes() -> Any:
    return _disable_current_modes()


def overload_of(custom_op: torch.library.CustomOpDef) -> OpOverload:
    return custom_op._opoverload


def name_of(operator: object) -> str:
    """Returns an operator's name without namespace and overload, or "" for anything else."""
    return getattr(operator, "_opname", "")


def call_distributed(operator: OpOverload, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls the operator's kernel for distributed tensors, past any dispatch mode."""
    return operator._op_dk(DISTRIBUTED_KEY, *arguments, **keywords)


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass with __torch_dispatch__, whose memory may be anywhere."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def jit_cuda_kernel(source: str) -> Callable[..., torch.Tensor]:
    """Returns a pointwise CUDA kernel, which is compiled when it is first called."""
    return torch.cuda.jiterator._create_jit_fn(source)
