"""A traced graph of distributed tensors, cut into the pieces that become this rank's programs."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.autograd import base_of
from shardwright._compat.operators import without_dispatch_modes
from shardwright._job.agreement import agree
from shardwright._model.isolation import have_advanced, restoring_generators
from shardwright._parallel.compile.other_sizes import at_other_sizes
from shardwright._parallel.compile.program import Program, trace

# For each piece. One that has been dropped is recorded again, but not compiled again.
_MOST_PROGRAMS = 1024


class Lockstep(NamedTuple):
    """The ranks that run a block together, on tensors of the same shapes."""

    mesh: _C.Mesh
    ranks: Sequence[int]


class _Call(NamedTuple):
    lockstep: Lockstep
    # Calls a function of plain tensors under the compiler that was asked for.
    compile: Callable[..., Any]
    is_rehearsal: bool = False


_call: ContextVar[_Call] = ContextVar("shardwright_split_block")


@contextmanager
def _within(call: _Call) -> Iterator[None]:
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)


def running_with(lockstep: Lockstep) -> Any:
    return _within(_Call(lockstep, dynamo.as_asked_now(dynamo.compiled)))


def _on_any_rank(flags: Sequence[bool], inputs: Sequence[Any]) -> Sequence[int]:
    # Plain tensors may be a rank's own, which the others meet at another time or never.
    if not any(map(_C.is_distributed, inputs)):
        return flags
    mesh, ranks = _call.get().lockstep
    return agree(mesh.communicator, ranks, "the programs of a block", flags=flags).flags


def _describe(value: Any) -> Any:
    """Describes a value by facts that all ranks share, since they must record at the same time."""
    if not isinstance(value, torch.Tensor):
        return value
    place = _C.is_distributed(value) and (_C.mesh_of(value), repr(_C.layout_of(value).to_tuple()))
    return value.shape, value.stride(), value.dtype, value.requires_grad, place


def _split_dims(value: Any) -> object:
    """Says how an activation is split, whatever its sizes."""
    if not _C.is_distributed(value) or isinstance(value, torch.nn.Parameter):
        return None
    dims, pending, _ = _C.layout_of(value).to_tuple()
    return bool(pending), *(any(parts for _, parts, _ in factors) for factors in dims)


def _device_of(inputs: Sequence[Any]) -> torch.device:
    devices = [value.device for value in inputs if isinstance(value, torch.Tensor)]
    return max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))


@contextmanager
def _unseen() -> Iterator[None]:
    """What a checkpoint or an offload saves must not depend on whether this call records."""
    as_they_are = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda own: own)
    with as_they_are, without_dispatch_modes():
        yield


class _Piece:
    """Has a program for each kind of call."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._programs: OrderedDict[object, Program | str] = OrderedDict()

    def _record(self, inputs: Sequence[Any]) -> Program | str:
        def call_on(tensors: Sequence[torch.Tensor]) -> Any:
            given = iter(tensors)
            return self._forward(*(next(given) if torch.is_tensor(own) else own for own in inputs))

        with _unseen():
            program = trace(call_on, list(filter(torch.is_tensor, inputs)))
        (has_failed,) = _on_any_rank([isinstance(program, str)], inputs)
        is_void = has_failed and isinstance(program, Program)
        return "another rank cannot record it" if is_void else program

    def __call__(self, *inputs: Any) -> Any:
        call, tensors = _call.get(), list(filter(torch.is_tensor, inputs))
        if not tensors:
            return self._forward(*inputs)
        if call.is_rehearsal:
            self._record(inputs)
            return self._forward(*inputs)
        device = _device_of(inputs).type
        casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = torch.is_grad_enabled(), casts, *map(_describe, inputs)
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = self._record(inputs)
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        if isinstance(program, Program):
            return program.run(tensors, call.compile)
        # Without weights it has only a few cheap operators.
        if any(isinstance(tensor, torch.nn.Parameter) for tensor in tensors):
            dynamo.warn_of_eager_run("a part of a split block", program)
        return self._forward(*inputs)


class _Trial(fx.Interpreter):
    """Runs a graph, to find the nodes that no recording could repeat."""

    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(traced)
        self.extra_traceback = False
        self._inputs, self._device = inputs, _device_of(inputs)
        self._eager: set[fx.Node] = set()
        self._views_of_inputs: set[fx.Node] = set()
        # Those that give nothing, such as the beginning and the end of `no_grad`.
        self._effects: list[fx.Node] = []

    def run_node(self, node: fx.Node) -> Any:
        with restoring_generators(self._device, False) as states, _C.MoveRecording() as recording:
            result = super().run_node(node)
            if have_advanced(states) or recording.has_missed_calls() or dynamo.is_checkpoint(node):
                self._eager.add(node)
        if node.op.startswith("call") and torch.is_tensor(result):
            if any(base_of(result) is own for own in self._inputs):
                self._views_of_inputs.add(node)
        elif node.op.startswith("call") and not isinstance(result, int | float | tuple | list):
            self._effects.append(node)
        return result

    def eager_nodes(self) -> list[bool]:
        """Flags those that draw random numbers, checkpoint, talk to other ranks by themselves as
        attention does under cp, or pass a view of an input on to such a node or to the caller."""
        nodes, had_gradients = list(self.graph.nodes), torch.is_grad_enabled()
        with torch.set_grad_enabled(had_gradients):
            self.run(*self._inputs)
            if torch.is_grad_enabled() != had_gradients:
                return [True] * len(nodes)
        for node in reversed(self.graph.nodes):
            leaves = any(user.op == "output" or user in self._eager for user in node.users)
            if leaves and node in self._views_of_inputs:
                self._eager.add(node)
        # A program does not repeat a change of mode, so no cut may lie within one.
        if self._eager and self._effects:
            first, last = nodes.index(self._effects[0]), nodes.index(self._effects[-1])
            self._eager.update(nodes[first : last + 1])
        return [node in self._eager for node in nodes]


def _copies_of(inputs: Sequence[Any]) -> list[Any]:
    """A graph may write to its inputs."""
    return [
        value.detach().requires_grad_(value.requires_grad).clone()
        if torch.is_tensor(value)
        else value
        for value in inputs
    ]


class GlobalGraph:
    def __init__(self, traced: fx.GraphModule) -> None:
        self._traced = traced
        # By the ranks that have made it together, and their mesh, which says how attention runs.
        self._cuts: dict[object, Callable[..., Any]] = {}
        self._rehearsed: set[object] = set()

    def _cut_around_eager_nodes(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        with _unseen():
            flags = _on_any_rank(_Trial(self._traced, _copies_of(inputs)).eager_nodes(), inputs)
        if not any(flags):
            return _Piece(self._traced.forward)
        # Runs of eager nodes get the odd numbers.
        changes = (bool(one) != bool(other) for one, other in itertools.pairwise([False, *flags]))
        counts = itertools.accumulate(map(int, changes))
        numbers = dict(zip(self._traced.graph.nodes, counts, strict=True))
        cut = split_module(
            self._traced, self._traced, numbers.__getitem__, keep_original_order=True
        )
        for name, part in cut.named_children():
            if name.startswith("submod_") and int(name.rpartition("_")[2]) % 2 == 0:
                part.forward = _Piece(part.forward)
        return cut.forward

    def _rehearse(self, cut: Callable[..., Any], inputs: Sequence[Any]) -> None:
        """Records the pieces at other sizes first, which shows the numbers that go with those."""
        for others in at_other_sizes(self._traced, inputs):
            with (
                _within(_call.get()._replace(is_rehearsal=True)),
                restoring_generators(_device_of(inputs), False),
                _unseen(),
                torch.set_grad_enabled(torch.is_grad_enabled()),
                # The graph may take only some sizes. A second real one then shows the same.
                suppress(RuntimeError, ValueError, IndexError),
            ):
                cut(*_copies_of(others))

    def run(self, *inputs: Any) -> Any:
        if (lockstep := _call.get().lockstep) not in self._cuts:
            self._cuts[lockstep] = self._cut_around_eager_nodes(inputs)
        kind = torch.is_grad_enabled(), lockstep, *map(_split_dims, inputs)
        if kind not in self._rehearsed:
            self._rehearsed.add(kind)
            self._rehearse(self._cuts[lockstep], inputs)
        return self._cuts[lockstep](*inputs)
