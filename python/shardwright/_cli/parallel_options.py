"""From the command line to the arguments of parallelize."""

from argparse import Namespace
from typing import Any

import torch

import shardwright as sw
from shardwright import _C
from shardwright._cli.errors import UsageError
from shardwright._cli.launch import is_in_job
from shardwright._parallel.modes import names_pipeline


def check_degrees(options: Namespace, count: int) -> None:
    try:
        degrees = _C.parse_degrees(options.parallel, count)
    except ValueError as error:
        hint = "" if is_in_job() or options.nproc else " --nproc sets the number of ranks."
        raise UsageError(f"{error}{hint}") from error
    if options.zero_stage and degrees["fsdp"] == 1 < degrees["dp"]:
        raise UsageError(f"--zero-stage needs an fsdp degree, such as --parallel fsdp={count}.")
    for flag, value in (("--schedule", options.schedule), ("--memory-limit", options.memory_limit)):
        if value is not None and degrees["pp"] == 1:
            raise UsageError(f"{flag} needs a pp degree, such as --parallel pp={max(count, 2)}.")


def example_shape(options: Namespace, seq_len: int) -> tuple[int, int]:
    """Stages are balanced for the example's size."""
    if names_pipeline(options.parallel):
        return options.global_batch, seq_len
    return 2, min(seq_len, 16)


def plan_options(options: Namespace, rank_count: int) -> dict[str, Any]:
    degrees = _C.parse_degrees(options.parallel, rank_count)
    is_sharded = degrees["fsdp"] > 1
    in_bf16 = sw.MixedPrecisionPolicy(torch.bfloat16)
    return {
        "zero_stage": options.zero_stage,
        # Gathering in bf16 halves the traffic. Elsewhere autocast does as well.
        "mp_policy": in_bf16 if is_sharded and options.dtype == "bf16" else None,
        "offload_policy": sw.CPUOffloadPolicy() if "parameters" in options.offload else None,
        "offload_activations": "activations" in options.offload,
        "recompute": options.recompute,
        "loss_chunk": options.loss_chunk,
        "schedule": options.schedule,
        "memory_limit": options.memory_limit and options.memory_limit * 2**30,
        "micro_batch": options.micro_batch if degrees["pp"] > 1 else None,
    }
