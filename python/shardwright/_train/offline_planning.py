"""Finding the plan that train would find, from a config alone and for any cluster."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from shardwright import _C
from shardwright._hf import causal_lm
from shardwright._hf.attention_choice import choose_attention
from shardwright._hf.empty_model import build_without_weights
from shardwright._job.errors import UsageError
from shardwright._model.initialize import parameters_on_meta
from shardwright._plan import decision
from shardwright._plan.clusters import Cluster, find_cluster
from shardwright._plan.dry_run import DryRun, price_rank
from shardwright._plan.explanation import Explanation
from shardwright._plan.options import Options
from shardwright._plan.planner import Planning
from shardwright._plan.task import Task
from shardwright._train import adapters
from shardwright._train.model_source import example_for
from shardwright._train.options import LoraOptions, ParallelOptions, Precision
from shardwright._train.parallel_options import given_plan, parallelize_arguments


@dataclass(frozen=True)
class JobDescription:
    model: str | None
    attn_implementation: str | None
    cluster: str
    seq_len: int
    global_batch: int
    dtype: Precision | None
    plan: ParallelOptions
    lora: LoraOptions


def _cluster(spec: str, rank: int | None) -> Cluster:
    cluster = find_cluster(spec)
    if cluster.rank_count is None:
        raise ValueError(f"say how many ranks the cluster has, as in --cluster {spec}:64")
    if rank is not None and rank >= cluster.rank_count:
        raise ValueError(f"--rank is {rank}, but the cluster has {cluster.rank_count} ranks")
    return cluster


def _search(
    job: JobDescription, rank: int | None, warn: Callable[[str], None]
) -> tuple[Explanation, DryRun | None]:
    cluster = _cluster(job.cluster, rank)
    assert cluster.rank_count is not None
    config, settings = causal_lm.find_config(job.model), _C.Settings()
    if (limit := causal_lm.position_limit(config)) and job.seq_len > limit:
        warn(f"note that the model has only {limit} positions.")
    is_for_gpus = cluster.device["offload_bytes_per_second"] > 0
    choose_attention(config, job.attn_implementation, "cuda" if is_for_gpus else "cpu")
    model = build_without_weights(config, causal_lm.text_model_class(config), torch.float32)
    adapters.check_lora(job.lora, job.plan.float8)
    if job.lora.lora_rank:
        with parameters_on_meta():
            model = adapters.adapter_adder(job.lora)(model)
        adapters.cast_frozen(model, lambda _: causal_lm.stored_dtype(config))
    if job.lora.quantize:
        adapters.quantize_layers(model)
    stored = decision.stored_plan(model, given_plan(job.plan), settings, cluster.rank_count)
    in_bf16 = job.dtype == "bf16" if job.dtype else is_for_gpus
    options = Options(**parallelize_arguments(job.plan, in_bf16))
    if job.lora.lora_rank:
        options = adapters.with_frozen_weights(options, model, in_bf16)
    parallel = stored.parallel if stored else job.plan.parallel
    task = Task(
        parallel, stored, options, settings, cluster, cluster.rank_count, "cpu", job.global_batch
    )
    task = replace(decision.checked_task(model, task)[0], always_searches=True, only_estimates=True)
    planned, answer = Planning(model, example_for(2, job.seq_len), task).run()
    assert planned.explanation is not None
    dry_run = None if rank is None else price_rank(planned, answer, rank)
    return planned.explanation, dry_run


def plan_job(
    job: JobDescription, rank: int | None, warn: Callable[[str], None]
) -> tuple[Explanation, DryRun | None]:
    """Returns the search's result, and the dry run of `rank` if one is given."""
    try:
        return _search(job, rank, warn)
    except ValueError as error:
        raise UsageError(f"{str(error).rstrip('.')}.") from error
    except (RuntimeError, LookupError, TypeError, ArithmeticError) as error:
        raise UsageError(f"cannot build and run the model {job.model}: {error}") from error
