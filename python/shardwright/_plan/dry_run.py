"""Shows what one rank of a job of any size would hold and send, in a process that runs alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._job.record import Collective, note_collective
from shardwright._model.boundaries import AXES
from shardwright._model.parameters import can_be_cut
from shardwright._plan.forecast import as_table, in_bytes
from shardwright._plan.plan import layouts_on, ranks_of, shard_count
from shardwright._plan.planner import Planned
from shardwright._tensor.parameters import replace_parameter, swappable_parameters


class PricedCollective(NamedTuple):
    """A record of `record_collectives`, how often a step has it, and the degree that needs it."""

    kind: str
    ranks: tuple[int, ...]
    bytes: int
    times: int
    degree: str


def _ranks_in_words(ranks: Sequence[int]) -> str:
    shown = ranks if len(ranks) <= 4 else (*ranks[:2], "...", ranks[-1])
    return ", ".join(map(str, shown)) + (f" ({len(ranks)})" if len(ranks) > 4 else "")


@dataclass(frozen=True, repr=False)
class DryRun:
    """What one rank would hold at its peak, by purpose, and the collectives of its step."""

    rank: int
    memory: Mapping[str, int]
    collectives: Sequence[PricedCollective]

    @property
    def peak_memory_bytes(self) -> int:
        return sum(self.memory.values())

    def __str__(self) -> str:
        held = ", ".join(f"{name} {in_bytes(size)}" for name, size in self.memory.items() if size)
        rows = [["Degree", "Collective", "Times", "Size", "Ranks"]]
        rows += [
            [degree, kind, f"{times:,}", in_bytes(size), _ranks_in_words(ranks)]
            for kind, ranks, size, times, degree in self.collectives
        ]
        lines = [f"Rank {self.rank} holds at most {in_bytes(self.peak_memory_bytes)}: {held}."]
        return "\n".join(lines + (as_table(rows, right=(2, 3)) if self.collectives else []))

    __repr__ = __str__


def price_rank(planned: Planned, answer: _C.Answer, rank: int) -> DryRun:
    """Lowers the plan to the program that a rank would run, and prices that program."""
    plan, explanation = planned.plan, planned.explanation
    assert explanation is not None
    place = int((ranks_of(plan) == rank).nonzero()[0, 0])
    memory = {name: round(size) for name, size in explanation._forecasts[0].memory[place].items()}
    values = {name: value for value, name in enumerate(plan.shapes)}
    sites = [(path, [values[name] for name in names]) for path, names in plan.gathered_by.items()]
    held = planned.split.parameters if planned.split else [set(values)]
    by_stage = [{values[name] for name in names} for names in held]
    collectives = answer.collectives(rank, sites, by_stage, _C.Settings())
    return DryRun(rank, memory, [PricedCollective(*fields) for fields in collectives])


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "this is a dry run, with no other ranks to talk to. Read it with shardwright.dry_run_of, "
        "or leave device_num unset to run the model."
    )


@dataclass(frozen=True)
class DryState:
    """Holds a model's dry run. As its forward pre-hook, it refuses every call."""

    planned: Planned
    dry_run: DryRun

    def __call__(self, *_: Any) -> NoReturn:
        _refuse()

    def step(self) -> torch.Tensor:
        for kind, ranks, size, times, _ in self.dry_run.collectives:
            for _ in range(times):
                note_collective(Collective(kind, ranks, size))
        return torch.tensor(torch.nan)


def find_dry_state(model: nn.Module) -> DryState | None:
    return next(
        (hook for hook in model._forward_pre_hooks.values() if isinstance(hook, DryState)), None
    )


def become_rank(model: nn.Module, state: DryState, device: torch.device) -> None:
    """Leaves each parameter the shard that the rank would hold. On meta, it takes no memory."""
    plan, split, rank = state.planned.plan, state.planned.split, state.dry_run.rank
    communicator = _C.Communicator(
        rank, plan.rank_count, plan.rank_count, timedelta(seconds=1), None, False, _refuse
    )
    meshes = [
        _C.Mesh.get(communicator, _C.Grid(own.shape, own.flatten().tolist(), AXES), device)
        for own in ranks_of(plan)
    ]
    layouts, shards = layouts_on(plan, meshes[0].grid), shard_count(plan) if plan.gathered_by else 1
    with swappable_parameters(model):
        for name, parameter in model.named_parameters():
            stage = (
                next(index for index, own in enumerate(split.parameters) if name in own)
                if split
                else 0
            )
            mesh, shaped = meshes[split.rank_of_stage[stage] if split else 0], layouts[name]
            if can_be_cut(parameter):
                (shaped,) = _C.flatten_over([shaped], 0, shards, mesh.device)

            def own_shard(
                tensor: torch.Tensor, mesh: _C.Mesh = mesh, shaped: _C.ShapedLayout = shaped
            ) -> torch.Tensor:
                if tensor.is_meta:
                    return _C.unset_tensor(shaped, mesh, tensor.dtype, tensor.device)
                return _C.distribute(tensor, mesh, shaped, None)

            replace_parameter(name, parameter, own_shard)
    model.register_forward_pre_hook(state, prepend=True)
