"""Why a model has its plan, as text and as a page."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright._job.paths import local_path
from shardwright._model.loss_facts import LossFacts
from shardwright._plan.budget import Budget
from shardwright._plan.clusters import Cluster
from shardwright._plan.forecast import TIME_NAMES, Forecast, as_table, counted, in_bytes, in_seconds
from shardwright._plan.loss_cases import describe_case, may_take_two_passes
from shardwright._plan.plan import Plan
from shardwright._plan.report import report_page

_SHOWN = 8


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
    _generation_bytes: int = 0
    # What the model's steps have used since, if that is not the loss that was priced.
    _later_loss: LossFacts | None = None
    # Only the command `plan` knows what a token is.
    _budget: Budget | None = None

    @property
    def step_seconds(self) -> float:
        """Predicted for a batch like the example, with AdamW's update."""
        return self._forecasts[0].step_seconds

    @property
    def peak_memory_bytes(self) -> int:
        """Predicted for the rank that needs the most."""
        return round(self._forecasts[0].peak_bytes)

    @property
    def _spare_bytes(self) -> float:
        """Returns what the fullest rank has free between steps."""
        passing = ("activations", "scratch", "generation")
        kept = max(
            sum(size for name, size in own.items() if name not in passing)
            for own in self._forecasts[0].memory
        )
        is_limited = self._memory_limit < float("inf")
        return (self._memory_limit if is_limited else self._cluster.device["memory_bytes"]) - kept

    @property
    def fits(self) -> bool:
        return self._forecasts[0].excess_bytes == 0

    def save_report(self, path: str | os.PathLike[str], title: str = "The model") -> None:
        """Writes one HTML page that needs nothing else."""
        page = report_page(
            self._plan,
            self._shown(),
            title=title,
            summary=self._heading(),
            table=self._table(),
            loss=self._loss_in_words(),
            advice=self._advice,
            memory_limit=self._memory_limit,
            ranks_per_host=self._cluster.network[0].ranks,
            budget=self._budget,
        )
        local_path(path).write_text(page, encoding="utf-8", errors="replace")

    def _pass_count(self) -> int:
        """Returns how many forward passes each row takes."""
        is_cut = self._forecasts[0].micro_batch_count > 1
        return 2 if is_cut and may_take_two_passes(self._plan.loss) else 1

    def _loss_in_words(self) -> str:
        loss, cost = self._plan.loss, "It takes one pass."
        if self._pass_count() == 2:
            seconds = max(own["first_pass"] for own in self._forecasts[0].seconds)
            cost = (
                f"It takes one more forward pass, of {in_seconds(seconds)}, and keeps "
                f"{in_bytes(loss.bytes_per_row * self._rows)} between the two."
            )
        if self._later_loss is None:
            return f"{describe_case(loss)} {cost}"
        return (
            f"{describe_case(self._later_loss)} These figures were made for another loss; give "
            "this one to parallelize, as loss_fn or through the example, to have it priced."
        )

    def _generation_in_words(self) -> str:
        best = self._forecasts[0]
        text = (
            f"Generating takes {in_bytes(self._generation_bytes)} on each rank between steps, "
            "and reuses the activations' memory."
        )
        if best.degrees["pp"] > 1:
            return f"{text} It is slow under pp, which keeps no cache."
        if best.degrees["fsdp"] > 1 and best.zero_stage == 3:
            return f"{text} Weights that do not fit beside it are gathered again for each token."
        return text

    def _shown(self) -> list[Forecast]:
        """Returns the best of each pp, tp, cp and ep, a few more like the winner, and those with
        one degree alone, which users would try first."""
        shown: list[Forecast] = []
        counts: Counter[tuple[int, ...]] = Counter()
        for forecast in self._forecasts:
            counts[shape := tuple(forecast.degrees[key] for key in ("pp", "tp", "cp", "ep"))] += 1
            is_wanted = len(shown) < _SHOWN and counts[shape] <= (
                3 if shape == next(iter(counts)) else 1
            )
            is_plain = sum(degree > 1 for degree in forecast.degrees.values()) == 1
            if is_wanted or (
                is_plain and all(forecast.degrees != other.degrees for other in shown)
            ):
                shown.append(forecast)
        return shown

    def _table(self) -> list[list[str]]:
        rows = [["Plan", "Micro-batches", "Step", "Memory", "Details", "Why it loses"]]
        for forecast in self._shown():
            batches = f"{forecast.micro_batch_count} of {forecast.micro_batch}"
            cells = [
                forecast.parallel,
                batches,
                in_seconds(forecast.step_seconds),
                in_bytes(forecast.peak_bytes),
                forecast.details,
            ]
            rows.append([*cells, forecast.why_it_loses(self._forecasts[0])])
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
        if self._generation_bytes:
            lines.append(self._generation_in_words())
        lines.append(self._loss_in_words())
        if (replicas := best.degrees["dp"] * best.degrees["fsdp"]) > self._rows:
            lines.append(
                f"Only {self._rows:,} of its {replicas:,} replicas get a row; use fewer ranks."
            )
        return "\n".join(lines + [self._advice] * bool(self._advice))

    __repr__ = __str__
