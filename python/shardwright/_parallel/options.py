"""The keyword arguments of parallelize."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwright._parallel.activations import Recompute
from shardwright._pipeline.schedules import PipelineSchedule
from shardwright._sharding.policies import MixedPrecisionPolicy, OffloadPolicy

PIPELINE_OPTIONS = ("schedule", "cuts", "micro_batch", "memory_limit", "transport")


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
