"""Operators and their dispatch, which are private in torch 2.11 to 2.16."""

from collections.abc import Callable

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "jit_cuda_kernel", "overload_of"]

# Distributed tensors have this key.
DISTRIBUTED_KEY = torch._C.DispatchKey.PrivateUse3


def overload_of(custom_op: torch.library.CustomOpDef) -> OpOverload:
    return custom_op._opoverload


def jit_cuda_kernel(source: str) -> Callable[..., torch.Tensor]:
    """Returns a pointwise CUDA kernel, which is compiled when it is first called."""
    return torch.cuda.jiterator._create_jit_fn(source)
