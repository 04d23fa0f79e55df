"""Giving values to a model that was built on `meta`, once each rank has only its shards."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright._compat.autograd import version_of
from shardwright._compat.dynamo import trace_when_called
from shardwright._model.isolation import isolated
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._tensor.tensor import whole

trace_when_called(__file__)

# By module, the names under which another parameter has replaced its own on meta.
_replaced: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def _note_replacement(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    old = vars(module)["_parameters"].get(name)
    if old is not None and old is not parameter and old.is_meta:
        _replaced.setdefault(module, set()).add(name)


def watch_constructors() -> None:
    """Notes from now on where a parameter on meta is replaced, which leaves no other trace."""
    nn.modules.module.register_module_parameter_registration_hook(_note_replacement)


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


def _forget_own_replacements(model: nn.Module) -> None:
    """Forgets the new parameters that have been written since, as by their module's own reset.

    Those that remain are tied to another module's, or were given their values when they were made.
    """
    uses = Counter(id(slot.tensor) for slot in ParameterSlots(modules_in(model)).slots)
    for module in modules_in(model):
        for name, parameter in module.named_parameters(recurse=False):
            if module in _replaced and uses[id(parameter)] == 1 and version_of(parameter) > 0:
                _replaced[module].discard(name)


def _own_resets(module: nn.Module) -> Iterator[tuple[nn.Module, Callable[[], Any] | None]]:
    """Yields each module's method, children first. A Hugging Face model is one entry, with None."""
    if hasattr(type(module), "initialize_weights"):
        yield module, None
        return
    for child in module.children():
        yield from _own_resets(child)
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None:
        yield module, reset


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _run_reset(module: nn.Module, reset: Callable[[], Any]) -> None:
    """Keeps the reset from the parameters that have replaced the module's own."""
    slots = ParameterSlots([module])
    names = _replaced.get(module, ())
    with slots.substituted(
        {id(slot.tensor): _blank(slot.tensor) for slot in slots.slots if slot.name in names}
    ):
        reset()


@torch.no_grad()
def expect_repeatable_values(model: nn.Module) -> None:
    """Raises if something has written to a tensor on meta that `initialize` would not write again.

    Only the number of writes remains of them, so it is compared with that of a rehearsal.
    """
    named = dict(chain(model.named_parameters(), model.named_buffers()))
    if not any(tensor.is_meta for tensor in named.values()):
        return
    _forget_own_replacements(model)
    blanks = {id(tensor): _blank(tensor) for tensor in named.values()}
    slots = ParameterSlots(modules_in(model), with_buffers=True)
    with isolated(model, torch.device("cpu")), slots.substituted(blanks):
        for module, reset in _own_resets(model):
            try:
                if reset is not None:
                    _run_reset(module, reset)
            except (RuntimeError, NotImplementedError):
                # It needs values, so the constructor has not called it, and it comes last.
                return
    lost = [
        name
        for name, tensor in named.items()
        if tensor.is_meta and version_of(tensor) > version_of(blanks[id(tensor)]) > 0
    ]
    if lost:
        raise ValueError(
            f"the model was built on meta, where the values written to {lost[:5]} are lost, and "
            "no reset_parameters method writes them again. Move those writes into one, or build "
            "the model on a real device."
        )


def _initialize(model: nn.Module, unset: Collection[int]) -> None:
    def lacks_values(outer: nn.Module) -> bool:
        return any(id(tensor) in unset for tensor in chain(outer.parameters(), outer.buffers()))

    for module, reset in _own_resets(model):
        tensors = list(chain(module.parameters(), module.buffers()))
        if reset is None:
            # Hugging Face skips what it believes it has initialised, which on meta it has not.
            for inner in module.modules():
                inner._is_hf_initialized = not lacks_values(inner)  # type: ignore[assignment]
            for tensor in tensors:
                tensor._is_hf_initialized = id(tensor) not in unset  # type: ignore[attr-defined]
            module.initialize_weights()  # type: ignore[operator]
        elif lacks_values(module):
            given = [(tensor, tensor.clone()) for tensor in tensors if id(tensor) not in unset]
            _run_reset(module, reset)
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
