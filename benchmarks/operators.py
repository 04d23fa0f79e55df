"""The cost of dispatch: operators on shards of 4x8 floats, with next to no arithmetic."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.tensor as pytorch

import shardwright as sw
from timing import interleave, say

LIBRARIES: dict[str, Any] = {"Shardwright": sw, "PyTorch": pytorch}

OPERATORS: dict[str, Callable[[Any, Any], object]] = {
    "add": lambda rows, weight: rows + rows,
    "matmul": lambda rows, weight: rows @ weight,
    "view": lambda rows, weight: rows.view(-1, 2, 4),
    "sum": lambda rows, weight: rows.sum(1),
}


def mesh_of(library: Any) -> Any:
    return library.init_device_mesh("cpu", (dist.get_world_size(),))


def small_operators() -> dict[str, float]:
    rows, weight = torch.randn(4, 8), torch.randn(8, 8)
    operands = {"plain": (rows, weight)}
    for name, library in LIBRARIES.items():
        mesh = mesh_of(library)
        operands[name] = (
            library.DTensor.from_local(rows, mesh, [library.Shard(0)]),
            library.DTensor.from_local(weight, mesh, [library.Replicate()]),
        )
    say(f"\n{'microseconds':<14}" + "".join(f"{name:>13}" for name in operands))
    ratios: dict[str, list[float]] = {name: [] for name in LIBRARIES}
    for title, operator in OPERATORS.items():
        rivals = {name: partial(operator, *given) for name, given in operands.items()}
        seconds = interleave(rivals, rounds=25, calls=1000)
        say(f"{title:<14}" + "".join(f"{value * 1e6:>13.2f}" for value in seconds.values()))
        for name in LIBRARIES:
            ratios[name].append(seconds[name] / seconds["plain"])
    means = {name: statistics.geometric_mean(values) for name, values in ratios.items()}
    say(f"{'over plain':<27}" + "".join(f"{mean:>12.2f}x" for mean in means.values()))
    return {"operators_over_plain": means["Shardwright"]}


def _wrap_and_multiply(library: Any, count: int) -> Callable[[], object]:
    mesh, placements = mesh_of(library), [library.Shard(0)]
    # The same few elements in ever new shapes, so that the arithmetic does not grow.
    shapes = itertools.islice(itertools.product(range(2, 12), repeat=3), count)
    pieces = iter([(torch.randn(shape), (shape[0] * mesh.size(), *shape[1:])) for shape in shapes])

    def run() -> object:
        local, shape = next(pieces)
        # Given the shape, neither library asks the other ranks for anything.
        tensor = library.DTensor.from_local(
            local, mesh, placements, shape=shape, stride=local.stride()
        )
        return tensor * tensor

    return run


def new_shapes() -> dict[str, float]:
    rounds, warmup, calls = 15, 3, 50
    count = (rounds + warmup) * calls
    rivals = {name: _wrap_and_multiply(library, count) for name, library in LIBRARIES.items()}
    seconds = interleave(rivals, rounds, calls, warmup)
    ours, theirs = seconds["Shardwright"], seconds["PyTorch"]
    say(
        f"\nwrap and multiply a new shape: Shardwright {ours * 1e6:.1f} us, "
        f"PyTorch {theirs * 1e6:.0f} us, {theirs / ours:.0f} times faster"
    )
    return {"new_shape_speedup": theirs / ours}
