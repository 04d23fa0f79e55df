"""How all ranks come to have the same plan: rank 0 makes it, and tells the others."""

import zlib
from dataclasses import replace

from torch import nn

from shardwright import _C
from shardwright._hf.experts import whole_layers_among
from shardwright._job.agreement import agree, from_first, gather_json
from shardwright._model.batch import Batch, map_tensors
from shardwright._model.blocks import find_sites
from shardwright._model.info import ModelInfo, info_without_capture
from shardwright._model.parameters import shared_parameters
from shardwright._plan import modes
from shardwright._plan.pins import Annotated
from shardwright._plan.plan import Plan, check_plan_fits
from shardwright._plan.plan_fields import check_plan
from shardwright._plan.planner import Planned, Planning, capture_for
from shardwright._plan.recomputation import asked_to_recompute
from shardwright._plan.task import Task, with_facts
from shardwright._tensor.layout import Layout
from shardwright._tensor.tensor import whole


def stored_plan(
    model: nn.Module, parallel: str | Plan, settings: _C.Settings, rank_count: int
) -> Plan | None:
    """Returns the plan that was given or is to be loaded, with the annotations laid over it."""
    given = parallel if isinstance(parallel, Plan) else None
    if path := settings["strategy_ckpt_load_file"]:
        given = Plan.load(path)
        if parallel not in ("auto", given.parallel, given):
            raise ValueError(
                f"parallel conflicts with strategy_ckpt_load_file, whose plan is {given.parallel}"
            )
    if given is None:
        return None
    check_plan_fits(given, model, rank_count)
    if odd := set(given.experts) - set(whole_layers_among(model, given.experts)):
        raise ValueError(f"the plan deals out {min(odd)}, which is not all of a layer of experts")
    given = Annotated(model).laid_over(given)
    check_plan(given)
    return given


def _expect_same_request(model: nn.Module, task: Task, job: _C.Mesh) -> None:
    shapes = [(name, tuple(weight.shape)) for name, weight in shared_parameters(model).items()]
    text = repr((shapes, task.stored.to_json() if task.stored else task.parallel.replace(" ", "")))
    voters, digest = (job.communicator, job.grid, "the request"), b"%d" % zlib.crc32(text.encode())
    outcome = agree(*voters, text=digest, compared=[digest])
    if outcome.differs[0]:
        others = gather_json(*voters, [job.rank] * (outcome.text != digest))
        raise ValueError(
            f"ranks {others} arrived at another plan than rank 0. Give every rank the same "
            "model and the same `parallel`."
        )


def _without_search(
    model: nn.Module, task: Task, degrees: modes.Degrees, info: ModelInfo
) -> Planned:
    """Returns the stored plan with the options applied, or else one that splits nothing."""
    options = task.options
    shapes = {name: tuple(weight.shape) for name, weight in shared_parameters(model).items()}
    plan = task.stored or Plan(
        degrees, shapes, {name: Layout(*[None] * len(shape)) for name, shape in shapes.items()}
    )
    recomputed, is_selective = asked_to_recompute(model, options.recompute, task.stored)
    plan = replace(
        plan,
        degrees=degrees,
        zero_stage=options.zero_stage or plan.zero_stage,
        recomputed=tuple(recomputed),
        recomputes_selectively=is_selective,
    )
    if options.is_sharded(degrees) and not plan.gathered_by:
        sites = {
            path: [name for name in names if name in shapes]
            for path, names in find_sites(model).items()
        }
        plan = replace(plan, gathered_by=sites)
    return Planned(with_facts(plan, info, task), info)


def checked_task(model: nn.Module, task: Task) -> tuple[Task, modes.Degrees]:
    """Returns the task and the first degrees that suit it, or refuses it before the model runs."""
    options, stored, mode = task.options, task.stored, task.settings["parallel_mode"]
    options.sharding_policy(task.settings)
    degrees = modes.degrees_for(task.parallel, task.settings, task.rank_count, options, model)[0]
    for name in ("memory_limit", "cluster") if mode not in modes.PLANNED_MODES else ():
        if getattr(options, name) is not None:
            raise ValueError(f"{name} has no effect in parallel_mode '{mode}', which plans nothing")
    if mode not in modes.PLANNED_MODES and Annotated(model):
        raise ValueError(
            f"sw.shard has no effect in parallel_mode '{mode}'; "
            f"it applies in {list(modes.PLANNED_MODES)}"
        )
    for name in ("cuts", "sequence_parallel", "cp_method") if stored else ():
        if getattr(options, name) is not None and (name != "cuts" or (stored and stored.stages)):
            raise ValueError(f"{name} cannot be given with a plan, which has its own")
    if options.sequence_parallel and (
        mode == "semi_auto_parallel" or task.settings["sharding_propagation"]
    ):
        raise ValueError("sequence_parallel has no effect where annotations alone decide")
    if stored and options.failed_plan_count:
        raise ValueError(f"the given plan {stored.parallel} has run out of memory")
    if stored:
        options, stored = options.offloading(stored.offload), replace(stored, degrees=degrees)
    return replace(task, stored=stored, options=options), degrees


def fitting(planned: Planned) -> Planned:
    if planned.explanation and not planned.explanation.fits:
        advice = planned.explanation._advice
        raise ValueError(advice[0].lower() + advice[1:])
    return planned


def _info_for_stored_plan(model: nn.Module, example: Batch, task: Task) -> ModelInfo:
    """Captures the model if it can, because a stored plan works even for one that cannot be."""
    try:
        return capture_for(model, example, task).info
    except Exception:
        return info_without_capture(model, example)


def decide(model: nn.Module, batch: Batch, task: Task, job: _C.Mesh) -> Planned:
    task, degrees = checked_task(model, task)
    _expect_same_request(model, task, job)
    # Even a stored plan does not say which tensors cross its cuts.
    needs_graph = (
        not task.stored
        or bool(Annotated(model).edges)
        or degrees["pp"] > 1
        or task.options.memory_limit is not None
    )
    if task.settings["parallel_mode"] not in modes.PLANNED_MODES:
        # The model may hold collectives, so one rank cannot run it alone.
        return _without_search(model, task, degrees, info_without_capture(model, batch))
    example = map_tensors(batch, whole)
    voters = job.communicator, job.grid.ranks, "the plan"
    if needs_graph:
        return from_first(*voters, lambda: fitting(Planning(model, example, task).run()[0]))
    info = from_first(*voters, lambda: _info_for_stored_plan(model, example, task))
    return _without_search(model, task, degrees, info)
