"""Putting a model's parameters where its plan says."""

import functools
import json
from collections.abc import Mapping

import torch
from torch import nn

from shardwright import _C
from shardwright._job.agreement import agree, expect_same
from shardwright._model.boundaries import AXES
from shardwright._model.initialize import unset_like
from shardwright._parallel.fsdp.controls import add_controls
from shardwright._parallel.fsdp.sites import Site
from shardwright._parallel.fsdp.units import (
    ShardGroup,
    ShardRequest,
    engine_for,
    make_units,
    register_slots,
)
from shardwright._plan.plan import Plan, layouts_on
from shardwright._plan.policies import ShardingPolicy
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.parameters import place_tensor, replace_parameter
from shardwright._tensor.unread import Source, UnreadTensor, become, is_unread, read_now


def mesh_for(plan: Plan, device_type: str, ranks: torch.Tensor) -> _C.Mesh:
    mesh = DeviceMesh(device_type, ranks, mesh_dim_names=AXES)._handle
    return mesh.with_context(plan.degrees["cp"], plan.head_ways)


def put_unread_on_meta(parameters: Mapping[str, nn.Parameter], job: _C.Mesh) -> dict[str, Source]:
    """Moves the parameters that no rank has read to meta, and returns where their values are.

    One that some rank has read may have been changed, so it is split like any other.
    """
    flags = [not is_unread(parameter) for parameter in parameters.values()]
    are_read = agree(job.communicator, job.grid, "which weights are read", flags=flags).flags
    sources = {}
    for (name, parameter), is_read in zip(parameters.items(), are_read, strict=False):
        if is_read:
            read_now(parameter)
        else:
            assert isinstance(parameter, UnreadTensor)
            sources[name] = parameter.unread_source
            become(parameter, torch.empty_like(parameter, device="meta"))
    return sources


def split_parameters(model: nn.Module, plan: Plan, mesh: _C.Mesh) -> None:
    for name, layout in layouts_on(plan, mesh.grid).items():
        replace_parameter(
            name,
            model.get_parameter(name),
            functools.partial(place_tensor, mesh, layout, mesh.device),
        )


def keep_parameters_plain(parameters: Mapping[str, nn.Parameter], mesh: _C.Mesh) -> None:
    for name, parameter in parameters.items():
        if parameter.is_meta:
            replace_parameter(name, parameter, lambda tensor: unset_like(tensor, mesh.device))
        else:
            parameter.data = parameter.data.to(mesh.device)


def shard_parameters(
    model: nn.Module, plan: Plan, group: ShardGroup, policy: ShardingPolicy, computes_plain: bool
) -> _C.ShardingEngine:
    engine, mesh = engine_for(group), group.mesh
    layouts = layouts_on(plan, mesh.grid)
    parameters = dict(model.named_parameters())
    compute_mesh = None if computes_plain else mesh
    for path, names in plan.gathered_by.items():
        requests = [
            ShardRequest(name, parameters[name], mesh, layouts[name], compute_mesh, layouts[name])
            for name in names
        ]
        units = make_units(engine, group, requests, policy)
        Site(module := model.get_submodule(path), engine, group, units, policy.precision, None)
        add_controls(module)
    register_slots(model)
    return engine


def expect_equal_replicas(parameters: Mapping[str, nn.Parameter], mesh: DeviceMesh) -> None:
    """Raises on every rank of the mesh, unless all start with the same values."""
    own = {name: _C.fingerprint(data) for name, data in parameters.items() if not data.is_meta}

    def complain(text: str) -> str:
        first = json.loads(text)
        name = next((name for name in own | first if own.get(name) != first.get(name)), "a weight")
        return (
            f"{name} starts with other values on rank {handle.rank} than on rank "
            f"{min(handle.grid.ranks)}. Seed the ranks alike, or set parameter_broadcast=True."
        )

    handle = mesh._handle
    expect_same(handle.communicator, handle.grid, "the first weights", json.dumps(own), complain)
