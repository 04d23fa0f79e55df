"""What a scan over tokens costs, for a graph that has one node in the place of its loop."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from shardwright import _C
from shardwright._hf.sequence_calls import SequenceCall
from shardwright._model.kernels import recording_kernels
from shardwright._model.recording import record

# The tokens that scans work on at once, unless a call says otherwise.
_USUAL_CHUNK = 64
_assumes_libraries = ContextVar("shardwright_assumes_kernel_libraries", default=False)
_known: dict[object, _C.InnerWork] = {}


@contextmanager
def assuming_kernel_libraries(assumes: bool) -> Iterator[None]:
    """Prices scans as their libraries' kernels, which a cluster has though this host may not."""
    token = _assumes_libraries.set(assumes)
    try:
        yield
    finally:
        _assumes_libraries.reset(token)


def _work_of_kernel(call: SequenceCall, chunk: int) -> _C.InnerWork:
    """Each token updates and reads the state, which is written out once for each chunk."""
    assert call.interface.state is not None
    extents, size = call.extents, call.leading.element_size()
    updates = extents["t"] * math.prod(extents[letter] for letter in call.interface.state[1])
    states = 4 * updates / chunk
    moved = sum(tensor.numel() * size for tensor in (*call.tensors.values(), call.leading))
    forward = [6, 6, 2 * moved + 2 * states, 8 * updates]
    return _C.InnerWork(forward, [3 * figure for figure in forward], size, 0, 2 * states)


def _work_of_operators(call: SequenceCall, mesh: _C.Mesh, length: int) -> _C.InnerWork:
    with recording_kernels(None), record(mesh, False) as recording, torch.enable_grad():
        capture, operands = recording.capture, {}
        for name, tensor in call.tensors.items():
            sizes = itertools.zip_longest(call.letters[name], tensor.shape)
            shape = [length if letter == "t" else extent for letter, extent in sizes]
            empty = torch.empty(shape, dtype=tensor.dtype, device="meta")
            empty.requires_grad_(tensor.requires_grad)
            operands[name] = capture.tracing_tensor(empty, _C.Role.PARAMETER, False)
        results = call.replaced(operands).run()
        return capture.graph().work_within(list(map(capture.value_of, results)))


def work_of_scan(call: SequenceCall, mesh: _C.Mesh, is_from_library: bool) -> _C.InnerWork:
    """Plain PyTorch is followed over one chunk and over two, and taken to go on like that."""
    chunk, length = call.values.get("chunk_size") or _USUAL_CHUNK, call.extents["t"]
    if is_from_library or _assumes_libraries.get():
        return _work_of_kernel(call, chunk)
    types = [(own.shape, own.dtype, own.requires_grad) for own in call.tensors.values()]
    if (key := (call.function, chunk, call.returns_state, *types)) not in _known:
        work = _work_of_operators(call, mesh, length if length <= 2 * chunk else chunk)
        if length > 2 * chunk:
            work = work.extrapolated(_work_of_operators(call, mesh, 2 * chunk), length / chunk - 1)
        _known[key] = work
    return _known[key]
