"""Making accelerate see one process on each rank, which then loads every batch whole."""

import functools
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers import TrainingArguments

from shardwright._hosting.arguments import refuse_conflicts
from shardwright._job.devices import default_device_type, local_device
from shardwright._job.job import current_job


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
