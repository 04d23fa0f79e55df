"""The table of parameter slots, which says which tensor a module sees for each parameter."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright import _C
from shardwright._tensor.unread import class_once_read


class Slot(NamedTuple):
    """One name in a module's own dict of parameters or of buffers."""

    table: dict[str, Any]
    name: str
    tensor: torch.Tensor
    """What the slot held when the table was read."""


def modules_in(root: nn.Module) -> Iterator[nn.Module]:
    """Yields what `root.modules()` does, without building the names that take most of its time."""
    waiting, seen = [root], set()
    while waiting:
        if id(module := waiting.pop()) not in seen:
            seen.add(id(module))
            yield module
            waiting += [child for child in reversed(module._modules.values()) if child is not None]


class ParameterSlots:
    """The slots of some modules, and the only code that swaps the tensors in them.

    Substitutes are given by the `id` of the tensor that they replace, so a tied weight is replaced
    in all of its slots. Swaps nest: an inner table reads what the outer one has put there.
    """

    def __init__(self, modules: Iterable[nn.Module], with_buffers: bool = False) -> None:
        self.slots = [
            Slot(table, name, tensor)
            for module in modules
            for table in (module._parameters, module._buffers)[: 1 + with_buffers]
            for name, tensor in table.items()
            if tensor is not None
        ]

    def tensors(self) -> list[torch.Tensor]:
        """Returns each tensor once, in the order of `parameters()`."""
        return list({id(slot.tensor): slot.tensor for slot in self.slots}.values())

    def substitute(self, substitutes: Mapping[int, torch.Tensor]) -> None:
        for table, name, tensor in self.slots:
            if (substitute := substitutes.get(id(tensor))) is not None:
                table[name] = substitute

    def restore(self, substitutes: Mapping[int, torch.Tensor]) -> None:
        """Puts the originals back, except where the module itself has assigned another tensor."""
        for table, name, tensor in self.slots:
            if id(tensor) in substitutes and table.get(name) is substitutes[id(tensor)]:
                table[name] = tensor

    def reassigned(self, substitutes: Mapping[int, torch.Tensor]) -> list[Slot]:
        """Returns the slots that hold neither their original nor its substitute."""
        return [
            slot
            for slot in self.slots
            if (now := slot.table.get(slot.name)) is not slot.tensor
            and (now is None or now is not substitutes.get(id(slot.tensor)))
        ]

    @contextmanager
    def substituted(self, substitutes: Mapping[int, torch.Tensor]) -> Iterator[None]:
        self.substitute(substitutes)
        try:
            yield
        finally:
            self.restore(substitutes)


def dressed_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Gives `tensor` the class and the attributes of a parameter, which modules may look at."""
    tensor.__class__ = class_once_read(parameter)
    vars(tensor).update(vars(parameter))
    return tensor


def place_in_memory(plain: torch.Tensor) -> tuple[object, ...]:
    """Returns something that changes when a module assigns to the tensor's `.data`."""
    return plain.data_ptr(), plain.shape, plain.stride()


def pass_assignment_on(
    parameter: torch.Tensor, plain: torch.Tensor, place: tuple[object, ...]
) -> None:
    """Repeats on a replicated parameter any assignment to the `.data` of its plain substitute."""
    if place_in_memory(plain) != place:
        parameter.data = _C.replicated_alias(plain.detach(), _C.mesh_of(parameter))
