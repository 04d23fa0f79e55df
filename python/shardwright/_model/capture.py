"""Runs a model once on stand-ins, to learn its graph."""

import copy
import functools
import inspect
import pickle
import random
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._hf.attention_kernels import localize_attention, recording_attention
from shardwright._hf.experts import route_experts
from shardwright._hf.masks import masks_as_shapes
from shardwright._job.devices import local_device
from shardwright._job.job import Job
from shardwright._model.annotations import Use, recording_uses
from shardwright._model.batch import Batch, count_rows, main_input_of, map_samples, map_tensors
from shardwright._model.calls import Call, follow_calls, stored_buffers, tensor_attributes
from shardwright._model.kernel_search import FoundKernels, KernelRecorder
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole

# A larger example is captured on a few of its rows, and its costs are scaled.
_LARGE_EXAMPLE = 1 << 18
_FEW_ROWS = 3
# From this length on, a mask is too large to be built for a capture.
LONG_ROW = 2048


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


@contextmanager
def _training_without_trace(model: nn.Module) -> Iterator[None]:
    """Training mode with gradients, which a model may branch on or take. Afterwards even the
    attributes that a forward pass caches are as before."""
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [
        value
        for state in containers
        for value in state.values()
        if isinstance(value, dict | list | set)
    ]
    contents = [copy.copy(container) for container in containers]
    try:
        model.train()
        with torch.enable_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            if list(map(id, _items(container))) != list(map(id, _items(content))):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)


def _model_arguments(model: nn.Module, batch: Batch) -> dict[str, Any]:
    arguments = map_tensors(batch, whole)
    if "labels" not in inspect.signature(model.forward).parameters:
        arguments.pop("labels", None)
    return arguments


@dataclass(frozen=True)
class Captured:
    graph: _C.Graph
    """It numbers parameters in the order of `named_parameters`."""
    ranges: dict[str, list[range]]
    """The operators that each call of the followed modules ran, their hooks included."""
    calls: list[Call]
    stored: list[tuple[str, str]]
    """The modules' attributes that it has put tensors in."""
    uses: list[Use]
    parameter_names: list[str]
    updates_buffers: bool
    """Whether running it changes the model's stored buffers, as batch norm does."""
    main_value: int
    """The graph's value for the input that is split, or -1."""
    kernel_functions: tuple[str, ...]
    kernel_modules: tuple[str, ...]
    """What launches the model's own kernels, as in a Plan."""
    example_rows: int = 0
    draws_in_python: bool = False
    """Whether it has used the global generator of `random` or of NumPy."""

    def blocks_need_dispatch(self) -> bool:
        """They do if the model draws random numbers, or if no weight comes between them and the
        loss to make that distributed."""
        end = max((call.nodes.stop for call in self.calls if call.is_block), default=0)
        has_head = any(node >= end for nodes in self.graph.uses_of_parameters() for node in nodes)
        return not has_head or self.graph.needs_dispatch_before(end)


def _note_calls(module: nn.Module, capture: _C.Capture) -> list[range]:
    """The hooks go when the model's attributes are restored."""
    starts: list[int] = []
    calls: list[range] = []
    module.register_forward_pre_hook(lambda *_: starts.append(capture.node_count()), prepend=True)
    module.register_forward_hook(lambda *_: calls.append(range(starts.pop(), capture.node_count())))
    return calls


def _as_type(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)


def _run(
    model: nn.Module,
    mesh: _C.Mesh,
    followed: Collection[str],
    dtype: torch.dtype | None,
    long_row: int,
    arguments: Batch,
    with_weights: bool,
    kernels: FoundKernels,
) -> Captured:
    parameters = dict(model.named_parameters())
    with (
        dynamo.without_compiling(),
        _training_without_trace(model),
        _C.Capture(mesh) as capture,
        recording_uses(capture, len(parameters)) as uses,
        nullcontext() if with_weights else masks_as_shapes(mesh, long_row),
        recording_attention(capture, None if with_weights else mesh),
        ExitStack() as later,
    ):
        route_experts(model)
        recorder = KernelRecorder(capture, mesh, count_rows(arguments), kernels)
        later.enter_context(recorder.recording(model))
        ranges = {path: _note_calls(model.get_submodule(path), capture) for path in followed}
        calls = follow_calls(model, capture, lambda: recorder.is_apart)
        state = {}
        for name, parameter in parameters.items():
            own = parameter.detach().to(mesh.device if with_weights else "meta")
            own.requires_grad_(parameter.requires_grad)
            state[name] = capture.stand_in(_as_type(own, dtype), _C.Role.PARAMETER, with_weights)
            state[name].__class__ = type(parameter)
            vars(state[name]).update(vars(parameter))
        for name, buffer in model.named_buffers():
            state[name] = capture.stand_in(
                buffer if buffer.is_meta else buffer.to(mesh.device), _C.Role.OTHER, True
            )
        stand_ins = map_samples(
            arguments,
            count_rows(arguments),
            lambda tensor: capture.stand_in(_as_type(tensor, dtype), _C.Role.BATCH, True),
        )
        main = main_input_of(model, stand_ins)
        main_value = capture.value_of(stand_ins[main]) if main else -1
        kept = set(map(id, stored_buffers(model)))
        buffers = {
            name: (state[name], state[name]._version)
            for name, one in model.named_buffers()
            if id(one) in kept
        }
        before = tensor_attributes(model)
        torch.func.functional_call(model, state, (), stand_ins)
        stored = [
            key
            for key, tensors in tensor_attributes(model).items()
            if list(map(id, tensors)) != list(map(id, before.get(key, ())))
        ]
        updates = any(
            state[name] is not one or one._version != version
            for name, (one, version) in buffers.items()
        )
        return Captured(
            capture.graph(),
            ranges,
            calls,
            stored,
            uses,
            list(parameters),
            updates,
            main_value,
            tuple(sorted(kernels.functions)),
            tuple(sorted(kernels.modules)),
        )


@functools.cache
def _lone_mesh(device: torch.device) -> _C.Mesh:
    """It belongs to no job, so one rank can capture alone."""
    return _C.Mesh.get(Job(None).communicator, _C.Grid([1], [0], []), device)


def _python_random_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _refuse_to_unpack(_: None) -> NoReturn:
    raise RuntimeError("the activation has not been kept")


# It takes the model's arguments, whether to use the weights' values, and the known kernels.
_Run: TypeAlias = Callable[[Batch, bool, FoundKernels], Captured]


def _capture_with_kernels(
    run: _Run, arguments: Batch, with_weights: bool, kernels: FoundKernels, device_type: str
) -> Captured | None:
    """Runs the model again for as long as each failure shows another kernel of its own.

    Kernels really run, so they get few rows. Many take only half precision, which a step may get
    from autocast.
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
                torch.autocast(device_type, torch.bfloat16) if casts else nullcontext(),
            ):
                captured = run(arguments, with_weights, kernels)
                return captured if kernels else None
    return None


def _capture(model: nn.Module, run: _Run, arguments: Batch, device_type: str) -> Captured:
    kernels = FoundKernels()
    try:
        return run(arguments, False, kernels)
    except Exception as error:
        if captured := _capture_with_kernels(run, arguments, False, kernels, device_type):
            return captured
        if not isinstance(error, RuntimeError):
            raise
        if any(parameter.is_meta for parameter in model.parameters()):
            raise RuntimeError(
                "the model could not be run without its weights. If it branches on values that "
                f"depend on them, load them before calling parallelize. The cause: {error}"
            ) from error
    # Real activations are worth their memory only to a model that takes gradients itself.
    with suppress(Exception), saved_tensors_hooks(lambda _: None, _refuse_to_unpack):
        return run(arguments, True, kernels)
    try:
        return run(arguments, True, kernels)
    except Exception:
        if captured := _capture_with_kernels(run, arguments, True, kernels, device_type):
            return captured
        raise


def capture_graph(
    model: nn.Module,
    batch: Batch,
    device_type: str,
    followed: Collection[str],
    dtype: torch.dtype | None = None,
    long_row: int = LONG_ROW,
) -> Captured:
    """`dtype` is the type that the model will compute with, if not its own."""
    mesh = _lone_mesh(local_device(device_type))
    localize_attention(model)
    arguments = _model_arguments(model, batch)
    if (rows := count_rows(arguments)) == 1:
        # One sample cannot show whether samples affect each other.
        arguments = map_samples(arguments, 1, lambda tensor: torch.cat([tensor, tensor]))
    attempts = [(arguments, dtype), *[(arguments, None)] * (dtype is not None)]
    if rows > _FEW_ROWS and sum(one.numel() for one in tensors_in(arguments)) > _LARGE_EXAMPLE:
        attempts.insert(0, (map_samples(arguments, rows, lambda tensor: tensor[:_FEW_ROWS]), dtype))
    before = _python_random_states()
    try:
        for index, (own, own_dtype) in enumerate(attempts):
            moved = map_tensors(own, lambda tensor: tensor.to(mesh.device))
            # A model may expect its exact batch size, or casts that only a real step makes.
            with suppress(
                *[RuntimeError, ValueError, IndexError, AssertionError]
                * (index + 1 < len(attempts))
            ):
                run = functools.partial(_run, model, mesh, followed, own_dtype, long_row)
                captured = _capture(model, run, moved, device_type)
                break
        draws = pickle.dumps(_python_random_states()) != pickle.dumps(before)
        return replace(captured, example_rows=rows, draws_in_python=draws)
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
