"""One rank of a job of any size, in a process that runs alone."""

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
from shardwright._plan.explanation import Explanation
from shardwright._plan.forecast import as_table, in_bytes
from shardwright._plan.plan import layouts_on, ranks_of, shard_count
from shardwright._plan.planner import Planned
from shardwright._tensor.parameters import replace_parameter, swappable_parameters


class Repeated(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    bytes: int
    times: int
    """In a step."""
    degree: str


def _ranks_in_words(ranks: Sequence[int]) -> str:
    shown = ranks if len(ranks) <= 4 else (*ranks[:2], "...", ranks[-1])
    return ", ".join(map(str, shown)) + (f" ({len(ranks)})" if len(ranks) > 4 else "")


@dataclass(frozen=True, repr=False)
class DryRun:
    """What one rank would hold at its peak, by purpose, and the collectives of its step."""

    rank: int
    memory: Mapping[str, int]
    collectives: Sequence[Repeated]

    @property
    def peak_memory_bytes(self) -> int:
        return sum(self.memory.values())

    def __str__(self) -> str:
        held = ", ".join(f"{name} {in_bytes(size)}" for name, size in self.memory.items() if size)
        rows = [["Degree", "Collective", "Times", "Size", "Ranks"]]
        rows += [
            [
                one.degree,
                one.kind,
                f"{one.times:,}",
                in_bytes(one.bytes),
                _ranks_in_words(one.ranks),
            ]
            for one in self.collectives
        ]
        lines = [f"Rank {self.rank} holds at most {in_bytes(self.peak_memory_bytes)}: {held}."]
        return "\n".join(lines + (as_table(rows, right=(2, 3)) if self.collectives else []))

    __repr__ = __str__


def rehearse(explanation: Explanation, answer: _C.Answer, rank: int) -> DryRun:
    place = int((ranks_of(explanation._plan) == rank).nonzero()[0, 0])
    memory = {name: round(size) for name, size in explanation._forecasts[0].memory[place].items()}
    return DryRun(rank, memory, [Repeated(*one) for one in answer.collectives(rank)])


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "this is a dry run, with no other ranks to talk to. Read it with shardwright.dry_run_of, "
        "or leave device_num unset to run the model."
    )


@dataclass(frozen=True)
class DryState:
    """What the model of a dry run carries. It is also its forward pre-hook."""

    planned: Planned
    dry_run: DryRun

    def __call__(self, *_: Any) -> NoReturn:
        _refuse()

    def step(self) -> torch.Tensor:
        for one in self.dry_run.collectives:
            for _ in range(one.times):
                note_collective(Collective(*one[:3]))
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
