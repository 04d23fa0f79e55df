"""shardwright plan: the search and its explanation, for a cluster that need not exist."""

import json
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwright import _C
from shardwright._hf.attention_choice import choose_attention
from shardwright._hf.empty_model import build_without_weights
from shardwright._job.errors import UsageError, expect_writable
from shardwright._plan import decision
from shardwright._plan.clusters import Cluster, find_cluster
from shardwright._plan.dry_run import DryRun, rehearse
from shardwright._plan.forecast import Explanation, Forecast
from shardwright._plan.options import Options
from shardwright._plan.planner import Planning, Task
from shardwright._train.model_source import example_for, find_config
from shardwright._train.parallel_options import given_plan, plan_options


def _cluster(options: Namespace) -> Cluster:
    cluster = find_cluster(options.cluster)
    if cluster.rank_count is None:
        raise ValueError(
            f"say how many ranks the cluster has, as in --cluster {options.cluster}:64"
        )
    if options.rank is not None and options.rank >= cluster.rank_count:
        raise ValueError(
            f"--rank is {options.rank}, but the cluster has {cluster.rank_count} ranks"
        )
    return cluster


def _explained(options: Namespace, cluster: Cluster) -> tuple[Explanation, DryRun | None]:
    assert cluster.rank_count is not None
    config, settings = find_config(options.model), _C.Settings()
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and options.seq_len > limit:
        print(f"shardwright: note that the model has only {limit} positions.", file=sys.stderr)
    is_for_gpus = cluster.device["offload_bytes_per_second"] > 0
    choose_attention(config, options.attn_implementation, "cuda" if is_for_gpus else "cpu")
    model = build_without_weights(config, transformers.AutoModelForCausalLM, torch.float32)
    stored = decision.stored_plan(model, given_plan(options), settings, cluster.rank_count)
    options.dtype = options.dtype or ("bf16" if is_for_gpus else "fp32")
    own = Options(**plan_options(options, is_planned=True))
    parallel = stored.parallel if stored else options.parallel
    task = Task(
        parallel, stored, own, settings, cluster, cluster.rank_count, "cpu", options.global_batch
    )
    task = replace(decision.checked_task(model, task)[0], always_searches=True)
    planned, answer = Planning(model, example_for(2, options.seq_len), task).run()
    assert planned.explanation is not None
    return planned.explanation, None if options.rank is None else rehearse(
        planned.explanation, answer, options.rank
    )


def _figures_of(forecast: Forecast) -> dict[str, Any]:
    return {
        "parallel": forecast.parallel,
        "micro_batch": forecast.micro_batch,
        "step_seconds": forecast.step_seconds,
        "peak_memory_bytes": round(forecast.peak_bytes),
        "fits": forecast.excess_bytes == 0,
        "details": forecast.details,
    }


def _as_json(options: Namespace, explanation: Explanation, dry_run: DryRun | None) -> str:
    plan, (best, *others) = explanation._plan, explanation._shown()
    document = {
        **_figures_of(best),
        "search_seconds": explanation.search_seconds,
        "tokens_per_second": options.global_batch * options.seq_len / best.step_seconds,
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
        "seconds": best.mean_seconds,
        "memory_bytes": {name: round(size) for name, size in best.peak_memory.items()},
        "memory_limit_bytes": round(explanation._memory_limit),
        "advice": explanation._advice or None,
        "runners_up": [
            {**_figures_of(one), "why_it_loses": one.why_it_loses(best)} for one in others
        ],
    }
    if dry_run:
        collectives = [one._asdict() for one in dry_run.collectives]
        document["dry_run"] = {
            "rank": dry_run.rank,
            "memory_bytes": dry_run.memory,
            "collectives": collectives,
        }
    return json.dumps(document)


def plan(options: Namespace) -> None:
    for path in filter(None, (options.report, options.save)):
        expect_writable(path)
    try:
        explanation, dry_run = _explained(options, _cluster(options))
    except ValueError as error:
        raise UsageError(f"{str(error).rstrip('.')}.") from error
    except (
        RuntimeError,
        NotImplementedError,
        IndexError,
        KeyError,
        TypeError,
        ArithmeticError,
    ) as error:
        raise UsageError(f"cannot build and run the model {options.model}: {error}") from error
    if options.report:
        explanation.save_report(
            options.report, Path(options.model).name if options.model else "A small Llama"
        )
    if options.save:
        explanation._plan.save(options.save)
    if options.json:
        print(_as_json(options, explanation, dry_run))
    else:
        print(*filter(None, (explanation._plan, explanation, dry_run)), sep="\n\n")
