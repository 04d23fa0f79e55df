"""What a parallelized model carries."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.modules import forward_pre_hooks
from shardwright._model.batch import Batch, argument_order_of, map_tensors
from shardwright._model.info import ModelInfo
from shardwright._model.loss_facts import LossFacts
from shardwright._model.parameters import is_left_out
from shardwright._model.recording import current_recording
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._model.tracked_loss import LossFunction
from shardwright._parallel.dataset import DatasetStrategy
from shardwright._parallel.fsdp.sites import sites_below
from shardwright._parallel.pipeline.pipeline import Pipeline
from shardwright._parallel.same_batch import expect_same_arguments
from shardwright._plan.explanation import Explanation
from shardwright._plan.plan import Plan
from shardwright._tensor.layout import AxisPart, Layout, to_shaped
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole


@dataclass(frozen=True)
class Replicas:
    """The copies of a model that share a batch."""

    mesh: _C.Mesh
    """All the model's ranks, or under a pipeline those of this rank's stages."""
    data_mesh: _C.Mesh
    """One rank of each replica."""
    run_apart: bool
    """Whether each runs its own program in a step, and not its part of one."""
    lockstep_ranks: Sequence[int]
    """The ranks that may be in a collective with this one within a pass, itself included."""
    compute_plain: bool = False
    """Whether modules see plain tensors. Each replica then runs its own program outside a step
    too."""
    have_own_batches: bool = False
    gradient_factor: float = 1
    share_experts: bool = False
    """Whether they run apart and yet send each other tokens."""
    repeat_batch: bool = False
    """Whether each runs all rows, because modules that see plain tensors cannot share any."""

    @property
    def share_rows(self) -> bool:
        """Returns whether a micro-batch is the same for all of them."""
        return not self.run_apart or self.repeat_batch or self.count == 1

    @property
    def splits_each_row(self) -> bool:
        return math.prod(self.mesh.grid.shape) > self.count

    @property
    def counts_labels_alone(self) -> bool:
        """Returns whether a loss on plain tensors is given a mesh of this one rank."""
        return self.mesh is self.data_mesh or self.have_own_batches

    @functools.cached_property
    def count(self) -> int:
        return len(self.data_mesh.grid.ranks)

    @property
    def index(self) -> int:
        return self.data_mesh.grid.ranks.index(self.data_mesh.rank)

    @property
    def own_ranks(self) -> tuple[int, ...]:
        """Returns the ranks of this rank's replica."""
        ranks = self.mesh.grid.ranks
        size = len(ranks) // self.count
        return tuple(ranks[self.index * size : (self.index + 1) * size])

    def deal_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """Splits a tensor's rows among the replicas."""
        rows = AxisPart(0, self.count, self.mesh.context_size) if self.count > 1 else None
        layout = Layout(rows, *[None] * (tensor.dim() - 1))
        return _C.redistribute(tensor, self.mesh, to_shaped(layout, self.mesh.grid, tensor.shape))


@dataclass
class ParallelState:
    """Holds a model's plan and its runtime. It is also the model's forward pre-hook."""

    plan: Plan | None
    replicas: Replicas
    gradient_sync: _C.GradientSync
    settings: _C.Settings | None = None
    main_input: str | None = None
    pipeline: Pipeline | None = None
    explanation: Explanation | None = None
    dataset: DatasetStrategy | None = None
    info: ModelInfo | None = None
    loss_fn: LossFunction | None = None
    # What the user has passed as `mixes_samples`.
    declared_mixing: bool | None = None
    # That of a precision policy, in which modules get their weights.
    gathered_dtype: torch.dtype | None = None
    # The model's `switches_of` when its example was captured.
    example_switches: Hashable = None
    # By the id of a layer, the tokens that this rank has sent to each expert in the last step.
    expert_loads: dict[int, torch.Tensor] = field(default_factory=dict)
    # Their sums over the training steps since balance_experts last ran, if there were any.
    unbalanced_loads: dict[int, torch.Tensor] | None = None
    # Without an example batch, this tells a batch's samples from its tables.
    argument_order: Sequence[str] = ()

    @dynamo.untraced
    def __call__(
        self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        stepping = state_in_step()
        if stepping is not self and self.pipeline is None and torch.is_grad_enabled():
            self.watch(self.parameters_of(model))
        # In a step, any model that is called, such as a teacher, is given a replica's own samples.
        if stepping is not None:
            return None
        if self.replicas.compute_plain:
            return self.on_own_device(inputs, keywords)
        if self.pipeline is None:
            inputs, keywords = self.whole_arguments(inputs, keywords)
            inputs, keywords = self.on_own_device(inputs, keywords)
        # A loader's batch lies on a mesh of its own, and so may one that the ranks have joined.
        if any(map(self._is_on_other_mesh, tensors_in((inputs, keywords)))):
            moved = map_tensors({"": inputs, **keywords}, self._on_own_mesh)
            inputs, keywords = moved.pop(""), moved
        # Masks and labels stay plain. Operators slice them to fit what the main input leads to.
        if self.main_input in keywords:
            return inputs, {**keywords, self.main_input: self.split(keywords[self.main_input])}
        return (*map(self.split, inputs[:1]), *inputs[1:]), keywords

    def on_own_device(
        self, inputs: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Moves the arguments to this rank's device, where parallelize has put the model."""
        device = self.replicas.mesh.device
        # A caller that has put some there may keep others on the host on purpose.
        if device.type == "cpu" or any(
            tensor.device == device for tensor in tensors_in((inputs, keywords))
        ):
            return tuple(inputs), keywords
        moved = map_tensors({"": tuple(inputs), **keywords}, lambda tensor: tensor.to(device))
        return moved.pop(""), moved

    def _is_on_other_mesh(self, tensor: torch.Tensor) -> bool:
        if not _C.is_distributed(tensor) or current_recording() is not None:
            return False
        mesh, own = _C.mesh_of(tensor), self.replicas.mesh
        if own.context_size > 1:
            return not mesh.same_as(own)
        return (mesh.grid.shape, mesh.grid.ranks) != (own.grid.shape, own.grid.ranks)

    def _on_own_mesh(self, tensor: torch.Tensor) -> torch.Tensor:
        return whole(tensor) if self._is_on_other_mesh(tensor) else tensor

    def whole_arguments(
        self, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Joins the arguments of a call, to which each rank may have passed only its part, and
        raises on every rank if they differ."""
        # Only one rank captures.
        if current_recording() is not None:
            return inputs, keywords
        positional = {f"argument {index}": value for index, value in enumerate(inputs)}
        given: Batch = positional | keywords
        given = self.dataset.whole_batch(given) if self.dataset else given
        expect_same_arguments(self.job_mesh, given)
        joined = map_tensors(given, whole) if self.dataset else dict(given)
        return tuple(map(joined.pop, positional)), joined

    @property
    def job_mesh(self) -> _C.Mesh:
        """Returns the mesh of all the model's ranks."""
        return self.replicas.mesh if self.pipeline is None else self.pipeline.job

    @functools.cached_property
    def executor(self) -> _C.Executor:
        if self.pipeline:
            return self.pipeline.executor
        mesh = self.replicas.mesh
        return _C.Executor(mesh, [mesh.rank], [0], _C.PipelineTransport.plain, mesh.grid.ranks)

    def sharing_rows(self, replicas: Replicas) -> Replicas:
        """Returns the replicas for a step in which samples must meet."""
        if replicas.share_rows:
            return replicas
        if replicas.compute_plain:
            return replace(replicas, repeat_batch=True)
        assert self.plan is not None
        lockstep = _C.ranks_in_step(replicas.mesh, dict(self.plan.degrees), False)
        return replace(replicas, run_apart=False, lockstep_ranks=lockstep, share_experts=False)

    @contextmanager
    def using(self, replicas: Replicas) -> Iterator[None]:
        usual, self.replicas = self.replicas, replicas
        try:
            yield
        finally:
            self.replicas = usual

    @property
    def has_selection_biases(self) -> bool:
        return self.info is not None and bool(self.info.selection_biases)

    def report_loss(self, facts: LossFacts) -> None:
        """Has the printed plan say what a step has found out about its loss."""
        if self.plan and self.plan.loss != facts:
            self.plan = replace(self.plan, loss=facts)

    @property
    def loss_group(self) -> tuple[bool, list[int]]:
        """Returns whether this rank's micro-batches count, and the ranks that sum the loss."""
        replicas, mesh = self.replicas, self.replicas.mesh
        if self.pipeline is None:
            return True, self._data_ranks if replicas.run_apart else [mesh.rank]
        replica, context = divmod(mesh.coordinate[0], mesh.context_size)
        is_counted = mesh.coordinate[1] == context == 0 and (replica == 0 or replicas.run_apart)
        return is_counted, self._job_ranks

    @functools.cached_property
    def _data_ranks(self) -> list[int]:
        return self.replicas.data_mesh.grid.ranks

    @functools.cached_property
    def _job_ranks(self) -> list[int]:
        return self.job_mesh.grid.ranks

    def parameters_of(self, model: nn.Module) -> list[torch.Tensor]:
        """Returns the parameters that `watch` needs. A sharded model's units know their own."""
        if isinstance(self.gradient_sync, _C.ShardingEngine):
            return []
        return ParameterSlots(modules_in(model)).tensors()

    def watch(self, parameters: Sequence[torch.Tensor]) -> None:
        """Shows the reducer its parameters, which may have been frozen or converted meanwhile."""
        if isinstance(self.gradient_sync, _C.GradientReducer):
            self.gradient_sync.watch([tensor for tensor in parameters if not is_left_out(tensor)])

    def split(self, value: Any, by_row: bool = True) -> Any:
        """Deals the main input's rows out among the replicas, and splits its tokens over cp."""
        if not isinstance(value, torch.Tensor) or value.dim() == 0:
            return value
        replicas = self.replicas
        if by_row and replicas.count > 1 and len(value) > 1 and not _C.is_distributed(value):
            value = replicas.deal_out(value)
        if value.dim() > 1 and value.shape[1] >= replicas.mesh.context_size > 1:
            value = _C.split_tokens(value, replicas.mesh)
        return value

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelState:
        twin = memo[id(self)] = replace(self, expert_loads={}, unbalanced_loads=None)
        if isinstance(self.gradient_sync, _C.GradientReducer):
            assert self.settings is not None
            twin.gradient_sync = make_reducer(self.replicas, self.settings)
        else:
            twin.gradient_sync = copy.deepcopy(self.gradient_sync, memo)
        twin.pipeline = copy.deepcopy(self.pipeline, memo)
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("a parallelized model cannot be pickled; save its state_dict() instead")


def make_reducer(replicas: Replicas, settings: _C.Settings) -> _C.GradientReducer:
    return _C.GradientReducer(replicas.mesh, settings, replicas.compute_plain)


def state_in_step() -> ParallelState | None:
    """Returns the state of the model whose forward_backward has called this code, if any has."""
    state: ParallelState | None = _C.step_owner()
    return state


def find_state(model: nn.Module) -> ParallelState | None:
    hooks = [*forward_pre_hooks(model), *forward_pre_hooks(dynamo.uncompiled(model))]
    return next((hook for hook in hooks if isinstance(hook, ParallelState)), None)


def state_of(model: nn.Module) -> ParallelState:
    if state := find_state(model):
        return state
    if any(map(find_state, model.modules())):
        raise ValueError(
            "only a part of this model is parallelized; parallelize all of it, or pass that part"
        )
    sites = sites_below(model)
    if not sites:
        raise ValueError("this model has not been through shardwright.parallelize or fully_shard")
    if len({site.engine for site in sites}) > 1:
        raise ValueError("forward_backward needs all of a model to be sharded over one mesh")
    data_mesh = sites[0].group.mesh
    meshes = [_C.mesh_of(shard) for shard in model.parameters() if _C.is_distributed(shard)]
    mesh = max([data_mesh, *meshes], key=lambda mesh: len(mesh.grid.ranks))
    others = [
        axis
        for axis in range(len(mesh.grid.shape))
        if set(mesh.sub_mesh([axis]).grid.ranks) & set(data_mesh.grid.ranks) == {mesh.rank}
    ]
    lockstep = mesh.sub_mesh(others).grid.ranks if others else [mesh.rank]
    replicas = Replicas(mesh, data_mesh, True, lockstep, compute_plain=True)
    return ParallelState(None, replicas, sites[0].engine, argument_order=argument_order_of(model))
