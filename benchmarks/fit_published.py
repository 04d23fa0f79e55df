"""Fits a few figures of each stack of kernels to published runs, and writes published_fits.json.

Only every second group of a dataset is used, so that planner_accuracy.py can report on the rest.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

from published_runs import (
    FITS,
    NotCoveredError,
    Prediction,
    Run,
    figure_named,
    known_fits,
    read_runs,
    unfitted_cluster,
)
from shardwright._plan.cluster_fit import fitted
from shardwright._plan.clusters import Cluster

# By stack, the figures that its runs can tell, and by about what factor the preset's may be off.
_RATES = {"bf16_flops_per_second": 1.2, "memory_bytes_per_second": 1.5}
_HOST = {"seconds_per_operator": 4, "seconds_per_collective": 4}
TIME_DOUBTS: dict[str, dict[str, float]] = {
    "megatron-deepspeed on A100": _RATES,
    "megatron-deepspeed on A100, one host": {
        **_RATES,
        **_HOST,
        "0 bytes_per_second": 1.5,
        "optimizer_passes": 2,
    },
    "megatron-lm on A100-80GB": _RATES,
    "composer-fsdp on A100-40GB": _RATES,
    "composer-fsdp on A100-80GB": _RATES,
    "composer-fsdp on H100-80GB": _RATES,
    "torchtitan on H100-96GB-HBM2e-500W": _RATES,
    **{f"megatron-core on {gpu}": _RATES for gpu in ("H100", "B200", "GB200")},
    **{
        f"megatron-core on {gpu}, experts": {**_RATES, "seconds_per_operator": 4}
        for gpu in ("H100", "B200", "GB200")
    },
}
MEMORY_DOUBTS: dict[str, dict[str, float]] = {
    "nanotron on H100": {"reserved_bytes": 3, "allocator_factor": 1.2, "kept_factor": 1.5},
}
MOST_RUNS_OF_GROUP = 24


def _value_of(cluster: Cluster, name: str) -> float:
    figure = figure_named(name)
    if isinstance(figure, tuple):
        return float(getattr(cluster.network[figure[0]], figure[1]))
    return {**cluster.device, **cluster.software}[figure]


def fit_stack(runs: Sequence[Run], doubts: dict[str, float], column: str) -> dict[str, float]:
    predictions, measured = [], []
    for run in runs:
        try:
            predictions.append(Prediction(run))
            measured.append(run.number(column) or math.nan)
        except NotCoveredError:
            continue

    def predict(cluster: Cluster) -> list[float]:
        forecasts = [prediction.on(cluster) for prediction in predictions]
        return [
            forecast.step_seconds if column == "step_time_s" else forecast.peak_bytes / 2**30
            for forecast in forecasts
        ]

    start = unfitted_cluster(runs[0])
    # Runs of one stack share their errors, so many of them prove little more than a few.
    noise = 0.01 * math.sqrt(len(measured))
    end = fitted(
        start,
        {figure_named(name): doubt for name, doubt in doubts.items()},
        predict,
        measured,
        noise,
    )
    return {name: round(_value_of(end, name) / _value_of(start, name), 3) for name in doubts}


def may_be_seen(run: Run) -> bool:
    """All runs with cp, and all of NVIDIA's cloud benchmarks, are left for the test."""
    is_stated = run["dataset"] != "nemo" or run["precision"][-3:] not in ("", "fp4")
    return run.kind != "cp" and run["dataset"] != "dgxc" and is_stated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, metavar="RUNS.csv")
    parser.add_argument("--only", help="refit the stacks whose names have this in them", default="")
    options = parser.parse_args()
    runs, fits = read_runs(options.runs), dict(known_fits())
    for column, stacks in (("step_time_s", TIME_DOUBTS), ("peak_mem_gb", MEMORY_DOUBTS)):
        for stack in (name for name in stacks if options.only in name):
            own = [run for run in runs if run.stack == stack and run[column] and may_be_seen(run)]
            groups = [
                group
                for dataset in sorted({run["dataset"] for run in own})
                for group in sorted({run.job for run in own if run["dataset"] == dataset})[::2]
            ]
            by_group = [[run for run in own if run.job == group] for group in groups]
            chosen = [
                run for group in by_group for run in group[:: -(-len(group) // MOST_RUNS_OF_GROUP)]
            ]
            fits[stack] = {"factors": fit_stack(chosen, stacks[stack], column), "groups": groups}
            print(stack, fits[stack]["factors"], flush=True)
    FITS.write_text(json.dumps(fits, indent=1) + "\n")


if __name__ == "__main__":
    main()
