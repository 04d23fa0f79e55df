"""What can be asked of a parallelized model."""

from dataclasses import replace

from torch import nn

from shardwright._parallel.state import find_state
from shardwright._plan.dry_run import DryRun, find_dry_state
from shardwright._plan.explanation import Explanation
from shardwright._plan.plan import Plan


def plan_of(model: nn.Module) -> Plan:
    """Returns the `Plan` that a parallelized model runs under. Print it to see the split.

    Args:
        model: A model that has been through `parallelize`.

    Example: docs/guides/own-loop.md
    """
    if dry := find_dry_state(model):
        return dry.planned.plan
    state = find_state(model)
    if state is None or state.plan is None:
        raise ValueError("this model has not been through shardwright.parallelize")
    return state.plan


def explain(model: nn.Module) -> Explanation:
    """Returns what the planner expects of a model's plan, and why the other plans lost.

    Args:
        model: A model that has been through `parallelize`.

    Returns:
        An object that prints as a table of the best plans. It has `step_seconds`,
        `peak_memory_bytes`, `fits` and `search_seconds`, and its `save_report(path)` writes an HTML
        page.

    Example:
        explanation = sw.explain(sw.parallelize(model, batch))
        print(explanation)
        assert explanation.fits
    """
    loss = plan_of(model).loss
    dry, state = find_dry_state(model), find_state(model)
    explanation = dry.planned.explanation if dry else state.explanation if state else None
    if explanation is None:
        raise ValueError(
            "nothing was priced for this model: its plan was given, or its parallel_mode has none"
        )
    priced = explanation._plan.loss
    # The bytes change with the length of a row, as everything else that was priced does.
    return explanation if loss.kind is priced.kind else replace(explanation, _later_loss=loss)


def dry_run_of(model: nn.Module) -> DryRun:
    """Returns what one rank of a job of any size would hold and send, without running that job.

    Args:
        model: A model that has been through `parallelize` in a process that runs alone, with the
            settings `device_num` and `global_rank`.

    Returns:
        An object with that rank's `memory` by purpose, its `peak_memory_bytes`, and the
        `collectives` of its step.

    Example: docs/planner.md#dry-run
    """
    if (dry := find_dry_state(model)) is None:
        raise ValueError(
            "this is no dry run. Set device_num and global_rank before parallelize, in a process "
            "that runs alone."
        )
    return dry.dry_run
