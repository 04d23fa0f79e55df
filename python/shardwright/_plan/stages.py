"""What the stages of a captured model need to run."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import nn

from shardwright import _C
from shardwright._model.blocks import with_stray_uses
from shardwright._model.calls import Call, InputKey
from shardwright._model.info import CapturedModel
from shardwright._plan.forecast import Forecast
from shardwright._plan.plan import Plan

# A tensor that may cross a cut: a stage module's path, which of its calls, and an argument's key,
# a result's position or a stored tensor's name.
Port: TypeAlias = tuple[str, int, InputKey | int | str]


@dataclass(frozen=True)
class Crossings:
    """What crosses the cuts in one way of calling the model."""

    # By stage. The last has none.
    ports: list[frozenset[Port]]
    # A stage module that hands on tensors other than by returning them, as to a hook, is run again
    # by later stages, which skip these modules in it.
    inner_modules: dict[str, set[str]]
    # By stage module or inner module, the modules' attributes that it stores tensors in.
    stored: dict[str, list[tuple[str, str]]]
    # By stage, the parameters that it computes with.
    parameters_read: list[set[str]]


@dataclass(frozen=True)
class Split:
    """What the stages of a plan need to run, by stage."""

    rank_of_stage: list[int]
    # Those of the example.
    crossings: Crossings
    parameters: list[set[str]]
    stage_costs: Sequence[tuple[float, ...]]
    # What the memory limit leaves for activations.
    activation_limits: list[float]
    # The parameters that a step may compute with as plain tensors.
    plain: set[str]
    # The loss must be distributed, to tell what it divides by. So the last module's parameters stay
    # distributed, unless it is this simple head, whose result is wrapped.
    wrapped_head: str | None

    @property
    def costs(self) -> list[_C.StageCost]:
        return [_C.StageCost(*cost) for cost in self.stage_costs]


def is_within(path: str, modules: Collection[str]) -> bool:
    return any(path == outer or path.startswith(f"{outer}.") for outer in modules)


def _ports_by_stage(
    sent: Sequence[Sequence[_C.CallPort]], calls: Mapping[int, Call]
) -> list[frozenset[Port]]:
    """Names the ports of `calls`, which are those that a stage may skip, in their order."""
    counts: Counter[str] = Counter()
    places = {}
    for index, call in calls.items():
        places[index] = call.path, counts[call.path]
        counts[call.path] += 1

    def name_of(port: _C.CallPort) -> Port:
        key = port.index if port.is_output else list(calls[port.call].inputs)[port.index]
        return (*places[port.call], key)

    # The graph does not follow plain tensors, so any may be needed.
    plain = {
        (*places[index], position)
        for index, call in calls.items()
        for position, value in enumerate(call.outputs)
        if value < 0
    }
    return [
        frozenset(plain | {name_of(port) for port in own if port.call in calls}) for own in sent
    ]


def crossings_of(captured: CapturedModel, stages: Sequence[Collection[str]]) -> Crossings:
    """Works out what must cross the cuts between these stages for the captured call."""
    calls, handles = captured.calls, [call.to_handle() for call in captured.calls]
    storing = {
        call.path
        for call in calls
        if any(is_within(key[0], [call.path]) for key in captured.stored)
    }
    found = _C.crossings_of(captured.graph, handles, list(map(set, stages)), storing)
    inner_modules: dict[str, set[str]] = {}
    for inner, outer in found.inner_calls.items():
        inner_modules.setdefault(calls[outer].path, set()).add(calls[inner].path)
    paths = set[str]().union(*stages)
    skipped = sorted([*_C.calls_of_stage_modules(handles, paths), *found.inner_calls])
    return Crossings(
        _ports_by_stage(found.sent, {index: calls[index] for index in skipped}),
        inner_modules,
        {
            path: [key for key in captured.stored if is_within(key[0], [path])]
            for path in paths.union(*inner_modules.values())
        },
        [{captured.parameter_names[value] for value in own} for own in found.parameters_read],
    )


def _sites(model: nn.Module, graph: _C.Graph, module_calls: Sequence[Call]) -> dict[str, list[str]]:
    """Returns each stage module's parameters. Those that are read elsewhere are under ""."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    sites: dict[str, list[str]] = {}
    ranges: dict[str, list[range]] = {}
    for call in module_calls:
        sites[call.path] = [
            names[id(parameter)] for parameter in model.get_submodule(call.path).parameters()
        ]
        ranges.setdefault(call.path, []).append(call.nodes)
    held = {name for own in sites.values() for name in own}
    # A stage module's arguments are fetched before it gathers anything.
    passed = {value for call in module_calls for value in call.inputs.values()}
    sites[""] = [
        name for value, name in enumerate(names.values()) if name not in held or value in passed
    ]
    uses = dict(zip(names.values(), graph.uses_of_parameters(), strict=True))
    return with_stray_uses(sites, ranges, uses)


def _parameters_by_stage(
    names: Sequence[str],
    stages: Sequence[_C.ModelStage],
    crossings: Crossings,
    sites: Mapping[str, list[str]],
) -> list[set[str]]:
    used = [
        read.union(*(sites[path] for path in stage.modules))
        for stage, read in zip(stages, crossings.parameters_read, strict=True)
    ]
    # What the example batch does not use is most likely a further head.
    used[-1] |= set(names).difference(*used)
    return used


def describe_split(
    model: nn.Module,
    plan: Plan,
    captured: CapturedModel,
    stages: Sequence[_C.ModelStage],
    forecast: Forecast,
    is_sharded: bool,
    memory_limit: float,
) -> tuple[Split, dict[str, list[str]]]:
    """Returns what the stages need, and the parameters that each stage module would gather."""
    degrees, paths = plan.degrees, {path for stage in stages for path in stage.modules}
    calls = [call.to_handle() for call in captured.calls]
    module_calls = [captured.calls[index] for index in _C.calls_of_stage_modules(calls, paths)]
    sites = _sites(model, captured.graph, module_calls)
    is_whole = (
        not is_sharded
        and degrees["tp"] * degrees["cp"] * degrees["ep"] == 1
        and (degrees["dp"] == 1 or not plan.mixes_samples)
    )
    runs_plain = is_whole and not captured.graph.needs_dispatch_before(module_calls[-1].nodes.start)
    last = module_calls[-1].path
    has_head = type(model.get_submodule(last)) is nn.Linear
    crossings = crossings_of(captured, [stage.modules for stage in stages])
    split = Split(
        list(forecast.rank_of_stage),
        crossings,
        _parameters_by_stage(list(plan.shapes), stages, crossings, sites),
        forecast.stage_costs,
        [memory_limit - stage.fixed_bytes for stage in stages],
        set(plan.shapes).difference(() if has_head else sites[last]) if runs_plain else set(),
        last if has_head and runs_plain else None,
    )
    return split, sites
