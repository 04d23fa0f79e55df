"""The automatic plan beside each plain one, and its predictions beside measurements."""

import os
import statistics
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwright as sw
from live_bytes import peak_of_second_step
from shardwright._cli.calibrate import calibrate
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


def _compare(size: str, cluster: str) -> dict[str, float]:
    names = ["auto", *(f"{key}={dist.get_world_size()}" for key in ("dp", "fsdp", "tp", "pp"))]
    models: dict[str, Any] = {}
    seconds = interleave(
        {name: _step(size, name, models, cluster=cluster) for name in names}, 2 * SIZES[size][2]
    )
    explained = {name: (sw.plan_of(model), sw.explain(model)) for name, model in models.items()}
    models.clear()
    # Two runs of one plan differ by noise alone.
    twins = [name for name in names if explained[name][0] == explained["auto"][0]]
    seconds |= dict.fromkeys(twins, statistics.mean(seconds[name] for name in twins))
    peaks = {name: _peak_bytes(size, name, {}, cluster=cluster) for name in names}
    say(f"\nThe {size} model{'':12}{'ms':>8}{'predicted':>11}{'MiB':>8}{'predicted':>11}")
    for name, (plan, own) in explained.items():
        label = f"auto: {plan.parallel}" if name == "auto" else name
        say(
            f"{label:<28}{seconds[name] * 1e3:8.1f}{own.step_seconds * 1e3:11.1f}{peaks[name] / 2**20:8.1f}{own.peak_memory_bytes / 2**20:11.1f}"
        )
    limit = 0.8 * peaks[names[1]]
    limited = _peak_bytes(size, "auto", models, cluster=cluster, memory_limit=limit)
    say(
        f"Within {limit / 2**20:.1f} MiB, {sw.plan_of(models['auto']).parallel} takes {limited / 2**20:.1f}."
    )
    return {
        f"{size}: auto over the fastest": seconds["auto"]
        / min(seconds[name] for name in names[1:]),
        f"{size}: worst error in time": max(
            abs(own.step_seconds / seconds[name] - 1) for name, (_, own) in explained.items()
        ),
        f"{size}: worst error in memory": max(
            abs(own.peak_memory_bytes / peaks[name] - 1) for name, (_, own) in explained.items()
        ),
        f"{size}: peak over the limit": limited / limit,
    }


def automatic_plans() -> dict[str, float]:
    """It calibrates first, unless SHARDWRIGHT_CLUSTER names a file."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.environ.get("SHARDWRIGHT_CLUSTER") or f"{folder}/cluster.toml"]
        dist.broadcast_object_list(paths)
        if not os.environ.get("SHARDWRIGHT_CLUSTER"):
            calibrate(Namespace(out=Path(paths[0]), rounds=7), "cpu")
            dist.barrier()
        return {**_compare("small", paths[0]), **_compare("medium", paths[0])}
