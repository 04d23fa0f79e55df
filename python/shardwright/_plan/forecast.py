"""What the planner expects of the plans that it compared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwright import _C
from shardwright._plan.plan import describe_context, unusual_order

TIME_NAMES = {
    "computation": "computation",
    "recomputation": "recomputation",
    "first_pass": "the loss's first pass",
    "frozen_models": "frozen models",
    "tensor_parallel": "tensor-parallel traffic",
    "context_parallel": "context-parallel traffic",
    "expert_parallel": "expert-parallel traffic",
    "data_parallel": "data-parallel traffic",
    "bubble": "pipeline waits",
    "optimizer": "the optimizer",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_bytes(size: float) -> str:
    for unit, factor in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= factor:
            return f"{size / factor:,.{1 if size >= 10 * factor else 2}f} {unit}"
    return f"{size:.0f} B"


def in_seconds(time: float) -> str:
    if time >= 1:
        return f"{time:,.{2 if time < 100 else 0}f} s"
    return f"{time * 1e3:.3g} ms" if time < 0.9995 else "1.00 s"


def as_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column in right else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


@dataclass(frozen=True)
class Forecast:
    """The predicted step of one plan. `seconds` and `memory` are by rank of its pipeline."""

    degrees: Mapping[str, int]
    order: Sequence[str]
    head_ways: int
    splitting: str
    zero_stage: int
    micro_batch: int
    micro_batch_count: int
    schedule: str
    rank_of_stage: Sequence[int]
    stage_costs: Sequence[tuple[float, ...]]
    is_selective: bool
    recomputed_count: int
    excess_bytes: float
    seconds: Sequence[Mapping[str, float]]
    memory: Sequence[Mapping[str, float]]

    @property
    def parallel(self) -> str:
        return _C.describe_degrees(dict(self.degrees))

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds[0].values())

    @property
    def mean_seconds(self) -> dict[str, float]:
        return {
            name: sum(own[name] for own in self.seconds) / len(self.seconds) for name in TIME_NAMES
        }

    @property
    def peak_memory(self) -> Mapping[str, float]:
        return max(self.memory, key=lambda own: sum(own.values()))

    @property
    def peak_bytes(self) -> float:
        return sum(self.peak_memory.values())

    @property
    def details(self) -> str:
        degrees, chunks = self.degrees, len(self.rank_of_stage) // self.degrees["pp"]
        used = unusual_order(self.order, degrees)
        kind = "selectively" if self.is_selective else "fully"
        notes = [
            (degrees["fsdp"] > 1 or self.zero_stage < 3, f"ZeRO-{self.zero_stage}"),
            (
                degrees["pp"] > 1,
                (self.schedule or "own schedule") + (f" x{chunks}" if chunks > 1 else ""),
            ),
            (degrees["cp"] > 1, describe_context(degrees["cp"], self.head_ways)),
            (self.splitting not in ("", "Megatron"), self.splitting),
            (
                self.recomputed_count > 0,
                f"{counted(self.recomputed_count, 'block')} {kind} recomputed",
            ),
            (bool(used), f"order {','.join(used)}"),
        ]
        return ", ".join(text for applies, text in notes if applies)

    def why_it_loses(self, best: Forecast) -> str:
        if self.excess_bytes > 0:
            return f"{in_bytes(self.excess_bytes)} over the limit"
        if self is best:
            return ""
        if self.step_seconds <= best.step_seconds * 1.002:
            return "about as fast, and no simpler"
        own, other = self.mean_seconds, best.mean_seconds
        name = max(own, key=lambda part: own[part] - other[part])
        ratio = self.step_seconds / best.step_seconds
        slower = f"{ratio - 1:+.1%}" if ratio < 2 else f"{ratio:.1f} times"
        return f"{slower}: {in_seconds(own[name] - other[name])} more in {TIME_NAMES[name]}"
