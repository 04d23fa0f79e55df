"""The public names."""

import torch  # noqa: F401  # its libraries must be loaded before the extension

from shardwright._C import Partial, Placement, RaggedShard, Replicate, Shard
from shardwright._checkpoint.export import save_pretrained
from shardwright._checkpoint.load import load
from shardwright._checkpoint.save import save
from shardwright._checkpoint.team import CheckpointError
from shardwright._compile.dynamo import keep_tensors_from_tracing as _keep_tensors_from_tracing
from shardwright._data.attention import attend_by_document
from shardwright._data.balance import balance
from shardwright._data.loader import BalancedLoader
from shardwright._interop import from_pytorch, to_pytorch
from shardwright._layout import AxisPart, Factor, Layout
from shardwright._local_map import local_map
from shardwright._loss import get_loss_parallel_count, is_loss_parallel_active, loss_parallel
from shardwright._mesh import DeviceMesh, init_device_mesh
from shardwright._modules import distribute_module, parallelize_module
from shardwright._muon import Muon
from shardwright._parallel.annotations import shard
from shardwright._parallel.experts import expert_loads
from shardwright._pipeline.stage import PipelineStage
from shardwright._pipeline.stage_schedules import (
    Schedule1F1B,
    ScheduleCustom,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleZBVZeroBubble,
)
from shardwright._pipeline.step import timelines_of
from shardwright._planner.queries import dry_run_of, explain, plan_of
from shardwright._plans.plan import Plan
from shardwright._plans.schedules import PipelineSchedule, StageCost
from shardwright._plans.timeline import Timeline
from shardwright._random import manual_seed
from shardwright._record import record_collectives
from shardwright._rules import register_rule
from shardwright._settings import (
    get_auto_parallel_context,
    is_auto_parallel_context_set,
    reset_auto_parallel_context,
    set_auto_parallel_context,
)
from shardwright._sharding.fully_shard import fully_shard
from shardwright._sharding.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from shardwright._styles import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)
from shardwright._tensor import DTensor, describe_redistribution, distribute_tensor, layout_of
from shardwright._tensor_methods import install_tensor_methods as _install_tensor_methods
from shardwright._training.model import parallelize
from shardwright._training.pretrained import from_pretrained
from shardwright._training.step import forward_backward

_install_tensor_methods()
_keep_tensors_from_tracing()

__all__ = [
    "AxisPart",
    "BalancedLoader",
    "CPUOffloadPolicy",
    "CheckpointError",
    "ColwiseParallel",
    "DTensor",
    "DeviceMesh",
    "Factor",
    "Layout",
    "MixedPrecisionPolicy",
    "Muon",
    "OffloadPolicy",
    "ParallelStyle",
    "Partial",
    "PipelineSchedule",
    "PipelineStage",
    "Placement",
    "Plan",
    "PrepareModuleInput",
    "PrepareModuleOutput",
    "RaggedShard",
    "Replicate",
    "RowwiseParallel",
    "Schedule1F1B",
    "ScheduleCustom",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleZBVZeroBubble",
    "SequenceParallel",
    "Shard",
    "StageCost",
    "Timeline",
    "attend_by_document",
    "balance",
    "describe_redistribution",
    "distribute_module",
    "distribute_tensor",
    "dry_run_of",
    "expert_loads",
    "explain",
    "forward_backward",
    "from_pretrained",
    "from_pytorch",
    "fully_shard",
    "get_auto_parallel_context",
    "get_loss_parallel_count",
    "init_device_mesh",
    "is_auto_parallel_context_set",
    "is_loss_parallel_active",
    "layout_of",
    "load",
    "local_map",
    "loss_parallel",
    "manual_seed",
    "parallelize",
    "parallelize_module",
    "plan_of",
    "record_collectives",
    "register_rule",
    "reset_auto_parallel_context",
    "save",
    "save_pretrained",
    "set_auto_parallel_context",
    "shard",
    "timelines_of",
    "to_pytorch",
]
