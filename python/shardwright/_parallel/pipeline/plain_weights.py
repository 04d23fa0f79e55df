"""Running a step on plain tensors, where no parameter is split and dispatch only costs time."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.autograd import make_leaf
from shardwright._model.slots import dressed_as, pass_assignment_on, place_in_memory


class PlainWeights:
    """Has a plain leaf for each replicated parameter, on the same memory, for one step."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._pairs = [(parameter, _leaf_for(parameter)) for parameter in parameters]
        self._places = [place_in_memory(leaf) for _, leaf in self._pairs]
        self.leaves = {id(parameter): leaf for parameter, leaf in self._pairs}

    def pass_assignments_on(self) -> None:
        for (parameter, leaf), place in zip(self._pairs, self._places, strict=True):
            pass_assignment_on(parameter, leaf, place)

    def pass_on(self, factor: torch.Tensor) -> None:
        """Hands the leaves' gradients, times `factor`, to the parameters, whose hooks then run."""
        _C.pass_gradients_on([pair for pair in self._pairs if pair[1].grad is not None], factor)

    def pass_on_when_complete(self, is_coming: Callable[[nn.Parameter], bool]) -> None:
        """Hands on each gradient as it is: at once, or if more `is_coming` when that is there."""

        def pass_on(parameter: nn.Parameter, leaf: torch.Tensor) -> None:
            if leaf.grad is not None:
                _C.pass_gradients_on([(parameter, leaf)], None)

        for parameter, leaf in self._pairs:
            if not is_coming(parameter):
                pass_on(parameter, leaf)
            elif leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(functools.partial(pass_on, parameter))


def _leaf_for(parameter: nn.Parameter) -> torch.Tensor:
    local = _C.local_of(parameter.detach(), False, None)
    return dressed_as(parameter, make_leaf(type(parameter), local, parameter.requires_grad))
