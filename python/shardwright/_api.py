"""The public names."""

from typing import TYPE_CHECKING

import torch  # noqa: F401  # its libraries must be loaded before the extension

from shardwright._C import CheckpointError, Partial, Placement, RaggedShard, Replicate, Shard
from shardwright._checkpoint.export import save_model_alone as _save_model_alone
from shardwright._checkpoint.export import save_pretrained
from shardwright._checkpoint.load import load
from shardwright._checkpoint.pretrained import from_pretrained
from shardwright._checkpoint.save import save
from shardwright._compat.dynamo import keep_tensors_from_tracing as _keep_tensors_from_tracing
from shardwright._data.balance import balance
from shardwright._data.loader import BalancedLoader
from shardwright._hf.document_attention import attend_by_document
from shardwright._hf.model_methods import export_through as _export_through
from shardwright._hosting.install import trainer
from shardwright._job.record import record_collectives
from shardwright._model.annotations import shard
from shardwright._model.initialize import watch_constructors as _watch_constructors
from shardwright._parallel.expert_loads import balance_experts, expert_loads
from shardwright._parallel.fsdp.fully_shard import fully_shard
from shardwright._parallel.parallelize import parallelize
from shardwright._parallel.pipeline.stage import PipelineStage
from shardwright._parallel.queries import dry_run_of, explain, plan_of
from shardwright._plan.plan import Plan
from shardwright._plan.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from shardwright._plan.schedules import PipelineSchedule, StageCost
from shardwright._plan.settings import (
    get_auto_parallel_context,
    is_auto_parallel_context_set,
    reset_auto_parallel_context,
    set_auto_parallel_context,
)
from shardwright._plan.timeline import Timeline
from shardwright._step.forward_backward import forward_backward
from shardwright._step.stage_schedules import (
    Schedule1F1B,
    ScheduleCustom,
    ScheduleDualPipeV,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleLoopedBFS,
    ScheduleZBVZeroBubble,
)
from shardwright._step.timelines import timelines_of
from shardwright._tensor.factories import empty, full, linspace, logspace, ones, rand, randn, zeros
from shardwright._tensor.interop import from_pytorch, to_pytorch
from shardwright._tensor.layout import AxisPart, Factor, Layout
from shardwright._tensor.local_map import local_map
from shardwright._tensor.loss_parallel import (
    get_loss_parallel_count,
    is_loss_parallel_active,
    loss_parallel,
)
from shardwright._tensor.mesh import DeviceMesh, init_device_mesh
from shardwright._tensor.methods import install_tensor_methods as _install_tensor_methods
from shardwright._tensor.modules import distribute_module, parallelize_module
from shardwright._tensor.random import manual_seed
from shardwright._tensor.rules import register_rule
from shardwright._tensor.styles import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)
from shardwright._tensor.tensor import (
    DTensor,
    describe_redistribution,
    distribute_tensor,
    implicit_replication,
    layout_of,
)
from shardwright._train.muon import Muon

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule, UnshardHandle, register_fsdp_forward_method

_install_tensor_methods()
_keep_tensors_from_tracing()
_watch_constructors()
_export_through(_save_model_alone)

__all__ = [
    "AxisPart",
    "BalancedLoader",
    "CPUOffloadPolicy",
    "CheckpointError",
    "ColwiseParallel",
    "DTensor",
    "DeviceMesh",
    "FSDPModule",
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
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RaggedShard",
    "Replicate",
    "RowwiseParallel",
    "Schedule1F1B",
    "ScheduleCustom",
    "ScheduleDualPipeV",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "SequenceParallel",
    "Shard",
    "StageCost",
    "Timeline",
    "UnshardHandle",
    "attend_by_document",
    "balance",
    "balance_experts",
    "describe_redistribution",
    "distribute_module",
    "distribute_tensor",
    "dry_run_of",
    "empty",
    "expert_loads",
    "explain",
    "forward_backward",
    "from_pretrained",
    "from_pytorch",
    "full",
    "fully_shard",
    "get_auto_parallel_context",
    "get_loss_parallel_count",
    "implicit_replication",
    "init_device_mesh",
    "is_auto_parallel_context_set",
    "is_loss_parallel_active",
    "layout_of",
    "linspace",
    "load",
    "local_map",
    "logspace",
    "loss_parallel",
    "manual_seed",
    "ones",
    "parallelize",
    "parallelize_module",
    "plan_of",
    "rand",
    "randn",
    "record_collectives",
    "register_fsdp_forward_method",
    "register_rule",
    "reset_auto_parallel_context",
    "save",
    "save_pretrained",
    "set_auto_parallel_context",
    "shard",
    "timelines_of",
    "to_pytorch",
    "trainer",
    "zeros",
]
