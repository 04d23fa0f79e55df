"""What a parallelized model carries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from shardwright import _C
from shardwright._parallel.plan import Plan
from shardwright._sharding.sites import sites_below

BY_SAMPLE = (_C.Shard(0), _C.Replicate())
BUCKET_BYTES = 25 << 20


@dataclass(frozen=True)
class Replicas:
    """The copies of a model that share a batch."""

    mesh: _C.Mesh
    """All the model's ranks."""
    data_mesh: _C.Mesh
    """One rank of each replica."""
    run_apart: bool
    """Whether each runs its own program in a step, and not its part of one."""
    compute_plain: bool = False
    """Whether modules see plain tensors. Each replica then runs its own program outside a step
    too."""
    have_own_batches: bool = False
    gradient_factor: float = 1

    @property
    def count(self) -> int:
        return len(self.data_mesh.grid.ranks)

    @property
    def index(self) -> int:
        return self.data_mesh.grid.ranks.index(self.data_mesh.rank)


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

    def __call__(
        self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if ParallelState.in_step is not self:
            self.watch(model)
        if ParallelState.in_step is not None or self.replicas.compute_plain:
            return None
        # Masks and labels stay plain. Operators slice them to fit what the main input leads to.
        if self.main_input in keywords:
            return inputs, {**keywords, self.main_input: self.split(keywords[self.main_input])}
        return (*map(self.split, inputs[:1]), *inputs[1:]), keywords

    def watch(self, model: nn.Module) -> None:
        """Parameters may have been frozen or converted since the last pass."""
        if isinstance(self.reducer, _C.GradientReducer):
            self.reducer.watch([one for one in model.parameters() if not is_left_out(one)])

    def split(self, value: Any) -> Any:
        """A plain whole batch, dealt out among the replicas."""
        if self.replicas.count == 1 or not isinstance(value, torch.Tensor):
            return value
        if _C.is_distributed(value) or value.dim() == 0 or len(value) < 2:
            return value
        return _C.redistribute(value, self.replicas.mesh, BY_SAMPLE)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelState:
        assert self.settings is not None
        reducer = make_reducer(self.replicas, self.settings)
        return ParallelState(
            self.plan, self.replicas, reducer, self.settings, self.main_input, self.shared_inputs
        )

    def __reduce__(self) -> Any:
        raise TypeError("a parallelized model cannot be pickled; save its state_dict() instead")


def make_reducer(replicas: Replicas, settings: _C.Settings) -> _C.GradientReducer:
    return _C.GradientReducer(replicas.mesh, settings, BUCKET_BYTES, replicas.compute_plain)


def is_left_out(parameter: torch.Tensor) -> bool:
    """MindSpore's mark for a parameter that each rank of a hybrid_parallel job has its own of."""
    return vars(parameter).get("layerwise_parallel", False) is True


def find_state(model: nn.Module) -> ParallelState | None:
    hooks = model._forward_pre_hooks.values()
    return next((hook for hook in hooks if isinstance(hook, ParallelState)), None)


def state_of(model: nn.Module) -> ParallelState:
    if state := find_state(model):
        return state
    sites = sites_below(model)
    if not sites:
        raise ValueError("this model has not been through shardwright.parallelize or fully_shard")
    if len({site.engine for site in sites}) > 1:
        raise ValueError("forward_backward needs all of a model to be sharded over one mesh")
    data_mesh = sites[0].group.mesh
    meshes = [_C.mesh_of(one) for one in model.parameters() if _C.is_distributed(one)]
    mesh = max([data_mesh, *meshes], key=lambda one: len(one.grid.ranks))
    return ParallelState(
        None, Replicas(mesh, data_mesh, run_apart=True, compute_plain=True), sites[0].engine
    )


def plan_of(model: nn.Module) -> Plan:
    """The plan that a parallelized model runs under."""
    state = find_state(model)
    if state is None or state.plan is None:
        raise ValueError("this model has not been through shardwright.parallelize")
    return state.plan
