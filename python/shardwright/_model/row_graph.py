"""A run's graph, with the rows of each value and the places where rows cross."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from shardwright._model.recording import HOST_READS
from shardwright._model.row_comparison import Differences
from shardwright._model.row_log import MASK, Event, RowRun

# They read values only to check them or to print them.
_IDLE_READERS = frozenset({"__repr__", "__format__", MASK})


class Spread:
    """Carries marks from some values to all that depend on them, also by writes through views.

    Each of `cleared` loses its marks at the given node.
    """

    def __init__(
        self, graph: "RowGraph", marks: Mapping[int, str], cleared: Mapping[int, int]
    ) -> None:
        self._marks, self._cleared = dict(marks), cleared
        self._bases: dict[int, int] = {}
        # By base, each write of something marked, with its node.
        self._writes: dict[int, list[tuple[int, str]]] = defaultdict(list)
        for value in cleared:
            self._marks.pop(value, None)
        for index, (results, written) in enumerate(zip(graph.results, graph.written, strict=True)):
            inherited = self.first(graph.reads[index], index) if self._marks else None
            for position, value in enumerate(results):
                if value not in cleared:
                    if inherited:
                        self._marks[value] = inherited
                    if (base := graph.base_of(index, position)) is not None:
                        self._bases[value] = self.base_of(base)
            if written and (mark := inherited or next(filter(None, map(marks.get, results)), None)):
                for value in written:
                    self._writes[self.base_of(value)].append((index, mark))

    def base_of(self, value: int) -> int:
        return self._bases.get(value, value)

    def first(self, values: Iterable[int], node: int) -> str | None:
        """Returns the first mark that one of the values has just before this node runs."""
        for value in values:
            if value in self._marks:
                return self._marks[value]
            base = self.base_of(value)
            for index, mark in self._writes.get(base, ()):
                if self._cleared.get(base, 0) <= index < node:
                    return mark
        return None


class RowGraph:
    def __init__(self, run: RowRun, differences: Differences) -> None:
        self.run, self.nodes = run, run.graph.nodes
        self.end, self._counted_nodes = len(self.nodes), differences.counted_nodes
        self.results = [[value for value in node.results if value >= 0] for node in self.nodes]
        self.written = [node.written for node in self.nodes]
        self.producers = {
            value: index for index, results in enumerate(self.results) for value in results
        }
        self._reading = set(run.graph.nodes_that_read_data())
        row_numbers = [
            value for value in run.row_numbers if differences.growing_dims.get(value) == 0
        ]
        self._dims, is_crossed, self.reads = run.graph.follow_rows(
            differences.growing_dims, row_numbers
        )
        self.random_nodes = run.graph.random_nodes() + [
            self.producers[value] for value in run.draws + run.unkeyed_draws
        ]
        self.crossings = self._own_crossings(is_crossed, differences)
        """The values whose own operators cross rows or read their number, each with the reason."""
        self.crossings |= self._gradients_of_crossings()
        self.crossed = Spread(self, self.crossings, {})

    def _own_crossings(self, is_crossed: list[bool], differences: Differences) -> dict[int, str]:
        run, crossings = self.run, dict(differences.counted_values)
        for node, reason in differences.counted_nodes.items():
            crossings.update(dict.fromkeys(self.results[node], reason))
        for value, node in self.producers.items():
            if is_crossed[value]:
                crossings[value] = self.nodes[node].name
        for value, nodes in run.aliases.items():
            inner = self.results[nodes[-1]]
            self.reads[self.producers[value]] += inner
            if any(self.has_rows(result) and self.major_dim(result) is None for result in inner):
                crossings[value] = self.nodes[nodes[-1]].name
        for value in run.draws:
            if run.graph.shape_of(value) and self.major_dim(value) != 0:
                crossings[value] = self.nodes[self.producers[value]].name
        return crossings | dict.fromkeys(run.unkeyed_draws, "a draw from a generator of its own")

    def _gradients_of_crossings(self) -> dict[int, str]:
        """Returns the gradients that the model takes of any crossing but a sum.

        That of a mean divides by the number of rows, in a call that is not logged.
        """
        events = [event for event in self.run.events if event.name in ("grad", "backward")]
        if not events:
            return {}
        others = {
            value: reason
            for value, reason in self.crossings.items()
            if not reason.startswith("aten::sum")
        }
        crossed = Spread(self, others, {})
        return {
            value: reason
            for event in events
            if (reason := crossed.first(event.operands, event.nodes.start))
            for node in event.nodes
            for value in self.results[node]
        }

    def base_of(self, node: int, position: int) -> int | None:
        """Returns the operand whose memory a result has, if any."""
        if self.nodes[node].is_view:
            return self.nodes[node].operands[0]
        is_in_place = len(self.written[node]) == len(self.results[node])
        return self.written[node][position] if is_in_place else None

    def counts_rows(self, node: int) -> bool:
        """Returns whether one of the node's numbers depends on how many rows there are."""
        return node in self._counted_nodes

    def has_rows(self, value: int) -> bool:
        return value >= 0 and self._dims[value] is not None

    def major_dim(self, value: int) -> int | None:
        """Returns the dim whose major factor is the rows, if there is one."""
        rows = self._dims[value] if value >= 0 else None
        return rows[0] if rows and rows[1] == 1 else None

    def depends_on_rows(self, values: Iterable[int], node: int) -> bool:
        return any(
            self.has_rows(value) or self.crossed.first([value], node) is not None
            for value in values
        )

    def host_reads(self) -> Iterator[tuple[int, Event]]:
        """Yields the events that hand values to Python or to a shape, with their indices."""
        for index, event in enumerate(self.run.events):
            is_idle = event.name in _IDLE_READERS or (event.name == "one_hot" and event.constants)
            is_read = event.name in HOST_READS and not event.results
            if is_read or not (is_idle or self._reading.isdisjoint(event.nodes)):
                yield index, event

    def values_read_by(self, event: Event) -> list[int]:
        """Returns what a host read has read. A slice reads its bounds, and not its tensor."""
        if event.name in HOST_READS:
            return event.operands
        return [
            value for node in event.nodes if node in self._reading for value in self.reads[node]
        ]

    def state_writes(self) -> Iterator[int]:
        """Yields the nodes that write to a parameter, a buffer or a tensor from outside."""
        for node, written in enumerate(self.written):
            if any(self.crossed.base_of(value) in self.run.state for value in written):
                yield node
