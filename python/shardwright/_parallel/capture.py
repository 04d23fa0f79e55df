"""Runs a model once on stand-ins, to learn its graph."""

import copy
import inspect
import pickle
import random
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwright import _C
from shardwright._mesh import DeviceMesh
from shardwright._parallel.batch import Batch, count_rows, map_samples, map_tensors
from shardwright._parallel.calls import Call, follow_calls, tensor_attributes
from shardwright._tensor import whole


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


@contextmanager
def _training_without_trace(model: nn.Module) -> Iterator[None]:
    """Training mode, after which even the attributes that a forward pass caches are as before."""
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
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            if list(map(id, _items(container))) != list(map(id, _items(content))):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)


def _model_arguments(model: nn.Module, batch: Batch, device: torch.device) -> dict[str, Any]:
    arguments = map_tensors(batch, lambda tensor: whole(tensor).to(device))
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
    """Every call of a module, if that was asked for."""
    stored: list[tuple[str, str]]
    """The modules' attributes that it has put tensors in, if calls were asked for."""
    rows: int
    example_rows: int
    draws_in_python: bool
    """Whether it has used the global generator of `random` or of NumPy."""


def _note_calls(module: nn.Module, capture: _C.Capture) -> list[range]:
    """The hooks go when the model's attributes are restored."""
    starts: list[int] = []
    calls: list[range] = []
    module.register_forward_pre_hook(lambda *_: starts.append(capture.node_count()), prepend=True)
    module.register_forward_hook(lambda *_: calls.append(range(starts.pop(), capture.node_count())))
    return calls


def _run(
    model: nn.Module,
    arguments: Batch,
    mesh: DeviceMesh,
    followed: Collection[str] | None,
    with_weights: bool,
) -> tuple[_C.Graph, dict[str, list[range]], list[Call], list[tuple[str, str]]]:
    with _training_without_trace(model), _C.Capture(mesh._handle) as capture:
        ranges = {path: _note_calls(model.get_submodule(path), capture) for path in followed or ()}
        calls = follow_calls(model, capture) if followed is None else []
        state = {
            name: capture.stand_in(parameter, _C.Role.PARAMETER, with_weights)
            for name, parameter in model.named_parameters()
        }
        for name, buffer in model.named_buffers():
            state[name] = capture.stand_in(
                buffer if buffer.is_meta else buffer.to(mesh._handle.device),
                _C.Role.OTHER,
                True,
            )
        stand_ins = map_samples(
            arguments,
            count_rows(arguments),
            lambda tensor: capture.stand_in(tensor, _C.Role.BATCH, True),
        )
        before = tensor_attributes(model) if followed is None else {}
        torch.func.functional_call(model, state, (), stand_ins)
        stored = [
            key
            for key, tensors in (tensor_attributes(model) if followed is None else {}).items()
            if list(map(id, tensors)) != list(map(id, before.get(key, ())))
        ]
        return capture.graph(), ranges, calls, stored


def _python_random_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def capture_graph(
    model: nn.Module, batch: Batch, mesh: DeviceMesh, followed: Collection[str] | None
) -> Captured:
    """With `followed` None, it lists all calls of modules."""
    own_mesh = DeviceMesh(mesh.device_type, [mesh.get_rank()])
    arguments = _model_arguments(model, batch, mesh._handle.device)
    if (example_rows := count_rows(arguments)) == 1:
        # One sample cannot show whether samples affect each other.
        arguments = map_samples(arguments, 1, lambda tensor: torch.cat([tensor, tensor]))
    before = _python_random_states()

    def capture(with_weights: bool) -> Captured:
        found = _run(model, arguments, own_mesh, followed, with_weights)
        return Captured(
            *found, max(example_rows, 2), example_rows, _python_random_states() != before
        )

    try:
        return capture(with_weights=False)
    except (RuntimeError, NotImplementedError) as error:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise RuntimeError(
                "the model could not be run without its weights. If it branches on values that "
                f"depend on them, load them before calling parallelize. The cause: {error}"
            ) from error
    return capture(with_weights=True)
