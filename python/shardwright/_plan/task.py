"""What the planner is asked, and what that leaves open about a step's micro-batches."""

from dataclasses import dataclass, replace

from shardwright import _C
from shardwright._model.info import ModelInfo
from shardwright._model.loss_facts import LossFacts, LossKind
from shardwright._plan.clusters import Cluster
from shardwright._plan.loss_cases import why_share_stays_whole
from shardwright._plan.options import Options
from shardwright._plan.plan import Plan
from shardwright._plan.schedules import PipelineSchedule


@dataclass(frozen=True)
class Task:
    """Everything that the planner is given, but for the model and its example."""

    parallel: str
    stored: Plan | None
    options: Options
    settings: _C.Settings
    cluster: Cluster
    rank_count: int
    device_type: str
    # If the example stands for a batch of another size, that size.
    rows: int | None = None
    # The example then only shows the model's inputs, and says nothing about later batches.
    is_example_guessed: bool = False
    # Otherwise degrees that are all given mean the usual plan, with nothing searched.
    always_searches: bool = False
    # No step runs on this capture, so it may be less thorough.
    only_estimates: bool = False

    @property
    def schedule(self) -> str | PipelineSchedule:
        stages = self.stored and self.stored.stages
        return self.options.schedule or (stages.schedule if stages else "auto")

    @property
    def is_semi_automatic(self) -> bool:
        return bool(self.settings["parallel_mode"] == "semi_auto_parallel")

    @property
    def accumulates(self) -> bool:
        """Whether the user has asked for micro-batches. A stored plan has chosen its own."""
        return bool(self.options.micro_batch) or isinstance(self.schedule, PipelineSchedule)

    def mixing(self, info: ModelInfo) -> str | None:
        """Returns what mixes samples. A stored plan may have been made for a call that did not."""
        if self.options.mixes_samples is not None:
            return "the model" if self.options.mixes_samples else None
        return (self.stored and self.stored.mixes_samples) or info.mixes_samples

    def loss(self, info: ModelInfo) -> LossFacts:
        outside = LossFacts(LossKind.WHOLE, "the trainer computes it outside the model")
        return outside if self.options.needs_whole_batch else info.loss

    def why_share_stays_whole(self, info: ModelInfo) -> str | None:
        return why_share_stays_whole(self.mixing(info), info.updates_buffers, self.loss(info))

    def given_micro_batch(self, info: ModelInfo) -> int | None:
        """Returns the user's size, or else a stored plan's if that does not change the result."""
        if self.options.micro_batch or not self.stored:
            return self.options.micro_batch
        changes_result = self.why_share_stays_whole(info) and not self.accumulates
        return None if changes_result else self.stored.micro_batch


def with_facts(plan: Plan, info: ModelInfo, task: Task) -> Plan:
    """Returns the plan with what the capture and the options say about a step's samples."""
    mixing, options = task.mixing(info), task.options
    # A sharded weight keeps a write only if all replicas make it together.
    if (
        info.written_parameter
        and options.mixes_samples is None
        and options.is_sharded(plan.degrees)
    ):
        mixing = mixing or f"the write to {info.written_parameter}"
    return replace(
        plan,
        mixes_samples=mixing,
        micro_batch=task.given_micro_batch(info),
        loss=task.loss(info),
        updates_buffers=info.updates_buffers,
        accumulates=task.accumulates,
    )
