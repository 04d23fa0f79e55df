"""A plan's explanation as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from shardwright._plan.budget import Budget, rounded
from shardwright._plan.forecast import TIME_NAMES, Forecast, in_bytes, in_seconds
from shardwright._plan.plan import (
    Plan,
    layout_rows,
    micro_batch_notes,
    ranks_by_degree,
    ranks_of,
    shard_count,
    unusual_order,
)
from shardwright._plan.scaling_chart import scaling_charts
from shardwright._plan.schedules import PipelineSchedule, StageCost

_COLOURS = (
    "#4e79a7",
    "#f28e2b",
    "#9c755f",
    "#59a14f",
    "#e15759",
    "#b07aa1",
    "#bab0ac",
    "#76b7b2",
    "#edc948",
    "#ff9da7",
)
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2129; background: #fff; margin: 2em auto;
  max-width: 68em; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin-top: 2em }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25em .9em .25em 0; border-bottom: 1px solid #e3e5e8 }
.plans td:nth-child(-n+4) { white-space: nowrap }
.figures { display: flex; flex-wrap: wrap; gap: 1em 3em }
.figures b { display: block; font-size: 1.4em }
.warning { background: #fdecea; border-left: 4px solid #e15759; padding: .6em 1em }
.bars { display: grid; grid-template-columns: fit-content(45%) 1fr auto;
  gap: .3em 1em; align-items: center }
.bar { display: flex; height: 1.3em; background: #f3f4f6 }
.legend span { margin-right: 1.3em; display: inline-block }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
.hosts { display: flex; flex-wrap: wrap; gap: .5em }
.host { display: flex; flex-wrap: wrap; gap: 2px; padding: 4px;
  border: 1px solid #c9ccd1; border-radius: 4px }
.rank { min-width: 3.2em; text-align: center; font-size: .75em; line-height: 1.3; padding: 2px }
.rank b { display: block }
.names td:first-child, li { font-family: monospace; overflow-wrap: anywhere }
"""
# More would only repeat the pattern.
_MOST_RANKS_DRAWN = 64
_MOST_ACTIONS_DRAWN = 6000


def _table(rows: Sequence[Sequence[object]], style: str = "") -> str:
    def row(cells: Iterable[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join(row(cells, "td") for cells in rows[1:])
    return f'<div class="scroll"><table class="{style}">{row(rows[0], "th")}\n{body}</table></div>'


def _bars(rows: Sequence[tuple[str, Mapping[str, float]]], full: float, is_time: bool) -> str:
    in_units = in_seconds if is_time else in_bytes
    names = {key: TIME_NAMES[key] if is_time else key for key in rows[0][1]}
    colours = dict(zip(names, _COLOURS, strict=False))
    cells = []
    for label, parts in rows:
        spans = "".join(
            f'<span style="width:{size / (full or 1):.2%};background:{colours[key]}" '
            f'title="{names[key]}: {in_units(size)}"></span>'
            for key, size in parts.items()
            if size > 0
        )
        cells.append(
            f'<span>{escape(label)}</span><div class="bar">{spans}</div>'
            f"<span>{in_units(sum(parts.values()))}</span>"
        )
    legend = "".join(
        f'<span><i style="background:{colours[key]}"></i>{name}</span>'
        for key, name in names.items()
        if any(parts[key] > 0 for _, parts in rows)
    )
    return f'<div class="bars">{"".join(cells)}</div><p class="legend">{legend}</p>'


def _mesh(plan: Plan, ranks_per_host: int) -> str:
    degrees, ranks = plan.degrees, ranks_of(plan)
    groups = {name: rows[0].tolist() for name, rows in ranks_by_degree(plan).items()}
    rows: list[list[object]] = [["Axis", "Ranks", "Rank 0 talks to", "Over"]]
    for name in unusual_order(plan.order, degrees) or [
        axis for axis in groups if degrees[axis] > 1
    ]:
        along = groups[name]
        peers = ", ".join(
            map(str, along[1:] if len(along) <= 6 else [*along[1:4], "...", along[-1]])
        )
        rows.append(
            [name, len(along), peers, "one host" if along[-1] < ranks_per_host else "the network"]
        )
    hosts: dict[int, list[str]] = {}
    for rank, place in enumerate(ranks.flatten().argsort()[:_MOST_RANKS_DRAWN].tolist()):
        stage, replica = divmod(place // degrees["tp"], ranks.shape[1])
        replica //= degrees["cp"]
        colour = _COLOURS[(stage if degrees["pp"] > 1 else replica) % len(_COLOURS)]
        hosts.setdefault(rank // ranks_per_host, []).append(
            f'<span class="rank" style="background:{colour}55"><b>{rank}</b>'
            f"{stage}·{replica}·{place % degrees['tp']}</span>"
        )
    drawn = "".join(f'<div class="host">{"".join(own)}</div>' for own in hosts.values())
    which = (
        f"The first {_MOST_RANKS_DRAWN} ranks"
        if plan.rank_count > _MOST_RANKS_DRAWN
        else "The ranks"
    )
    return (
        (_table(rows) if len(rows) > 1 else "")
        + f"<p>{which}, host by host, each with its place in the pipeline · replica · "
        f'place on tp.</p><div class="hosts">{drawn}</div>'
    )


def _pipeline(plan: Plan, best: Forecast) -> str:
    if plan.stages is None:
        return "<p>This plan has no pipeline.</p>"
    ranks, count, schedule = plan.degrees["pp"], best.micro_batch_count, plan.stages.schedule
    drawn = min(
        count,
        max(_MOST_ACTIONS_DRAWN // (3 * len(best.stage_costs)) // ranks, 1) * ranks,
        4 * ranks,
    )
    if not isinstance(schedule, PipelineSchedule):
        schedule = PipelineSchedule.named(best.schedule, ranks, drawn, len(best.stage_costs))
    timeline = schedule.simulate([StageCost(*cost) for cost in best.stage_costs])
    note = f"<p>Only {drawn} of {count} micro-batches are drawn, so the bubble looks larger.</p>"
    rows: list[list[object]] = [["Modules", "Stage", "Rank", "Recomputed", "Both passes"]]
    for stage, (paths, cost) in enumerate(zip(plan.stages.modules, best.stage_costs, strict=True)):
        span = paths[0] if len(paths) == 1 else f"{paths[0]} to {paths[-1]}"
        rows.append(
            [
                span,
                stage,
                best.rank_of_stage[stage],
                len(set(paths) & set(plan.recomputed)),
                in_seconds(sum(cost[:3])),
            ]
        )
    stages = f"<details><summary>{len(rows) - 1} stages</summary>{_table(rows, 'names')}</details>"
    return timeline._to_svg() + note * (drawn < count) + stages


def _layouts(plan: Plan) -> str:
    shards = shard_count(plan) if plan.gathered_by else 1
    experts = f"<p>Experts are also dealt out over ep={plan.degrees['ep']}.</p>"
    note = f"<p>Each part is further sharded over {shards} ranks, by ZeRO-{plan.zero_stage}.</p>"
    operators = "".join(f"<li>{escape(line)}</li>" for line in plan.operators)
    return (
        experts * bool(plan.experts)
        + note * (shards > 1)
        + _table([("Tensor", "Layout"), *layout_rows(plan)], "names")
        + f"<details><summary>How operators are split</summary><ul>{operators}</ul></details>"
        * bool(operators)
    )


def _scaling(budget: Budget) -> str:
    rows: list[Sequence[object]] = [("Ranks", "Best plan", "Tokens per second", "MFU")]
    rows += [
        (f"{pace.rank_count:,}", pace.parallel, rounded(pace.tokens_per_second), f"{pace.mfu:.0%}")
        for pace in budget.scaling
    ]
    note = "<p>The batch stays the same. Whiskers show the error to expect.</p>"
    return scaling_charts(budget) + note + _table(rows)


def report_page(
    plan: Plan,
    shown: Sequence[Forecast],
    *,
    title: str,
    summary: str,
    table: Sequence[Sequence[str]],
    loss: str,
    advice: str,
    memory_limit: float,
    ranks_per_host: int,
    budget: Budget | None,
) -> str:
    """Returns the page. `shown` has the plan's own forecast first, and then the runners-up."""
    best, limit, fits = shown[0], memory_limit, shown[0].excess_bytes == 0
    figures = {
        "Step": in_seconds(best.step_seconds),
        "Peak memory": in_bytes(best.peak_bytes),
        "Micro-batches": f"{best.micro_batch_count} of {best.micro_batch}",
        **({"Details": best.details} if best.details else {}),
        **(budget.figures() if budget and fits else {}),
    }
    times = [
        (f"{forecast.parallel} {forecast.details}", forecast.mean_seconds)
        for forecast in shown
        if forecast.step_seconds < 3 * best.step_seconds
    ]
    memory = [
        (f"pipeline rank {place}" if plan.stages else "each rank", own)
        for place, own in enumerate(best.memory)
    ]
    is_limited = limit < float("inf") and fits
    sections = {
        **({"Time and cost": _scaling(budget)} if budget and budget.scaling else {}),
        "The loss": "".join(f"<p>{escape(note)}</p>" for note in [*micro_batch_notes(plan), loss]),
        "Runners-up": _table(table, "plans"),
        "Time in a step": _bars(times, max(sum(parts.values()) for _, parts in times), True),
        "Memory at the peak": _bars(memory, limit if is_limited else best.peak_bytes, False)
        + f"<p>A full bar is the limit of {in_bytes(limit if is_limited else 0)}.</p>" * is_limited,
        "Mesh": _mesh(plan, ranks_per_host),
        "Pipeline": _pipeline(plan, best),
        "Layouts": _layouts(plan),
    }
    heading = escape(f"{title}: {plan.parallel}")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{heading}</title><style>{_STYLE}</style></head><body>",
            f"<h1>{heading}</h1>",
            f"<p>{escape(summary)} All figures are predictions.</p>",
            f'<p class="warning">{escape(advice)}</p>' * (not fits),
            '<div class="figures">',
            *(f"<div>{name}<b>{escape(text)}</b></div>" for name, text in figures.items()),
            "</div>",
            *(f"<h2>{name}</h2>\n{body}" for name, body in sections.items()),
            "</body></html>\n",
        ]
    )
