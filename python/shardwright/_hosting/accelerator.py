"""The `Accelerator` that a hosted trainer holds."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from shardwright._hosting.deferred import running_deferred_passes
from shardwright._hosting.models import TrainersModels
from shardwright._hosting.ranks import is_first_rank, wait_for_all_ranks
from shardwright._model.entries import map_nested_tensors
from shardwright._tensor.tensor import whole


class HostedAccelerator(Accelerator):  # type: ignore[misc]
    """A trainer's accelerator. What it gathers is whole, and its main process is the first rank."""

    trainers_models: TrainersModels
    _are_all_main = False

    @property
    def is_main_process(self) -> bool:
        return self._are_all_main or is_first_rank()

    is_local_main_process = is_main_process

    @contextmanager
    def all_as_main(self) -> Iterator[None]:
        self._are_all_main = True
        try:
            yield
        finally:
            self._are_all_main = False

    def print(self, *arguments: Any, **keywords: Any) -> None:
        if self.is_main_process:
            super().print(*arguments, **keywords)

    def wait_for_everyone(self) -> None:
        wait_for_all_ranks("wait_for_everyone")

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Lets accelerate add its autocast. The model moves only when it is split."""
        usual = functools.partial(super().prepare_model, model, False, evaluation_mode)
        self.trainers_models.prepare(model, usual)
        if model not in self._models:
            self._models.append(model)
        return model

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        with running_deferred_passes(), self.trainers_models.in_backward(self.sync_gradients):
            super().backward(loss, **keywords)

    def clip_grad_norm_(self, *arguments: Any, **keywords: Any) -> Any:
        return map_nested_tensors(super().clip_grad_norm_(*arguments, **keywords), whole)

    def gather(self, tensor: Any) -> Any:
        return super().gather(map_nested_tensors(tensor, whole))

    def reduce(self, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().reduce(map_nested_tensors(tensor, whole), *arguments, **keywords)

    def pad_across_processes(self, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        tensor = map_nested_tensors(tensor, whole)
        return super().pad_across_processes(tensor, *arguments, **keywords)
