"""Running one rank of a planned job on this machine's device, without the other ranks."""

import gc
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import shardwright as sw
from shardwright import _C
from shardwright._job.devices import local_device
from shardwright._job.job import rehearsing
from shardwright._model.initialize import initialize
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._plan.forecast import Forecast, as_table, in_bytes, in_seconds
from shardwright._plan.live_bytes import peak_of_second_step
from shardwright._plan.options import Options
from shardwright._plan.plan import Plan, ranks_of
from shardwright._plan.task import Task
from shardwright._train.model_source import example_for

# The parts of a forecast in which a rank does not wait for others.
_COMPUTING = ("computation", "recomputation", "first_pass", "optimizer")
# Steps are timed until there are so many, or until they have taken so long.
_MOST_STEPS, _ENOUGH_SECONDS = 5, 3.0


@dataclass(frozen=True)
class RankFigures:
    peak_bytes: int
    """Of tensors alone."""
    compute_seconds: float


@dataclass(frozen=True)
class Rehearsal:
    device_name: str
    forecast: dict[int, RankFigures]
    measured: dict[int, RankFigures]
    """Both are by rank."""

    def __str__(self) -> str:
        rows = [["Rank", "Tensors at the peak", "Forecast", "Computing", "Forecast"]]
        for rank, measured in self.measured.items():
            both = measured, self.forecast[rank]
            sizes = (in_bytes(own.peak_bytes) for own in both)
            rows.append([str(rank), *sizes, *(in_seconds(own.compute_seconds) for own in both)])
        heading = f"Rehearsed on this machine's {self.device_name}, with no other rank:"
        return "\n".join([heading, *as_table(rows, right=range(5))])


def has_rows(plan: Plan, rank: int, rows: int) -> bool:
    replica = int((ranks_of(plan) == rank).nonzero()[0, 1]) // plan.degrees["cp"]
    return replica * -(-rows // (plan.degrees["dp"] * plan.degrees["fsdp"])) < rows


def forecasts_to_check(plan: Plan, best: Forecast, named: int | None) -> dict[int, RankFigures]:
    """Returns those of the rank that is named, or else of the busiest and of the fullest."""
    figures = {
        int(ranks[0, 0]): RankFigures(
            round(sum(memory.values()) - memory["reserved"]),
            sum(seconds[name] for name in _COMPUTING),
        )
        for ranks, memory, seconds in zip(ranks_of(plan), best.memory, best.seconds, strict=True)
    }
    if named is not None:
        place = int((ranks_of(plan) == named).nonzero()[0, 0])
        return {named: list(figures.values())[place]}
    busiest = max(figures, key=lambda rank: figures[rank].compute_seconds)
    fullest = max(figures, key=lambda rank: figures[rank].peak_bytes)
    return {rank: figures[rank] for rank in (busiest, fullest)}


def _fill(model: nn.Module, unset: Collection[str]) -> None:
    """Any values do for the codes and the scales of quantized layers, which begin as zeros."""
    codes = {name for name, own in model.named_parameters() if not own.is_floating_point()}
    initialize(model, set(unset) - codes)


def _step_of(
    model: Any, plan: Plan, options: Options, rows: int, length: int
) -> Callable[[], None]:
    """Sets the model up as `train` does, and returns its step on random tokens."""
    parallelize_and_fill(model, example_for(rows, length), plan, options, _fill)
    words = model.config.get_text_config().vocab_size
    # The batch takes one row's memory, as the example does.
    ids = torch.randint(words, (length,)).expand(rows, length)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    # Sums that lack the other ranks' terms would soon drive the weights out of range.
    optimizer = torch.optim.AdamW(weights, lr=0, fused=True)
    dtype = options.mp_policy and options.mp_policy.param_dtype

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(options.device_type or "cpu", torch.bfloat16, dtype == torch.bfloat16):
            sw.forward_backward(model, batch)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        float(torch.nn.utils.get_total_norm(gradients))
        optimizer.step()

    return step


def _compute_seconds(step: Callable[[], None], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < _MOST_STEPS and sum(times) < _ENOUGH_SECONDS:
        started = time.perf_counter()
        with _C.WaitLedger(device) as ledger:
            step()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            times.append(time.perf_counter() - started - sum(ledger.seconds()))
    return statistics.median(times)


def rehearse_rank(
    rank: int, build: Callable[[], nn.Module], plan: Plan, task: Task, length: int
) -> RankFigures:
    """`build` makes the model on meta. The task's options name the device."""
    given, steps = task.rows or 1, []
    # Other ranks' stages run for one micro-batch, so all must have one size.
    whole = plan.degrees["dp"] * plan.degrees["fsdp"] * (plan.micro_batch or 1)
    rows = -(-given // whole) * whole if plan.stages else given
    device = local_device(task.options.device_type or "cpu")

    def make_step() -> Callable[[], None]:
        steps.append(_step_of(build(), plan, task.options, rows, length))
        return steps[0]

    with rehearsing(rank, plan.rank_count, min(task.cluster.network[0].ranks, plan.rank_count)):
        peak = peak_of_second_step(make_step, device)
        seconds = _compute_seconds(steps.pop(), device)
    gc.collect()
    return RankFigures(peak, seconds)
