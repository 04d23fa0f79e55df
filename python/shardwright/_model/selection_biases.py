"""Finding the biases by which routers choose experts, without changing the experts' weights."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from shardwright import _C
from shardwright._model.calls import Call

_LAYER = "shardwright::experts"
_COPIES = ("aten::_to_copy", "aten::clone")


class _Role(Enum):
    """What a value is to a bias that it comes from."""

    ITSELF = auto()
    SCORES = auto()
    """The bias has been added to something."""
    CHOICE = auto()
    """It depends on those scores only through indices or flags."""
    OTHER = auto()


def _role_after(role: _Role, node: _C.Node, is_real: bool) -> _Role:
    operator = node.name.partition(".")[0]
    if role is _Role.ITSELF and not (node.is_view or operator in _COPIES):
        return _Role.SCORES if operator in ("aten::add", "aten::add_") else _Role.OTHER
    return _Role.CHOICE if role is _Role.SCORES and not is_real else role


def find_selection_biases(
    graph: _C.Graph, calls: Sequence[Call], state: Mapping[str, int]
) -> tuple[tuple[str, str], ...]:
    """Returns pairs of a bias's name and the path of a layer of experts that it steers.

    `state` has the graph's value for each parameter and buffer. Such a bias has an entry for each
    expert, is added to scores, and reaches the layer only through the indices that those give.
    """
    if not graph.expert_parameters():
        return ()
    nodes = graph.nodes
    counts = {graph.shape_of(node.operands[4])[0] for node in nodes if node.name == _LAYER}
    sizes = {
        name: math.prod(graph.shape_of(value))
        for name, value in state.items()
        if value >= 0 and graph.is_real(value)
    }
    roles = {state[name]: {(name, _Role.ITSELF)} for name in sizes if sizes[name] in counts}
    found: dict[tuple[str, str], None] = {}
    for index, node in enumerate(nodes):
        given = [roles.get(value, set()) for value in node.operands]
        if node.name == _LAYER:
            path = next(call.path for call in reversed(calls) if index in call.nodes)
            count = graph.shape_of(node.operands[4])[0]
            others = {name for own in given for name, role in own if role is not _Role.CHOICE}
            names = {name for name, _ in given[1] if sizes[name] == count} - others
            found |= {(name, path): None for name in sorted(names)}
        elif sources := set().union(*given):
            for value in [value for value in (*node.results, *node.written) if value >= 0]:
                is_real = graph.is_real(value)
                roles[value] = {(name, _role_after(role, node, is_real)) for name, role in sources}
    return tuple(found)
