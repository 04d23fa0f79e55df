"""Giving values to a model that was built on `meta`, once each rank has only its shards."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright._compat.autograd import version_of
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._tensor.tensor import whole


class _LargeOnMeta(TorchFunctionMode):
    """Makes very large tensors on meta, before a module has said that they are parameters.

    A layer's experts may be more than a host can even promise. No buffer is that large.
    """

    _LARGE = 1 << 28

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in (torch.empty, torch.zeros) and "out" not in keywords:
            shape_only = function(*arguments, **{**keywords, "device": "meta"})
            if shape_only.numel() >= self._LARGE:
                return shape_only
        return function(*arguments, **keywords)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules built in here get parameters without memory, and buffers with their usual values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return (
            parameter
            if parameter.is_meta
            else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, _LargeOnMeta():
        yield


def names_on_meta(model: nn.Module) -> set[str]:
    return {
        name
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
        if tensor.is_meta
    }


def unset_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a tensor of NaN, or of zeros, so that it shows if nothing initialises it."""
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device=device)


def allocate_buffers(model: nn.Module, device: torch.device) -> None:
    """Replaces the buffers that are on meta by ones that are still to be initialised."""
    made = {id(buffer): unset_like(buffer, device) for buffer in model.buffers() if buffer.is_meta}
    ParameterSlots(modules_in(model), with_buffers=True).substitute(made)


def _initialize(module: nn.Module, unset: Collection[int]) -> None:
    def lacks_values(outer: nn.Module) -> bool:
        return any(id(tensor) in unset for tensor in chain(outer.parameters(), outer.buffers()))

    if hasattr(type(module), "initialize_weights"):
        # Hugging Face skips what it believes it has initialised, which on meta it has not.
        for inner in module.modules():
            inner._is_hf_initialized = not lacks_values(inner)  # type: ignore[assignment]
        for tensor in chain(module.parameters(), module.buffers()):
            tensor._is_hf_initialized = id(tensor) not in unset  # type: ignore[attr-defined]
        module.initialize_weights()  # type: ignore[operator]
        return
    for child in module.children():
        _initialize(child, unset)
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None and lacks_values(module):
        tensors = chain(module.parameters(), module.buffers())
        given = [(tensor, tensor.clone()) for tensor in tensors if id(tensor) not in unset]
        reset()
        for tensor, value in given:
            tensor.copy_(value)


@torch.no_grad()
def initialize(model: nn.Module, names: Collection[str]) -> None:
    """Runs the model's own initialisation for the named parameters and buffers."""

    def find() -> dict[str, torch.Tensor]:
        named = chain(model.named_parameters(), model.named_buffers())
        return {name: tensor for name, tensor in named if name in names}

    before = find()
    versions = {name: version_of(tensor) for name, tensor in before.items()}
    _initialize(model, set(map(id, before.values())))
    tensors = find()

    def is_unset(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return tensor.isnan().any()
        # Zero may be the value that it was given, so the write itself must have been seen.
        return ~tensor.any().bool() & (
            tensor is before[name] and version_of(tensor) == versions[name]
        )

    lacks_value = whole(torch.stack([is_unset(*entry) for entry in tensors.items()])).tolist()
    if missed := [name for name, lacks in zip(tensors, lacks_value, strict=True) if lacks]:
        raise ValueError(
            f"the model was built on meta, and nothing initialises {missed[:5]}. Give their "
            "modules a reset_parameters method, or build them on a real device."
        )
