"""A run's time and cost against the number of ranks, as a drawing for the report."""

import math
from collections.abc import Sequence
from html import escape

from shardwright._plan.budget import Budget, Pace, rounded

_WIDTH, _HEIGHT, _MARGIN = 440, 230, 44


def _chart(title: str, paces: Sequence[Pace], values: Sequence[float], own: Pace) -> str:
    first, last = (math.log(pace.rank_count) for pace in (paces[0], paces[-1]))
    base, top = _HEIGHT - _MARGIN, max(values) * (1 + own.error) or 1
    marks, points = [], []
    for pace, value in zip(paces, values, strict=True):
        along = (math.log(pace.rank_count) - first) / (last - first) if last > first else 0.5
        x = _MARGIN + along * (_WIDTH - 2 * _MARGIN)
        y, high, low = (
            base - value * factor / top * (base - _MARGIN)
            for factor in (1, 1 + pace.error, 1 - pace.error)
        )
        colour = "#e15759" if pace.rank_count == own.rank_count else "#4e79a7"
        points.append(f"{x:.1f},{y:.1f}")
        marks.append(
            f'<path d="M{x:.1f} {low:.1f}V{high:.1f}" stroke="{colour}"/>'
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}">'
            f"<title>{escape(pace.parallel)}</title></circle>"
            f'<text x="{x:.1f}" y="{high - 5:.1f}">{rounded(value)}</text>'
            f'<text x="{x:.1f}" y="{base + 16}">{pace.rank_count:,}</text>'
        )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" style="max-width:100%" role="img" '
        f'font-size="12" text-anchor="middle"><title>{title}</title>'
        f'<text x="{_WIDTH / 2}" y="14" font-weight="bold">{title}</text>'
        f'<path d="M{_MARGIN / 2} {base}H{_WIDTH - _MARGIN / 2}" stroke="#c9ccd1"/>'
        f'<polyline points="{" ".join(points)}" fill="none" stroke="#4e79a7"/>{"".join(marks)}'
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 8}">Ranks</text></svg>'
    )


def scaling_charts(budget: Budget) -> str:
    """Without the run's tokens it draws a billion, and without a price the ranks' hours."""
    paces, tokens, price = budget.scaling, budget.workload.tokens, budget.workload.price
    days = [(tokens or 1e9) / pace.tokens_per_second / 86400 for pace in paces]
    costs = [
        24 * own * pace.rank_count * (price or 1) for own, pace in zip(days, paces, strict=True)
    ]
    run = "" if tokens else " for a billion tokens"
    return _chart(f"Days{run}", paces, days, budget.pace) + _chart(
        f"{'Cost' if price else 'Device hours'}{run}", paces, costs, budget.pace
    )
