"""Pipeline schedules as data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from shardwright import _C
from shardwright._plan.timeline import Timeline


@dataclass(frozen=True)
class StageCost:
    """What one micro-batch costs a stage, in any units of time and of memory.

    `transfer` is the time to the next stage, or back. `activations` is what the forward pass keeps,
    and `weight_activations` what stays from the input gradient until the weight gradient.
    """

    forward: float = 1
    input_gradient: float = 1
    weight_gradient: float = 1
    transfer: float = 0
    activations: float = 1
    weight_activations: float = 1


_UNIT_COST = StageCost()


def _handles(costs: StageCost | Sequence[StageCost], stage_count: int) -> list[_C.StageCost]:
    listed = [costs] * stage_count if isinstance(costs, StageCost) else costs
    return [_C.StageCost(*astuple(cost)) for cost in listed]


class PipelineSchedule:
    """What each rank of a pipeline computes, in order.

    It is made from a row for each rank, such as "0F0 0F1 0B0 0B1". An action is a stage, a letter
    and a micro-batch: F is the forward pass and B the backward pass, which may be split into I for
    the input's gradient and W for the weights'. A schedule that is incomplete, or could deadlock,
    is refused.
    """

    def __init__(self, rows: Sequence[str]) -> None:
        if isinstance(rows, str) or not all(isinstance(row, str) for row in rows):
            raise TypeError(f"a schedule is a list with a string for each rank, not {rows!r}")
        self._handle = _C.Schedule(list(rows))

    @staticmethod
    def _of(handle: _C.Schedule) -> PipelineSchedule:
        schedule = PipelineSchedule.__new__(PipelineSchedule)
        schedule._handle = handle
        return schedule

    @staticmethod
    def named(
        name: str, ranks: int, micro_batches: int, stages: int | None = None
    ) -> PipelineSchedule:
        """Makes a schedule that has a name.

        Those are "gpipe", "1f1b", "zb-h1", "interleaved", "interleaved-zb", "zb-v", "looped-bfs"
        and "dualpipe-v".
        """
        stages = ranks * _C.usual_stages_per_rank(name) if stages is None else stages
        return PipelineSchedule._of(_C.Schedule.named(name, ranks, stages, micro_batches))

    @staticmethod
    def search(
        costs: Sequence[StageCost],
        micro_batches: int,
        activation_limit: float,
        *,
        steps_overlap: bool = False,
    ) -> PipelineSchedule:
        """Searches for the fastest with a stage on each rank and no more activations on any.

        With `steps_overlap` it shortens `longest_span` instead of `makespan`.
        """
        return PipelineSchedule._of(
            _C.Schedule.search(
                _handles(costs, 0), micro_batches, [activation_limit] * len(costs), steps_overlap
            )
        )

    @property
    def rows(self) -> list[str]:
        return self._handle.rows()

    def simulate(self, costs: StageCost | Sequence[StageCost] = _UNIT_COST) -> Timeline:
        """Simulates a step. `costs` has an entry for each stage, or is one for all."""
        return Timeline(self._handle.simulate(_handles(costs, len(self._handle.rank_of_stage))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PipelineSchedule) and self.rows == other.rows

    def __hash__(self) -> int:
        return hash(tuple(self.rows))

    def __reduce__(self) -> tuple[type[PipelineSchedule], tuple[list[str]]]:
        return PipelineSchedule, (self.rows,)

    def __repr__(self) -> str:
        return f"PipelineSchedule({self.rows})"


def transport_named(name: str) -> _C.PipelineTransport:
    transports = _C.PipelineTransport.__members__
    if name not in transports:
        raise ValueError(f"transport is one of {list(transports)}, not {name!r}")
    return transports[name]
