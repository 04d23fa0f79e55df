"""Runs a model's body on one micro-batch, and its tail and its loss with the whole batch's shapes.

`_C.LossTracker` follows the operators. This file hands it the body's results, and notices what
Python does that no operator shows.
"""

import functools
import gc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.autograd import version_of
from shardwright._compat.modules import has_users_forward_hooks, override
from shardwright._model.batch import Batch
from shardwright._model.calls import tensor_attributes
from shardwright._model.distributed_modules import intercepting
from shardwright._model.entries import map_entries, map_nested_tensors
from shardwright._model.loss_state import LossState
from shardwright._model.row_facts import BodyCall
from shardwright._tensor.methods import ShardsInLossError
from shardwright._tensor.nested import tensors_in

LossFunction: TypeAlias = Callable[[Any, dict[str, Any]], torch.Tensor | tuple[torch.Tensor, Any]]

# The methods that reach a tensor's memory or its history without an operator.
_UNSEEN_USES = frozenset(
    {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__repr__"}
    | {"__format__", "__reduce_ex__", "__deepcopy__", "__set__", "register_hook", "retain_grad"}
)
_TAKE_GRADIENTS = torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward
# The body of a model that could not be captured. Its outputs' first dims are taken for the rows.
LEADING_ROWS = (BodyCall("", (-1,)),)


class NotFollowedError(Exception):
    """The loss has done something that needs the values of the whole batch."""

    def __init__(self, reason: str, needs_whole_pass: bool = False) -> None:
        super().__init__(
            f"the loss cannot be computed for one micro-batch at a time, because {reason}. The "
            "ranks that share a micro-batch must all do the same in it."
        )
        self.reason = reason
        self.needs_whole_pass = needs_whole_pass
        """Whether the model's outputs would not be enough for it."""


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


class _CallWatcher(TorchFunctionMode):
    """Tells a call of torch that has failed on tracked tensors from an error of the user's own."""

    failure: tuple[str, bool] | None = None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        takes_gradients = function in _TAKE_GRADIENTS
        try:
            if takes_gradients or (name in _UNSEEN_USES and _C.is_tracked(arguments[0])):
                raise NotFollowedError(f"it calls {name}")
            return function(*arguments, **(keywords or {}))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            self.failure = self.failure or (f"it calls {name}", takes_gradients)
            raise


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

    def track_outputs(self, output: Any, row_dims: Sequence[int | None]) -> Any:
        tensors = list(tensors_in(output))
        row_dims = row_dims_of(output, row_dims, self.rows.counts[self.rows.own])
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
        needs_tape: bool = False,
        state: LossState | None = None,
    ) -> _C.TrackedLoss:
        """`call` runs the model on `inputs`. With `state`, it also looks for what has no graph to
        give it away: activations that hooks or modules have stored, and a loss that counts."""
        versions = [(tensor, version_of(tensor)) for tensor in tensors_in(batch)]
        stored = tensor_attributes(model) if state else {}
        results: list[_C.TrackedLoss] = []

        def finish(outputs: Sequence[Any], tail: Callable[[Collection[int]], Any]) -> None:
            if state:
                self.hidden += newly_stored(model, stored, state)
            self.outputs = list(tensors_in(outputs))
            own_rows = self.rows.counts[self.rows.own]
            dims = [
                dim
                for output, own in zip(outputs, body, strict=True)
                for dim in row_dims_of(output, own.row_dims, own_rows)
            ]
            shared = [tensor for tensor, dim in zip(self.outputs, dims, strict=True) if dim is None]
            self.tracker.end_body(self.hidden, shared, self.averages_numbers)
            unwritten = {
                id(tensor) for tensor, version in versions if version_of(tensor) == version
            }

            def loss_of_all() -> Any:
                output = tail(unwritten)
                if loss_fn is None:
                    return own_loss_of(output)
                return loss_fn(output, self._track_batch(batch, unwritten))

            counted = LossState(state.loss_fn) if state else None
            results.append(self._follow(loss_of_all, needs_tape))
            if counted and counted.has_new_numbers():
                raise NotFollowedError("it changes a number that outlives it")

        if body[0].path == "":
            output = call(**inputs)
            finish([output], lambda _: self.track_outputs(output, body[0].row_dims))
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
            outputs = self._run_body(modules, lambda: usual(**keywords))

            def tail(unwritten: Collection[int]) -> Any:
                waiting = list(zip(outputs, body, strict=True))

                def skip(_: nn.Module, run: Any, arguments: Any, named: Any) -> Any:
                    if not waiting:
                        return run(*arguments, **named)
                    output, own = waiting.pop(0)
                    return self.track_outputs(output, own.row_dims)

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

    @contextmanager
    def _tracking(self) -> Iterator[None]:
        tracker, watcher = self.tracker, _CallWatcher()

        def expect_followed() -> None:
            if (reason := tracker.refusal()) is not None:
                raise NotFollowedError(reason, tracker.needs_whole_pass()) from None
            if watcher.failure:
                raise NotFollowedError(*watcher.failure) from None

        try:
            with dynamo.without_compiling(), watcher, _C.Tracking(tracker):
                yield
        except ShardsInLossError:
            raise NotFollowedError("it takes shards") from None
        except Exception:
            expect_followed()
            raise
        # The loss may have caught the error itself.
        expect_followed()

    def _follow(self, loss_of_all: Callable[[], Any], needs_tape: bool) -> _C.TrackedLoss:
        with self._tracking():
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
    model: nn.Module, before: Mapping[tuple[str, str], list[torch.Tensor]], state: LossState
) -> list[torch.Tensor]:
    known = {id(tensor) for tensors in before.values() for tensor in tensors}
    found = tensors_in([*tensor_attributes(model).values(), *state.new_values()])
    return [tensor for tensor in found if id(tensor) not in known]
