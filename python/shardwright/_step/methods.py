"""The ways in which a step can compute a loss's gradient, and which to try for a given loss.

A step starts with the cheapest that may do. If the loss turns out to need another, all ranks drop
the attempt and start again, and later steps start where this one has ended.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import nn

from shardwright import _C
from shardwright._job.agreement import agree
from shardwright._model.loss_facts import LossFacts, LossKind

# A loss that reads values only now and then, for a log, should not stay on a costly method.
_STEPS_BEFORE_ANOTHER_TRY = 9


class Method(IntEnum):
    """Where ranks ask for different ones, the latest of these counts."""

    OWN_CLASS_LOSS = 0
    """The model's loss is one class loss, and its kernel tells what it has divided by."""
    DECLARED = 1
    """`loss_fn` gets each micro-batch as it is, and returns what it has divided by."""
    TRACKED = 2
    """The loss is followed through each micro-batch, and ends as a sum. It takes one pass."""
    JOINT = 3
    """It ends on the tape. Two passes keep the tape's inputs."""
    OPAQUE = 4
    """It cannot be followed. Two passes keep the model's outputs, and it is called between them."""
    WHOLE = 5
    """It needs the whole batch in one micro-batch."""
    ON_ALL_RANKS = 6
    """As OPAQUE, even for a single micro-batch, because all ranks must call it on plain tensors."""


_KINDS = {
    Method.JOINT: LossKind.JOINT,
    Method.OPAQUE: LossKind.OPAQUE,
    Method.WHOLE: LossKind.WHOLE,
    Method.ON_ALL_RANKS: LossKind.OPAQUE,
}


class Request(NamedTuple):
    """A method, and why the loss needs it."""

    method: Method
    reason: str = ""
    bytes_per_row: int = 0

    def as_facts(self) -> LossFacts:
        kind = _KINDS.get(self.method)
        return LossFacts(kind, self.reason, self.bytes_per_row) if kind else LossFacts()


class AnotherMethodError(Exception):
    """Ends an attempt at a step on this rank."""

    def __init__(self, method: Method, reason: str = "", bytes_per_row: int = 0) -> None:
        super().__init__(
            f"the loss needs more than its micro-batch, because {reason or 'it has changed'}. The "
            "ranks that share a micro-batch must all do the same in it."
        )
        self.request = Request(method, reason, bytes_per_row)


def agree_on_request(
    mesh: _C.Mesh, ranks: Sequence[int], own: Request | None, use: str = "the loss's method"
) -> Request | None:
    """Returns the latest method that any of the ranks asks for."""
    asked = [own.method + 1, own.bytes_per_row] if own else [0, 0]
    latest, size = agree(mesh.communicator, ranks, use, maxima=asked).maxima
    if latest == 0:
        return None
    reason = own.reason if own and own.method + 1 == latest else None
    return Request(
        Method(latest - 1), agree(mesh.communicator, ranks, use, failure=reason).failure or "", size
    )


@dataclass
class LossHistory:
    """What earlier steps have found out about one loss. It is the same on all ranks."""

    last: Request | None = None
    """The method of the last step that has succeeded in several parts."""
    needs_whole_batch: bool = False
    """Whether a batch that is distributed must be gathered first."""
    was_refused: bool = False
    """Whether it has ever done what cannot be followed."""
    may_declare: bool = True
    """False once returning its divisor has turned out not to be enough."""
    _wait: int = _STEPS_BEFORE_ANOTHER_TRY
    _waited: int = 0

    def _is_time_for_another_try(self) -> bool:
        is_costly = self.last is not None and self.last.method >= Method.OPAQUE
        return is_costly and self._waited >= self._wait

    def first_request(self, usual: Method) -> Request:
        if self._is_time_for_another_try():
            return Request(Method.TRACKED)
        return self.last or Request(usual)

    def note_success(self, request: Request) -> None:
        if self._is_time_for_another_try():
            self._wait, self._waited = 2 * self._wait + 1, 0
        elif self.last and self.last.method < Method.OPAQUE <= request.method:
            self._wait, self._waited = 0, 0
        else:
            self._waited += 1
        self.last = request


_histories: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, LossHistory]]
_histories = weakref.WeakKeyDictionary()


def _code_of(function: Any) -> Hashable:
    """Returns what the closures have in common that a training loop makes anew for each step."""
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    code: Hashable = getattr(function, "__code__", None) or function.__class__
    return code


def history_of(model: nn.Module, loss_fn: Callable[..., Any] | None, call: Hashable) -> LossHistory:
    return _histories.setdefault(model, {}).setdefault((_code_of(loss_fn), call), LossHistory())
