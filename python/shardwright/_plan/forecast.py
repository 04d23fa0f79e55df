"""What the planner expects of the plans that it compared, and why the first one wins."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwright import _C
from shardwright._plan.clusters import Cluster
from shardwright._plan.plan import Plan, describe_context, unusual_order

TIME_NAMES = {
    "computation": "computation",
    "recomputation": "recomputation",
    "tensor_parallel": "tensor-parallel traffic",
    "context_parallel": "context-parallel traffic",
    "expert_parallel": "expert-parallel traffic",
    "data_parallel": "data-parallel traffic",
    "bubble": "pipeline waits",
    "optimizer": "the optimizer",
}
_SHOWN = 8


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
    """One plan's. `seconds` and `memory` have a breakdown for each rank of its pipeline."""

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
        name = max(own, key=lambda one: own[one] - other[one])
        ratio = self.step_seconds / best.step_seconds
        slower = f"{ratio - 1:+.1%}" if ratio < 2 else f"{ratio:.1f} times"
        return f"{slower}: {in_seconds(own[name] - other[name])} more in {TIME_NAMES[name]}"


@dataclass(frozen=True, repr=False)
class Explanation:
    """Why a model has its plan. Print it for a table of the best plans."""

    _plan: Plan
    _forecasts: Sequence[Forecast]
    _cluster: Cluster
    _rows: int
    _memory_limit: float
    _candidate_count: int
    _advice: str
    search_seconds: float

    @property
    def step_seconds(self) -> float:
        """Predicted for a batch like the example, with AdamW's update."""
        return self._forecasts[0].step_seconds

    @property
    def peak_memory_bytes(self) -> int:
        """Predicted for the rank that needs the most."""
        return round(self._forecasts[0].peak_bytes)

    @property
    def fits(self) -> bool:
        return self._forecasts[0].excess_bytes == 0

    def save_report(self, path: str | os.PathLike[str], title: str = "The model") -> None:
        """Writes one HTML page that needs nothing else."""
        from shardwright._plan.report import report_of

        Path(path).write_text(report_of(self, title), encoding="utf-8", errors="replace")

    def _shown(self) -> list[Forecast]:
        """The best of each pp, tp, cp and ep, a few more like the winner, and those with one
        degree alone, which users would try first."""
        shown: list[Forecast] = []
        counts: Counter[tuple[int, ...]] = Counter()
        for one in self._forecasts:
            counts[shape := tuple(one.degrees[key] for key in ("pp", "tp", "cp", "ep"))] += 1
            is_wanted = len(shown) < _SHOWN and counts[shape] <= (
                3 if shape == next(iter(counts)) else 1
            )
            is_plain = sum(degree > 1 for degree in one.degrees.values()) == 1
            if is_wanted or (is_plain and all(one.degrees != other.degrees for other in shown)):
                shown.append(one)
        return shown

    def _table(self) -> list[list[str]]:
        rows = [["Plan", "Micro-batches", "Step", "Memory", "Details", "Why it loses"]]
        for one in self._shown():
            batches = f"{one.micro_batch_count} of {one.micro_batch}"
            cells = [
                one.parallel,
                batches,
                in_seconds(one.step_seconds),
                in_bytes(one.peak_bytes),
                one.details,
            ]
            rows.append([*cells, one.why_it_loses(self._forecasts[0])])
        return rows

    def _heading(self) -> str:
        ranks, limit = counted(self._plan.rank_count, "rank"), self._memory_limit
        memory = f", with {in_bytes(limit)} each" if limit < float("inf") else ""
        return (
            f"{counted(self._rows, 'row')} a step on {ranks} ({self._cluster.name}){memory}. "
            f"Compared {counted(self._candidate_count, 'plan')} in "
            f"{in_seconds(self.search_seconds)}."
        )

    def __str__(self) -> str:
        best = self._forecasts[0]
        time = ", ".join(
            f"{TIME_NAMES[name]} {share / best.step_seconds:.0%}"
            for name, share in best.mean_seconds.items()
            if share >= 0.005 * best.step_seconds
        )
        memory = ", ".join(
            f"{name} {in_bytes(size)}" for name, size in best.peak_memory.items() if size >= 1
        )
        lines = [self._heading(), "", *as_table(self._table(), right=(1, 2, 3)), ""]
        lines += [f"Time of {best.parallel}: {time}.", f"Memory of its fullest rank: {memory}."]
        if (replicas := best.degrees["dp"] * best.degrees["fsdp"]) > self._rows:
            lines.append(
                f"Only {self._rows:,} of its {replicas:,} replicas get a row; use fewer ranks."
            )
        return "\n".join(lines + [self._advice] * bool(self._advice))

    __repr__ = __str__
