"""Runs a model once on tracing tensors, to learn its graph and its `ModelInfo`.

A tracing tensor is a distributed tensor on a mesh of this rank alone, whose operators are recorded.
A parameter's has only a shape, while ids and masks keep their values.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from shardwright import _C
from shardwright._compat.autograd import version_of
from shardwright._compat.modules import stored_buffers
from shardwright._job.devices import local_device
from shardwright._job.job import Job
from shardwright._model.annotations import recording_uses
from shardwright._model.batch import (
    Batch,
    choose_main_input,
    count_rows,
    map_sample_tensors,
    map_samples,
    map_tensors,
)
from shardwright._model.blocks import find_sites
from shardwright._model.calls import Call, follow_calls, tensor_attributes
from shardwright._model.info import CapturedModel, ModelInfo, TokenFlops, info_without_capture
from shardwright._model.isolation import isolated
from shardwright._model.kernel_search import FoundKernels, KernelRecorder
from shardwright._model.recording import Recording, record
from shardwright._model.slots import ParameterSlots, dressed_as, modules_in
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole

# A larger example is captured on a few of its rows, and its costs are scaled.
_LARGE_EXAMPLE = 1 << 18
_FEW_ROWS = 3

# Makes a library's models traceable for one run. Changes to the modules are undone for it.
Adaptation: TypeAlias = Callable[[nn.Module, Recording], AbstractContextManager[None]]


def _model_arguments(model: nn.Module, batch: Batch) -> dict[str, Any]:
    arguments = map_tensors(batch, whole)
    if "labels" not in inspect.signature(model.forward).parameters:
        arguments.pop("labels", None)
    return arguments


def _follow_nodes(module: nn.Module, capture: _C.Capture) -> list[range]:
    """Returns a list that gets the nodes of each call of an `isolated` module, with its hooks."""
    starts: list[int] = []
    calls: list[range] = []
    module.register_forward_pre_hook(lambda *_: starts.append(capture.node_count()), prepend=True)
    module.register_forward_hook(lambda *_: calls.append(range(starts.pop(), capture.node_count())))
    return calls


def _as_type(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)


def _inputs_that_meet_weights(
    graph: _C.Graph, inputs: Mapping[str, int], parameter_count: int
) -> set[str]:
    """Returns the inputs that meet a weight before any other input, as ids do and masks do not."""
    sources = {value: frozenset([name]) for name, value in inputs.items()}
    weights = set(range(parameter_count))
    found: set[str] = set()
    for node in graph.nodes:
        names = frozenset().union(*(sources.get(value, ()) for value in node.operands))
        sources.update(dict.fromkeys(node.results, names))
        if not weights.isdisjoint(node.operands):
            if not names:
                weights.update(node.results)
            elif len(names) == 1:
                found.update(names)
    return found


def _blocks_need_dispatch(graph: _C.Graph, calls: list[Call]) -> bool:
    """Returns whether blocks must run on distributed tensors.

    They must if the model draws random numbers, or if no weight comes between them and the loss to
    make that distributed.
    """
    end = max((call.nodes.stop for call in calls if call.is_block), default=0)
    has_head = any(node >= end for nodes in graph.uses_of_parameters() for node in nodes)
    return not has_head or graph.needs_dispatch_before(end)


def _token_flops(graph: _C.Graph, calls: list[Call], main_value: int) -> TokenFlops:
    shape = graph.shape_of(main_value) if main_value >= 0 else []
    length = max(shape[1], 1) if len(shape) > 1 else 1
    with_weights, between_activations = graph.row_flops([call.to_handle() for call in calls])
    return TokenFlops(with_weights / length, between_activations / length**2)


def _refuse_to_unpack(_: None) -> NoReturn:
    raise RuntimeError("the activation has not been kept")


@dataclass(frozen=True)
class _Tracer:
    """Captures a model with one type of floating-point numbers, if it is not to keep its own."""

    model: nn.Module
    mesh: _C.Mesh
    adapted: Adaptation
    dtype: torch.dtype | None
    known: ModelInfo
    example_rows: int

    def _tracing_state(self, recording: Recording) -> dict[int, torch.Tensor]:
        """Returns a tracing tensor for the id of each parameter and buffer."""
        capture, device, has_weights = recording.capture, self.mesh.device, recording.has_weights
        state = {}
        for parameter in self.model.parameters():
            data = parameter.detach().to(device if has_weights else "meta")
            data = _as_type(data.requires_grad_(parameter.requires_grad), self.dtype)
            traced = capture.tracing_tensor(data, _C.Role.PARAMETER, has_weights)
            state[id(parameter)] = dressed_as(parameter, traced)
        for buffer in self.model.buffers():
            data = buffer if buffer.is_meta else buffer.to(device)
            state[id(buffer)] = capture.tracing_tensor(data, _C.Role.OTHER, True)
        return state

    def _call_model(
        self, recording: Recording, state: Mapping[int, torch.Tensor], inputs: Batch
    ) -> tuple[list[tuple[str, str]], bool]:
        """Returns the attributes that it stores tensors in, and whether it updates buffers."""
        versions = {
            id(buffer): version_of(state[id(buffer)]) for buffer in stored_buffers(self.model)
        }
        before = tensor_attributes(self.model)
        slots = ParameterSlots(modules_in(self.model), with_buffers=True)
        with slots.substituted(state):
            with recording.watching():
                self.model(**inputs)
            reassigned = {id(slot.tensor) for slot in slots.reassigned(state)}
        stored = [
            key
            for key, tensors in tensor_attributes(self.model).items()
            if list(map(id, tensors)) != list(map(id, before.get(key, ())))
        ]
        return stored, any(
            key in reassigned or version_of(state[key]) != version
            for key, version in versions.items()
        )

    def _run(self, arguments: Batch, with_weights: bool, kernels: FoundKernels) -> CapturedModel:
        model, rows = self.model, count_rows(arguments)
        names = [name for name, _ in model.named_parameters()]
        with ExitStack() as stack:
            stack.enter_context(isolated(model, self.mesh.device))
            stack.enter_context(torch.enable_grad())
            recording = stack.enter_context(record(self.mesh, with_weights))
            capture = recording.capture
            uses = stack.enter_context(recording_uses(capture, len(names)))
            model.train()
            stack.enter_context(self.adapted(model, recording))
            recorder = KernelRecorder(capture, self.mesh, rows, kernels)
            stack.enter_context(recorder.recording(model))
            ranges = {
                path: _follow_nodes(model.get_submodule(path), capture)
                for path in find_sites(model)
            }
            calls = follow_calls(model, capture, lambda: recorder.is_apart)
            state = self._tracing_state(recording)
            inputs = map_sample_tensors(
                arguments,
                rows,
                lambda tensor: capture.tracing_tensor(
                    _as_type(tensor, self.dtype), _C.Role.BATCH, True
                ),
            )
            values = {
                name: capture.value_of(tensor)
                for name, tensor in inputs.items()
                if _C.is_distributed(tensor)
            }
            stored, updates_buffers = self._call_model(recording, state, inputs)
            graph = capture.graph()

        main_input = choose_main_input(
            model, arguments, lambda: _inputs_that_meet_weights(graph, values, len(names))
        )
        main_value = values[main_input] if main_input else -1
        info = replace(
            self.known,
            main_input=main_input,
            mixes_samples=graph.find_sample_mixing(),
            draws_random_numbers=recording.draws_random_numbers or bool(graph.random_nodes()),
            draws_in_python=recording.draws_in_python,
            updates_buffers=updates_buffers,
            path_depends_on_data=with_weights
            or recording.draws_in_python
            or recording.draws_plain_tensors
            or recording.reads_on_host(graph),
            blocks_need_dispatch=_blocks_need_dispatch(graph, calls),
            flops=_token_flops(graph, calls, main_value),
            kernel_functions=tuple(sorted(kernels.functions)),
            kernel_modules=tuple(sorted(kernels.modules)),
        )
        return CapturedModel(
            info, graph, names, calls, ranges, stored, uses, main_value, self.example_rows
        )

    def _run_finding_kernels(
        self, arguments: Batch, with_weights: bool, kernels: FoundKernels
    ) -> CapturedModel | None:
        """Runs the model again for as long as each failure shows another kernel of its own.

        Kernels really run, so they get few rows. Many take only half precision, which a step may
        get from autocast.
        """
        arguments = map_samples(arguments, count_rows(arguments), lambda tensor: tensor[:_FEW_ROWS])
        kernels.blames_values = False
        for casts in (False, True):
            count = -1
            while count < len(kernels) and not kernels.blames_values:
                count = len(kernels)
                with (
                    suppress(Exception),
                    kernels.searching(),
                    torch.autocast(self.mesh.device.type, torch.bfloat16)
                    if casts
                    else nullcontext(),
                ):
                    captured = self._run(arguments, with_weights, kernels)
                    return captured if kernels else None
        return None

    def capture(self, arguments: Batch) -> CapturedModel:
        """Tries with the weights' shapes alone, and then with their values."""
        arguments = map_tensors(arguments, lambda tensor: tensor.to(self.mesh.device))
        kernels = FoundKernels()
        try:
            return self._run(arguments, False, kernels)
        except Exception as error:
            if captured := self._run_finding_kernels(arguments, False, kernels):
                return captured
            if not isinstance(error, RuntimeError):
                raise
            if any(parameter.is_meta for parameter in self.model.parameters()):
                raise RuntimeError(
                    "the model could not be run without its weights. If it branches on values "
                    f"that depend on them, load them before calling parallelize. The cause: {error}"
                ) from error
        # Real activations are worth their memory only to a model that takes gradients itself.
        with suppress(Exception), saved_tensors_hooks(lambda _: None, _refuse_to_unpack):
            return self._run(arguments, True, kernels)
        try:
            return self._run(arguments, True, kernels)
        except Exception:
            if captured := self._run_finding_kernels(arguments, True, kernels):
                return captured
            raise


@functools.cache
def _lone_mesh(device: torch.device) -> _C.Mesh:
    """Returns a mesh that belongs to no job, so that one rank can capture alone."""
    return _C.Mesh.get(Job(None).communicator, _C.Grid([1], [0], []), device)


def capture_model(
    model: nn.Module,
    example: Batch,
    device_type: str,
    adapted: Adaptation,
    dtype: torch.dtype | None = None,
) -> CapturedModel:
    """Captures the model's forward pass on the example, and leaves the model as it was.

    `dtype` is the type that the model will compute with, if not its own.
    """
    mesh, known = _lone_mesh(local_device(device_type)), info_without_capture(model, example)
    arguments = _model_arguments(model, example)
    if (rows := count_rows(arguments)) == 1:
        # One sample cannot show whether samples affect each other.
        arguments = map_samples(arguments, 1, lambda tensor: torch.cat([tensor, tensor]))
    tracer = _Tracer(model, mesh, adapted, dtype, known, rows)
    # A model may expect its exact batch size, or casts that only a real step makes.
    refusals = RuntimeError, ValueError, IndexError, AssertionError
    size = sum(tensor.numel() for tensor in tensors_in(arguments))
    if rows > _FEW_ROWS and size > _LARGE_EXAMPLE:
        with suppress(*refusals):
            return tracer.capture(map_samples(arguments, rows, lambda tensor: tensor[:_FEW_ROWS]))
    if dtype is not None:
        with suppress(*refusals):
            return tracer.capture(arguments)
    return replace(tracer, dtype=None).capture(arguments)
