"""Stages that the user has cut, with the arguments of torch.distributed.pipelining's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright import _C
from shardwright._job.agreement import gather_json
from shardwright._job.devices import local_device, select_device
from shardwright._job.job import Job, current_job
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.tensor import DTensor, whole


def _ranks_of(group: Any, job: Job) -> list[int]:
    if group is None:
        return list(range(job.rank_count))
    if isinstance(group, dist.ProcessGroup):
        return dist.get_process_group_ranks(group)
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        return group._handle.grid.ranks
    if not isinstance(group, Sequence) or not all(type(rank) is int for rank in group):
        raise TypeError(
            "group is a process group, a mesh of one axis or a list of integer ranks, "
            f"not {group!r}"
        )
    _C.check_pipeline_ranks(list(group), job.rank_count)
    return list(group)


class PipelineStage:
    """One stage of a model that has been cut by hand.

    It takes the earlier stage's results as its positional arguments. Shapes travel with the tensors
    and may change, so the example tensors and `get_mesh` are accepted and not needed. `group` has
    the pipeline's ranks. `tied` names the parameters that other stages have copies of, under the
    same names; each copy gets the sum of their gradients.
    """

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device | str,
        input_args: Any = None,
        output_args: Any = None,
        output_grads: Any = None,
        input_grads: Any = None,
        group: Any = None,
        dw_builder: None = None,
        get_mesh: Any = None,
        *,
        tied: Mapping[str, nn.Parameter] | None = None,
    ) -> None:
        if not 0 <= stage_index < num_stages:
            raise ValueError(f"a pipeline of {num_stages} stages has no stage {stage_index}")
        if dw_builder is not None:
            raise ValueError(
                "dw_builder is not needed: weight gradients are split off by themselves"
            )
        if isinstance(submodule, nn.parallel.DistributedDataParallel):
            raise TypeError(
                "DistributedDataParallel cannot have several micro-batches in flight; use "
                "shardwright.fully_shard on the stage's module"
            )
        self.submod, self.stage_index, self.num_stages = submodule, stage_index, num_stages
        self.device = torch.device(device)
        has_index = self.device.type != "cpu" and self.device.index is not None
        if has_index:
            select_device(self.device.type, self.device.index)
        self._ranks = _ranks_of(group, current_job(self.device.type))
        if has_index and (own := local_device(self.device.type)) != self.device:
            raise ValueError(f"the stage is on {self.device}, but this rank works on {own}")
        self._tied = dict(tied or {})

    @property
    def is_first(self) -> bool:
        return self.stage_index == 0

    @property
    def is_last(self) -> bool:
        return self.stage_index == self.num_stages - 1


class Ties:
    """The tied parameters of one rank's stages. All ranks of the pipeline construct it."""

    def __init__(self, stages: Sequence[PipelineStage]) -> None:
        ranks, device_type = stages[0]._ranks, stages[0].device.type
        self._copies: dict[str, dict[int, nn.Parameter]] = {}
        for stage in stages:
            for name, parameter in stage._tied.items():
                self._copies.setdefault(name, {})[id(parameter)] = parameter
        own = {
            name: [_C.fingerprint(whole(one.detach())) for one in copies.values()]
            for name, copies in self._copies.items()
        }
        job = current_job(device_type).communicator
        gathered = gather_json(job, ranks, "tied weights", [own])
        by_rank = [{name: set(prints) for name, prints in entry.items()} for entry in gathered]
        self._meshes = {}
        for name in sorted({name for names in by_rank for name in names}):
            holders = {
                rank: names[name]
                for rank, names in zip(sorted(ranks), by_rank, strict=True)
                if name in names
            }
            if len(set().union(*holders.values())) > 1:
                raise ValueError(
                    f"the tied parameter '{name}' has different values on ranks {list(holders)}"
                )
            if name in own:
                self._meshes[name] = DeviceMesh(device_type, list(holders))
        self._set_aside: dict[int, torch.Tensor | None] = {}

    def begin_step(self) -> None:
        """What earlier steps have left in `.grad` is summed already."""
        for copies in self._copies.values():
            for key, parameter in copies.items():
                self._set_aside[key], parameter.grad = parameter.grad, None

    @torch.no_grad()
    def end_step(self, has_succeeded: bool) -> None:
        for name, mesh in self._meshes.items():
            total = self._sum(list(self._copies[name].values()), mesh) if has_succeeded else None
            for key, parameter in self._copies[name].items():
                earlier = parameter.grad = self._set_aside.pop(key)
                if total is not None:
                    parameter.grad = (
                        torch.zeros_like(parameter) if earlier is None else earlier
                    ).add_(total)

    @staticmethod
    def _sum(copies: Sequence[nn.Parameter], mesh: DeviceMesh) -> torch.Tensor | None:
        gradients = [whole(one.grad) for one in copies if one.grad is not None]
        if not mesh._handle.unite([bool(gradients)], "a tied gradient")[0]:
            return None
        first = copies[0]
        own = sum(gradients, torch.zeros(first.shape, dtype=first.dtype, device=first.device))
        return whole(DTensor.from_local(own, mesh, [_C.Partial()]))
