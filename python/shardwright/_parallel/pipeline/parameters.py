"""Where a pipeline's parameters live.

Every rank sees every parameter, but has data only for those of its own stages. A parameter that the
stages of several ranks use belongs to the first of them. The others compute with a *copy*, which
gets the weight before each step, and returns its gradient afterwards.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._parallel.fsdp.units import Group, Request, Unit, make_units, place_shards
from shardwright._parallel.plain_weights import PlainWeights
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
        self._place_of_piece = {
            path: place
            for place, paths in zip(split.rank_of_stage, plan.stages.modules, strict=True)
            for path in paths
        }
        self._plain_names = split.plain
        named = dict(model.named_parameters())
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
        # By the parameter's id, what stands in its modules while this rank's stages run.
        self._stand_ins = {id(named[name]): one for name, one in self._used[self.place].items()}
        self._all = [*named.values(), *(copy for _, copy in self._ties)]
        self._known = set(map(id, named.values()))
        self._ghosts: dict[int, torch.Tensor] = {}
        self._unheld_gradients: dict[int, torch.Tensor] = {}
        # The last stage runs all of the glue, so it has the say on buffers outside the pieces.
        owners = dict.fromkeys(model.modules(), split.rank_of_stage[-1])
        for path, place in self._place_of_piece.items():
            owners.update(dict.fromkeys(model.get_submodule(path).modules(), place))
        self._buffer_owners = [
            (module._buffers, name, place)
            for module, place in owners.items()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]

    def _buffers(self) -> list[tuple[torch.Tensor, int]]:
        found = ((buffers[name], place) for buffers, name, place in self._buffer_owners)
        return [(buffer, place) for buffer, place in found if buffer is not None]

    def distribute(self) -> None:
        for mesh, used in zip(self._meshes, self._used, strict=True):
            layouts = layouts_on(self._plan, mesh.grid)
            for name, parameter in used.items():
                convert = functools.partial(place_tensor, mesh, layouts[name], mesh.device)
                replace_parameter(name, parameter, convert)

    def shard(
        self, engine: _C.ShardingEngine, groups: Sequence[Group], policy: ShardingPolicy
    ) -> dict[str, list[Unit]]:
        """Returns the units that each of this rank's pieces gathers, and the glue's under ""."""
        units = {}
        for place, (group, used) in enumerate(zip(groups, self._used, strict=True)):
            mesh, layouts = group.mesh, layouts_on(self._plan, group.mesh.grid)
            for path, names in self._plan.gathered_by.items():
                if path and self._place_of_piece[path] != place:
                    continue
                requests = [
                    Request(name, used[name], mesh, layouts[name], mesh, layouts[name])
                    for name in names
                    if name in used
                ]
                if mesh.is_member:
                    units[path] = make_units(engine, group, requests, policy)
                else:
                    place_shards(group, requests, policy)
        return units

    def plain_weights(self) -> PlainWeights:
        own = self._used[self.place]
        return PlainWeights(own[name] for name in own if name in self._plain_names)

    def _stand_in_for(self, parameter: nn.Parameter) -> torch.Tensor:
        if (own := self._stand_ins.get(id(parameter))) is not None:
            return own
        ghost = self._ghosts.get(id(parameter))
        if ghost is None or ghost.dtype != parameter.dtype:
            mesh = self._meshes[self.place]
            data = _C.make_shape_only(mesh, parameter.shape, parameter.stride(), parameter.dtype)
            ghost = self._ghosts[id(parameter)] = nn.Parameter(data, requires_grad=False)
        return ghost

    @contextmanager
    def stand_ins(
        self, model: nn.Module, plain: PlainWeights | None = None
    ) -> Iterator[list[torch.Tensor]]:
        """Puts copies and ghosts where other ranks' parameters are, and yields this rank's own."""
        slots: list[tuple[dict[str, Any], str, Any]] = []
        gained = []
        waiting = [model]
        # `modules` builds every name, which takes longer than all the rest.
        for module in waiting:
            waiting += [child for child in module._modules.values() if child is not None]
            for name, parameter in module._parameters.items():
                if id(parameter) in self._known:
                    slots.append((module._parameters, name, parameter))
                elif parameter is not None:
                    gained.append(parameter)
        try:
            for parameters, name, parameter in slots:
                stand_in = self._stand_in_for(parameter)
                parameters[name] = plain.stand_in_for(stand_in) if plain else stand_in
            yield [*self._stand_ins.values(), *gained]
        finally:
            for parameters, name, parameter in slots:
                parameters[name] = parameter

    @torch.no_grad()
    def send_tied_weights(self) -> None:
        for parameter, copy in self._ties:
            if copy.dtype != parameter.dtype:
                copy.data = copy.data.to(parameter.dtype)
            copy.requires_grad_(parameter.requires_grad).copy_(_moved_like(parameter, copy))

    def own_buffers(self) -> list[torch.Tensor | None]:
        """Their values now, to tell later which have changed."""
        return [
            buffer.clone() if place == self.place else None for buffer, place in self._buffers()
        ]

    @torch.no_grad()
    def share_results(self, buffers_before: Sequence[torch.Tensor | None]) -> None:
        """Shows every rank which parameters have a gradient, and the buffers that have changed."""
        buffers = self._buffers()
        flags = [one.grad is not None and not _C.is_shape_only(one) for one in self._all]
        flags += [
            before is not None and not torch.equal(buffer, before)
            for (buffer, _), before in zip(buffers, buffers_before, strict=True)
        ]
        joined = self._job.unite(flags, "the pipeline's gradients")
        for parameter, has_gradient in zip(self._all, joined, strict=False):
            if _C.is_shape_only(parameter):
                parameter.grad = self._unheld_gradient(parameter) if has_gradient else None
        for parameter, copy in self._ties:
            if copy.grad is not None:
                gradient, copy.grad = _moved_like(copy.grad, parameter), None
                parameter.grad = (
                    gradient if parameter.grad is None else parameter.grad.add_(gradient)
                )
        for (buffer, place), has_changed in zip(buffers, joined[len(self._all) :], strict=True):
            if has_changed:
                buffer.copy_(self.from_place(buffer, place))

    def from_place(self, tensor: torch.Tensor, place: int) -> torch.Tensor:
        """The plain tensor of the first rank at a place in the pipeline, on every rank."""
        source = self._job.grid.ranks.index(self._meshes[place].grid.ranks[0])
        return _C.local_of(_C.distribute(tensor, self._job, [_C.Replicate()], source), False, None)

    def _unheld_gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        # It has no data, so one serves every step.
        known = self._unheld_gradients.get(id(parameter))
        if known is None or known.dtype != parameter.dtype:
            known = self._unheld_gradients[id(parameter)] = torch.empty_like(parameter)
        return known
