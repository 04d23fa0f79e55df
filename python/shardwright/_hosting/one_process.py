"""Making accelerate see one process on each rank, which then loads every batch whole."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch import nn
from transformers import TrainingArguments

from shardwright._hosting.arguments import refuse_conflicts
from shardwright._hosting.deferred import running_deferred_passes
from shardwright._hosting.models import TrainersModels
from shardwright._hosting.ranks import is_first_rank, wait_for_all_ranks
from shardwright._job.devices import default_device_type, local_device
from shardwright._job.job import current_job
from shardwright._model.entries import map_nested_tensors
from shardwright._tensor.tensor import whole


def _set_up_device(args: Any) -> torch.device:
    """Replaces the arguments' own, which would take all of a host's GPUs or start DDP."""
    refuse_conflicts(args)
    device_type = "cpu" if args.use_cpu else default_device_type()
    current_job(device_type)
    AcceleratorState._reset_state(reset_partial_state=True)
    args.distributed_state = PartialState(cpu=device_type == "cpu")
    args.distributed_state.device = device = local_device(device_type)
    args._n_gpu = int(device_type != "cpu")
    return device


@functools.cache
def see_one_process() -> None:
    """It holds for the whole process, because accelerate's functions read a global state."""
    PartialState._prepare_backend = lambda *_, **__: (None, DistributedType.NO)
    set_up = functools.cached_property(_set_up_device)
    set_up.__set_name__(TrainingArguments, "_setup_devices")
    TrainingArguments._setup_devices = set_up  # type: ignore[assignment,method-assign]


class HostedAccelerator(Accelerator):  # type: ignore[misc]
    """A trainer's accelerator. What it gathers is whole, and its main process is the first rank."""

    models: TrainersModels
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
        self.models.prepare(model, usual)
        if model not in self._models:
            self._models.append(model)
        return model

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        with running_deferred_passes(), self.models.in_backward(self.sync_gradients):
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
