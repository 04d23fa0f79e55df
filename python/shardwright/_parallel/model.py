"""parallelize: plan a model, split its parameters and wire up the reduction of its gradients."""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from shardwright import _C
from shardwright._job import current_job
from shardwright._mesh import DeviceMesh, init_device_mesh
from shardwright._parallel.batch import Batch, count_rows, shared_inputs
from shardwright._parallel.capture import capture_graph
from shardwright._parallel.plan import AXES, Plan, check_plan_fits, plan_from_graph
from shardwright._parameters import distribute_parameter, swappable_parameters

Model = TypeVar("Model", bound=nn.Module)

BUCKET_BYTES = 25 << 20
BY_SAMPLE = (_C.Shard(0), _C.Replicate())


class ParallelState:
    """What a parallelized model carries. It is also the model's forward pre-hook."""

    # Inside a step, any model that is called, such as a teacher, is given a replica's own samples.
    in_step: ClassVar[ParallelState | None] = None

    def __init__(
        self, plan: Plan, mesh: DeviceMesh, main_input: str | None, shared_inputs: set[str]
    ) -> None:
        self.plan = plan
        self.mesh = mesh
        self.main_input = main_input
        self.reducer = _C.GradientReducer(mesh._handle, AXES.index("dp"), BUCKET_BYTES)
        self.shared_inputs = shared_inputs

    def __call__(
        self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if ParallelState.in_step is not self:
            self.reducer.watch(list(model.parameters()))
        if ParallelState.in_step is not None:
            return None
        # Masks and labels stay plain. Operators slice them to fit what the main input leads to.
        if self.main_input in keywords:
            return inputs, {**keywords, self.main_input: self.split(keywords[self.main_input])}
        return (*map(self.split, inputs[:1]), *inputs[1:]), keywords

    def split(self, value: Any) -> Any:
        """A plain whole batch, dealt out among the replicas."""
        if self.plan.degrees["dp"] == 1 or not isinstance(value, torch.Tensor):
            return value
        if _C.is_distributed(value) or value.dim() == 0 or len(value) < 2:
            return value
        return _C.redistribute(value, self.mesh._handle, BY_SAMPLE)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelState:
        return ParallelState(self.plan, self.mesh, self.main_input, self.shared_inputs)

    def __reduce__(self) -> Any:
        raise TypeError("a parallelized model cannot be pickled; save its state_dict() instead")


def _find_state(model: nn.Module) -> ParallelState | None:
    hooks = model._forward_pre_hooks.values()
    return next((hook for hook in hooks if isinstance(hook, ParallelState)), None)


def state_of(model: nn.Module) -> ParallelState:
    state = _find_state(model)
    if state is None:
        raise ValueError("this model has not been through shardwright.parallelize")
    return state


def plan_of(model: nn.Module) -> Plan:
    """The plan that a parallelized model runs under."""
    return state_of(model).plan


def _device_type_of(model: nn.Module) -> str:
    kinds = {parameter.device.type for parameter in model.parameters()} - {"meta"}
    if len(kinds) > 1:
        raise ValueError(f"the model's parameters are on {sorted(kinds)}; pass device_type=")
    return kinds.pop() if kinds else "cpu"


def _main_input(model: nn.Module, batch: Batch) -> str | None:
    rows = count_rows(batch)
    for name in [getattr(model, "main_input_name", ""), *batch]:
        value = batch.get(name)
        if name != "labels" and isinstance(value, torch.Tensor) and value.shape[:1] == (rows,):
            return name
    return None


def _check_ranks_agree(plan: Plan, mesh: DeviceMesh) -> None:
    digests = mesh._handle.all_gather(torch.tensor(zlib.crc32(plan.to_json().encode()))).tolist()
    others = [rank for rank, digest in enumerate(digests) if digest != digests[0]]
    if others:
        raise ValueError(
            f"ranks {others} arrived at another plan than rank 0. Give every rank the same model, "
            "the same `parallel`, and an example batch of the same shape."
        )


def _share_buffers(model: nn.Module, mesh: DeviceMesh) -> None:
    for buffer in model.buffers():
        if not buffer.is_meta:
            buffer.data = mesh._handle.broadcast(buffer.detach())


def parallelize(
    model: Model,
    example_batch: Batch,
    parallel: str | Plan = "auto",
    *,
    device_type: str | None = None,
    mixes_samples: bool | None = None,
) -> Model:
    """Splits a model over the job's ranks, in place, and returns it.

    `parallel` is a Plan, or degrees such as "dp=2,tp=2"; "auto" gives dp the ranks that are left.
    The split is worked out from one forward pass on `example_batch`, which needs no weights. Every
    rank takes its shards of rank 0's weights, onto `device_type` (by default, where the model is).
    `mixes_samples` overrides what that pass shows about samples affecting each other.
    """
    if not isinstance(parallel, str | Plan):
        raise TypeError(f"parallel is a string such as 'dp=2,tp=2', or a Plan, not {parallel!r}")
    if _find_state(model) or any(map(_C.is_distributed, model.parameters())):
        raise ValueError("this model is already distributed")
    main_input = _main_input(model, example_batch)
    device_type = device_type or _device_type_of(model)
    rank_count = current_job(device_type).rank_count
    if isinstance(parallel, Plan):
        check_plan_fits(parallel, model, rank_count)
    dp, tp = _C.parse_degrees(getattr(parallel, "parallel", str(parallel)), rank_count)
    mesh = init_device_mesh(device_type, (dp, tp), mesh_dim_names=AXES)
    if isinstance(parallel, Plan):
        plan = parallel
    else:
        plan = plan_from_graph(model, capture_graph(model, example_batch, mesh), dp, tp)
    if mixes_samples is not None:
        plan = replace(plan, mixes_samples="the model" if mixes_samples else None)
    _check_ranks_agree(plan, mesh)

    with swappable_parameters(model):
        for name, parameter in model.named_parameters():
            distribute_parameter(name, parameter, mesh, plan.layouts[name], 0)
    _share_buffers(model, mesh)
    state = ParallelState(plan, mesh, main_input, shared_inputs(example_batch))
    state.reducer.watch(list(model.parameters()))
    model.register_forward_pre_hook(state, with_kwargs=True)
    return model
