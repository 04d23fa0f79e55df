"""Redistribution beside PyTorch's, and the planner alone on a large imagined mesh."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import shardwright as sw
from operators import LIBRARIES, mesh_of
from timing import interleave, say

# Shape, rounds, and calls in a round where ranks talk.
SIZES = {"small": ((8, 8), 40, 20), "uneven": ((1023, 255), 30, 5), "large": ((2048, 2048), 15, 2)}
MOVES = [
    ("R", "S0"),
    ("R", "S1"),
    ("S0", "S0"),
    ("S0", "R"),
    ("S1", "R"),
    ("S0", "S1"),
    ("P", "R"),
    ("P", "S0"),
    ("P", "S1"),
]


def _placements(library: Any, name: str) -> list[Any]:
    return [
        library.Shard(int(name[1]))
        if name[0] == "S"
        else library.Partial()
        if name == "P"
        else library.Replicate()
    ]


def _move(library: Any, shape: tuple[int, int], source: str, target: str) -> Callable[[], object]:
    mesh, placements = mesh_of(library), _placements(library, target)
    if source == "P":
        tensor = library.DTensor.from_local(torch.randn(shape), mesh, _placements(library, source))
    else:
        tensor = library.distribute_tensor(torch.randn(shape), mesh, _placements(library, source))
    return lambda: tensor.redistribute(mesh, placements)


def redistributions() -> dict[str, float]:
    say(f"\n{'microseconds':<20}{'Shardwright':>13}{'PyTorch':>13}{'speed-up':>10}")
    speedups, silent_speedups = [], []
    for size, (shape, rounds, calls) in SIZES.items():
        for source, target in MOVES:
            is_silent = source in ("R", target)
            rivals = {
                name: _move(library, shape, source, target) for name, library in LIBRARIES.items()
            }
            repeats = 25 if is_silent and size == "small" else 1
            ours, theirs = interleave(rivals, rounds, calls * repeats).values()
            title = f"{size} {source} to {target}"
            say(f"{title:<20}{ours * 1e6:>13.1f}{theirs * 1e6:>13.1f}{theirs / ours:>9.2f}x")
            speedups.append(theirs / ours)
            # Between equal layouts there is only the call of a Python method to compare.
            if is_silent and size == "small" and source != target:
                silent_speedups.append(theirs / ours)
    return {
        "least_redistribution_speedup": min(speedups),
        "least_small_silent_speedup": min(silent_speedups),
    }


def planning() -> dict[str, float]:
    """A plan and one rank's messages, with nothing cached, on 16 x 32 x 8 ranks."""
    grid = sw._C.Grid((16, 32, 8), range(4096), [])
    rows, columns, whole, pending = sw.Shard(0), sw.Shard(1), sw.Replicate(), sw.Partial()
    ragged = sw.RaggedShard((0, 1), range(1, 33))
    pairs: dict[str, tuple[list[sw.Placement], list[sw.Placement]]] = {
        "gather over one axis": ([whole, rows, columns], [whole, whole, columns]),
        "gather over all": ([rows, rows, columns], [whole, whole, whole]),
        "reduce and scatter": ([pending, pending, columns], [whole, rows, columns]),
        "ragged to rows": ([whole, ragged, columns], [rows, rows, whole]),
        "all to all of 4,096": ([rows, rows, rows], [columns, columns, columns]),
    }
    say(f"\n{'planning for one rank of 4,096':<32}{'ms':>8}")
    medians = []
    for title, (source, target) in pairs.items():
        seconds = []
        for _ in range(9):
            started = time.perf_counter()
            sw._C.count_messages(grid, (50257, 8192), source, target, 1234)
            seconds.append(time.perf_counter() - started)
        medians.append(statistics.median(seconds) * 1e3)
        say(f"{title:<32}{medians[-1]:>8.2f}")
    return {"slowest_planning_ms": max(medians)}
