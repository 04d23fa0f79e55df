"""A distributed model that `loss_fn` calls, such as a teacher or a reference.

It runs on the micro-batch's own rows if the ranks that share those are all that it needs.
Otherwise the step finds a moment at which all ranks can call it together, on the whole batch.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright import _C
from shardwright._model.batch import find_samples, map_samples
from shardwright._model.distributed_modules import distributed_modules, intercepting
from shardwright._model.entries import find_entries, map_nested_tensors
from shardwright._model.loss_tracking import NotFollowedError
from shardwright._model.row_facts import BodyCall
from shardwright._model.tracked_loss import TrackedLoss
from shardwright._parallel.state import ParallelState, find_state, state_of
from shardwright._step.call_facts import facts_of_call
from shardwright._step.methods import AnotherMethodError, Method
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole

_Keywords = dict[str, Any]


def _is_local(state: ParallelState) -> bool:
    """Returns whether each rank has all of the model."""
    is_sharded = isinstance(state.gradient_sync, _C.ShardingEngine)
    degrees = state.plan.degrees if state.plan else {}
    return not is_sharded and all(degrees[name] == 1 for name in degrees if name != "dp")


def _shares_groups(other: ParallelState, step: ParallelState) -> bool:
    """Returns whether the model needs only ranks that run the step's micro-batch with this one."""
    mesh, is_sharded = other.replicas.mesh, isinstance(other.gradient_sync, _C.ShardingEngine)
    needed = other.replicas.lockstep_ranks
    if other.plan and not other.replicas.compute_plain:
        needed = _C.ranks_in_step(mesh, dict(other.plan.degrees), True)
    return (
        other.pipeline is None
        and mesh.same_as(step.replicas.mesh)
        and set(needed) <= set(step.replicas.lockstep_ranks)
        and (not is_sharded or other.gradient_sync is step.gradient_sync)
    )


def _call_with_all_ranks(_: nn.Module, call: Any, arguments: Any, keywords: _Keywords) -> Any:
    """Calls a model as between steps. Its results are plain, and so can meet any other tensor."""
    arguments, keywords = map_nested_tensors((arguments, keywords), whole)
    with _C.OutsideStep():
        return map_nested_tensors(call(*arguments, **keywords), whole)


class _WholeWeights(TorchFunctionMode):
    """Gathers the model's weights where a loss reads them, since they lie on several meshes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights, self.is_paused = set(map(id, model.parameters())), False

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        return whole(tensor) if id(tensor) in self._weights else tensor

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        # A write to a gathered copy would be lost.
        name = getattr(function, "__name__", "")
        reads_attribute = name in ("__get__", "__set__", "__hash__", "size", "dim", "numel")
        writes = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")
        if not (self.is_paused or reads_attribute or writes):
            arguments = map_nested_tensors(arguments, self._gathered)
        return function(*arguments, **(keywords or {}))


@contextmanager
def calling_with_all_ranks(model: nn.Module) -> Iterator[None]:
    """Takes the calls that a loss makes between the passes of a step of `model`."""

    def call(module: nn.Module, *rest: Any) -> Any:
        if find_state(module) is None and any(module is own for own in model.modules()):
            raise AnotherMethodError(Method.WHOLE, "it calls a sharded module of the model")
        weights.is_paused = True
        try:
            return _call_with_all_ranks(module, *rest)
        finally:
            weights.is_paused = False

    with intercepting(distributed_modules(), call), _WholeWeights(model) as weights:
        yield


class OtherModels:
    """Takes the calls that the loss of one micro-batch makes of distributed modules."""

    def __init__(
        self, model: nn.Module, state: ParallelState, is_whole: bool, loss: TrackedLoss | None
    ) -> None:
        """`is_whole` says that the micro-batch is the whole batch."""
        self._model, self._state, self._is_whole, self._loss = model, state, is_whole, loss

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        with intercepting(distributed_modules(), self._call):
            yield

    def _call(
        self, module: nn.Module, call: Callable[..., Any], arguments: Any, keywords: _Keywords
    ) -> Any:
        step = self._state
        is_own = any(module is own for own in self._model.modules())
        if is_own and (find_state(module) is None or step.pipeline is None) and not self._loss:
            return call(*arguments, **keywords)
        if is_own and find_state(module) is None:
            raise NotFollowedError("it calls a sharded module of the model", True)
        other, for_all = state_of(module), Method.ON_ALL_RANKS if step.pipeline else Method.OPAQUE
        if not (_shares_groups(other, step) or _is_local(other)):
            if self._is_whole and step.pipeline is None:
                return _call_with_all_ranks(module, call, arguments, keywords)
            raise AnotherMethodError(for_all, "it calls a model with another layout")
        names = list(inspect.signature(module.forward).parameters)[: len(arguments)]
        if len(names) < len(arguments):
            raise AnotherMethodError(for_all, "it calls a model with unnamed arguments")
        with _C.Tracking(None):
            named = self._own_rows(dict(zip(names, arguments, strict=True)) | keywords)
            is_foreign = not other.replicas.mesh.same_as(step.replicas.mesh)
            named = map_nested_tensors(named, whole) if is_foreign else named
            dims = () if self._is_whole else self._row_dims(module, other, named)
            positional = list(map(named.pop, names))
            output = call(*positional, **named)
            output = map_nested_tensors(output, whole) if is_foreign else output
            return self._loss.track_outputs(output, BodyCall("", dims)) if self._loss else output

    def _own_rows(self, arguments: _Keywords) -> _Keywords:
        if (loss := self._loss) is None:
            return arguments
        if any(given is own for given in tensors_in(arguments) for own in loss.hidden):
            raise NotFollowedError("it gives another model inputs that have no rows")
        samples = find_samples(arguments, rows=sum(loss.rows.counts))
        entries = find_entries(arguments, lambda name, _: name in samples.names)
        if not samples.names or not all(torch.is_tensor(entry) for _, entry in entries):
            raise NotFollowedError("it gives another model other rows than the batch's")
        own = map_samples(arguments, samples.rows, loss.tracker.own_rows, samples.names)
        if any(map(_C.is_tracked, tensors_in(own))):
            raise NotFollowedError("it gives another model other rows than the batch's")
        return own

    def _row_dims(
        self, module: nn.Module, other: ParallelState, arguments: _Keywords
    ) -> tuple[int | None, ...]:
        with _C.OutsideStep():
            facts = facts_of_call(module, other, arguments)
        draws = other.info is not None and other.info.draws_random_numbers and module.training
        needs_all = facts is None or facts.mixes_samples or facts.media_inputs or draws
        if facts is None or needs_all or not facts.body or facts.body[0].path:
            raise AnotherMethodError(Method.OPAQUE, "it calls a model that needs all rows at once")
        return facts.body[0].row_dims
