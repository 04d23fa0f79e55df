"""Recorded passes as functions for the compiler, which serve all sizes.

A recording has its sizes written into it. Those that differ between recordings of the same
operators become arguments. Every recording's sizes are checked against that choice.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from shardwright._compat import dynamo

# The compiler skips the files of this package, so what it is to trace must not come from one.
_RUNNER = """
class Block(torch.autograd.Function):
    @staticmethod
    def forward(context, *inputs):
        context.sizes = sizes = [inputs[index].size(dim) for index, dim in sources]
        results = forward(None, sizes, *inputs[:input_count])
        context.save_for_backward(*results[len(has_gradient):])
        constants = [result for result, has in zip(results, has_gradient) if not has]
        context.mark_non_differentiable(*constants)
        return results[:len(has_gradient)]

    @staticmethod
    def backward(context, *gradients):
        given = [gradient.contiguous() for gradient, has in zip(gradients, has_gradient) if has]
        return *backward(None, context.sizes, *given, *context.saved_tensors), *nothing

def run(*inputs):
    if backward:
        return Block.apply(*inputs)
    sizes = [inputs[index].size(dim) for index, dim in sources]
    return forward(None, sizes, *inputs[:input_count])
"""


class Recording(NamedTuple):
    # The forward pass, and the backward pass if there is one.
    graphs: Sequence[fx.Graph]
    has_gradient: tuple[bool, ...]
    input_shapes: Sequence[Sequence[int]]


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def _rewritten(graph: fx.Graph, for_size: Callable[[fx.Graph, fx.Node, int], Any]) -> fx.Graph:
    """Copies a graph with a list of sizes as its first input, and other values for its numbers."""
    copy, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    sizes = copy.placeholder("sizes")

    def translate(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return nodes[value]
        return for_size(copy, sizes, value) if _is_size(value) else value

    for node in graph.nodes:
        arguments, keywords = fx.node.map_aggregate((node.args, node.kwargs), translate)
        nodes[node] = copy.create_node(node.op, node.target, arguments, keywords, node.name)
    return copy


def _outline(recording: Recording) -> tuple[object, list[int]]:
    """Returns what it does apart from its numbers, and those, after its inputs' sizes."""
    numbers = [size for shape in recording.input_shapes for size in shape]

    def note(_: fx.Graph, __: fx.Node, size: int) -> int:
        numbers.append(size)
        return 0

    codes = [_rewritten(graph, note).python_code("self").src for graph in recording.graphs]
    return (*codes, recording.has_gradient, *map(len, recording.input_shapes)), numbers


class Runner:
    """Serves the recordings whose numbers are fixed, or equal, where all its examples' are."""

    def __init__(self, recording: Recording, examples: Sequence[Sequence[int]]) -> None:
        columns = list(zip(*examples, strict=True))
        first: dict[tuple[int, ...], int] = {}
        # For each number, the position of the first that goes with it, or None if it is fixed.
        self._leaders = [
            first.setdefault(column, position) if len(set(column)) > 1 else None
            for position, column in enumerate(columns)
        ]
        self._example = examples[0]
        shapes = recording.input_shapes
        dims = [(index, dim) for index, shape in enumerate(shapes) for dim in range(len(shape))]
        self._open_dims = [
            own for own, leader in zip(dims, self._leaders, strict=False) if leader is not None
        ]
        # A number that is no input's size comes as the size of a further, empty input.
        self._further = [position for position in first.values() if position >= len(dims)]
        sources = [dims[position] for position in first.values() if position < len(dims)]
        sources += [(len(shapes) + index, 0) for index in range(len(self._further))]
        self._open_dims += sources[len(sources) - len(self._further) :]
        leaders, order = iter(self._leaders[len(dims) :]), list(first.values())
        passes = [self._function_of(graph, leaders, order) for graph in recording.graphs]
        names: dict[str, Any] = dict(itertools.zip_longest(("forward", "backward"), passes))
        names |= {"torch": torch, "has_gradient": recording.has_gradient, "sources": sources}
        names |= {"input_count": len(shapes), "nothing": (None,) * len(self._further)}
        exec(compile(_RUNNER, "<a rank's program>", "exec"), names)
        self._run = names["run"]

    @staticmethod
    def _function_of(graph: fx.Graph, leaders: Iterator[int | None], order: list[int]) -> Any:
        def for_size(_: fx.Graph, sizes: fx.Node, size: int) -> Any:
            leader = next(leaders)
            return size if leader is None else fx.Proxy(sizes)[order.index(leader)].node  # type: ignore[index]

        return type(fx.GraphModule(nn.Module(), _rewritten(graph, for_size))).forward

    def serves(self, numbers: Sequence[int]) -> bool:
        return all(
            number == (fixed if leader is None else numbers[leader])
            for number, fixed, leader in zip(numbers, self._example, self._leaders, strict=True)
        )

    def bound_to(self, numbers: Sequence[int]) -> Callable[..., Sequence[torch.Tensor]]:
        """Returns a function of a way to compile, and of the recording's inputs."""
        further = [torch.empty(numbers[position], 0, device="cpu") for position in self._further]

        def run(compile: Callable[..., Any], *inputs: torch.Tensor) -> Any:
            given = [*inputs, *further]
            with dynamo.for_open_sizes((given[index], dim) for index, dim in self._open_dims):
                return compile(self._run, *given)

        return run


class _Family:
    """The recordings that differ only in their numbers."""

    def __init__(self) -> None:
        self.examples: list[Sequence[int]] = []
        self.runner: Runner | None = None


# By outline. Blocks that do the same thus share a runner, which is compiled once.
_families: dict[object, _Family] = {}


def runner_for(recording: Recording) -> Callable[..., Sequence[torch.Tensor]]:
    outline, numbers = _outline(recording)
    family = _families.setdefault(outline, _Family())
    if family.runner is None or not family.runner.serves(numbers):
        family.examples.append(numbers)
        family.runner = Runner(recording, family.examples)
    return family.runner.bound_to(numbers)
