"""Cutting a captured model into stages."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from shardwright import _C
from shardwright._layout import to_shaped
from shardwright._parallel.blocks import with_stray_uses
from shardwright._parallel.calls import Call
from shardwright._parallel.capture import Captured
from shardwright._parallel.options import Options
from shardwright._parallel.plan import Plan, Stages, grid_for
from shardwright._pipeline.gates import Port
from shardwright._pipeline.schedules import PipelineSchedule

# With this many micro-batches for each rank, 1F1B's bubble is under a fifth of a step.
MICRO_BATCHES_PER_RANK = 4


@dataclass(frozen=True)
class Split:
    """What the stages of a plan need to run, by stage."""

    rank_of_stage: list[int]
    # The last stage has none.
    ports: list[frozenset[Port]]
    parameters: list[set[str]]
    costs: list[_C.StageCost]
    # What the memory limit leaves for activations.
    activation_limits: list[float]
    # The parameters that a step may compute with as plain tensors.
    plain: set[str]
    # The loss must be distributed, to tell what it divides by. So the last piece's parameters stay
    # distributed, unless it is this simple head, whose result is wrapped.
    wrapped_head: str | None
    # By piece, the modules' attributes that it stores tensors in.
    stored: dict[str, list[tuple[str, str]]]
    draws_in_python: bool


def default_micro_batch(rows: int, rank_count: int) -> int:
    return max(1, rows // (MICRO_BATCHES_PER_RANK * rank_count))


def _candidates(schedule: str | PipelineSchedule, is_sharded: bool) -> list[str | PipelineSchedule]:
    names = ["auto", "search", *_C.schedule_names()]
    if not isinstance(schedule, PipelineSchedule) and schedule not in names:
        raise ValueError(f"schedule is one of {names}, or a PipelineSchedule, not {schedule!r}")
    if schedule != "auto":
        return [schedule]
    # Putting off weight gradients would keep a sharded stage's gradients whole.
    return ["1f1b"] if is_sharded else ["1f1b", "zb-h1"]


def _schedule_for(
    schedule: str | PipelineSchedule, rank_count: int, cut_count: int | None, count: int
) -> _C.Schedule:
    if not isinstance(schedule, PipelineSchedule):
        name = "zb-h1" if schedule == "search" else schedule
        usual = rank_count * _C.usual_stages_per_rank(name)
        return _C.Schedule.named(
            name, rank_count, usual if cut_count is None else cut_count + 1, count
        )
    if len(schedule.rows) != rank_count:
        raise ValueError(f"the schedule has {len(schedule.rows)} ranks, but pp is {rank_count}")
    if schedule._handle.without_backward().rows() == schedule.rows:
        raise ValueError("the schedule has no backward passes")
    return schedule._handle


def _check_options(options: Options) -> None:
    cuts, limit, size = options.cuts, options.memory_limit, options.micro_batch
    if cuts is not None and (
        not isinstance(cuts, list | tuple) or not all(isinstance(one, str) for one in cuts)
    ):
        raise TypeError(f"cuts is a list of module names, not {cuts!r}")
    if limit is not None and not (isinstance(limit, int | float) and limit > 0):
        raise ValueError(f"memory_limit is a positive number of bytes, not {limit!r}")
    if size is not None and (type(size) is not int or size < 1):
        raise ValueError(f"micro_batch is a positive number of samples, not {size!r}")


def _is_within(path: str, modules: Collection[str]) -> bool:
    return any(path == outer or path.startswith(f"{outer}.") for outer in modules)


def _ports_by_stage(
    stages: Sequence[_C.ModelStage], pieces: Sequence[Call]
) -> list[frozenset[Port]]:
    counts: Counter[str] = Counter()
    places = []
    for call in pieces:
        places.append((call.path, counts[call.path]))
        counts[call.path] += 1

    def name_of(port: _C.Port) -> Port:
        key = port.index if port.is_output else list(pieces[port.piece].inputs)[port.index]
        return (*places[port.piece], key)

    # The graph does not follow plain tensors, so any may be needed.
    plain = {
        (*place, index)
        for place, call in zip(places, pieces, strict=True)
        for index, value in enumerate(call.outputs)
        if value < 0
    }
    return [frozenset([*map(name_of, stage.sent), *plain]) for stage in stages[:-1]]


def _sites(model: nn.Module, graph: _C.Graph, pieces: Sequence[Call]) -> dict[str, list[str]]:
    """By piece, its parameters. The rest, and those that are also read elsewhere, are under ""."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    sites: dict[str, list[str]] = {}
    ranges: dict[str, list[range]] = {}
    for call in pieces:
        sites[call.path] = [names[id(one)] for one in model.get_submodule(call.path).parameters()]
        ranges.setdefault(call.path, []).append(call.nodes)
    held = {name for own in sites.values() for name in own}
    # The glue fetches a piece's arguments before the piece gathers anything.
    passed = {value for call in pieces for value in call.inputs.values()}
    sites[""] = [
        name for value, name in enumerate(names.values()) if name not in held or value in passed
    ]
    uses = dict(zip(names.values(), graph.uses_of_parameters(), strict=True))
    return with_stray_uses(sites, ranges, uses)


def _parameters_by_stage(
    names: Sequence[str], stages: Sequence[_C.ModelStage], sites: Mapping[str, list[str]]
) -> list[set[str]]:
    used = [
        {names[value] for value in stage.parameters_read}.union(
            *(sites[path] for path in stage.pieces)
        )
        for stage in stages
    ]
    # What the example batch does not use is most likely a further head.
    used[-1] |= set(names).difference(*used)
    return used


def split_into_stages(
    model: nn.Module,
    plan: Plan,
    captured: Captured,
    options: Options,
    recomputed: Collection[str],
    has_accelerator: bool,
) -> tuple[Plan, Split]:
    """Completes the plan, unless it has its stages already."""
    _check_options(options)
    given, degrees, grid = plan.stages, plan.degrees, grid_for(plan.degrees)
    is_sharded = degrees["fsdp"] > 1 or bool(options.mp_policy or options.offload_policy)
    if given and options.cuts is not None:
        raise ValueError("cuts cannot be given with a plan, which has its own")
    cuts = [own[0] for own in given.modules[1:]] if given else options.cuts
    micro_batch = options.micro_batch or (given.micro_batch if given else None)
    rows = -(-captured.example_rows // grid.shape[0])
    size = micro_batch or default_micro_batch(rows, degrees["pp"])
    candidates = _candidates(options.schedule or (given.schedule if given else "auto"), is_sharded)
    if isinstance(own := candidates[0], PipelineSchedule) and micro_batch is None:
        size = -(-rows // own._handle.micro_batch_count)

    layouts = [to_shaped(plan.layouts[name], grid, shape) for name, shape in plan.shapes.items()]
    request = _C.SplitRequest(has_accelerator, grid, layouts, size / captured.rows)
    request.schedules = schedules = [
        _schedule_for(one, degrees["pp"], None if cuts is None else len(cuts), -(-rows // size))
        for one in candidates
    ]
    request.cuts = list(cuts or ())
    request.pieces = {path for own in given.modules for path in own} if given else set()
    # A module that is cut is recomputed piece by piece.
    inner = {call.path for call in captured.calls if _is_within(call.path, recomputed)}
    request.recomputed = {*inner, *(given.recomputed if given else ())}
    request.may_cut_blocks = not recomputed and not any(
        call.is_checkpointed for call in captured.calls
    )
    request.rank_bytes = options.memory_limit or float("inf")
    # Of a weight, its gradient and two averages, ZeRO's stages shard two, three and four.
    sharded = (plan.zero_stage + 1) / 4
    request.state_share = 1 - sharded + sharded / degrees["fsdp"]
    calls = [call.to_handle() for call in captured.calls]
    chosen, stages = _C.split_into_stages(captured.graph, calls, request)

    modules = tuple(tuple(dict.fromkeys(stage.pieces)) for stage in stages)
    if given and modules != given.modules:
        raise ValueError(
            "the plan is for another model: this one calls its modules in another order"
        )
    paths = {path for own in modules for path in own}
    pieces = [captured.calls[index] for index in _C.calls_of_pieces(calls, paths)]
    sites = _sites(model, captured.graph, pieces)
    again = [path for stage in stages for path in stage.recomputed if path not in recomputed]
    is_whole = (
        not is_sharded and degrees["tp"] == 1 and (grid.shape[0] == 1 or not plan.mixes_samples)
    )
    runs_plain = is_whole and not captured.graph.needs_dispatch_before(pieces[-1].nodes.start)
    last = pieces[-1].path
    has_head = type(model.get_submodule(last)) is nn.Linear
    split = Split(
        schedules[chosen].rank_of_stage,
        _ports_by_stage(stages, pieces),
        _parameters_by_stage(list(plan.shapes), stages, sites),
        [stage.cost for stage in stages],
        [request.rank_bytes - stage.fixed_bytes for stage in stages],
        set(plan.shapes).difference(() if has_head else sites[last]) if runs_plain else set(),
        last if has_head and runs_plain else None,
        {path: [key for key in captured.stored if _is_within(key[0], [path])] for path in paths},
        captured.draws_in_python,
    )
    chosen_stages = Stages(candidates[chosen], modules, tuple(dict.fromkeys(again)), micro_batch)
    return replace(plan, stages=chosen_stages, gathered_by=sites if is_sharded else {}), split
