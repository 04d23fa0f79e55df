"""Recording what this rank computes on its shards, and sends, in both passes of a function."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from shardwright import _C
from shardwright._compat.operators import TorchDispatchMode, call_distributed, name_of
from shardwright._compat.pytree import tree_leaves, tree_map_only

_DEPENDS_ON_VALUES = "it reads a tensor's values in Python"


class Pass:
    """Holds one pass as a graph. It keeps its tensors, so that no other gets the id of one."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self.graph = fx.Graph()
        self.nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        self.inputs: list[fx.Node] = []
        for tensor in inputs:
            self.add_input(tensor)
        # Each step that communicates takes the last one's token, which fixes their order.
        self.token = self.inputs[0]
        self.last_step: fx.Node | None = None

    def add_input(self, tensor: torch.Tensor) -> fx.Node:
        with (
            self.graph.inserting_after(self.inputs[-1])
            if self.inputs
            else self.graph.inserting_before()
        ):
            self.inputs.append(self.graph.placeholder(f"given_{len(self.inputs)}"))
        self.nodes[id(tensor)] = tensor, self.inputs[-1]
        return self.inputs[-1]

    def add_results(self, results: Any, node: fx.Node) -> None:
        if isinstance(results, torch.Tensor):
            self.nodes[id(results)] = results, node
        elif isinstance(results, tuple | list):
            for index, result in enumerate(results):
                self.add_results(result, self.graph.call_function(operator.getitem, (node, index)))

    def needs_last_step(self, results: Sequence[fx.Node | None]) -> bool:
        """Returns whether the results depend on the last communication, if there is one.

        Otherwise a compiler could drop it on some ranks only.
        """
        needed = set(results)
        for node in reversed(self.graph.nodes):
            name = name_of(node.target)
            if node in needed and not (name.endswith("_like") or name.startswith("new_")):
                needed.update(node.all_input_nodes)
        return self.last_step is None or self.last_step in needed


class Tracer(TorchDispatchMode):
    """Records the operators on this rank's shards as graphs.

    It never raises, since the ranks must stay in step. `problem` says why the trace is void.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.problem: str | None = None
        self.forward = self._current = Pass(inputs)
        # What the backward pass takes over, after the gradients.
        self.saved: list[fx.Node] = []
        # The storages that it reads at absolute offsets.
        self.addressed: set[int] = set()

    def begin_backward(self, gradients: Sequence[torch.Tensor]) -> Pass:
        self._current = Pass(gradients)
        return self._current

    def give_up(self, problem: str) -> None:
        self.problem = self.problem or problem

    def node_of(self, tensor: torch.Tensor) -> fx.Node | None:
        if known := self._current.nodes.get(id(tensor)):
            return known[1]
        if known := self.forward.nodes.get(id(tensor)):
            self.saved.append(known[1])
            return self._current.add_input(tensor)
        self.give_up("it uses a tensor that is no argument, parameter or buffer of it")
        return None

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            self.give_up(_DEPENDS_ON_VALUES)
        if any(map(_C.is_distributed, tree_leaves((arguments, keywords)))):
            # Dispatch calls the operators on the shards, which come back here.
            with self:
                return call_distributed(function, *arguments, **keywords)
        results = function(*arguments, **keywords)
        self._record(function, arguments, keywords, results)
        return results

    def _record(self, function: Any, arguments: Any, keywords: Any, results: Any) -> None:
        own, aten = self._current, torch.ops.aten
        if function is aten.lift_fresh.default and results.numel() == 1:
            function, arguments = aten.full.default, (list(results.shape), results.item())
            keywords = {"dtype": results.dtype, "device": results.device}
        if function is aten.as_strided.default:
            self.addressed.add(results.untyped_storage().data_ptr())
        arguments, keywords = tree_map_only(torch.Tensor, self.node_of, (arguments, keywords))
        if name_of(function) != "run_step":
            own.add_results(results, own.graph.call_function(function, tuple(arguments), keywords))
            return
        step = own.graph.call_function(function, (arguments[0], own.token, *arguments[2:]))
        own.add_results(results, step)
        own.last_step, own.token = (own.nodes[id(result)][1] for result in results)


class ValueWatch(TorchFunctionMode):
    """Voids the trace when a call such as `tolist` reads values without an operator."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in ("tolist", "numpy", "__array__", "data_ptr"):
            self._tracer.give_up(_DEPENDS_ON_VALUES)
        return function(*arguments, **(keywords or {}))
