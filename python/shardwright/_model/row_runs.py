"""Running a model on some rows, and logging each function that it calls.

Here every tensor is a tracing tensor, even one that the model makes itself, so the graph has all
that happens.
"""

import functools
import logging
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from shardwright import _C
from shardwright._compat.pytree import tree_map_only
from shardwright._model.batch import Batch, Samples, repeat_one_row
from shardwright._model.calls import follow_calls
from shardwright._model.isolation import (
    generator_states,
    have_advanced,
    python_generator_states,
)
from shardwright._model.recording import HOST_READS, Recording, current_recording
from shardwright._model.row_log import MASK, RETURN, Event, RowRun, constants_in
from shardwright._model.tracing import Tracing
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.random import generators_of

_TENSOR_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
# A tensor from outside torch's functions may hold the number of rows, if it is this small.
_MOST_COMPARED = 16


def _is_transformed(tensor: torch.Tensor) -> bool:
    """Returns whether it is a wrapper of `torch.func`, around the tensor that operators see."""
    return debug_unwrap(tensor) is not tensor


class _Watcher(TorchFunctionMode):
    def __init__(self, recording: Recording, run: RowRun, denied: int | None) -> None:
        super().__init__()
        self._recording, self._capture, self._run = recording, recording.capture, run
        self._denied = denied
        # Each plain tensor is kept, so that no other gets its id.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.undoing = ExitStack()
        self.is_paused = False

    def is_active(self) -> bool:
        return not self.is_paused and current_recording() is self._recording

    def _tracing(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._capture.tracing_tensor(tensor, _C.Role.OTHER, True)

    def _adopted(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tracing copy of a plain tensor, which the run then never writes to."""
        if _C.is_distributed(tensor) or tensor.is_meta or _is_transformed(tensor):
            return tensor
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, (copy := self._tracing(tensor))
            self._run.state.add(value := self._capture.value_of(copy))
            is_small = tensor.numel() <= _MOST_COMPARED
            self._run.outside[value] = repr(tensor.tolist()) if is_small else None
        return self._copies[id(tensor)][1]

    def _value_of(self, tensor: torch.Tensor) -> int:
        return self._capture.value_of(debug_unwrap(self._adopted(tensor)))

    def values_in(self, nested: Any) -> list[int]:
        with unwatched():
            return list(map(self._value_of, tensors_in(nested)))

    def _log(self, event: Event) -> None:
        if not event.nodes:
            self._capture.add_kernel(event.name, None, [], [], False)
            event = event._replace(nodes=range(event.nodes.start, event.nodes.start + 1))
        self._run.events.append(event)

    def _nodes_since(self, first: int) -> range:
        return range(first, self._capture.node_count())

    def note_return(self, output: Any) -> None:
        if self.is_active():
            values = self.values_in(output)
            self._log(Event(RETURN, [], values, [], self._nodes_since(self._capture.node_count())))

    def make_mask(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        operands = self.values_in((arguments, keywords))

        def as_source(mask: torch.Tensor) -> torch.Tensor:
            mask = mask.detach() if _C.is_distributed(mask) else self._tracing(mask)
            self._capture.add_kernel(MASK, None, [], [mask], False)
            return mask

        first = self._capture.node_count()
        with unwatched():
            masks = function(*arguments, **keywords)
            if isinstance(masks, torch.Tensor | dict | tuple):
                masks = tree_map_only(torch.Tensor, as_source, masks)
        self._log(Event(MASK, [], operands, self.values_in(masks), self._nodes_since(first)))
        return masks

    def _followed(self, result: torch.Tensor, name: str, nodes: range) -> torch.Tensor:
        """Gives a result a place in the graph, if no operator on tracing tensors has."""
        if self._capture.value_of(result) >= 0 or result.is_meta or _is_transformed(result):
            return result
        traced = result if _C.is_distributed(result) else self._tracing(result)
        self._capture.add_kernel(name, None, [], [traced], False)
        value = self._capture.value_of(traced)
        if nodes:
            self._run.aliases[value] = nodes
        elif name == "arange" and result.tolist()[:1] == [0] and len(result) == self._run.rows:
            self._run.row_numbers += [value] * (result.tolist() == list(range(len(result))))
        return traced

    def _call(self, function: Any, name: str, arguments: Any, keywords: Any) -> Any:
        capture, run, device = self._capture, self._run, self._recording.mesh.device
        tensors = list(tensors_in((arguments, keywords)))
        # What only reads a plain tensor's memory needs the original.
        if name not in ("tolist", "numpy", "data_ptr", "__repr__") and not all(
            map(_C.is_distributed, tensors)
        ):
            arguments, keywords = tree_map_only(torch.Tensor, self._adopted, (arguments, keywords))
        operands = list(map(self._value_of, tensors))
        if (own := keywords.get("generator")) is not None:
            self.undoing.callback(own.set_state, own.get_state())
        first, states = capture.node_count(), [] if tensors else generator_states(device)
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            run.torch_error = error
            raise
        nodes, results = self._nodes_since(first), list(tensors_in(result))
        if not (results or nodes or name in HOST_READS):
            return result
        if any(capture.value_of(tensor) < 0 for tensor in results):
            follow = functools.partial(self._followed, name=name, nodes=nodes)
            result = tree_map_only(torch.Tensor, follow, result)
        values = list(map(self._value_of, tensors_in(result)))
        known = [value for value in values if value >= 0]
        run.unkeyed_draws += known * (own is not None)
        if have_advanced(states):
            run.draws += known
            # Later draws must not depend on how many numbers this one took.
            for generator in generators_of(device):
                generator.manual_seed(len(run.draws))
        constants = [
            constant
            for given in (*arguments, *keywords.values())
            for constant in constants_in(given, name)
        ]
        answer = result if isinstance(result, bool) else None
        self._log(Event(name, constants, operands, values, self._nodes_since(first), answer))
        return not answer if len(run.events) - 1 == self._denied else result

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__") and self.is_active():
            is_read, name = name == "__get__", getattr(function.__self__, "__name__", "")
            if not is_read and name == "data":
                self._run.assigned += self.values_in(arguments[1])
            if not is_read or name not in _TENSOR_PROPERTIES:
                return function(*arguments)
            # `.data` shares the memory with no operator.
            function = torch.Tensor.detach if name == "data" else function
        if not self.is_active():
            return function(*arguments, **(keywords or {}))
        return self._call(function, name, arguments, keywords or {})


_watcher: ContextVar[_Watcher | None] = ContextVar("shardwright_row_watcher", default=None)


@contextmanager
def unwatched() -> Iterator[None]:
    """Keeps code on shards out of the log. Its caller adds it to the graph as one node."""
    if (watcher := _watcher.get()) is None:
        yield
        return
    before, watcher.is_paused = watcher.is_paused, True
    try:
        yield
    finally:
        watcher.is_paused = before


def trusted_mask_maker(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function that makes each row's mask from that row, whatever it reads on the way."""

    @functools.wraps(function)
    def make(*arguments: Any, **keywords: Any) -> Any:
        if (watcher := _watcher.get()) is None or not watcher.is_active():
            return function(*arguments, **keywords)
        return watcher.make_mask(function, arguments, keywords)

    return make


def seed_alike(device: torch.device) -> None:
    random.seed(0)
    np.random.seed(0)
    for generator in generators_of(device):
        generator.manual_seed(0)


def run_rows(
    tracing: Tracing,
    arguments: Batch,
    samples: Samples,
    rows: int | None,
    denied: int | None = None,
) -> RowRun:
    """Runs the model on `rows` copies of the first row, or on all rows, and keeps any error.

    The event whose index is `denied` gives the opposite of its answer.
    """
    if rows is not None:
        arguments = repeat_one_row(arguments, samples, rows, varies=rows > samples.rows)
    run = RowRun(rows or samples.rows)
    with (
        tracing.prepared(arguments, Samples(run.rows, samples.names)) as prepared,
        ExitStack() as stack,
    ):
        capture = prepared.recording.capture
        run.state.update(map(capture.value_of, prepared.state.values()))
        watcher = _Watcher(prepared.recording, run, denied)
        stack.enter_context(watcher.undoing)
        stack.callback(_watcher.reset, _watcher.set(watcher))
        # What the model would say about these made-up calls is no concern of the user's.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        run.calls = follow_calls(
            tracing.model, capture, lambda: prepared.kernels.is_apart, watcher.note_return
        )
        seed_alike(tracing.mesh.device)
        states = python_generator_states()
        try:
            run.keep(outcome := prepared.call(watcher), watcher.values_in)
            watcher.note_return((outcome.output, outcome.stored))
        except Exception as error:
            run.error = error.with_traceback(None)
        run.python_states = None if (after := python_generator_states()) == states else after
        run.graph = capture.graph()
    return run
