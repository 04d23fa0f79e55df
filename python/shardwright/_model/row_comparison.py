"""Comparing runs on different numbers of rows, to see where that number matters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardwright._model.row_log import Bound, Event, RowRun

# Models leave these out where they would change nothing, as for a single row.
_OPTIONAL = frozenset({"contiguous", "expand", "expand_as", "repeat", "clone"})
_NO_GROWTH = -1


@dataclass
class Differences:
    """How other runs differ from one, in terms of that one's graph."""

    growing_dims: dict[int, int] = field(default_factory=dict)
    """For each value that another run has too, the dim that grows with the rows, or -1."""
    counted_values: dict[int, str] = field(default_factory=dict)
    counted_nodes: dict[int, str] = field(default_factory=dict)
    """Those that depend on the number of rows in any other way, each with the reason."""
    partings: dict[int, str] = field(default_factory=dict)
    """The nodes from which on another run does something else, each with the reason."""


def _labels(run: RowRun) -> list[int]:
    """Returns for each event a hash of its function, and of those that its operands came from."""
    first_made = min((value for event in run.events for value in event.results), default=0)
    of_value: dict[int, int] = {}
    labels = []
    for event in run.events:
        # The state and the inputs have the same values in all runs.
        operands = [
            of_value.get(value, value if value < first_made else -1) for value in event.operands
        ]
        labels.append(label := hash((event.name, *operands, len(event.results))))
        for position, value in enumerate(event.results):
            if value not in event.operands:
                is_optional = event.name in _OPTIONAL and operands
                of_value[value] = operands[0] if is_optional else hash((label, position))
    return labels


def _aligned(run: RowRun, other: RowRun) -> Iterator[tuple[Event, Event | None]]:
    """Yields the events that both have, and then with None the first that the other lacks."""
    labels, other_labels = _labels(run), _labels(other)
    position = 0
    for event, label in zip(run.events, labels, strict=True):
        ahead = position
        while ahead < len(other_labels) and other_labels[ahead] != label:
            if other.events[ahead].name not in _OPTIONAL:
                break
            ahead += 1
        if other_labels[ahead : ahead + 1] == [label]:
            yield event, other.events[ahead]
            position = ahead + 1
        elif event.name not in _OPTIONAL:
            yield event, None
            return


def _growing_dim(
    shape: Sequence[int], rows: int, other_shape: Sequence[int], other_rows: int
) -> int | None:
    """Returns the one dim that is a multiple of the rows, or -1, or None for any other change."""
    if len(shape) != len(other_shape):
        return None
    dims = [dim for dim, extent in enumerate(shape) if extent != other_shape[dim]]
    if len(dims) != 1:
        return None if dims else _NO_GROWTH
    per_row, rest = divmod(shape[dims[0]], rows)
    return dims[0] if rest == 0 and other_shape[dims[0]] == per_row * other_rows else None


def _have_same_constants(event: Event, rows: int, twin: Event, twin_rows: int, grows: bool) -> bool:
    return len(event.constants) == len(twin.constants) and all(
        own == other
        or (
            grows
            and isinstance(own, Bound)
            and isinstance(other, Bound)
            and own * twin_rows == other * rows
        )
        for own, other in zip(event.constants, twin.constants, strict=True)
    )


def _compare(run: RowRun, other: RowRun, found: Differences) -> None:
    seen: set[int] = set()
    for event, twin in _aligned(run, other):
        if twin is None:
            has_failed = other.error is not None
            found.partings.setdefault(
                event.nodes.start,
                "code that needs a certain number of rows"
                if has_failed
                else "a branch on the number of rows",
            )
            return
        reason = f"the number of rows in {event.name}"
        pairs = zip(event.operands + event.results, twin.operands + twin.results, strict=True)
        for value, twin_value in pairs:
            if value in seen or min(value, twin_value) < 0:
                continue
            seen.add(value)
            dim = _growing_dim(
                run.graph.shape_of(value), run.rows, other.graph.shape_of(twin_value), other.rows
            )
            is_made_outside = value in run.outside and (
                dim != _NO_GROWTH or run.outside[value] != other.outside.get(twin_value)
            )
            if dim is None or found.growing_dims.setdefault(value, dim) != dim:
                found.growing_dims[value] = _NO_GROWTH
                found.counted_values.setdefault(value, reason)
            elif is_made_outside:
                found.counted_values.setdefault(value, reason)
        grows = any(found.growing_dims.get(value, -1) >= 0 for value in event.operands[:1])
        if not _have_same_constants(event, run.rows, twin, other.rows, grows):
            found.counted_nodes.update(dict.fromkeys(event.nodes, reason))
            # No graph shows where such a result goes.
            if -1 in event.results:
                found.partings.setdefault(event.nodes.start, reason)


def differences_from(run: RowRun, others: Sequence[RowRun]) -> Differences:
    found = Differences()
    for other in others:
        _compare(run, other, found)
        if other.error is None and other.python_states != run.python_states:
            found.partings.setdefault(0, "drawing numbers for each row in Python")
    return found


def do_the_same(run: RowRun, other: RowRun) -> bool:
    """Returns whether two runs on the same rows compute their results in the same way."""
    found = differences_from(run, [other])
    return not (found.partings or found.counted_nodes or found.counted_values)
