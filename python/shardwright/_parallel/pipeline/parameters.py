"""Where a pipeline's parameters live.

Every rank sees every parameter, but has data only for those of its own stages. A parameter that the
stages of several ranks use belongs to the first of them. The others compute with a *copy*, which
gets the weight before each step, and returns its gradient afterwards.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.autograd import has_post_accumulate_hooks
from shardwright._job.agreement import agree
from shardwright._job.job import current_job
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._parallel.copies import twin_of
from shardwright._parallel.fsdp.units import (
    ShardGroup,
    ShardRequest,
    Unit,
    make_units,
    place_shards,
)
from shardwright._parallel.pipeline.buffers import StageBuffers
from shardwright._parallel.pipeline.plain_weights import PlainWeights
from shardwright._plan.plan import Plan, layouts_on
from shardwright._plan.policies import ShardingPolicy
from shardwright._plan.stages import Split
from shardwright._tensor.parameters import place_tensor, replace_parameter


def _moved_like(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    mesh = _C.mesh_of(model)
    moved = _C.redistribute(tensor.detach().to(mesh.device), mesh, _C.layout_of(model))
    return moved.to(model.device)


class StageParameters:
    def __init__(
        self, model: nn.Module, plan: Plan, split: Split, meshes: Sequence[_C.Mesh], job: _C.Mesh
    ) -> None:
        """`meshes` has one for each place in the pipeline."""
        assert plan.stages is not None
        self._plan, self._meshes, self._job = plan, meshes, job
        self.place = next(place for place, mesh in enumerate(meshes) if mesh.is_member)
        self._place_of_module = {
            path: place
            for place, paths in zip(split.rank_of_stage, plan.stages.modules, strict=True)
            for path in paths
        }
        self._plain_names, self._names_by_stage = split.plain, split.parameters
        self.by_name = named = dict(model.named_parameters())
        # By place, the parameters and the copies that its stages compute with.
        self._used: list[dict[str, nn.Parameter]] = [{} for _ in meshes]
        self._ties: list[tuple[nn.Parameter, nn.Parameter]] = []
        for name, parameter in named.items():
            stages = [stage for stage, names in enumerate(split.parameters) if name in names]
            owner, *others = dict.fromkeys(split.rank_of_stage[stage] for stage in stages)
            self._used[owner][name] = parameter
            for place in others:
                copy = nn.Parameter(
                    torch.empty_like(parameter, device="meta"), parameter.requires_grad
                )
                self._used[place][name] = copy
                self._ties.append((parameter, copy))
        self._named = named
        self.buffers = StageBuffers(
            model, self._place_of_module, split.rank_of_stage[-1], self.place, job
        )
        self._index_by_id()

    def _index_by_id(self) -> None:
        # By the parameter's id, what its modules see while this rank's stages run.
        self._own = {id(self._named[name]): own for name, own in self._used[self.place].items()}
        self._plain = PlainWeights(())
        self._all = [*self._named.values(), *(copy for _, copy in self._ties)]
        self._known = set(map(id, self._named.values()))
        self._shape_only: dict[int, torch.Tensor] = {}
        self._unheld_gradients: dict[int, torch.Tensor] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "StageParameters":
        twin = twin_of(self, memo, "_named", "_used", "_ties", "buffers")
        twin._index_by_id()
        return twin

    def distribute(self) -> None:
        for mesh, used in zip(self._meshes, self._used, strict=True):
            layouts = layouts_on(self._plan, mesh.grid)
            for name, parameter in used.items():
                convert = functools.partial(place_tensor, mesh, layouts[name], mesh.device)
                replace_parameter(name, parameter, convert)

    def shard(
        self, engine: _C.ShardingEngine, groups: Sequence[ShardGroup], policy: ShardingPolicy
    ) -> dict[str, list[Unit]]:
        """Returns the units that each stage module here gathers, and the rest under ""."""
        units = {}
        for place, (group, used) in enumerate(zip(groups, self._used, strict=True)):
            mesh, layouts = group.mesh, layouts_on(self._plan, group.mesh.grid)
            for path, names in self._plan.gathered_by.items():
                if path and self._place_of_module[path] != place:
                    continue
                requests = [
                    ShardRequest(name, used[name], mesh, layouts[name], mesh, layouts[name])
                    for name in names
                    if name in used
                ]
                if mesh.is_member:
                    units[path] = make_units(engine, group, requests, policy)
                else:
                    place_shards(group, requests, policy)
        return units

    def _substitute_for(self, parameter: torch.Tensor) -> torch.Tensor:
        if (own := self._own.get(id(parameter))) is not None:
            return own
        absent = self._shape_only.get(id(parameter))
        if absent is None or absent.dtype != parameter.dtype:
            mesh = self._meshes[self.place]
            data = _C.make_shape_only(mesh, parameter.shape, parameter.stride(), parameter.dtype)
            absent = self._shape_only[id(parameter)] = nn.Parameter(data, requires_grad=False)
        return absent

    @contextmanager
    def of_own_stages(self, model: nn.Module, trains: bool) -> Iterator[list[torch.Tensor]]:
        """Gives the model this rank's parameters and copies, and shape-only tensors for the rest.

        It yields the former, with any parameter that the model has gained.
        """
        used, slots = self._used[self.place], ParameterSlots(modules_in(model))
        self._plain = PlainWeights(
            used[name] for name in used if trains and name in self._plain_names
        )
        substitutes, gained = {}, []
        for parameter in slots.tensors():
            if id(parameter) in self._known:
                own = self._substitute_for(parameter)
                substitutes[id(parameter)] = self._plain.leaves.get(id(own), own)
            else:
                gained.append(parameter)
        try:
            with slots.substituted(substitutes):
                yield [*self._own.values(), *gained]
        finally:
            self._plain = PlainWeights(())

    def plain_leaves(self) -> list[torch.Tensor]:
        return list(self._plain.leaves.values())

    @torch.no_grad()
    def send_tied_weights(self) -> None:
        for parameter, copy in self._ties:
            if copy.dtype != parameter.dtype:
                copy.data = copy.data.to(parameter.dtype)
            copy.requires_grad_(parameter.requires_grad).copy_(_moved_like(parameter, copy))

    def callbacks(self, sync: _C.GradientSync | None) -> dict[str, Any]:
        """Returns the executor's arguments with which all stages get each other's results."""
        ties = _C.WriteWatches([tensor for tie in self._ties for tensor in tie])
        return {
            "closing_flags": functools.partial(
                self._closing_flags, sync, ties, self.buffers.watch()
            ),
            "closing_flag_count": 1 + len(self._all) + len(self.buffers),
            "sum_tied_gradients": self._share_results,
            "hand_over_gradients": self._hand_over_gradients,
        }

    def _hand_over_gradients(self, last_pass: _C.Action | None) -> None:
        """Lets the replicas' sums start, for all that this rank's last pass will not add to."""
        used = self._used[self.place]
        names = () if last_pass is None else self._names_by_stage[last_pass.stage]
        least_dims = 2 * (last_pass is not None and last_pass.work == _C.Work.WEIGHT_GRADIENT)
        coming = {id(used[name]) for name in names if used[name].dim() >= least_dims}
        self._plain.pass_on_when_complete(lambda parameter: id(parameter) in coming)

    def _have_gradients(self, coming: Sequence[torch.Tensor]) -> list[bool]:
        ids = set(map(id, coming))
        return [
            id(parameter) in ids or (parameter.grad is not None and not _C.is_shape_only(parameter))
            for parameter in self._all
        ]

    @torch.no_grad()
    def _closing_flags(
        self,
        sync: _C.GradientSync | None,
        ties: _C.WriteWatches,
        buffer_flags: Callable[[], list[int]],
        factor: torch.Tensor,
    ) -> list[int]:
        """Says whether a tied weight has been written to, which parameters are going to have a
        gradient, and which buffers have changed."""
        self._plain.pass_assignments_on()
        with ties:
            has_written_tie = any(ties.written())
        if self._plain.leaves:
            self._plain.pass_on(factor)
        gradients = self._have_gradients(sync.parameters_with_gradients() if sync else ())
        return [has_written_tie, *gradients, *buffer_flags()]

    def _expect_equal_ties(self) -> None:
        for parameter, copy in self._ties:
            if not _moved_like(parameter, copy).equal(copy):
                name = next(name for name, known in self._named.items() if known is parameter)
                raise RuntimeError(
                    f"the model writes to {name} while it runs, and the other stages that use it "
                    "do not see that. Untie it, or rule pipelines out with parallel='auto,pp=1'."
                )

    @torch.no_grad()
    def _share_results(self, flags: Sequence[int]) -> None:
        """Shows every rank the gradients that exist, sums tied ones, and sends changed buffers."""
        joined = flags[1 : 1 + len(self._all)]
        # Such a hook may have taken the gradient away again, as an optimizer's in it does.
        if any(map(has_post_accumulate_hooks, self._all)):
            job, use = current_job(self._job.device.type).communicator, "the pipeline's gradients"
            joined = agree(job, self._job.grid.ranks, use, flags=self._have_gradients(())).flags
        for parameter, has_gradient in zip(self._all, joined, strict=True):
            if _C.is_shape_only(parameter):
                parameter.grad = self._unheld_gradient(parameter) if has_gradient else None
        for parameter, copy in self._ties:
            if copy.grad is not None:
                gradient, copy.grad = _moved_like(copy.grad, parameter), None
                parameter.grad = (
                    gradient if parameter.grad is None else parameter.grad.add_(gradient)
                )
        self.buffers.share(flags[1 + len(self._all) :], self.from_place)
        if flags[0]:
            self._expect_equal_ties()

    def from_place(self, tensor: torch.Tensor, place: int) -> torch.Tensor:
        """Gives every rank the plain tensor of the first rank at a place in the pipeline."""
        source = self._job.grid.ranks.index(self._meshes[place].grid.ranks[0])
        return _C.local_of(_C.distribute(tensor, self._job, [_C.Replicate()], source), False, None)

    def _unheld_gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        # It has no data, so one serves every step.
        known = self._unheld_gradients.get(id(parameter))
        if known is None or known.dtype != parameter.dtype:
            known = self._unheld_gradients[id(parameter)] = torch.empty_like(parameter)
        return known
