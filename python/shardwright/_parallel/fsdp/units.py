"""Turning parameters into the shards of flat buffers, which the engine gathers as units."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from shardwright import _C
from shardwright._model.parameters import can_be_cut
from shardwright._plan.policies import CPUOffloadPolicy, ShardingPolicy
from shardwright._tensor.parameters import place_tensor, replace_parameter


@dataclass(frozen=True)
class Group:
    """The ranks that share a model: parameters are cut over blocks of `shard_size` along the last
    of `data_axes`, and replicated over the rest of them."""

    mesh: _C.Mesh
    shard_size: int
    data_axes: tuple[int, ...]
    accumulation_steps: int = 1


@functools.cache
def _shared_engine(group: Group) -> _C.ShardingEngine:
    return _C.ShardingEngine(group.mesh, group.shard_size, group.data_axes, 1)


def engine_for(group: Group) -> _C.ShardingEngine:
    """Models on the same ranks share one, so that a rank in one model can serve ranks in the
    other."""
    if group.accumulation_steps == 1:
        return _shared_engine(group)
    return _C.ShardingEngine(
        group.mesh, group.shard_size, group.data_axes, group.accumulation_steps
    )


@dataclass(frozen=True)
class Request:
    """One parameter, and how it lies before it is cut: on `mesh`, whose first axes are the
    group's."""

    name: str
    parameter: nn.Parameter
    mesh: _C.Mesh
    layout: _C.ShapedLayout
    compute_mesh: _C.Mesh | None = None
    """Where modules see it distributed, as `compute_layout`. None if they see it plain."""
    compute_layout: _C.ShapedLayout | None = None


# Each a module's own dict of parameters, a name in it, the shard and the gathered leaf.
_Slots = list[tuple[dict[str, Any], str, nn.Parameter, nn.Parameter]]


def _swap(slots: _Slots, gathered: bool) -> None:
    for parameters, name, shard, leaf in slots:
        if parameters[name] is not shard and parameters[name] is not leaf:
            raise RuntimeError(
                f"the sharded parameter '{name}' has been replaced. Copy new values into it "
                "instead: "
                "load a state dict without assign=True."
            )
        parameters[name] = leaf if gathered else shard


class Unit:
    """Parameters of one dtype that are gathered together."""

    _owners: ClassVar[weakref.WeakValueDictionary[int, Unit]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        engine: _C.ShardingEngine,
        group: Group,
        requests: Sequence[Request],
        policy: ShardingPolicy,
    ) -> None:
        self.engine = engine
        first = requests[0].parameter
        offloads = isinstance(policy.offload, CPUOffloadPolicy)
        _place_alike(group, requests, policy)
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
                one.parameter,
                one.compute_mesh,
                one.compute_layout,
                group.data_axes if one.compute_mesh is group.mesh else (),
            )
            for one in requests
        ]
        self.handle = engine.add_unit(members, options)
        self.handle.divisor = policy.divisor
        self._leaves: dict[int, nn.Parameter] = {}
        for request, view in zip(requests, self.handle.gathered_views(), strict=True):
            shard = request.parameter
            leaf = self._leaves[id(shard)] = torch.Tensor._make_subclass(
                type(shard), view, shard.requires_grad
            )
            leaf.__dict__.update(shard.__dict__)
            Unit._owners[id(shard)] = self
        engine.bind_unit(self.handle, list(self._leaves.values()))
        self._slots: _Slots = []
        self.handle.swap = functools.partial(_swap, self._slots)

    @staticmethod
    def owning(parameter: torch.Tensor) -> Unit | None:
        return Unit._owners.get(id(parameter))

    def add_slot(self, module: nn.Module, name: str, shard: nn.Parameter) -> None:
        if not any(known is module._parameters and key == name for known, key, _, _ in self._slots):
            self._slots.append((module._parameters, name, shard, self._leaves[id(shard)]))


def _place_alike(group: Group, requests: Sequence[Request], policy: ShardingPolicy) -> None:
    layouts = [request.layout for request in requests]
    if can_be_cut(requests[0].parameter):
        layouts = _C.flatten_over(layouts, group.data_axes[-1], group.shard_size, group.mesh.device)
    offloads = isinstance(policy.offload, CPUOffloadPolicy)
    device = torch.device("cpu") if offloads else group.mesh.device
    for request, layout in zip(requests, layouts, strict=True):
        convert = functools.partial(place_tensor, request.mesh, layout, device)
        replace_parameter(request.name, request.parameter, convert)


def _by_buffer(
    group: Group, requests: Iterable[Request], policy: ShardingPolicy
) -> list[list[Request]]:
    alike: dict[object, list[Request]] = {}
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
    engine: _C.ShardingEngine, group: Group, requests: Iterable[Request], policy: ShardingPolicy
) -> list[Unit]:
    """The units that hold these parameters. One that a unit holds already, being tied, stays
    there."""
    new: list[Request] = []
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
    return [*units, *(Unit(engine, group, same, policy) for same in _by_buffer(group, new, policy))]


def place_shards(group: Group, requests: Iterable[Request], policy: ShardingPolicy) -> None:
    """What make_units does to plain parameters, for a rank outside the group."""
    new = [request for request in requests if not _C.is_distributed(request.parameter)]
    for same in _by_buffer(group, new, policy):
        _place_alike(group, same, policy)


def register_slots(root: nn.Module) -> None:
    """Tells the units every place below `root` that holds one of their parameters."""
    for module in root.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and (unit := Unit.owning(parameter)):
                unit.add_slot(module, name, parameter)
