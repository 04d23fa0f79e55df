"""Tensors outside the model, whose gradients a step neither weighs nor sums over replicas."""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright._model.parameters import is_left_out
from shardwright._parallel.state import ParallelState

_REMEDY = "Make it a parameter of the model, or detach it."


class _WithheldGradient(torch.Tensor):
    """Stands in `.grad`, and raises when it is read."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this is the gradient of a tensor outside the model, which micro-batches and replicas "
            f"would get wrong. {_REMEDY}"
        )


def refuse_parameter(leaf: torch.Tensor) -> None:
    if is_left_out(leaf):
        raise ValueError(
            "forward_backward cannot weigh the gradient of a layerwise_parallel parameter; "
            "call backward yourself"
        )
    if isinstance(leaf, nn.Parameter):
        raise ValueError(
            f"the loss trains a tensor of shape {tuple(leaf.shape)} outside the model, whose "
            f"gradient micro-batches and replicas would get wrong. {_REMEDY}"
        )


class ForeignLeaves:
    """Refuses a parameter at once. Any other leaf may be one whose gradient nobody reads, such as
    the input of a force field, so only reading that gradient raises."""

    def __init__(self, state: ParallelState) -> None:
        self._state = state
        self._found: list[weakref.ref[torch.Tensor]] = []

    def find(self, outputs: Sequence[torch.Tensor]) -> None:
        pipeline, sync = self._state.pipeline, self._state.gradient_sync
        known = set(map(id, pipeline.parameters.plain_leaves())) if pipeline else set()
        for leaf in (leaf for output in outputs for leaf in sync.foreign_leaves(output)):
            if id(leaf) not in known:
                refuse_parameter(leaf)
                self._found.append(weakref.ref(leaf))

    def withhold_gradients(self) -> None:
        for reference in self._found:
            leaf = reference()
            if leaf is not None and type(leaf.grad) is torch.Tensor:
                leaf.grad = leaf.grad.as_subclass(_WithheldGradient)
