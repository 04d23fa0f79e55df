"""The keyword arguments of parallelize."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardwright import _C
from shardwright._compat.dynamo import Backend
from shardwright._model.tracked_loss import LossFunction
from shardwright._plan.plan_fields import check_micro_batch
from shardwright._plan.policies import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    ShardingPolicy,
)
from shardwright._plan.recomputation import Recompute
from shardwright._plan.schedules import PipelineSchedule

PIPELINE_OPTIONS = ("schedule", "cuts", "transport")
CP_METHODS = ("ulysses", "ring", "hybrid")


@dataclass(frozen=True)
class Options:
    device_type: str | None = None
    mixes_samples: bool | None = None
    zero_stage: int | None = None
    mp_policy: MixedPrecisionPolicy | None = None
    offload_policy: OffloadPolicy | None = None
    recompute: Recompute = None
    offload_activations: bool = False
    loss_chunk: int | None = None
    schedule: str | PipelineSchedule | None = None
    cuts: Sequence[str] | None = None
    micro_batch: int | None = None
    memory_limit: float | None = None
    transport: str | None = None
    sequence_parallel: bool | None = None
    cluster: str | os.PathLike[str] | None = None
    cp_method: str | None = None
    loss_fn: LossFunction | None = None
    float8: bool = False
    compile: bool | Backend = False
    # A hosted trainer gives these three. The first is the size of the frozen models that it holds.
    frozen_bytes: int = field(default=0, kw_only=True)
    # Their forward passes in a step, in those of the trained model.
    frozen_pass_count: float = field(default=0, kw_only=True)
    # If it generates between steps, what each rank needs for that, besides the weights.
    generation_bytes: int = field(default=0, kw_only=True)
    # Whether it computes the loss from a plain call's outputs, for which micro-batches cost a pass.
    needs_whole_batch: bool = field(default=False, kw_only=True)

    # Whether gathered weights are always freed after their module, so that none is held twice.
    frees_gathered_weights: bool = field(default=False, kw_only=True)
    # How many of the search's plans have run out of memory in earlier attempts of this job.
    failed_plan_count: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        if self.loss_fn is not None and not callable(self.loss_fn):
            raise TypeError(
                f"loss_fn is a function of the output and the batch, not {self.loss_fn!r}"
            )
        cuts, limit, schedule = self.cuts, self.memory_limit, self.schedule
        if cuts is not None and (
            not isinstance(cuts, list | tuple) or not all(isinstance(cut, str) for cut in cuts)
        ):
            raise TypeError(f"cuts is a list of module names, not {cuts!r}")
        if limit is not None and (
            isinstance(limit, bool) or not (isinstance(limit, int | float) and limit > 0)
        ):
            raise ValueError(f"memory_limit is a positive number of bytes, not {limit!r}")
        check_micro_batch(self.micro_batch)
        if self.loss_chunk is not None and (
            type(self.loss_chunk) is not int or self.loss_chunk < 1
        ):
            raise ValueError(f"loss_chunk is a positive number of tokens, not {self.loss_chunk!r}")
        if not isinstance(self.sequence_parallel, bool | None):
            raise TypeError(
                f"sequence_parallel is True, False or None, not {self.sequence_parallel!r}"
            )
        if not (isinstance(self.compile, bool | str) or callable(self.compile)):
            raise TypeError(
                f"compile is True, False or a backend of torch.compile, not {self.compile!r}"
            )
        if not isinstance(self.float8, bool):
            raise TypeError(f"float8 is True or False, not {self.float8!r}")
        if self.cp_method is not None and self.cp_method not in CP_METHODS:
            raise ValueError(f"cp_method is one of {list(CP_METHODS)}, not {self.cp_method!r}")
        names = ["auto", "search", *_C.schedule_names()]
        if isinstance(schedule, PipelineSchedule):
            if schedule._handle.without_backward().rows() == schedule.rows:
                raise ValueError("the schedule has no backward passes")
        elif schedule is not None and schedule not in names:
            raise ValueError(f"schedule is one of {names}, or a PipelineSchedule, not {schedule!r}")

    @property
    def is_always_sharded(self) -> bool:
        """Whether parameters go through flat buffers even without an fsdp degree."""
        return bool(self.mp_policy or self.offload_policy)

    @property
    def offloads_parameters(self) -> bool:
        return isinstance(self.offload_policy, CPUOffloadPolicy)

    def offloading(self, kinds: Collection[str]) -> "Options":
        """Returns these options with the offloads that a plan has chosen."""
        chooses = "parameters" in kinds and not self.offloads_parameters
        return replace(
            self,
            offload_activations=self.offload_activations or "activations" in kinds,
            offload_policy=CPUOffloadPolicy() if chooses else self.offload_policy,
        )

    def is_sharded(self, degrees: Mapping[str, int]) -> bool:
        """Returns whether parameters go through flat buffers under these degrees."""
        return degrees["fsdp"] > 1 or self.is_always_sharded

    def sharding_policy(
        self, settings: _C.Settings, zero_stage: int = 3, rank_count: int = 1
    ) -> ShardingPolicy:
        return ShardingPolicy(
            self.mp_policy or MixedPrecisionPolicy(),
            self.offload_policy or OffloadPolicy(),
            zero_stage if self.zero_stage is None else self.zero_stage,
            settings["gradient_fp32_sync"],
            rank_count if settings["gradients_mean"] else 1,
        )
