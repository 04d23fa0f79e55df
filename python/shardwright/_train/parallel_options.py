"""Checking a command's options for the plan, and turning them into parallelize's arguments."""

import os
from typing import Any

import torch

import shardwright as sw
from shardwright import _C
from shardwright._job.errors import UsageError
from shardwright._plan.clusters import chosen_cluster
from shardwright._plan.modes import asks_for_search, is_automatic
from shardwright._train.options import ParallelOptions


def given_plan(options: ParallelOptions) -> str | sw.Plan:
    """Returns the degrees in --parallel, or the plan in the file that it names."""
    if not options.parallel.lower().endswith(".json") and not os.path.isfile(options.parallel):
        return str(options.parallel)
    try:
        return sw.Plan.load(options.parallel)
    except OSError as error:
        raise UsageError(f"cannot read the plan {options.parallel}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"{error}.") from error


def _allowed_degrees(options: ParallelOptions, count: int, hint: str = "") -> list[dict[str, int]]:
    parallel = given_plan(options)
    try:
        return _C.degrees_matching(
            parallel if isinstance(parallel, str) else parallel.parallel,
            count,
            count if options.cp_method else 1,
        )
    except ValueError as error:
        raise UsageError(f"{error}{hint}") from error


def check_parallel(options: ParallelOptions, count: int, is_count_given: bool) -> None:
    hint = "" if is_count_given else " --nproc sets the number of ranks."
    allowed = _allowed_degrees(options, count, hint)
    if options.zero_stage and all(degrees["fsdp"] == 1 < degrees["dp"] for degrees in allowed):
        raise UsageError(f"--zero-stage needs an fsdp degree, such as --parallel fsdp={count}.")
    for flag, value, key in (
        ("--schedule", options.schedule, "pp"),
        ("--sequence-parallel", options.sequence_parallel, "tp"),
        ("--cp-method", options.cp_method, "cp"),
    ):
        if value and all(degrees[key] == 1 for degrees in allowed):
            raise UsageError(
                f"{flag} needs a {key} degree, such as --parallel {key}={max(count, 2)}."
            )
    try:
        chosen_cluster(options.cluster)
    except ValueError as error:
        raise UsageError(f"{error}.") from error


def gathers_in_compute_dtype(options: ParallelOptions, rank_count: int) -> bool:
    """Says whether bf16 should come from gathering weights in it, which the planner can price and
    which halves the traffic. Otherwise autocast does as well."""
    parallel = given_plan(options)
    if isinstance(parallel, sw.Plan):
        return bool(parallel.gathered_by)
    is_searched = asks_for_search(parallel, options.memory_limit)
    return is_searched or _allowed_degrees(options, rank_count)[0]["fsdp"] > 1


def has_next_plan(options: ParallelOptions) -> bool:
    """Says whether the search may replace a plan that runs out of memory."""
    return isinstance(parallel := given_plan(options), str) and is_automatic(parallel)


def parallelize_arguments(options: ParallelOptions, gathers_in_bf16: bool) -> dict[str, Any]:
    return {
        "zero_stage": options.zero_stage,
        "mp_policy": sw.MixedPrecisionPolicy(torch.bfloat16) if gathers_in_bf16 else None,
        "offload_policy": sw.CPUOffloadPolicy() if "parameters" in options.offload else None,
        "offload_activations": "activations" in options.offload,
        "recompute": options.recompute,
        "loss_chunk": options.loss_chunk,
        "schedule": options.schedule,
        "memory_limit": options.memory_limit and options.memory_limit * 2**30,
        "micro_batch": options.micro_batch,
        "sequence_parallel": options.sequence_parallel,
        "cluster": options.cluster,
        "cp_method": options.cp_method,
        "float8": bool(options.float8),
        "compile": bool(options.compile),
    }
