"""What a subclass of Tensor without memory needs, which is private in torch 2.11 to 2.16."""

from typing import Any, TypeVar

import torch

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)

# `Module.to` asks this function whether it may assign to a parameter's `.data`.
SHALLOW_COPY_CHECK = torch._has_compatible_shallow_copy_type.__name__
without_torch_function: Any = torch._C.DisableTorchFunctionSubclass


def without_memory(
    kind: type[AnyTensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> AnyTensor:
    """Returns a contiguous tensor whose operators all go to the class's `__torch_dispatch__`."""
    return kind._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives `tensor` the shape, dtype and device of `value`, as assigning to `.data` does."""
    with without_torch_function():
        vars(torch._C.TensorBase)["data"].__set__(tensor, value)


def is_held_in_cpp(tensor: torch.Tensor) -> bool:
    """Returns whether anything but its Python object refers to it, as a view or a graph does."""
    return bool(tensor._use_count() > 1)
