"""The functions that a model has called in one run, with the Python numbers that it gave them.

A graph lacks those numbers. The log is also the same for any number of rows, while PyTorch's choice
of operators is not.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwright import _C
from shardwright._model.calls import Call
from shardwright._model.isolation import PythonStates
from shardwright._model.tracing import Outcome

# The names of the events that are no functions of torch.
RETURN, MASK = "the end of a module", "the making of a mask"
# All their integers only state the result's shape, which is compared anyway.
_TAKE_SIZES = frozenset(
    {"view", "reshape", "expand", "broadcast_to", "repeat", "tile", "zeros", "ones", "empty"}
    | {"rand", "randn", "new_zeros", "new_ones", "new_empty"}
)
# Those in their tuples do.
_TAKE_SHAPES = frozenset({"full", "new_full", "randint", "normal", "unflatten"})
_TAKE_BOUNDS = frozenset({"split", "narrow"})


class Bound(int):
    """An end of a slice, which may be a multiple of the rows if the sliced tensor has rows."""


class Event(NamedTuple):
    """One call of a function. It has at least one node, so the graph also orders events."""

    name: str
    constants: list[Any]
    operands: list[int]
    results: list[int]
    nodes: range
    answer: bool | None = None
    """What it has told Python about its operands' values, if that is yes or no."""


@dataclass
class RowRun:
    """What one run has shown. Tensors go by their values in the graph."""

    rows: int
    events: list[Event] = field(default_factory=list)
    state: set[int] = field(default_factory=set)
    """The tensors that outlive the run: parameters, buffers, and those from outside."""
    outside: dict[int, Any] = field(default_factory=dict)
    """The plain tensors that no function of torch has made, with their numbers if they have few."""
    aliases: dict[int, range] = field(default_factory=dict)
    """Results that the graph has lost track of, and the nodes that computed them."""
    row_numbers: list[int] = field(default_factory=list)
    draws: list[int] = field(default_factory=list)
    """The random tensors that were made from a shape."""
    unkeyed_draws: list[int] = field(default_factory=list)
    """Those from a generator of the model's own."""
    assigned: list[int] = field(default_factory=list)
    """What has replaced a parameter, a buffer or a tensor's data."""
    stored: list[int] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    loss: int | None = None
    python_states: PythonStates | None = None
    """Those of Python's and NumPy's generators at the end, if it has drawn from them."""
    error: Exception | None = None
    torch_error: Exception | None = None
    """The last that one of torch's functions has raised."""
    graph: _C.Graph = field(init=False)

    def keep(self, outcome: Outcome, values_in: Callable[[Any], list[int]]) -> None:
        output = outcome.output
        self.outputs, self.stored = values_in(output), values_in(outcome.stored)
        self.assigned += values_in([slot.table.get(slot.name) for slot in outcome.reassigned])
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if loss is not None:
            self.loss = values_in(loss)[0] if isinstance(loss, torch.Tensor) else -1


def constants_in(value: Any, name: str, is_nested: bool = False) -> Iterator[Any]:
    """Yields what a function's argument holds besides tensors and the result's sizes."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from constants_in(item, name, True)
    elif isinstance(value, slice):
        ends = (Bound(end) if type(end) is int else None for end in (value.start, value.stop))
        yield from (*ends, value.step if type(value.step) is int else None)
    elif type(value) is int:
        if name not in _TAKE_SIZES and not (is_nested and name in _TAKE_SHAPES):
            yield Bound(value) if name in _TAKE_BOUNDS else value
    elif isinstance(value, np.ndarray):
        yield pickle.dumps(value)
    elif isinstance(value, bool | float | complex | str | range | np.generic | torch.dtype):
        yield repr(value)
