"""What a parallelized model carries."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._model.batch import map_tensors
from shardwright._model.info import ModelInfo
from shardwright._model.parameters import is_left_out
from shardwright._parallel.fsdp.sites import sites_below
from shardwright._plan.plan import Plan
from shardwright._tensor.layout import AxisPart, Layout, to_shaped
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole

if TYPE_CHECKING:
    from shardwright._parallel.dataset import DatasetStrategy
    from shardwright._parallel.pipeline.pipeline import Pipeline
    from shardwright._plan.explanation import Explanation


@dataclass(frozen=True)
class Replicas:
    """The copies of a model that share a batch."""

    mesh: _C.Mesh
    """All the model's ranks, or under a pipeline those of this rank's stages."""
    data_mesh: _C.Mesh
    """One rank of each replica."""
    run_apart: bool
    """Whether each runs its own program in a step, and not its part of one."""
    compute_plain: bool = False
    """Whether modules see plain tensors. Each replica then runs its own program outside a step
    too."""
    have_own_batches: bool = False
    gradient_factor: float = 1
    share_experts: bool = False
    """Whether they run apart and yet send each other tokens."""
    in_step_with: Sequence[int] = ()
    """The ranks that wait for this one within a pass, if it also has others to tell of an error."""

    @property
    def count(self) -> int:
        return len(self.data_mesh.grid.ranks)

    @property
    def index(self) -> int:
        return self.data_mesh.grid.ranks.index(self.data_mesh.rank)

    def deal_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """By row."""
        rows = AxisPart(0, self.count, self.mesh.context_size) if self.count > 1 else None
        layout = Layout(rows, *[None] * (tensor.dim() - 1))
        return _C.redistribute(tensor, self.mesh, to_shaped(layout, self.mesh.grid, tensor.shape))


@dataclass
class ParallelState:
    """It is also the model's forward pre-hook."""

    # Inside a step, any model that is called, such as a teacher, is given a replica's own samples.
    in_step: ClassVar[ParallelState | None] = None

    plan: Plan | None
    replicas: Replicas
    reducer: _C.GradientReducer | _C.ShardingEngine
    settings: _C.Settings | None = None
    main_input: str | None = None
    shared_inputs: frozenset[str] = frozenset()
    pipeline: Pipeline | None = None
    explanation: Explanation | None = None
    dataset: DatasetStrategy | None = None
    info: ModelInfo | None = None
    # By layer, the tokens that this rank has sent to each expert in the last step.
    loads: dict[nn.Module, Any] = field(default_factory=dict)
    runs_filler: bool = False

    @dynamo.untraced
    def __call__(
        self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if ParallelState.in_step is not self and self.pipeline is None:
            self.watch(self.watched_in(model))
        if ParallelState.in_step is not None:
            return None
        if self.replicas.compute_plain:
            return self.on_own_device(inputs, keywords)
        if self.pipeline is None:
            inputs, keywords = self.whole_arguments(inputs, keywords)
            inputs, keywords = self.on_own_device(inputs, keywords)
        if self.replicas.mesh.context_size > 1:
            # A loader's batch lies on a mesh of its own.
            keywords = map_tensors(keywords, self._on_own_mesh)
        # Masks and labels stay plain. Operators slice them to fit what the main input leads to.
        if self.main_input in keywords:
            return inputs, {**keywords, self.main_input: self.split(keywords[self.main_input])}
        return (*map(self.split, inputs[:1]), *inputs[1:]), keywords

    def on_own_device(
        self, inputs: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The caller may not know that parallelize has moved the model to this rank's device."""
        device = self.replicas.mesh.device
        # One that does know may keep some arguments on the host on purpose.
        if device.type == "cpu" or any(
            one.device == device for one in tensors_in((inputs, keywords))
        ):
            return tuple(inputs), keywords
        moved = map_tensors({"": tuple(inputs), **keywords}, lambda tensor: tensor.to(device))
        return moved.pop(""), moved

    def _on_own_mesh(self, tensor: torch.Tensor) -> torch.Tensor:
        is_own = _C.is_distributed(tensor) and _C.mesh_of(tensor).same_as(self.replicas.mesh)
        return tensor if is_own else whole(tensor)

    def whole_arguments(
        self, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those of a call, to which each rank may have passed only its part."""
        if self.dataset is None:
            return inputs, keywords
        joined = map_tensors(self.dataset.whole_batch({"": inputs, **keywords}), whole)
        return joined.pop(""), joined

    @property
    def job_mesh(self) -> _C.Mesh:
        """All the model's ranks."""
        return self.replicas.mesh if self.pipeline is None else self.pipeline.job

    def watched_in(self, model: nn.Module) -> list[torch.Tensor]:
        """`model.parameters()`, without the names that take it most of its time."""
        found: dict[int, torch.Tensor] = {}
        waiting = [model] if isinstance(self.reducer, _C.GradientReducer) else []
        seen = set()
        while waiting:
            if id(module := waiting.pop()) not in seen:
                seen.add(id(module))
                found.update(
                    {id(one): one for one in module._parameters.values() if one is not None}
                )
                waiting += [one for one in reversed(module._modules.values()) if one is not None]
        return list(found.values())

    def watch(self, parameters: Sequence[torch.Tensor]) -> None:
        """Parameters may have been frozen or converted since the last pass."""
        if isinstance(self.reducer, _C.GradientReducer):
            self.reducer.watch([one for one in parameters if not is_left_out(one)])

    @contextlib.contextmanager
    def stepping(self, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
        """Begins the reducer's step. If it raises, `.grad` stays as it was."""
        self.watch(parameters)
        self.reducer.begin_step(self.replicas.run_apart)
        self.loads.clear()
        ParallelState.in_step = self
        try:
            yield
        except BaseException as error:
            if isinstance(self.reducer, _C.ShardingEngine):
                is_broken = isinstance(error, torch.distributed.DistError)
                # The job may have ended because of this very error.
                with contextlib.suppress(torch.distributed.DistError):
                    self.reducer.abandon_step(isinstance(error, Exception) and not is_broken)
            else:
                self.reducer.abandon_step()
            raise
        finally:
            ParallelState.in_step = None

    def check_leaves(self, loss: torch.Tensor, own: Sequence[torch.Tensor] = ()) -> None:
        known = set(map(id, own))
        for leaf in self.reducer.foreign_leaves(loss):
            if id(leaf) in known:
                continue
            if is_left_out(leaf):
                raise ValueError(
                    "forward_backward cannot weigh the gradient of a layerwise_parallel parameter; "
                    "call backward yourself"
                )
            message = (
                f"the loss trains a tensor of shape {tuple(leaf.shape)} outside the model, whose "
                "gradient micro-batches and replicas would get wrong. Make it a parameter of the "
                "model, or detach it."
            )
            if isinstance(leaf, nn.Parameter):
                raise ValueError(message)
            # Other leaves may be temporaries, whose gradients nobody reads.
            if not _C.is_distributed(leaf):
                warnings.warn(message, stacklevel=2)

    def split(self, value: Any, by_row: bool = True) -> Any:
        """The main input, with its rows dealt out among the replicas and its tokens over cp."""
        if not isinstance(value, torch.Tensor) or value.dim() == 0:
            return value
        replicas = self.replicas
        if by_row and replicas.count > 1 and len(value) > 1 and not _C.is_distributed(value):
            value = replicas.deal_out(value)
        if value.dim() > 1 and value.shape[1] >= replicas.mesh.context_size > 1:
            value = _C.split_tokens(value, replicas.mesh)
        return value

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelState:
        if self.pipeline is not None:
            self.pipeline.__reduce__()
        assert self.settings is not None
        return replace(self, reducer=make_reducer(self.replicas, self.settings), loads={})

    def __reduce__(self) -> Any:
        raise TypeError("a parallelized model cannot be pickled; save its state_dict() instead")


def make_reducer(replicas: Replicas, settings: _C.Settings) -> _C.GradientReducer:
    return _C.GradientReducer(replicas.mesh, settings, replicas.compute_plain)


def find_state(model: nn.Module) -> ParallelState | None:
    hooks = [
        *model._forward_pre_hooks.values(),
        *dynamo.uncompiled(model)._forward_pre_hooks.values(),
    ]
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
    meshes = [_C.mesh_of(one) for one in model.parameters() if _C.is_distributed(one)]
    mesh = max([data_mesh, *meshes], key=lambda one: len(one.grid.ranks))
    others = [axis for axis in mesh.root_axes if axis not in data_mesh.root_axes]
    in_step = (
        mesh.root.sub_mesh(others).grid.ranks
        if others and mesh.root.same_as(data_mesh.root)
        else ()
    )
    replicas = Replicas(mesh, data_mesh, run_apart=True, compute_plain=True, in_step_with=in_step)
    return ParallelState(None, replicas, sites[0].engine)
