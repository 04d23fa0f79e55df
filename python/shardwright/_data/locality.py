"""Which ranks form a replica, and which replicas balance together."""

import functools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from shardwright import _C
from shardwright._job.agreement import agree, expect_same, gather_json
from shardwright._job.job import current_job, place_in_job
from shardwright._parallel.fsdp.sites import sites_below
from shardwright._parallel.state import find_state, state_of
from shardwright._tensor.mesh import DeviceMesh, axis_index, init_device_mesh, mesh_or_current

_DATA_AXES = ("dp", "fsdp", "dp_replicate", "dp_shard")
# The ranks that send each other samples are all connected, and hear of each other's lengths in each
# step. So by default a larger job is cut into groups, of enough replicas to balance well.
_MOST_EXCHANGING_RANKS = 256
_FEWEST_BALANCING_REPLICAS = 8


@dataclass(frozen=True)
class Places:
    """Says which ranks of a mesh form each replica."""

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

    @functools.cached_property
    def counterparts(self) -> list[int]:
        """Returns the rank of each replica that has this rank's part of the model."""
        place = self.replicas[self.index].index(self.mesh.get_rank())
        return [ranks[place] for ranks in self.replicas]

    @functools.cached_property
    def voters(self) -> tuple[_C.Communicator, _C.Grid]:
        """Returns the first two arguments of an agreement among all ranks of the mesh."""
        return self.mesh._handle.communicator, self.mesh._handle.grid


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


def expect_same_settings(places: Places, settings: str) -> None:
    expect_same(
        *places.voters,
        "a loader's settings",
        settings,
        lambda first: (
            f"every rank must make the same loader, but rank {min(places.voters[1].ranks)} has "
            f"{first} and rank {places.mesh.get_rank()} {settings}"
        ),
    )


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
    places: Places, locality: str, group_size: int | None, moves_samples: bool
) -> list[int]:
    """Finds the replicas that this one balances with. A replica is on its first rank's host."""
    count = len(places.replicas)
    if locality == "host":
        entry = [places.index, os.environ.get("GROUP_RANK") or socket.gethostname()]
        hosts = dict(gather_json(*places.voters, "a loader's hosts", [entry] * places.is_reader))
        return [index for index in range(count) if hosts[index] == hosts[places.index]]
    if group_size is None and moves_samples:
        fitting = _MOST_EXCHANGING_RANKS // len(places.replicas[0])
        group_size = max(fitting, _FEWEST_BALANCING_REPLICAS)
    group_count = -(-count // (group_size or count))
    own = places.index * group_count // count
    return [index for index in range(count) if index * group_count // count == own]


def check_backend(places: Places, backend: str) -> None:
    device_type = places.mesh.device_type
    fitting = {"gloo", dist.get_default_backend_for_device(device_type)}
    if dist.is_initialized():
        fitting = {name for name in fitting if name == "gloo" or name in dist.get_backend_config()}
    if backend not in fitting:
        raise ValueError(
            f"the backend {backend!r} does not fit this job on {device_type}; it can be "
            f"{' or '.join(map(repr, sorted(fitting)))}"
        )


class Channels:
    """Connects a balancing group, for a background thread. Members make theirs in one order."""

    def __init__(self, places: Places, group: list[int], backend: str) -> None:
        self._job = job = current_job(places.mesh.device_type)
        self._ranks = ranks = sorted(rank for replica in group for rank in places.replicas[replica])
        self._process_group, number = job.private_group(ranks, backend == "gloo")
        self._use = f"the lengths of loader {number}'s next samples"
        job.communicator.join_host_group(ranks)
        self.device = torch.device("cpu") if backend == "gloo" else places.mesh._handle.device
        self.exchange = _C.SampleExchange(job.communicator, ranks, self._process_group, self.device)

    def share_sizes(self, own: list[bytes], failure: str | None = None) -> _C.Outcome:
        """Tells the group what this rank has read, or that it could not."""
        return agree(self._job.communicator, self._ranks, self._use, gathered=own, failure=failure)

    def close(self) -> None:
        self.exchange.close()
        # The job's own end destroys all of its groups.
        if self._process_group and dist.is_initialized() and dist.group.WORLD is self._job.world:
            dist.destroy_process_group(self._process_group)
        self._process_group = None
