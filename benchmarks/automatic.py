"""The automatic plan beside each plain one, and its predictions beside measurements."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwright as sw
from shardwright._plan.live_bytes import peak_of_second_step
from shardwright._train.calibration import calibrate
from steps import SIZES, Step, model_and_batch, with_optimizer
from timing import interleave, say


def _step(size: str, parallel: str, models: dict[str, Any], **options: Any) -> Step:
    """As `train` takes it, with clipping."""
    with torch.device("meta"):
        model, _ = model_and_batch(size, 2)
    ids = torch.randint(
        model.config.vocab_size, (2, SIZES[size][1]), generator=torch.Generator().manual_seed(0)
    )
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    models[parallel] = sw.parallelize(model, batch, parallel, **options)

    def compute() -> None:
        sw.forward_backward(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    return with_optimizer(model.parameters(), compute, model)


def _peak_bytes(size: str, parallel: str, models: dict[str, Any], **options: Any) -> float:
    peak = torch.tensor(
        float(peak_of_second_step(lambda: _step(size, parallel, models, **options)))
    )
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return float(peak)


def _compare(size: str, seconds: dict[str, float], cluster: str) -> dict[str, float]:
    models: dict[str, Any] = {}
    peaks = {name: _peak_bytes(size, name, models, cluster=cluster) for name in [*seconds, "auto"]}
    plans = {name: sw.plan_of(model) for name, model in models.items()}
    explained = {name: sw.explain(model) for name, model in models.items()}
    fastest = min(seconds, key=seconds.__getitem__)
    if twin := next((name for name in seconds if plans[name] == plans["auto"]), None):
        seconds["auto"] = seconds[twin]
    else:
        rivals = {name: _step(size, name, {}, cluster=cluster) for name in ("auto", fastest)}
        pair = interleave(rivals, 2 * SIZES[size][2])
        seconds["auto"] = seconds[fastest] * pair["auto"] / pair[fastest]

    say(f"\n{f'The {size} model':<20}{'ms':>8}{'predicted':>11}{'MiB':>8}{'predicted':>11}")
    for name, own in explained.items():
        label = f"auto: {plans[name].parallel}" if name == "auto" else name
        say(
            f"{label:<20}{seconds[name] * 1e3:8.1f}{own.step_seconds * 1e3:11.1f}"
            f"{peaks[name] / 2**20:8.1f}{own.peak_memory_bytes / 2**20:11.1f}"
        )
    models.clear()
    limit = 0.8 * next(iter(peaks.values()))
    limited = _peak_bytes(size, "auto", models, cluster=cluster, memory_limit=limit)
    parallel = sw.plan_of(models["auto"]).parallel
    say(f"Within {limit / 2**20:.1f} MiB, {parallel} takes {limited / 2**20:.1f}.")
    time_errors = [abs(own.step_seconds / seconds[name] - 1) for name, own in explained.items()]
    memory_errors = [
        abs(own.peak_memory_bytes / peaks[name] - 1) for name, own in explained.items()
    ]
    return {
        f"{size}: auto over the fastest": seconds["auto"] / seconds[fastest],
        f"{size}: worst error in time": max(time_errors),
        f"{size}: worst error in memory": max(memory_errors),
        f"{size}: peak over the limit": limited / limit,
    }


def automatic_plans() -> dict[str, float]:
    """The plain plans take turns with the calibration's own steps, as machines change speed."""
    names = [f"{key}={dist.get_world_size()}" for key in ("dp", "fsdp", "tp", "pp")]
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/cluster.toml"]
        dist.broadcast_object_list(paths)
        steps = [_step(size, name, {}) for size in SIZES for name in names]
        cluster, _, seconds = calibrate("cpu", 12, say, steps)
        if cluster is not None:
            Path(paths[0]).write_text(cluster.to_toml(), encoding="utf-8")
        times = iter(seconds)
        del steps
        dist.barrier()
        ratios = {}
        for size in SIZES:
            ratios.update(_compare(size, {name: next(times) for name in names}, paths[0]))
        dist.barrier()
        return ratios
