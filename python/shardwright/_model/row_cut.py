"""Cutting a run of a model into a body and a tail, and naming its own loss."""

from collections.abc import Mapping, Sequence

from shardwright._model.calls import Call
from shardwright._model.row_facts import BodyCall, OwnLoss, RowFacts
from shardwright._model.row_graph import RowGraph, Spread

_CLASS_LOSSES = ("aten::cross_entropy_loss", "aten::nll_loss_nd")
_BY_REDUCTION = {1: OwnLoss.CLASS_MEAN, 2: OwnLoss.CLASS_SUM}
# For each operator, the positions at which it only scales an operand.
_SCALINGS = {
    **{f"aten::mul{kind}": (0, 1) for kind in (".Tensor", "_.Tensor", ".Scalar", "_.Scalar")},
    **{f"aten::div{kind}": (0,) for kind in (".Tensor", "_.Tensor", ".Scalar", "_.Scalar")},
    **dict.fromkeys(("aten::_to_copy", "aten::clone"), (0,)),
}


def _scaled_class_loss(graph: RowGraph) -> int | None:
    """Returns the node of the model's only class loss, if its loss is a multiple of that."""
    nodes = [index for index, node in enumerate(graph.nodes) if node.name in _CLASS_LOSSES]
    value, chain = graph.run.loss, {}
    while len(nodes) == 1 and value is not None and value in graph.producers:
        chain[index := graph.producers[value]] = graph.crossed.base_of(value)
        if index == nodes[0]:
            is_overwritten = any(
                node not in chain and graph.crossed.base_of(target) in chain.values()
                for node in range(index, graph.end)
                for target in graph.written[node]
            )
            return None if is_overwritten else index
        node = graph.nodes[index]
        varying = [
            position
            for position, operand in enumerate(node.operands)
            if graph.depends_on_rows([operand], index)
        ]
        scaled = (0,) if node.is_view else _SCALINGS.get(node.name, ())
        if value in graph.crossings or len(varying) != 1 or varying[0] not in scaled:
            break
        value = node.operands[varying[0]]
    return None


def _outputs_of(body: Sequence[Call]) -> dict[int, int]:
    """Returns the calls' results, each with the node at which its first call has ended."""
    return {value: call.nodes.stop for call in reversed(body) for value in call.outputs}


class Cut:
    """Cuts one run into a body and a tail.

    `turns` are the nodes from which on all depends on other rows, since Python has seen them.
    """

    def __init__(self, graph: RowGraph, turns: Mapping[int, str]) -> None:
        self._graph, self._run, self._turns = graph, graph.run, turns
        self._children: dict[int, list[int]] = {}
        for index, call in enumerate(self._run.calls):
            self._children.setdefault(call.parent, []).append(index)

    def _turn_before(self, node: int) -> str | None:
        return next((self._turns[turn] for turn in sorted(self._turns) if turn < node), None)

    def _returns_reduction(self, call: Call) -> bool:
        graph = self._graph
        rowless = [value for value in call.outputs if not graph.has_rows(value)]
        return graph.crossed.first(rowless, call.nodes.stop) is not None

    def _computes_rows(self, index: int) -> bool:
        """Returns whether the call, or one within it, has weights and results with rows."""
        call = self._run.calls[index]
        return call.has_state and (
            any(map(self._graph.has_rows, call.outputs))
            or any(map(self._computes_rows, self._children.get(index, ())))
        )

    def _body_within(self, parent: int) -> list[Call]:
        children = self._children.get(parent, [])
        if (last := next(filter(self._computes_rows, reversed(children)), None)) is None:
            return []
        earlier = [self._run.calls[index] for index in children if index < last]
        call = self._run.calls[last]
        # What returns a loss is a root itself, as the model within an adapter's wrapper is.
        inner = self._body_within(last) if self._returns_reduction(call) else []
        later = [self._run.calls[index] for index in children if index > last]
        inner = [] if any(other.has_state for other in later) else inner
        kept = [other for other in earlier if other.has_state or not self._returns_reduction(other)]
        return kept + (inner or [call])

    def _crossing_in(self, body: Sequence[Call]) -> str | None:
        found = (self._graph.crossed.first(call.outputs, call.nodes.stop) for call in body)
        return next(filter(None, found), None) or self._turn_before(body[-1].nodes.stop)

    def _crossing_into_state(self) -> str | None:
        graph, run = self._graph, self._run
        for node in graph.state_writes():
            if graph.depends_on_rows(graph.reads[node] + graph.results[node], node):
                return graph.crossed.first(graph.reads[node], node) or graph.nodes[node].name
            if turn := self._turn_before(node):
                return turn
        if any(map(graph.has_rows, run.assigned)):
            return "keeping rows in a buffer"
        kept = run.assigned + run.stored
        last = max((graph.producers.get(value, 0) for value in kept), default=0)
        return graph.crossed.first(kept, graph.end) or self._turn_before(last)

    def _own_loss(self, body: Sequence[Call]) -> OwnLoss:
        graph = self._graph
        if self._run.loss is None:
            return OwnLoss.NONE
        start = body[-1].nodes.stop if body else 0
        if max(self._turns, default=-1) >= start or (index := _scaled_class_loss(graph)) is None:
            return OwnLoss.OTHER
        node = graph.nodes[index]
        logits, targets, *class_weights = node.operands
        crossed = Spread(graph, graph.crossings, _outputs_of(body)) if body else graph.crossed
        is_class_loss = (
            graph.major_dim(logits) == graph.major_dim(targets) == 0
            and not self._run.graph.is_real(targets)
            and not crossed.first([logits, targets], index)
            and not graph.depends_on_rows(class_weights, index)
            and not graph.counts_rows(index)
        )
        kind = _BY_REDUCTION.get(node.integer("reduction") or 0, OwnLoss.OTHER)
        return kind if is_class_loss else OwnLoss.OTHER

    def _can_be_skipped(self, body: Sequence[Call]) -> bool:
        """Returns whether the calls' results can be joined by row, and are all the tail needs."""
        graph, outputs = self._graph, _outputs_of(body)
        if any(graph.has_rows(value) and graph.major_dim(value) is None for value in outputs):
            return False
        # Other stages of a pipeline hold the blocks, so the tail cannot run them.
        if any(
            call.is_block and call.nodes.start >= body[-1].nodes.stop for call in self._run.calls
        ):
            return False
        inner = {
            value: call.path
            for call in body
            for node in call.nodes
            for value in graph.results[node]
        }
        leaked, start = Spread(graph, inner, outputs), body[-1].nodes.stop
        return not leaked.first(self._run.outputs, graph.end) and not any(
            event.nodes.start >= start and leaked.first(event.operands, event.nodes.start)
            for _, event in graph.host_reads()
        )

    def _has_effects_beside(self, body: Sequence[Call]) -> bool:
        """Returns whether the tail draws or writes, which a second run of it would do again."""
        graph, run = self._graph, self._run
        assignments = [graph.producers.get(value, graph.end) for value in run.assigned]
        return run.python_states is not None or any(
            all(node not in call.nodes for call in body)
            for node in (*graph.random_nodes, *graph.state_writes(), *assignments)
        )

    def _described(self, path: str, outputs: Sequence[int]) -> BodyCall:
        return BodyCall(path, tuple(map(self._graph.major_dim, outputs)))

    def facts(self) -> RowFacts:
        graph, run = self._graph, self._run
        in_state = self._crossing_into_state()
        in_outputs = graph.crossed.first(run.outputs, graph.end) or self._turn_before(graph.end)
        body = self._body_within(0) if in_outputs else []
        body = body if body and self._can_be_skipped(body) else []
        in_body = self._crossing_in(body) if body else in_outputs
        keeps_rows = all(
            graph.major_dim(value) is not None or not graph.depends_on_rows([value], graph.end)
            for value in run.outputs
        )
        own_loss = self._own_loss(body)
        if own_loss not in _BY_REDUCTION.values() and body and self._has_effects_beside(body):
            body, in_body = [], in_outputs
        if body and not (in_body and keeps_rows):
            calls = tuple(self._described(call.path, call.outputs) for call in body)
        else:
            calls = (self._described("", run.outputs),) * keeps_rows
        if not body and own_loss in _BY_REDUCTION.values():
            others = [value for value in run.outputs if value != run.loss]
            in_body = graph.crossed.first(others, graph.end)
        return RowFacts(
            in_body or in_state,
            own_loss,
            calls or None,
            stores_rows=any(map(graph.has_rows, run.stored)),
            draws_in_python=run.python_states is not None,
        )
