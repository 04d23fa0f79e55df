"""One run of a model on tracing tensors: its graph, and what it does that no graph shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch.overrides import TorchFunctionMode

from shardwright import _C
from shardwright._model.isolation import generator_states, have_advanced, python_generator_states
from shardwright._tensor.nested import tensors_in

# The functions that hand a tensor's values to Python. Operators on tracing tensors that do so,
# or whose shapes depend on values, are also marked in the graph.
HOST_READS = frozenset(
    {"item", "tolist", "numpy", "nonzero", "is_nonzero", "equal", "allclose", "__array__"}
    | {"__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__"}
)


@dataclass
class Recording:
    capture: _C.Capture
    mesh: _C.Mesh
    has_weights: bool
    """Whether the parameters' tracing tensors have values, and not only shapes."""
    splits_tokens: bool = False
    """Whether the model is to run under cp, whose exchanges then leave marks in the graph."""
    draws_random_numbers: bool = False
    """From any generator."""
    draws_plain_tensors: bool = False
    draws_in_python: bool = False
    _reads_on_host: bool = False
    _harmless_nodes: list[range] = field(default_factory=list)

    def reads_on_host(self, graph: _C.Graph) -> bool:
        """Returns whether the model has read a tensor's values.

        Any tensor counts, because one that is plain may still derive from the batch.
        """
        return self._reads_on_host or any(
            all(node not in harmless for harmless in self._harmless_nodes)
            for node in graph.nodes_that_read_data()
        )

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what the code in it reads on the host, and which generators it draws from."""
        before, torch_states = python_generator_states(), generator_states(self.mesh.device)
        with _HostWatcher():
            yield
        self.draws_in_python = python_generator_states() != before
        self.draws_random_numbers |= (
            self.draws_in_python or self.draws_plain_tensors or have_advanced(torch_states)
        )


_current: ContextVar[Recording | None] = ContextVar("shardwright_recording", default=None)


def current_recording() -> Recording | None:
    return _current.get()


@contextmanager
def record(mesh: _C.Mesh, has_weights: bool) -> Iterator[Recording]:
    """Begins a recording. What runs in it stays out of any outer one."""
    with _C.Capture(mesh) as capture:
        token = _current.set(recording := Recording(capture, mesh, has_weights))
        try:
            yield recording
        finally:
            _current.reset(token)


@contextmanager
def ignoring_host_reads() -> Iterator[None]:
    """Marks code whose reads choose among kernels, but never among the model's modules."""
    if (recording := _current.get()) is None:
        yield
        return
    before, first_node = recording._reads_on_host, recording.capture.node_count()
    try:
        yield
    finally:
        recording._reads_on_host = before
        recording._harmless_nodes.append(range(first_node, recording.capture.node_count()))


class _HostWatcher(TorchFunctionMode):
    """Sees the calls that dispatch does not: those on plain tensors, and `tolist`."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, recording = keywords or {}, _current.get()
        name = getattr(function, "__name__", "")
        if recording is None or name == "__get__":
            return function(*arguments, **keywords)
        recording._reads_on_host |= name in HOST_READS
        if any(map(_C.is_distributed, tensors_in(arguments))):
            return function(*arguments, **keywords)
        states = generator_states(recording.mesh.device)
        result = function(*arguments, **keywords)
        if keywords.get("generator") is not None or have_advanced(states):
            recording.draws_plain_tensors = True
        return result
