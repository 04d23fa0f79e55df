"""Measuring this machine for the planner: its rates, then real steps for the software's share."""

import functools
import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import shardwright as sw
from shardwright import _C
from shardwright._hf.causal_lm import llama_config, silence_transformers
from shardwright._hf.empty_model import build_without_weights
from shardwright._job.devices import device_name_and_memory
from shardwright._job.job import current_job
from shardwright._job.launcher import is_first_rank
from shardwright._plan.cluster_fit import Figure, fitted
from shardwright._plan.clusters import Cluster, cluster_at_hand
from shardwright._plan.forecast import Forecast
from shardwright._plan.machine_rates import Stopwatch, measure_device, measure_network
from shardwright._plan.options import Options
from shardwright._plan.planner import Planning
from shardwright._plan.task import Task
from shardwright._train.options import Notify

# Heads of 64 features, tokens in a row, and blocks: from steps that are all overhead, for the step
# or for the operators, to ones that have none.
_SIZES = {
    "cpu": ((1, 16, 2), (2, 24, 10), (2, 256, 3), (4, 96, 4), (9, 192, 4)),
    "accelerator": ((2, 64, 2), (4, 128, 10), (4, 4096, 3), (16, 1024, 4), (32, 2048, 4)),
}
# By about what factor each figure may be off before the steps are measured.
_UNCERTAINTIES: dict[Figure, float] = {
    "fp32_flops_per_second": 1.15,
    "bf16_flops_per_second": 1.15,
    "product_bytes_per_second": 2,
    "memory_bytes_per_second": 1.5,
    "cache_bytes_per_second": 3,
    "seconds_per_operator": 3,
    "seconds_per_dispatch": 3,
    "seconds_per_step": 4,
    "seconds_per_collective": 4,
    "seconds_per_parameter": 2,
    "seconds_per_gather": 4,
    "seconds_per_action": 4,
    "overlap": 1.7,
    (0, "latency_seconds"): 2,
    (0, "bytes_per_second"): 1.5,
}


class ProbeTiming(NamedTuple):
    probe: str
    parallel: str
    measured_seconds: float
    predicted_seconds: float


class Calibration(NamedTuple):
    cluster: Cluster | None
    """Only the first rank fits one."""
    timings: list[ProbeTiming]
    seconds_beside: list[float]


def _layouts(rank_count: int) -> list[str]:
    if rank_count == 1:
        return ["dp=1"]
    layouts = [f"dp={rank_count}", f"fsdp={rank_count}"]
    # The smallest probe has too few modules for a longer pipeline.
    for degree in (size for size in (2, 3) if rank_count % size == 0 and len(layouts) == 2):
        layouts += [f"{key}={degree},dp={rank_count // degree}" for key in ("tp", "pp")]
    return layouts


class _Probe:
    """A decoder of one size, under each kind of parallelism."""

    def __init__(self, size: tuple[int, int, int], rank_count: int, device_type: str) -> None:
        heads, length, blocks = size
        self._device_type, self._rank_count = device_type, rank_count
        self.name = f"{blocks} blocks of {64 * heads}, {length} tokens"
        settings: dict[str, Any] = {
            "hidden_size": 64 * heads,
            "intermediate_size": 176 * heads,
            "num_attention_heads": max(heads, 2),
            "num_hidden_layers": blocks,
            "vocab_size": 1000 * heads,
        }
        self._config = llama_config(**settings)
        ids = torch.randint(
            settings["vocab_size"], (rank_count, length), generator=torch.Generator().manual_seed(0)
        )
        self._batch = {"input_ids": ids, "labels": ids, "use_cache": False}
        # Accelerators train in bf16.
        self._policy = None if device_type == "cpu" else sw.MixedPrecisionPolicy(torch.bfloat16)
        self.plans: list[sw.Plan] = []

    def _model(self) -> Any:
        return build_without_weights(self._config, None, torch.float32)

    def step_under(self, parallel: str) -> Callable[[], None]:
        model = sw.parallelize(
            self._model(),
            self._batch,
            parallel,
            device_type=self._device_type,
            mp_policy=self._policy,
        )
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        self.plans.append(sw.plan_of(model))

        def step() -> None:
            optimizer.zero_grad()
            sw.forward_backward(model, self._batch)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        return step

    def planning_of(self, plan: sw.Plan, cluster: Cluster) -> Planning:
        options = Options(mp_policy=self._policy)
        task = Task(
            plan.parallel,
            plan,
            options,
            _C.Settings(),
            cluster,
            self._rank_count,
            self._device_type,
        )
        return Planning(self._model(), self._batch, task)


def _predicted(plannings: list[tuple[Planning, _C.JobRequest]], cluster: Cluster) -> list[float]:
    times = []
    for planning, request in plannings:
        request.cluster = cluster.to_handle()
        answer = planning.search(
            request, planning.candidates(planning.task.parallel, planning.task.rank_count)
        )
        times.append(Forecast(**answer.summaries()[0]).step_seconds)
    return times


def calibrate(
    device_type: str, rounds: int, notify: Notify, beside: Sequence[Callable[[], object]] = ()
) -> Calibration:
    """Times small models under each kind of parallelism, and fits a cluster's figures to that.

    The functions `beside` are timed in turns with those steps, and are left out of the fit.
    """
    silence_transformers()
    job = current_job(device_type)
    watch = Stopwatch(sw.init_device_mesh(device_type, (job.rank_count,))._handle)
    cluster = cluster_at_hand(device_type, job.ranks_per_host)
    notify("Measuring arithmetic, memory and the network.")
    cluster = measure_network(watch, job, measure_device(watch, cluster))
    sizes = _SIZES.get(device_type, _SIZES["accelerator"])
    probes = [_Probe(size, job.rank_count, device_type) for size in sizes]
    steps = [probe.step_under(layout) for probe in probes for layout in _layouts(job.rank_count)]
    notify(f"Measuring {len(steps)} kinds of step.")
    times = watch.seconds_of([*steps, *beside], rounds, 0.15)
    measured, others = times[: len(steps)], times[len(steps) :]
    if not is_first_rank():
        return Calibration(None, [], others)
    plannings = [probe.planning_of(plan, cluster) for probe in probes for plan in probe.plans]
    predict = functools.partial(
        _predicted, [(planning, planning.request()) for planning in plannings]
    )
    name = (
        f"{platform.machine()} CPU"
        if device_type == "cpu"
        else device_name_and_memory(device_type)[0]
    )
    cluster = replace(
        fitted(cluster, _UNCERTAINTIES, predict, measured), name=name, rank_count=job.rank_count
    )
    labels = [(probe.name, plan.parallel) for probe in probes for plan in probe.plans]
    timings = [
        ProbeTiming(*label, real, predicted)
        for label, real, predicted in zip(labels, measured, predict(cluster), strict=True)
    ]
    return Calibration(cluster, timings, others)
