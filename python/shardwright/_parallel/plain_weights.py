"""A step on plain tensors, where no parameter is split and dispatch would only cost time."""

from collections.abc import Iterable

import torch
from torch import nn

from shardwright import _C


def place_in_memory(plain: torch.Tensor) -> tuple[object, ...]:
    """It changes when a module assigns to a weight's `.data`, which a stand-in must pass on."""
    return plain.data_ptr(), plain.shape, plain.stride()


class PlainWeights:
    """A plain leaf for each replicated parameter, on the same memory, for one step."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._pairs = {id(parameter): (parameter, _leaf_for(parameter)) for parameter in parameters}
        self._places = list(map(place_in_memory, self.leaves()))

    def stand_in_for(self, parameter: torch.Tensor) -> torch.Tensor:
        pair = self._pairs.get(id(parameter))
        return parameter if pair is None else pair[1]

    def pass_gradients_on(self, scale: float) -> None:
        """The parameters get them as from a backward pass: their hooks run, and replicas add up."""
        pairs = [pair for pair in self._pairs.values() if pair[1].grad is not None]
        _C.pass_gradients_on(pairs, scale)

    def pass_assignments_on(self) -> None:
        for (parameter, leaf), place in zip(self._pairs.values(), self._places, strict=True):
            if place_in_memory(leaf) != place:
                parameter.data = _C.replicated_alias(leaf.detach(), _C.mesh_of(parameter))

    def leaves(self) -> list[torch.Tensor]:
        return [leaf for _, leaf in self._pairs.values()]


def _leaf_for(parameter: nn.Parameter) -> nn.Parameter:
    local = _C.local_of(parameter.detach(), False, None)
    leaf = torch.Tensor._make_subclass(type(parameter), local, parameter.requires_grad)
    leaf.__dict__.update(parameter.__dict__)
    return leaf
