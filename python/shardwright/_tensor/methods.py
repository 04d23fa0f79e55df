"""Installs the methods of distributed tensors on torch.Tensor, which is their class in Python.

Plain tensors see exactly what they saw before, `hasattr` included. Their `.data` and their arrays
are reported to the runtime, because PyTorch counts no write through those.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._tensor.tensor import DTensor, layout_of, whole
from shardwright._tensor.unread import UnreadTensor, assign_data, values_of

_ADDED = {
    name: vars(DTensor)[name]
    for name in ("to_local", "full_tensor", "redistribute", "placements", "device_mesh")
}


# Set while a loss runs that stands for one process's. It says whether ranks split each row.
_in_loss: ContextVar[bool | None] = ContextVar("shardwright_in_loss", default=None)


@contextmanager
def reading_whole_values(splits_each_row: bool) -> Iterator[None]:
    """Has `full_tensor` and `to_local` give the whole value of any tensor, even a plain one."""
    token = _in_loss.set(splits_each_row)
    try:
        yield
    finally:
        _in_loss.reset(token)


def _whole_in_loss(tensor: torch.Tensor, name: str, *_: Any, **__: Any) -> torch.Tensor:
    if name == "to_local" and _in_loss.get():
        raise ShardsInLossError(
            "a loss_fn that takes shards with to_local() cannot be given the whole batch. Leave "
            "that out, since operators take distributed tensors, or return (loss, divisor)."
        )
    return whole(tensor)


class ShardsInLossError(ValueError):
    """A loss has asked for a shard, which one process would not have."""


def _missing_attribute(tensor: torch.Tensor, name: str) -> Any:
    if name in ("full_tensor", "to_local") and _in_loss.get() is not None:
        return functools.partial(_whole_in_loss, tensor, name)
    # As attributes of the class, these would make `hasattr` true for any tensor in torch.compile.
    if name in _ADDED and _C.is_distributed(tensor):
        return _ADDED[name].__get__(tensor)
    return object.__getattribute__(tensor, name)


class _WhenDistributed:
    """Replaces one of torch.Tensor's methods for distributed tensors only."""

    def __init__(self, name: str, distributed: Any) -> None:
        self._distributed = distributed
        self._plain: Any = inspect.getattr_static(torch.Tensor, name)

    def __get__(self, instance: object, owner: type) -> Any:
        method = self._distributed if _C.is_distributed(instance) else self._plain
        return method.__get__(instance, owner)


class _Exporting:
    """Reports a method through which another library gets a tensor's memory."""

    def __init__(self, name: str) -> None:
        self._method: Any = inspect.getattr_static(torch.Tensor, name)

    def __get__(self, instance: object, owner: type) -> Any:
        _C.note_array(instance)
        return self._method.__get__(instance, owner)


class _Data:
    """Reports `.data`, and lets it be assigned between plain and distributed tensors."""

    def __init__(self) -> None:
        self._plain: Any = inspect.getattr_static(torch.Tensor, "data")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        data = self._plain.__get__(instance, owner)
        _C.note_data(instance, data)
        return data

    def __set__(self, tensor: torch.Tensor, value: Any) -> None:
        if type(value) is UnreadTensor and type(tensor) is not UnreadTensor:
            value = values_of(value)
        if _C.is_distributed(tensor):
            value = _distributed_like(tensor, value) if torch.is_tensor(value) else value
        elif _C.is_distributed(value):
            value = whole(value.detach())
        elif _replaces_values_on_meta(tensor, value):
            torch.autograd.graph.increment_version(tensor)
        if type(tensor) is UnreadTensor:
            assign_data(tensor, value)
        else:
            self._plain.__set__(tensor, value)


def _replaces_values_on_meta(tensor: torch.Tensor, value: Any) -> bool:
    """Returns whether the assignment is a write, and no conversion as in `module.to`."""
    return (
        type(tensor) is nn.Parameter
        and tensor.is_meta
        and type(value) is torch.Tensor
        and (value.dtype, value.stride()) == (tensor.dtype, tensor.stride())
        and value.untyped_storage() is not tensor.untyped_storage()
    )


def _distributed_like(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Returns what becomes a distributed tensor's data. A parameter stays on its mesh."""
    mesh, is_plain = _C.mesh_of(tensor), not _C.is_distributed(value)
    if not isinstance(tensor, nn.Parameter):
        return _C.replicated_alias(value.detach(), mesh) if is_plain else value
    if not is_plain and _C.mesh_of(value).same_as(mesh):
        return value
    if value.shape != tensor.shape or (
        is_plain and value.untyped_storage().nbytes() > value.nbytes
    ):
        raise RuntimeError(
            "a distributed parameter cannot take another shape, or become a view of a plain "
            "tensor. Copy the values into it with `parameter.data.copy_(values)`."
        )
    return _C.redistribute(value.detach(), mesh, _C.layout_of(tensor))


def _describe(tensor: torch.Tensor, **options: object) -> str:
    # Only the shard is shown, so that one rank can print without the others.
    text = (
        f"DTensor(local_tensor={_C.local_of(tensor.detach(), False, None)!r}, "
        f"shape={tuple(tensor.shape)}, layout={layout_of(tensor)}, "
        f"device_mesh={tensor.device_mesh}"  # type: ignore[attr-defined]
    )
    if tensor.grad_fn is not None:
        return f"{text}, grad_fn=<{type(tensor.grad_fn).__name__}>)"
    return f"{text}, requires_grad=True)" if tensor.requires_grad else f"{text})"


def _deepcopy(tensor: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    if not tensor.is_leaf:
        raise RuntimeError("only tensors that are graph leaves support deepcopy")
    result = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    result.grad = copy.deepcopy(tensor.grad, memo)
    result.__dict__.update(copy.deepcopy(tensor.__dict__, memo))
    return result


def _reduce(tensor: torch.Tensor, protocol: int) -> Any:
    return whole(tensor.detach()).requires_grad_(tensor.requires_grad).__reduce_ex__(protocol)


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    """Returns the whole value, read-only if that is a copy, since a write to it would be lost."""
    value = whole(tensor)
    array = value.numpy(force=force)
    if not force and not value.is_set_to(_C.local_of(tensor, False, None)):
        array.flags.writeable = False
    return array


def _on_plain_tensor_of_same_type(name: str) -> Callable[..., Any]:
    return lambda tensor, *arguments, **keywords: getattr(
        torch.empty(0, dtype=tensor.dtype, device=tensor.device), name
    )(*arguments, **keywords)


def _seen_by_modes(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Shows a `TorchFunctionMode` the call itself, and not the plain tensors that carry it out."""
    method.__name__ = name
    wrap: Any = torch.overrides.wrap_torch_function
    seen: Callable[..., Any] = wrap(lambda tensor, *_, **__: (tensor,))(method)
    return seen


def install_tensor_methods() -> None:
    methods: dict[str, Any] = {
        "__repr__": _describe,
        "__deepcopy__": _deepcopy,
        "__reduce_ex__": _reduce,
        "tolist": lambda tensor: whole(tensor).tolist(),
        "numpy": _numpy,
        **{name: _on_plain_tensor_of_same_type(name) for name in ("new", "new_tensor")},
    }
    for name in ("numpy", "__dlpack__"):
        setattr(torch.Tensor, name, _Exporting(name))
    torch.Tensor.data = _Data()  # type: ignore[assignment]
    for name, method in methods.items():
        setattr(torch.Tensor, name, _WhenDistributed(name, _seen_by_modes(name, method)))
    torch.Tensor.__getattr__ = _missing_attribute  # type: ignore[attr-defined]
