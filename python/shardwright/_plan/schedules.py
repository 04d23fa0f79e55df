"""Pipeline schedules as data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from shardwright import _C
from shardwright._plan.timeline import Timeline


@dataclass(frozen=True)
class StageCost:
    """Says what one micro-batch costs a pipeline's stage, in any units of time and of memory.

    Args:
        forward: The time of the forward pass.
        input_gradient: The time to compute the gradient of the stage's input.
        weight_gradient: The time to compute the gradients of its weights.
        transfer: The time to send to the next stage, or back.
        activations: The memory that the forward pass keeps.
        weight_activations: The memory that stays from the input's gradient until the weights'.

    Example: docs/guides/pipelines.md#write-or-search-your-own-schedule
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
    """Lists what each rank of a pipeline computes, in order.

    A schedule that is incomplete, or could deadlock, is refused.

    Args:
        rows: A row of actions for each rank, such as "0F0 0F1 0B0 0B1". An action is a stage, a
            letter and a micro-batch. F is the forward pass and B the backward pass, which may be
            split into I for the input's gradient and W for the weights'.

    Example: docs/guides/pipelines.md#write-or-search-your-own-schedule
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
        """Makes one of the schedules that have a name.

        Args:
            name: "gpipe", "1f1b", "zb-h1", "interleaved", "interleaved-zb", "zb-v", "looped-bfs" or
                "dualpipe-v".
            ranks: The number of ranks in the pipeline.
            micro_batches: The number of micro-batches in a step.
            stages: The number of stages on all ranks together. The default is the schedule's usual
                one.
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
        """Searches for the fastest schedule that has one stage on each rank.

        Args:
            costs: A `StageCost` for each stage.
            micro_batches: The number of micro-batches in a step.
            activation_limit: The most memory that any rank may keep, in the costs' unit.
            steps_overlap: Whether a step may overlap the next. The search then shortens a
                timeline's `longest_span` instead of its `makespan`.
        """
        return PipelineSchedule._of(
            _C.Schedule.search(
                _handles(costs, 0), micro_batches, [activation_limit] * len(costs), steps_overlap
            )
        )

    @property
    def rows(self) -> list[str]:
        """The actions of each rank, in the form that the constructor takes."""
        return self._handle.rows()

    def simulate(self, costs: StageCost | Sequence[StageCost] = _UNIT_COST) -> Timeline:
        """Simulates a step, and returns its `Timeline`.

        Args:
            costs: A `StageCost` for each stage, or one for all.
        """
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
