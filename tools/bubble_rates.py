"""Compares the simulator and the search with published bubble rates.

The CSV holds the profiled times of Qi et al., "Zero Bubble Pipeline Parallelism" (ICLR 2024), from
sail-sg/zero-bubble-pipeline-parallelism. Their rates take a step to last as long as its longest
rank, as if steps overlapped.
"""

import csv
import sys
from collections.abc import Mapping

import shardwright as sw

TOLERANCE = 0.002


def rates_for(row: Mapping[str, str]) -> dict[str, float]:
    stages, count, hidden = int(row["stages"]), int(row["microbatches"]), int(row["hidden"])
    times = [float(row[f"t_{name}_ms"]) for name in ("f", "b", "w", "comm")]
    # The paper's bytes for each token: all that a block keeps, and what its weight gradients need.
    kept = 34 * hidden + 5 * int(row["heads"]) * int(row["seq_len"])
    costs = [sw.StageCost(*times, weight_activations=32 * hidden / kept)] * stages  # type: ignore[misc]
    schedules = {
        "1f1b": sw.PipelineSchedule.named("1f1b", stages, count),
        "zb_h1": sw.PipelineSchedule.named("zb-h1", stages, count),
        "zb_1p": sw.PipelineSchedule.search(costs, count, stages, steps_overlap=True),
        "zb_2p": sw.PipelineSchedule.search(costs, count, 2 * stages, steps_overlap=True),
    }
    return {
        name: 1 - count * sum(times[:3]) / schedule.simulate(costs).longest_span
        for name, schedule in schedules.items()
    }


def main(path: str) -> int:
    misses = 0
    with open(path, newline="", encoding="utf-8") as file:
        # The other rows are of schedules with several stages on a rank.
        for row in filter(lambda row: row["bubble_zb_2p"], csv.DictReader(file)):
            cells = []
            for name, ours in rates_for(row).items():
                excess = ours - float(row[f"bubble_{name}"])
                # A searched schedule may be better than the published one.
                misses += (excess if name.endswith("p") else abs(excess)) > TOLERANCE
                cells.append(f"{name} {ours:.4f} ({excess:+.4f})")
            print(f"{row['stages']:>2} stages, {row['microbatches']:>3} micro-batches:", *cells)
    print(f"{misses} rates miss the published ones by more than {TOLERANCE}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else "usage: bubble_rates.py FILE.csv")
