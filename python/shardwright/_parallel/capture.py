"""Runs a model once on stand-ins, to learn its graph."""

import copy
import functools
import inspect
import pickle
import random
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from shardwright import _C
from shardwright._compile import dynamo
from shardwright._job import Job, local_device
from shardwright._nested import tensors_in
from shardwright._parallel.annotations import Use, recording_uses
from shardwright._parallel.batch import Batch, count_rows, main_input_of, map_samples, map_tensors
from shardwright._parallel.calls import Call, follow_calls, stored_buffers, tensor_attributes
from shardwright._parallel.experts import route_experts
from shardwright._parallel.masks import masks_as_shapes
from shardwright._tensor import whole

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
    arguments: Batch,
    mesh: _C.Mesh,
    followed: Collection[str],
    dtype: torch.dtype | None,
    long_row: int,
    with_weights: bool,
) -> Captured:
    parameters = dict(model.named_parameters())
    with (
        dynamo.without_compiling(),
        _training_without_trace(model),
        _C.Capture(mesh) as capture,
        recording_uses(capture, len(parameters)) as uses,
        nullcontext() if with_weights else masks_as_shapes(mesh, long_row),
    ):
        route_experts(model)
        ranges = {path: _note_calls(model.get_submodule(path), capture) for path in followed}
        calls = follow_calls(model, capture)
        state = {}
        for name, parameter in parameters.items():
            own = (
                parameter
                if with_weights
                else parameter.detach().to("meta").requires_grad_(parameter.requires_grad)
            )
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
            capture.graph(), ranges, calls, stored, uses, list(parameters), updates, main_value
        )


@functools.cache
def _lone_mesh(device: torch.device) -> _C.Mesh:
    """It belongs to no job, so one rank can capture alone."""
    return _C.Mesh.get(Job(None).communicator, _C.Grid([1], [0], []), device)


def _python_random_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _refuse_to_unpack(_: None) -> NoReturn:
    raise RuntimeError("the activation has not been kept")


def _capture(model: nn.Module, run: Callable[[bool], Captured]) -> Captured:
    try:
        return run(False)
    except (RuntimeError, NotImplementedError) as error:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise RuntimeError(
                "the model could not be run without its weights. If it branches on values that "
                f"depend on them, load them before calling parallelize. The cause: {error}"
            ) from error
    # Real activations are worth their memory only to a model that takes gradients itself.
    with suppress(RuntimeError), saved_tensors_hooks(lambda _: None, _refuse_to_unpack):
        return run(True)
    return run(True)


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
                captured = _capture(
                    model,
                    functools.partial(_run, model, moved, mesh, followed, own_dtype, long_row),
                )
                break
        draws = pickle.dumps(_python_random_states()) != pickle.dumps(before)
        return replace(captured, example_rows=rows, draws_in_python=draws)
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
