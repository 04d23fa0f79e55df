"""shardwright plan: the search and its explanation, for a cluster that need not exist."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwright._cli.printing import warn
from shardwright._cli.typed_options import job_description
from shardwright._job.errors import UsageError, expect_writable
from shardwright._plan.budget import Budget
from shardwright._plan.dry_run import DryRun
from shardwright._plan.explanation import Explanation
from shardwright._plan.forecast import Forecast
from shardwright._train.offline_planning import OfflinePlan, rehearsal_device
from shardwright._train.rehearsal import Rehearsal


def _figures_of(forecast: Forecast) -> dict[str, Any]:
    return {
        "parallel": forecast.parallel,
        "micro_batch": forecast.micro_batch,
        "step_seconds": forecast.step_seconds,
        "peak_memory_bytes": round(forecast.peak_bytes),
        "fits": forecast.excess_bytes == 0,
        "details": forecast.details,
    }


def _budgeted(budget: Budget) -> dict[str, Any]:
    pace = budget.pace
    run = {"days": pace.days, "cost": pace.cost}
    return {
        "tokens_per_second": pace.tokens_per_second,
        "mfu": pace.mfu,
        **{name: figure for name, figure in run.items() if figure is not None},
        "expected_error": pace.error,
        "fewest_ranks": budget.fewest_ranks,
        "longest_row": budget.longest_row,
    }


def _measured(rehearsal: Rehearsal) -> dict[str, Any]:
    measured = rehearsal.measured
    return {
        "measured_peak_memory_bytes": max(own.peak_bytes for own in measured.values()),
        "measured_compute_seconds": max(own.compute_seconds for own in measured.values()),
        "rehearsal": [
            {"rank": rank, "measured": vars(own), "forecast": vars(rehearsal.forecast[rank])}
            for rank, own in measured.items()
        ],
    }


def _as_json(
    explanation: Explanation, budget: Budget, dry_run: DryRun | None, rehearsal: Rehearsal | None
) -> str:
    plan, (best, *others) = explanation._plan, explanation._shown()
    document = {
        **_figures_of(best),
        "search_seconds": explanation.search_seconds,
        **_budgeted(budget),
        **(_measured(rehearsal) if rehearsal else {}),
        "degrees": plan.degrees,
        "order": plan.order,
        "head_ways": plan.head_ways if plan.degrees["cp"] > 1 else None,
        "zero_stage": plan.zero_stage if plan.gathered_by else None,
        "schedule": best.schedule or None,
        "stages": len(best.rank_of_stage),
        "recompute": "none"
        if not plan.recomputed
        else "selective"
        if plan.recomputes_selectively
        else "full",
        "recomputed_modules": len(plan.recomputed),
        "offload": plan.offload,
        "loss": {
            "kind": plan.loss.kind.value,
            "reason": plan.loss.reason or None,
            "forward_passes": explanation._pass_count(),
            "bytes_per_row": plan.loss.bytes_per_row,
        },
        "seconds": best.mean_seconds,
        "memory_bytes": {name: round(size) for name, size in best.peak_memory.items()},
        "memory_limit_bytes": round(explanation._memory_limit),
        "advice": explanation._advice or None,
        "runners_up": [
            {**_figures_of(other), "why_it_loses": other.why_it_loses(best)} for other in others
        ],
    }
    if dry_run:
        collectives = [collective._asdict() for collective in dry_run.collectives]
        document["dry_run"] = {
            "rank": dry_run.rank,
            "memory_bytes": dry_run.memory,
            "collectives": collectives,
        }
    return json.dumps(document)


def run_plan_command(options: Namespace) -> None:
    for path in filter(None, (options.report, options.save)):
        expect_writable(path)
    if options.report and options.save and options.report.resolve() == options.save.resolve():
        raise UsageError("--report and --save name the same file.")
    device_type = rehearsal_device(options.device) if options.rehearse else None
    planned = OfflinePlan(job_description(options), options.rank, warn)
    budget, dry_run = planned.budget(with_scaling=bool(options.report)), planned.dry_run()
    explanation = replace(planned.explanation, _budget=budget)
    if options.report:
        explanation.save_report(
            options.report, Path(options.model).name if options.model else "A small Llama"
        )
    if options.save:
        explanation._plan.save(options.save)
    if not options.json:
        shown = explanation._plan, explanation, explanation.fits and budget, dry_run
        print(*filter(None, shown), sep="\n\n", flush=True)
    rehearsal = planned.rehearse(device_type) if device_type else None
    if options.json:
        print(_as_json(explanation, budget, dry_run, rehearsal))
    elif rehearsal:
        print(f"\n{rehearsal}")
