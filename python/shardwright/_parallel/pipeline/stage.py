"""Stages that the user has cut, with the arguments of torch.distributed.pipelining's."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
    """One stage of a model that has been cut by hand, for a schedule such as `Schedule1F1B`.

    Args:
        submodule: This stage's part of the model. It takes the earlier stage's results as its
            positional arguments.
        stage_index: The place of this stage, from 0.
        num_stages: The number of stages on all ranks together.
        device: The device that the stage runs on.
        input_args, output_args, output_grads, input_grads, get_mesh: They are accepted and not
            needed, because shapes travel with the tensors, and may change.
        group: The pipeline's ranks, as a process group, a mesh of one axis or a list. The default
            is all ranks.
        dw_builder: It must be None.
        tied: The parameters of which other stages have copies, under the same names. Each copy gets
            the sum of their gradients.

    Example: docs/reference/hand-written.md#pipeline-stages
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
        """Whether this is the stage that takes the batch."""
        return self.stage_index == 0

    @property
    def is_last(self) -> bool:
        """Whether this is the stage that computes the loss."""
        return self.stage_index == self.num_stages - 1


class Ties:
    """Sums the gradients of the parameters that stages have copies of. All their ranks make one."""

    def __init__(self, stages: Sequence[PipelineStage]) -> None:
        ranks, device_type = sorted(stages[0]._ranks), stages[0].device.type
        copies: dict[str, dict[int, nn.Parameter]] = {}
        for stage in stages:
            for name, parameter in stage._tied.items():
                copies.setdefault(name, {})[id(parameter)] = parameter
        job = current_job(device_type).communicator
        own = {
            name: [_C.fingerprint(whole(copy.detach())) for copy in named.values()]
            for name, named in copies.items()
        }
        by_rank = dict(zip(ranks, gather_json(job, ranks, "tied weights", [own]), strict=True))
        # For each name of any rank, in one order: this rank's copies, and the ranks that have some.
        self._ties: list[tuple[list[nn.Parameter], DeviceMesh | None]] = []
        for name in sorted({name for names in by_rank.values() for name in names}):
            holders = [rank for rank, names in by_rank.items() if name in names]
            if len({value for rank in holders for value in by_rank[rank][name]}) > 1:
                raise ValueError(
                    f"the tied parameter '{name}' has different values on ranks {holders}"
                )
            mesh = DeviceMesh(device_type, holders) if name in own else None
            self._ties.append((list(copies.get(name, {}).values()), mesh))
        self._totals: dict[int, torch.Tensor] = {}

    @contextmanager
    def setting_gradients_aside(self) -> Iterator[None]:
        """Keeps what earlier steps have left in `.grad`, which is summed already, out of a step."""
        earlier = [(copy, copy.grad) for own, _ in self._ties for copy in own]
        for copy, _ in earlier:
            copy.grad = None
        try:
            yield
        finally:
            for copy, gradient in earlier:
                copy.grad = gradient
                if (total := self._totals.pop(id(copy), None)) is not None:
                    copy.grad = (torch.zeros_like(copy) if gradient is None else gradient).add_(
                        total
                    )

    def callbacks(self) -> dict[str, Any]:
        """Returns the executor's arguments that sum the gradients."""
        return {
            "closing_flags": lambda _: [
                any(copy.grad is not None for copy in own) for own, _ in self._ties
            ],
            "closing_flag_count": len(self._ties),
            "sum_tied_gradients": self._sum,
        }

    @torch.no_grad()
    def _sum(self, have_gradients: Sequence[int]) -> None:
        for own, mesh in itertools.compress(self._ties, have_gradients):
            if mesh is not None:
                zeros = torch.zeros(own[0].shape, dtype=own[0].dtype, device=own[0].device)
                term = sum((whole(copy.grad) for copy in own if copy.grad is not None), zeros)
                total = whole(DTensor.from_local(term, mesh, [_C.Partial()]))
                self._totals.update(dict.fromkeys(map(id, own), total))
