"""Runs a model's body on one micro-batch, and its tail and loss with the whole batch's shapes."""

import dis
import functools
import gc
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.autograd import version_of
from shardwright._compat.modules import has_users_forward_hooks, override
from shardwright._model.batch import Batch
from shardwright._model.calls import tensor_attributes
from shardwright._model.distributed_modules import intercepting
from shardwright._model.entries import map_entries, map_nested_tensors
from shardwright._model.loss_state import LossState
from shardwright._model.loss_tracking import NotFollowedError, tracking
from shardwright._model.row_facts import BodyCall
from shardwright._tensor.nested import tensors_in

LossFunction: TypeAlias = Callable[[Any, dict[str, Any]], torch.Tensor | tuple[torch.Tensor, Any]]

# The body of a model that could not be captured. Its outputs' first dims are taken for the rows.
LEADING_ROWS = (BodyCall("", (-1,)),)


class DeclaredDivisorError(Exception):
    """The loss function has returned what it divides by, and so expects its own micro-batch."""


class _EndOfBodyError(Exception):
    """Ends the root's `forward` after the last call of the body."""


def own_loss_of(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ValueError("the model's output has no loss: put labels in the batch, or pass loss_fn")
    return loss


def expect_one_number(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ValueError(f"the loss must be one number, not {getattr(loss, 'shape', loss)!r}")
    return loss


def row_dims_of(output: Any, known: Sequence[int | None], rows: int) -> Sequence[int | None]:
    """Returns which dim of each of the output's tensors has the rows."""
    tensors = list(tensors_in(output))
    if known is LEADING_ROWS[0].row_dims:
        return [0 if tensor.dim() and len(tensor) % rows == 0 else None for tensor in tensors]
    if len(tensors) != len(known):
        raise NotFollowedError("the model returns other tensors than it did before", True)
    return known


def _known_part(output: Any, call: BodyCall) -> list[torch.Tensor]:
    """Returns the tensors of a result that `call` describes."""
    tensors = list(tensors_in(output))
    return tensors[: len(call.row_dims)] if call.may_return_more else tensors


@dataclass
class Rows:
    """One micro-batch among those of all replicas."""

    counts: Sequence[int]
    own: int
    names: Collection[str]
    """The batch's entries that have rows."""
    wholes: Mapping[str, Any]
    """The whole values of those that are at hand. Any that is no tensor must be."""
    whole_limit: int = 0


@dataclass
class TrackedLoss:
    """Follows the loss of one micro-batch. It is made before the model runs."""

    rows: Rows
    mesh: _C.Mesh
    averages_numbers: bool = False
    """Whether the loss may read single numbers that the body has made of this micro-batch."""
    hidden: list[torch.Tensor] = field(default_factory=list)
    """Tensors of this micro-batch alone, which the loss may not read."""
    outputs: list[torch.Tensor] = field(default_factory=list)
    """Those of the body, once it has run."""

    def __post_init__(self) -> None:
        self.tracker = _C.LossTracker(self.rows.counts, self.rows.own, self.rows.whole_limit)

    def track_outputs(self, output: Any, call: BodyCall) -> Any:
        tensors = _known_part(output, call)
        row_dims = row_dims_of(tensors, call.row_dims, self.rows.counts[self.rows.own])
        tracked = {
            id(tensor): self.tracker.track(tensor, dim, None, False)
            for tensor, dim in zip(tensors, row_dims, strict=True)
            if dim is not None
        }
        return map_nested_tensors(output, lambda tensor: tracked.get(id(tensor), tensor))

    def _track_batch(self, batch: Batch, unwritten: Collection[int]) -> dict[str, Any]:
        def track(name: str, entry: Any) -> Any:
            whole = self.rows.wholes.get(name)
            if not isinstance(entry, torch.Tensor):
                return whole
            return self.tracker.track(entry, 0, whole if id(entry) in unwritten else None, True)

        tracked: dict[str, Any] = map_entries(dict(batch), self.rows.names, track)
        return tracked

    def run(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        body: Sequence[BodyCall],
        inputs: Batch,
        batch: Batch,
        loss_fn: LossFunction | None,
        state: LossState,
        needs_tape: bool = False,
        is_new: bool = False,
    ) -> _C.TrackedLoss:
        """`call` runs the model on `inputs`. `state` is that before the step.

        For a new loss it also looks through all modules for activations that they have stored.
        """
        versions = [(tensor, version_of(tensor)) for tensor in tensors_in(batch)]
        stored = tensor_attributes(model) if is_new else None
        results: list[_C.TrackedLoss] = []

        def finish(outputs: Sequence[Any], tail: Callable[[Collection[int]], Any]) -> None:
            by_body = state.changes()
            self.hidden += tensors_in([change.now for change in by_body])
            self.hidden += [] if stored is None else newly_stored(model, stored)
            parts = list(map(_known_part, outputs, body))
            self.outputs = list(tensors_in(parts))
            described = set(map(id, self.outputs))
            self.hidden += [own for own in tensors_in(outputs) if id(own) not in described]
            own_rows = self.rows.counts[self.rows.own]
            dims = [
                dim
                for part, own in zip(parts, body, strict=True)
                for dim in row_dims_of(part, own.row_dims, own_rows)
            ]
            shared = [tensor for tensor, dim in zip(self.outputs, dims, strict=True) if dim is None]
            # With images, a result without rows may be made of this micro-batch's.
            if body[0].may_return_more:
                self.hidden, shared = self.hidden + shared, []
            self.tracker.end_body(self.hidden, shared, self.averages_numbers)
            unwritten = {
                id(tensor) for tensor, version in versions if version_of(tensor) == version
            }

            def loss_of_all() -> Any:
                output = tail(unwritten)
                if loss_fn is None:
                    return own_loss_of(output)
                return loss_fn(output, self._track_batch(batch, unwritten))

            results.append(self._follow(loss_of_all, needs_tape))
            # What a hook has stored is no update by the loss. But the root has run twice.
            known = {id(own.now) for own in by_body if not body[0].path or torch.is_tensor(own.now)}
            if any(own.is_update and id(own.now) not in known for own in state.changes()):
                raise NotFollowedError("it updates a value that outlives it")

        if body[0].path == "":
            output = call(**inputs)
            finish([output], lambda _: self.track_outputs(output, body[0]))
        else:
            self._run_with_tail(model, call, body, inputs, finish)
        return results.pop()

    def _run_with_tail(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        body: Sequence[BodyCall],
        inputs: Batch,
        finish: Callable[..., None],
    ) -> None:
        """Runs the root's `forward` twice within one call: up to the end of the body, and then on
        tracked tensors with the body's calls skipped."""
        root, modules = dynamo.uncompiled(model), [model.get_submodule(own.path) for own in body]
        if has_users_forward_hooks(root):
            raise NotFollowedError("a hook reads the model's output", True)
        usual = root.forward

        def forward(**keywords: Any) -> list[torch.Tensor]:
            versions = list(map(version_of, tensors_in(keywords)))
            outputs = self._run_body(modules, lambda: usual(**keywords))
            if list(map(version_of, tensors_in(keywords))) != versions:
                raise NotFollowedError("the model writes to its arguments", True)

            def tail(unwritten: Collection[int]) -> Any:
                waiting = list(zip(outputs, body, strict=True))

                def skip(_: nn.Module, run: Any, arguments: Any, named: Any) -> Any:
                    if not waiting:
                        return run(*arguments, **named)
                    return self.track_outputs(*waiting.pop(0))

                with intercepting(set(modules), skip):
                    return usual(**self._track_batch(keywords, unwritten))

            finish(outputs, tail)
            return self.outputs

        with ExitStack() as undoing, dynamo.without_compiling():
            override(vars(root), "forward", functools.wraps(usual)(forward), undoing)
            call(**inputs)

    def _run_body(self, modules: Sequence[nn.Module], forward: Callable[[], Any]) -> list[Any]:
        outputs: list[Any] = []
        versions: dict[int, int] = {}

        def keep(module: nn.Module, run: Any, arguments: Any, keywords: Any) -> Any:
            if module is not modules[len(outputs)]:
                raise NotFollowedError("the model takes another path than it did before", True)
            outputs.append(output := run(*arguments, **keywords))
            versions.update({id(tensor): version_of(tensor) for tensor in tensors_in(output)})
            if len(outputs) == len(modules):
                raise _EndOfBodyError
            return output

        def as_returned(tensor: torch.Tensor) -> torch.Tensor:
            if versions.get(id(tensor)) in (None, version_of(tensor)):
                return tensor
            # The root has written to it, and is going to again. Only its shape is still right.
            return _C.make_shape_only(self.mesh, tensor.shape, tensor.stride(), tensor.dtype)

        with intercepting(set(modules), keep), suppress(_EndOfBodyError):
            forward()
        if len(outputs) < len(modules):
            raise NotFollowedError("the model takes another path than it did before", True)
        return [map_nested_tensors(output, as_returned) for output in outputs]

    def _follow(self, loss_of_all: Callable[[], Any], needs_tape: bool) -> _C.TrackedLoss:
        with tracking(self.tracker):
            loss = loss_of_all()
            if isinstance(loss, tuple):
                raise DeclaredDivisorError
            result = self.tracker.finish(expect_one_number(loss), needs_tape)
        del loss
        # A cycle of references may keep one alive, and is most likely among the youngest objects.
        for generation in (0, 2):
            if self.tracker.has_escapes():
                gc.collect(generation)
        if self.tracker.has_escapes():
            raise NotFollowedError("it stores a tensor for later")
        return result


def newly_stored(
    model: nn.Module, before: Mapping[tuple[str, str], list[torch.Tensor]]
) -> list[torch.Tensor]:
    """Returns the tensors in the modules' attributes that were not there before."""
    known = {id(tensor) for tensors in before.values() for tensor in tensors}
    found = tensors_in(list(tensor_attributes(model).values()))
    return [tensor for tensor in found if id(tensor) not in known]


def returns_pair(loss_fn: Any) -> bool:
    """Returns whether its own code visibly returns two values, as `return loss, divisor` does."""
    while isinstance(loss_fn, functools.partial):
        loss_fn = loss_fn.func
    function = loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn
    code = getattr(inspect.unwrap(function), "__code__", None) or type(function).__call__
    code = getattr(code, "__code__", code)
    return isinstance(code, CodeType) and _ends_with_pair(code)


@functools.lru_cache(maxsize=64)
def _ends_with_pair(code: CodeType) -> bool:
    return any(
        (first.opname, first.arg, second.opname) == ("BUILD_TUPLE", 2, "RETURN_VALUE")
        for first, second in itertools.pairwise(dis.get_instructions(code))
    )
