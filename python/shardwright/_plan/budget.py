"""A forecast in the terms that a team budgets by."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwright._plan.forecast import Forecast, counted

# A judgement: above the mean errors in docs/performance.md, which are those of fitted figures.
_DENSE_ERROR, _EXPERTS_ERROR = 0.15, 0.3


@dataclass(frozen=True)
class Pace:
    """How fast one plan gets through a run. `days` and `cost` need its tokens and a price."""

    rank_count: int
    parallel: str
    tokens_per_second: float
    mfu: float
    days: float | None
    cost: float | None
    error: float
    """The share by which each of them may be expected to be off."""


@dataclass(frozen=True)
class Workload:
    tokens_per_step: int
    flops_per_token: float
    peak_flops: float
    """Of one rank."""
    has_experts: bool
    tokens: float | None
    price: float | None
    """For an hour of one rank."""

    def pace_of(self, forecast: Forecast, rank_count: int) -> Pace:
        rate = self.tokens_per_step / forecast.step_seconds
        days = None if self.tokens is None else self.tokens / rate / 86400
        return Pace(
            rank_count,
            forecast.parallel,
            rate,
            rate * self.flops_per_token / (self.peak_flops * rank_count),
            days,
            None if days is None or self.price is None else 24 * days * rank_count * self.price,
            _EXPERTS_ERROR if self.has_experts else _DENSE_ERROR,
        )


def rounded(number: float) -> str:
    """Gives three digits, since a forecast has no more."""
    return f"{float(f'{number:.3g}'):,.12g}"


@dataclass(frozen=True)
class Budget:
    workload: Workload
    pace: Pace
    fewest_ranks: int | None
    longest_row: int | None
    """In tokens, on the ranks that were given."""
    is_without_offload: bool
    positions: int | None
    """How many the model has."""
    scaling: Sequence[Pace] = ()
    """The best plans on other numbers of ranks, and this one."""

    def _row_in_words(self, length: int) -> str:
        text = f"about {counted(length, 'token')}"
        if self.positions and self.positions < length:
            return f"{text} (the model has {self.positions:,} positions)"
        return text

    def figures(self) -> dict[str, str]:
        pace, how = self.pace, " without offload" * self.is_without_offload

        def spanned(number: float, unit: str = "") -> str:
            return f"{rounded(number)}{unit} ± {float(f'{number * pace.error:.1g}'):,.12g}"

        figures = {
            "Tokens per second": spanned(pace.tokens_per_second),
            "MFU": spanned(100 * pace.mfu, "%"),
            "Days": pace.days is not None and spanned(pace.days),
            "Cost": pace.cost is not None and spanned(pace.cost),
            f"Fewest ranks that fit{how}": self.fewest_ranks and f"{self.fewest_ranks:,}",
            f"Longest row that fits{how}": self.longest_row
            and self._row_in_words(self.longest_row),
        }
        return {name: text for name, text in figures.items() if isinstance(text, str)}

    def __str__(self) -> str:
        return "\n".join(f"{name}: {text}" for name, text in self.figures().items())
