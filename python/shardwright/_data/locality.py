"""Which ranks form a replica, and which replicas balance together."""

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright import _C
from shardwright._job.job import current_job, place_in_job
from shardwright._parallel.fsdp.sites import sites_below
from shardwright._parallel.state import find_state, state_of
from shardwright._tensor.mesh import DeviceMesh, axis_index, init_device_mesh, mesh_or_current

_DATA_AXES = ("dp", "fsdp", "dp_replicate", "dp_shard")


@dataclass(frozen=True)
class Places:
    mesh: DeviceMesh
    axes: list[int]
    """The mesh's data axes, ascending."""
    replicas: list[list[int]]
    """The ranks of each. The first reads for all."""
    index: int
    """This rank's replica."""

    @property
    def is_reader(self) -> bool:
        return self.replicas[self.index][0] == self.mesh.get_rank()

    @property
    def counterparts(self) -> list[int]:
        """The rank of each replica that has this one's part of the model."""
        place = self.replicas[self.index].index(self.mesh.get_rank())
        return [ranks[place] for ranks in self.replicas]

    def gather(self, note: Any, use: str) -> dict[int, Any]:
        """Every rank's note, on the job's host group. It is for the thread that trains."""
        ranks = sorted(self.mesh._handle.grid.ranks)
        job = current_job(self.mesh.device_type)
        notes = _C.gather_notes(job.communicator, ranks, json.dumps(note), use)
        return dict(zip(ranks, map(json.loads, notes), strict=True))


def _mesh_of_model(model: nn.Module) -> tuple[DeviceMesh, list[int]]:
    state = state_of(model)
    mesh, data_ranks = DeviceMesh._of(state.replicas.mesh), state.replicas.data_mesh.grid.ranks
    names = mesh.mesh_dim_names
    if (context := mesh._handle.context_size) > 1:
        ranks = mesh.mesh.unflatten(0, (-1, context))
        mesh = DeviceMesh(mesh.device_type, ranks, mesh_dim_names=(names := ("dp", "cp", "tp")))
    if state.pipeline is not None:
        ranks = torch.tensor(state.job_mesh.grid.ranks).view(-1, *mesh.shape)
        mesh = DeviceMesh(mesh.device_type, ranks, mesh_dim_names=names and ("pp", *names))
    spread = torch.isin(mesh.mesh, torch.tensor(data_ranks)).nonzero()
    return mesh, [
        axis
        for axis, name in enumerate(mesh.mesh_dim_names or [""] * mesh.ndim)
        if name == "dp" or len(spread[:, axis].unique()) > 1
    ]


def _data_axes(mesh: DeviceMesh, names: str | Sequence[str] | None) -> list[int]:
    if names is None:
        names = [name for name in mesh.mesh_dim_names or () if name in _DATA_AXES]
        if not names and mesh.ndim == 1 and not mesh.mesh_dim_names:
            return [0]
        if not names:
            raise ValueError(f"say with dp_dim_names which axes of {mesh} split the data")
    names = [names] if isinstance(names, str) else names
    return sorted({axis_index(mesh._handle.grid, name) for name in names})


def is_parallel(model: nn.Module | None) -> bool:
    return model is not None and bool(find_state(model) or sites_below(model))


def find_places(
    model: nn.Module | None, mesh: DeviceMesh | None, names: str | Sequence[str] | None
) -> Places:
    if mesh is not None:
        axes = _data_axes(mesh_or_current(mesh), names)
    elif model is not None and is_parallel(model):
        mesh, axes = _mesh_of_model(model)
        axes = axes if names is None else _data_axes(mesh, names)
    else:
        device = next(model.parameters(), torch.empty(0)).device.type if model else "cpu"
        mesh = init_device_mesh(device, (place_in_job()[1],), mesh_dim_names=("dp",))
        axes = _data_axes(mesh, names)
    mesh._expect_member()
    others = [axis for axis in range(mesh.ndim) if axis not in axes]
    count = torch.Size(mesh.shape[axis] for axis in axes).numel()
    replicas = mesh.mesh.permute(*axes, *others).reshape(count, -1).tolist()
    index = next(index for index, ranks in enumerate(replicas) if mesh.get_rank() in ranks)
    return Places(mesh, axes, replicas, index)


def agree_on_start(places: Places, settings: str) -> dict[int, str]:
    """The host of each rank, provided that all have the same settings."""
    host = os.environ.get("GROUP_RANK") or socket.gethostname()
    notes = places.gather([host, settings], "a loader's settings")
    first = min(notes)
    for rank, (_, other) in notes.items():
        if other != notes[first][1]:
            raise ValueError(
                f"every rank must make the same loader, but rank {first} has {notes[first][1]} "
                f"and rank {rank} {other}"
            )
    return {rank: note[0] for rank, note in notes.items()}


def check_locality(places: Places, locality: str, group_size: int | None) -> None:
    if locality not in ("global", "host"):
        raise ValueError(f"locality is 'global' or 'host', not {locality!r}")
    if group_size is not None and locality == "host":
        raise ValueError("pass balance_group_size or locality='host', not both")
    if group_size is not None and len(places.replicas) % group_size:
        raise ValueError(
            f"balance_group_size is {group_size}, which does not divide the mesh's "
            f"{len(places.replicas)} data-parallel ranks"
        )


def balancing_group(
    places: Places, locality: str, group_size: int | None, hosts: dict[int, str]
) -> list[int]:
    """The replicas that this one balances with. A replica is on the host of its first rank."""
    count = len(places.replicas)
    keys = [
        hosts[ranks[0]] if locality == "host" else index // (group_size or count)
        for index, ranks in enumerate(places.replicas)
    ]
    return [index for index, key in enumerate(keys) if key == keys[places.index]]


def check_backend(places: Places, backend: str) -> None:
    device_type = places.mesh.device_type
    fitting = {"gloo", dist.get_default_backend_for_device(device_type)}
    if dist.is_initialized():
        fitting = {one for one in fitting if one == "gloo" or one in dist.get_backend_config()}
    if backend not in fitting:
        raise ValueError(
            f"the backend {backend!r} does not fit this job on {device_type}; it can be "
            f"{' or '.join(map(repr, sorted(fitting)))}"
        )


class Channels:
    """A balancing group's own process groups. Every member makes them in the same order."""

    def __init__(self, places: Places, group: list[int], backend: str) -> None:
        self._job = job = current_job(places.mesh.device_type)
        ranks = sorted(rank for replica in group for rank in places.replicas[replica])
        control, payload = (job.private_group(ranks, one) for one in (True, backend == "gloo"))
        self._groups = [control, payload]
        self.device = torch.device("cpu") if backend == "gloo" else places.mesh._handle.device
        self.ranks = ranks
        self.exchange = _C.SampleExchange(job.communicator, ranks, control, payload, self.device)

    def close(self) -> None:
        self.exchange.close()
        # The job's own end destroys all of its groups.
        if dist.is_initialized() and dist.group.WORLD is self._job.world:
            for group in self._groups:
                dist.destroy_process_group(group)
        self._groups = []
