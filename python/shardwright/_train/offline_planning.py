"""Finding the plan that train would find, from a config alone and for any cluster."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import nn

from shardwright import _C
from shardwright._hf import causal_lm
from shardwright._hf.attention_choice import choose_attention
from shardwright._hf.empty_model import build_without_weights
from shardwright._hf.scan_work import assuming_kernel_libraries
from shardwright._job.devices import device_name_and_memory, is_out_of_memory
from shardwright._job.errors import RunError, UsageError
from shardwright._job.launcher import is_in_job
from shardwright._model.initialize import parameters_on_meta
from shardwright._plan import decision
from shardwright._plan.budget import Budget, Pace, Workload
from shardwright._plan.clusters import MOST_RANKS, Cluster, find_cluster, host_memory_bytes
from shardwright._plan.dry_run import DryRun, price_rank
from shardwright._plan.forecast import Forecast, in_bytes
from shardwright._plan.options import Options
from shardwright._plan.planner import Planning
from shardwright._plan.task import Task
from shardwright._train import adapters
from shardwright._train.model_source import example_for
from shardwright._train.options import LoraOptions, ParallelOptions, Precision
from shardwright._train.parallel_options import given_plan, parallelize_arguments
from shardwright._train.rank_options import check_ranks
from shardwright._train.rehearsal import Rehearsal, forecasts_to_check, has_rows, rehearse_rank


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
    tokens: float | None
    price: float | None


def _cluster(spec: str, rank: int | None) -> Cluster:
    cluster = find_cluster(spec)
    if cluster.rank_count is None:
        raise ValueError(f"say how many ranks the cluster has, as in --cluster {spec}:64")
    if rank is not None and rank >= cluster.rank_count:
        raise ValueError(f"--rank is {rank}, but the cluster has {cluster.rank_count} ranks")
    return cluster


@contextmanager
def _as_usage_errors(job: JobDescription) -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError) as error:
        raise UsageError(f"{str(error).rstrip('.')}.") from error
    except (RuntimeError, LookupError, TypeError, ArithmeticError) as error:
        raise UsageError(f"cannot build and run the model {job.model}: {error}") from error


def rehearsal_device(device: str | None) -> str:
    if is_in_job():
        raise UsageError("--rehearse runs in one process alone. Start it without a launcher.")
    return check_ranks(None, device)[1]


class OfflinePlan:
    """The plan for a job, and the answers to further questions about it."""

    def __init__(self, job: JobDescription, rank: int | None, warn: Callable[[str], None]) -> None:
        self._job, self._rank, self._warn = job, rank, warn
        if job.price is not None and job.tokens is None:
            raise UsageError("--price needs --tokens, the length of the run, such as --tokens 1e9.")
        with _as_usage_errors(job):
            self._cluster = cluster = _cluster(job.cluster, rank)
            self._config = causal_lm.find_config(job.model)
            self._in_bf16 = job.dtype == "bf16" if job.dtype else cluster.is_accelerator
            self._check_request()
            model = self._build("cuda" if cluster.is_accelerator else "cpu")
            self._task = self._task_for(model)
            with assuming_kernel_libraries(cluster.is_accelerator):
                self._planning = Planning(model, example_for(2, job.seq_len), self._task)
            self._planned, self._answer = self._planning.run()
        assert self._planned.explanation is not None
        self.explanation = self._planned.explanation

    def _check_request(self) -> None:
        job, cluster = self._job, self._cluster
        adapters.check_lora(job.lora, job.plan.float8)
        if (limit := causal_lm.position_limit(self._config)) and job.seq_len > limit:
            self._warn(f"note that the model has only {limit} positions.")
        if job.plan.float8 and cluster.device["fp8_speedup"] == 1:
            self._warn(f"note that {cluster.name} gains nothing from FP8: its fp8_speedup is 1.")
        elif job.plan.float8 and not job.plan.compile:
            self._warn("note that FP8 is slow without --compile, which fuses its scaling.")
        if (job.plan.memory_limit or 0) * 2**30 > (memory := cluster.device["memory_bytes"]):
            self._warn(f"note that --memory-limit is above a rank's {in_bytes(memory)}.")

    def _build(self, device_type: str) -> nn.Module:
        job, config = self._job, copy.deepcopy(self._config)
        choose_attention(config, job.attn_implementation, device_type)
        model = build_without_weights(config, causal_lm.text_model_class(config), torch.float32)
        if job.lora.lora_rank:
            with parameters_on_meta():
                model = adapters.adapter_adder(job.lora)(model)
            adapters.cast_frozen(model, lambda _: causal_lm.stored_dtype(self._config))
        if job.lora.quantize:
            adapters.quantize_layers(model)
        return cast(nn.Module, model)

    def _task_for(self, model: nn.Module) -> Task:
        job, settings, count = self._job, _C.Settings(), self._cluster.rank_count
        assert count is not None
        stored = decision.stored_plan(model, given_plan(job.plan), settings, count)
        options = Options(**parallelize_arguments(job.plan, self._in_bf16))
        if job.lora.lora_rank:
            options = adapters.with_frozen_weights(options, model, self._in_bf16)
        parallel = stored.parallel if stored else job.plan.parallel
        task = Task(
            parallel, stored, options, settings, self._cluster, count, "cpu", job.global_batch
        )
        task = decision.checked_task(model, task)[0]
        return replace(task, always_searches=True, only_estimates=True)

    def dry_run(self) -> DryRun | None:
        with _as_usage_errors(self._job):
            return (
                None if self._rank is None else price_rank(self._planned, self._answer, self._rank)
            )

    def _scaling(self, workload: Workload, own: Pace) -> list[Pace]:
        """Returns the best plans that fit, on from an eighth to four times the ranks."""
        planning, paces = self._planning, [own] * self.explanation.fits
        for factor in () if self._task.stored else (1 / 8, 1 / 4, 1 / 2, 2, 4):
            if not (count := float(own.rank_count * factor)).is_integer() or count > MOST_RANKS:
                continue
            with suppress(ValueError):
                candidates = planning.candidates("auto", int(count))
                best = Forecast(**planning.search(planning.request(), candidates).summaries()[0])
                paces += [workload.pace_of(best, int(count))] * (best.excess_bytes == 0)
        return sorted(paces, key=lambda pace: pace.rank_count)

    def budget(self, with_scaling: bool) -> Budget:
        job, planning, count = self._job, self._planning, self._task.rank_count
        assert planning.info.flops is not None
        workload = Workload(
            job.global_batch * job.seq_len,
            planning.info.flops.in_row_of(job.seq_len),
            self._cluster.peak_flops(self._in_bf16),
            bool(planning.extra_degrees.experts),
            job.tokens,
            job.price,
        )
        pace = workload.pace_of(self.explanation._forecasts[0], count)
        fewest = longest = None
        if not self._task.stored:
            limits, fits = planning.limits(), self.explanation.fits
            fits = fits and not self._planned.plan.offload
            fewest = limits.fewest_ranks()
            fewest = min(fewest or count, count) if fits else fewest
            # Scores grow with the square of the length, which more rows do not imitate.
            if not planning.captured.graph.keeps_scores(job.seq_len):
                longest = max(limits.most_stretch(count), fits) * job.seq_len or None
        scaling = self._scaling(workload, pace) if with_scaling else []
        spares_offload = self._cluster.is_accelerator and not job.plan.offload
        positions = causal_lm.position_limit(self._config)
        return Budget(workload, pace, fewest, longest, spares_offload, positions, scaling)

    def rehearse(self, device_type: str) -> Rehearsal:
        """Runs the ranks that decide the plan's time and memory, or else the one that was named."""
        plan = self._planned.plan
        best = self.explanation._forecasts[0]
        if self._rank is not None and not has_rows(plan, self._rank, self._job.global_batch):
            raise UsageError(f"rank {self._rank} gets no rows, and so has nothing to rehearse.")
        if device_type == "cpu" and (plan.offload or self._job.plan.offload):
            self._warn(
                "note that a CPU is its own host, so its rehearsal shows no gain from offload."
            )
        forecasts = forecasts_to_check(plan, best, self._rank)
        plan = replace(plan, micro_batch=best.micro_batch)
        # The plan has its own of what these have decided.
        options = replace(self._task.options, device_type=device_type, memory_limit=None)
        options = replace(options, sequence_parallel=None, cp_method=None, cluster=None)
        task, build = replace(self._task, options=options), lambda: self._build(device_type)
        if device_type == "cpu":
            needed = max(own.peak_bytes for own in forecasts.values())
            if needed > (room := host_memory_bytes()):
                raise UsageError(
                    f"a rank needs {in_bytes(needed)}, and this machine has {in_bytes(room)}. "
                    "Rehearse on a device like the cluster's."
                )
        name = "CPU" if device_type == "cpu" else device_name_and_memory(device_type)[0]
        with _as_usage_errors(self._job):
            try:
                measured = {
                    rank: rehearse_rank(rank, build, plan, task, self._job.seq_len)
                    for rank in forecasts
                }
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise RunError(f"the rehearsal has run out of memory on {name}: {error}") from error
        return Rehearsal(name, forecasts, measured)
