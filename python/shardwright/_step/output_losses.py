"""Stand-ins for a loss that is computed outside the step, from the model's output."""

from collections.abc import Mapping
from typing import Any

import torch

from shardwright import _C
from shardwright._model.loss_tracking import NotFollowedError
from shardwright._parallel.state import state_in_step
from shardwright._step.methods import AnotherMethodError, Method
from shardwright._tensor.nested import tensors_in

_REASON = "it is computed outside the step"


class OutputLoss:
    """A `loss_fn` whose batch is all for the model, `labels` included."""


class KeptOutput(OutputLoss):
    """Keeps the whole batch's output on every rank."""

    def __init__(self, has_pipeline: bool) -> None:
        self._has_pipeline = has_pipeline
        self.output: Any = None

    def __call__(self, output: Any, batch: dict[str, Any]) -> torch.Tensor:
        if self._has_pipeline and state_in_step() is not None:
            raise AnotherMethodError(Method.ON_ALL_RANKS, _REASON)
        if any(map(_C.is_tracked, tensors_in(output))):
            raise NotFollowedError(_REASON)
        self.output = output
        return torch.zeros(())


class OutputGradients(OutputLoss):
    """Has these gradients for the output's tensors, which go by their positions."""

    def __init__(self, gradients: Mapping[int, torch.Tensor | None]) -> None:
        self._gradients = gradients

    def __call__(self, output: Any, batch: dict[str, Any]) -> Any:
        tensors = list(tensors_in(output))
        return sum(
            (tensors[place] * gradient).sum()
            for place, gradient in self._gradients.items()
            if gradient is not None
        )


def hides_labels(loss_fn: object) -> bool:
    return loss_fn is not None and not isinstance(loss_fn, OutputLoss)
