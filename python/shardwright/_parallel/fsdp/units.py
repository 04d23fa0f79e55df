"""Turning parameters into the shards of flat buffers, which the engine gathers as units."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.autograd import make_leaf, wrap_passes_with_inputs
from shardwright._job.agreement import agree
from shardwright._model.parameters import can_be_cut
from shardwright._model.slots import ParameterSlots, Slot, dressed_as
from shardwright._plan.policies import CPUOffloadPolicy, ShardingPolicy
from shardwright._tensor.parameters import place_tensor, replace_parameter

# What is set on a unit's handle after it has been made, and so must be passed on to a copy.
_CONTROLS = (
    "synchronises",
    "divisor",
    "keeps_memory",
    "on_reduced",
    "custom_gather",
    "custom_scatter_sum",
    "custom_sum",
    "float8_type",
    "float8_parameters",
)


@dataclass(frozen=True)
class ShardGroup:
    """Names the ranks that share a model.

    Parameters are cut over blocks of `shard_size` along the last of `data_axes`, and replicated
    over the rest of them.
    """

    mesh: _C.Mesh
    shard_size: int
    data_axes: tuple[int, ...]
    accumulation_steps: int = 1


class _Engine(_C.ShardingEngine):
    """Knows its group, so that a model's copy gets the engine that a new model would."""

    def __init__(self, group: ShardGroup) -> None:
        super().__init__(group.mesh, group.shard_size, group.data_axes, group.accumulation_steps)
        self._group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> _C.ShardingEngine:
        return engine_for(self._group)


_shared_engine = functools.cache(_Engine)


def engine_for(group: ShardGroup) -> _C.ShardingEngine:
    """Returns the group's engine. Models share it, so that a rank in one can serve the other."""
    return _shared_engine(group) if group.accumulation_steps == 1 else _Engine(group)


@dataclass(frozen=True)
class ShardRequest:
    """Asks for one parameter to be sharded.

    Until then it lies as `layout` on `mesh`, whose first axes are the group's.
    """

    name: str
    parameter: nn.Parameter
    mesh: _C.Mesh
    layout: _C.ShapedLayout
    compute_mesh: _C.Mesh | None = None
    """Where modules see it distributed, as `compute_layout`. None if they see it plain."""
    compute_layout: _C.ShapedLayout | None = None


def _swap(slots: ParameterSlots, leaves: dict[int, torch.Tensor], gathered: bool) -> None:
    for slot in slots.reassigned(leaves):
        raise RuntimeError(
            f"the sharded parameter '{slot.name}' has been replaced. Copy new values into it "
            "instead, as load_state_dict does."
        )
    (slots.substitute if gathered else slots.restore)(leaves)


class Unit:
    """Parameters of one dtype that are gathered together."""

    _owners: ClassVar[weakref.WeakValueDictionary[int, Unit]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        engine: _C.ShardingEngine,
        group: ShardGroup,
        requests: Sequence[ShardRequest],
        policy: ShardingPolicy,
    ) -> None:
        """The parameters already lie as shards of one flat buffer."""
        self.engine, self.policy, self._group, self._requests = engine, policy, group, requests
        # Otherwise modules see tensors that are plain to the replicas, and each has its own batch.
        self.runs_whole_batch = requests[0].compute_mesh is group.mesh
        first = requests[0].parameter
        offloads = isinstance(policy.offload, CPUOffloadPolicy)
        compute_dtype = policy.compute_dtype(first)
        options = _C.UnitOptions(
            compute_dtype,
            policy.reduce_dtype(compute_dtype),
            offloads,
            getattr(policy.offload, "pin_memory", False),
            policy.zero_stage < 3,
            policy.zero_stage == 1,
        )
        members = [
            (
                request.parameter,
                request.compute_mesh,
                request.compute_layout,
                group.data_axes if request.compute_mesh is group.mesh else (),
            )
            for request in requests
        ]
        self.handle = engine.add_unit(members, options)
        self.handle.divisor = policy.divisor
        self.leaves: dict[int, torch.Tensor] = {}
        leaves = self.leaves
        for request, view in zip(requests, self.handle.gathered_views(), strict=True):
            shard = request.parameter
            leaves[id(shard)] = dressed_as(shard, make_leaf(type(shard), view, shard.requires_grad))
            Unit._owners[id(shard)] = self
        engine.bind_unit(self.handle, list(leaves.values()))
        _lead_inputs_to_leaves()
        self._slots = ParameterSlots(())
        self.handle.swap = functools.partial(_swap, self._slots, leaves)

    def __deepcopy__(self, memo: dict[int, Any]) -> Unit:
        # Ranks know a unit by its number in the engine, so all of them must add it.
        mesh = self._group.mesh
        agree(mesh.communicator, mesh.grid, "a copy of a sharded model")
        requests = [
            replace(request, parameter=copy.deepcopy(request.parameter, memo))
            for request in self._requests
        ]
        twin = Unit(copy.deepcopy(self.engine, memo), self._group, requests, self.policy)
        twin._slots.slots += copy.deepcopy(self._slots.slots, memo)
        for name in _CONTROLS:
            setattr(twin.handle, name, getattr(self.handle, name))
        return twin

    @staticmethod
    def owning(parameter: torch.Tensor) -> Unit | None:
        return Unit._owners.get(id(parameter))

    def round_gathers_of(self, parameter: torch.Tensor, dtype: torch.dtype) -> None:
        """Has a weight travel in 8 bits during steps. Only FP8 products may read it."""
        flags = self.handle.float8_parameters or [False] * len(self.leaves)
        flags[list(self.leaves).index(id(parameter))] = True
        self.handle.float8_parameters, self.handle.float8_type = flags, dtype

    def add_slot(self, slot: Slot) -> None:
        known = self._slots.slots
        if not any(other.table is slot.table and other.name == slot.name for other in known):
            known.append(slot)


def _run_with_leaves(run: Callable[..., Any], inputs: tuple[Any, ...], accumulates: bool) -> Any:
    """Runs a backward pass towards some inputs. The graph holds a shard's gathered leaf instead."""
    leaves = [unit.leaves[id(shard)] for shard in inputs if (unit := Unit.owning(shard))]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if accumulates or not leaves:
        return run((*inputs, *leaves))
    raise RuntimeError(
        "torch.autograd.grad cannot return the gradient of a sharded parameter. Call "
        "backward(inputs=...), and read its .grad."
    )


@functools.cache
def _lead_inputs_to_leaves() -> None:
    wrap_passes_with_inputs(_run_with_leaves)


def _place_alike(
    group: ShardGroup, requests: Sequence[ShardRequest], policy: ShardingPolicy
) -> None:
    layouts = [request.layout for request in requests]
    if can_be_cut(requests[0].parameter):
        layouts = _C.flatten_over(layouts, group.data_axes[-1], group.shard_size, group.mesh.device)
    offloads = isinstance(policy.offload, CPUOffloadPolicy)
    device = torch.device("cpu") if offloads else group.mesh.device
    for request, layout in zip(requests, layouts, strict=True):
        convert = functools.partial(place_tensor, request.mesh, layout, device)
        replace_parameter(request.name, request.parameter, convert)


def _by_buffer(
    group: ShardGroup, requests: Iterable[ShardRequest], policy: ShardingPolicy
) -> list[list[ShardRequest]]:
    alike: dict[object, list[ShardRequest]] = {}
    for request in requests:
        parameter = request.parameter
        # Frozen parameters get a buffer of their own, which needs no gradient.
        kind = parameter.dtype, policy.compute_dtype(parameter), parameter.requires_grad
        # Experts are shared among fewer ranks.
        dims = request.layout.to_tuple()[0]
        is_expert = any(
            part[0] in group.data_axes for dim in dims for _, parts, _ in dim for part in parts
        )
        alike.setdefault((*kind, can_be_cut(parameter), is_expert, request.mesh), []).append(
            request
        )
    return list(alike.values())


def make_units(
    engine: _C.ShardingEngine,
    group: ShardGroup,
    requests: Iterable[ShardRequest],
    policy: ShardingPolicy,
) -> list[Unit]:
    """Returns the units that hold these parameters. A tied one stays in the unit that has it."""
    new: list[ShardRequest] = []
    units: dict[Unit, None] = {}
    for request in requests:
        if (owner := Unit.owning(request.parameter)) is None:
            new.append(request)
        elif owner.engine is engine:
            units[owner] = None
        else:
            raise ValueError(
                f"{request.name} is tied to a parameter that is sharded over other ranks"
            )
    for same in _by_buffer(group, new, policy):
        _place_alike(group, same, policy)
        units[Unit(engine, group, same, policy)] = None
    return list(units)


def place_shards(
    group: ShardGroup, requests: Iterable[ShardRequest], policy: ShardingPolicy
) -> None:
    """Lays plain parameters out as make_units does, for a rank outside the group."""
    new = [request for request in requests if not _C.is_distributed(request.parameter)]
    for same in _by_buffer(group, new, policy):
        _place_alike(group, same, policy)


def register_slots(root: nn.Module) -> None:
    """Tells the units every place below `root` that holds one of their parameters."""
    for slot in ParameterSlots(root.modules()).slots:
        if unit := Unit.owning(slot.tensor):
            unit.add_slot(slot)
