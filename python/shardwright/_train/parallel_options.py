"""From the command line to the arguments of parallelize."""

import os
from argparse import Namespace
from typing import Any

import torch

import shardwright as sw
from shardwright import _C
from shardwright._job.errors import UsageError
from shardwright._job.launcher import is_in_job
from shardwright._plan.clusters import find_cluster
from shardwright._plan.modes import is_automatic


def given_plan(options: Namespace) -> str | sw.Plan:
    """--parallel has degrees, or names a plan's file."""
    if not options.parallel.lower().endswith(".json") and not os.path.isfile(options.parallel):
        return str(options.parallel)
    try:
        return sw.Plan.load(options.parallel)
    except OSError as error:
        raise UsageError(f"cannot read the plan {options.parallel}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"{error}.") from error


def _allowed_degrees(options: Namespace, count: int) -> list[dict[str, int]]:
    parallel = given_plan(options)
    try:
        return _C.degrees_matching(
            parallel if isinstance(parallel, str) else parallel.parallel,
            count,
            count if options.cp_method else 1,
        )
    except ValueError as error:
        hint = "" if is_in_job() or options.nproc else " --nproc sets the number of ranks."
        raise UsageError(f"{error}{hint}") from error


def check_parallel(options: Namespace, count: int) -> None:
    allowed = _allowed_degrees(options, count)
    if options.zero_stage and all(one["fsdp"] == 1 < one["dp"] for one in allowed):
        raise UsageError(f"--zero-stage needs an fsdp degree, such as --parallel fsdp={count}.")
    for flag, value, key in (
        ("--schedule", options.schedule, "pp"),
        ("--sequence-parallel", options.sequence_parallel, "tp"),
        ("--cp-method", options.cp_method, "cp"),
    ):
        if value and all(one[key] == 1 for one in allowed):
            raise UsageError(
                f"{flag} needs a {key} degree, such as --parallel {key}={max(count, 2)}."
            )
    try:
        if spec := options.cluster or os.environ.get("SHARDWRIGHT_CLUSTER"):
            find_cluster(spec)
    except ValueError as error:
        raise UsageError(f"{error}.") from error


def is_planned_in_buffers(options: Namespace, rank_count: int) -> bool:
    """Whether bf16 comes from gathering weights in it, which the planner can price and which halves
    the traffic. Otherwise autocast does as well."""
    parallel = given_plan(options)
    if isinstance(parallel, sw.Plan):
        return bool(parallel.gathered_by)
    is_searched = is_automatic(parallel) or options.memory_limit is not None
    return is_searched or _allowed_degrees(options, rank_count)[0]["fsdp"] > 1


def plan_options(options: Namespace, is_planned: bool) -> dict[str, Any]:
    in_bf16 = is_planned and options.dtype == "bf16"
    return {
        "zero_stage": options.zero_stage,
        "mp_policy": sw.MixedPrecisionPolicy(torch.bfloat16) if in_bf16 else None,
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
    }
