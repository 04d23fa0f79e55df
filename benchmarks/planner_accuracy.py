"""The planner's predictions beside published runs: python benchmarks/planner_accuracy.py RUNS.csv

It fits nothing. The last line is JSON with each dataset's figures as fractions, over all of its
runs and, under "held_out", over the groups that fit_published.py has not seen.
"""

import argparse
import csv
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from published_runs import NotCoveredError, Prediction, Run, cluster_of, known_fits, read_runs
from shardwright._plan.forecast import as_table

FIGURES = ("mean_error", "mean_regret", "median_memory_error")


class Outcome(NamedTuple):
    group: str
    seconds: float
    measured_seconds: float | None
    gibibytes: float
    measured_gibibytes: float | None
    job: str = ""


def outcome_of(run: Run) -> Outcome:
    if run["status"] not in ("", "ok"):
        raise NotCoveredError("did not finish")
    forecast = Prediction(run).on(cluster_of(run))
    return Outcome(
        run["group"],
        forecast.step_seconds,
        run.number("step_time_s"),
        forecast.peak_bytes / 2**30,
        run.number("peak_mem_gb"),
        run.job,
    )


def figures_of(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    groups = defaultdict(list)
    for outcome in outcomes:
        if outcome.measured_seconds:
            groups[outcome.group].append((outcome.seconds, outcome.measured_seconds))
    errors = [abs(own / real - 1) for pairs in groups.values() for own, real in pairs]
    # The measured time of the run that the planner would pick, over the best of its group.
    regrets = [
        min(pairs, key=lambda pair: pair[0])[1] / min(real for _, real in pairs) - 1
        for pairs in groups.values()
        if len(pairs) > 1
    ]
    memory = [
        abs(outcome.gibibytes / outcome.measured_gibibytes - 1)
        for outcome in outcomes
        if outcome.measured_gibibytes
    ]
    return {
        "runs": len(outcomes),
        "mean_error": statistics.mean(errors) if errors else None,
        "mean_regret": statistics.mean(regrets) if regrets else None,
        "median_memory_error": statistics.median(memory) if memory else None,
    }


def evaluate(runs: Iterable[Run]) -> dict[str, Any]:
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    skipped: dict[str, Counter[str]] = defaultdict(Counter)
    # Runs of one model follow each other, so that it is captured once.
    for run in sorted(
        runs,
        key=lambda measured_run: [
            measured_run[name] for name in ("dataset", "layers", "hidden", "seq_len")
        ],
    ):
        name = run["dataset"] + f", {run.kind}" * (run.kind != "dense")
        own = outcomes[name]
        try:
            own.append(outcome_of(run))
        except (NotCoveredError, ValueError, RuntimeError) as error:
            skipped[name][str(error)] += 1
    seen = {group for fit in known_fits().values() for group in fit["groups"]}
    return {
        name: {
            **figures_of(own),
            "held_out": figures_of([outcome for outcome in own if outcome.job not in seen]),
            "skipped": dict(skipped[name]),
        }
        for name, own in outcomes.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, metavar="RUNS.csv")
    path = parser.parse_args().runs
    try:
        results = evaluate(read_runs(path))
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"cannot read {path}: {error}")
    rows = [
        [
            "Dataset",
            "Runs",
            "Time",
            "Regret",
            "Memory",
            "Held out",
            "Time",
            "Regret",
            "Memory",
            "Skipped",
        ]
    ]
    for name, result in results.items():
        cells = [
            text
            for own in (result, result["held_out"])
            for text in (
                str(own["runs"]),
                *("" if own[key] is None else f"{own[key]:.1%}" for key in FIGURES),
            )
        ]
        rows.append(
            [name, *cells, "; ".join(f"{count}: {why}" for why, count in result["skipped"].items())]
        )
    print("\n".join(as_table(rows, right=range(1, 9))))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
