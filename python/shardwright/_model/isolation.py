"""Running a model to learn about it, in such a way that training does not notice."""

import copy
import functools
import random
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from shardwright._compat import dynamo
from shardwright._compat.modules import buffer_table, hook_tables, is_stored_buffer
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._tensor.random import generators_of
from shardwright._tensor.tensor import whole

GeneratorStates = list[tuple[torch.Generator, torch.Tensor]]
# Larger weights are written only in ways that can be repeated, as by `max_norm`.
_MOST_SAVED_ELEMENTS = 1 << 20

PythonStates = tuple[Any, Any]


def _identities(container: Any) -> list[int]:
    return list(map(id, chain(*container.items()) if isinstance(container, dict) else container))


@contextmanager
def restoring_attributes(tables: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Gives objects' attribute tables back their entries, and the containers in them theirs."""
    containers: list[Any] = list(tables)
    containers += [
        value
        for attributes in containers
        for value in attributes.values()
        if isinstance(value, dict | list | set)
    ]
    contents = [copy.copy(container) for container in containers]
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            if _identities(container) != _identities(content):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)


def generator_states(device: torch.device) -> GeneratorStates:
    return [(generator, generator.get_state()) for generator in generators_of(device)]


def set_generator_states(states: GeneratorStates) -> None:
    for generator, state in states:
        generator.set_state(state)


def have_advanced(states: GeneratorStates) -> bool:
    return not all(generator.get_state().equal(state) for generator, state in states)


def python_generator_states() -> PythonStates:
    """Returns the states of Python's and NumPy's global generators, in a form that compares."""
    kind, key, *rest = cast(tuple[Any, ...], np.random.get_state())
    return random.getstate(), (kind, key.tolist(), *rest)


def set_python_generator_states(states: PythonStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


@contextmanager
def restoring_generators(device: torch.device, with_python: bool) -> Iterator[GeneratorStates]:
    """Gives torch's generators back their states, and if asked those of Python and NumPy."""
    others = python_generator_states() if with_python else None
    states = generator_states(device)
    try:
        yield states
    finally:
        if others:
            set_python_generator_states(others)
        set_generator_states(states)


class SavedState:
    """Copies of what a forward pass may write to, with which it can be undone."""

    def __init__(self, model: nn.Module, with_parameters: bool) -> None:
        self._parameters = [
            (parameter, parameter.detach().clone())
            for parameter in (model.parameters() if with_parameters else ())
            if parameter.numel() <= _MOST_SAVED_ELEMENTS
        ]
        self._saved = [
            (buffer_table(module), name, buffer, buffer.detach().clone())
            for module in modules_in(model)
            for name, buffer in buffer_table(module).items()
            if buffer is not None and is_stored_buffer(module, name)
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, values in self._parameters:
            parameter.copy_(values)
        for table, name, buffer, values in self._saved:
            table[name] = buffer.copy_(values)


@contextmanager
def isolated(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Lets the caller change the model and run it eagerly, and undoes all of that afterwards.

    The modules get back their mode, hooks, parameters and attributes, even those that a forward
    pass caches. The random generators get back their states. Only writes into tensors remain.
    """
    with (
        dynamo.without_compiling(),
        restoring_attributes(map(vars, modules_in(model))),
        restoring_generators(device, with_python=True),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def _is_ours(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__module__", "")).partition(".")[0] == "shardwright"


def without_wrappers(function: Any) -> Any:
    """Returns what Shardwright's wrappers around a function call in the end."""
    while _is_ours(function) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def remove_parallelism(model: nn.Module) -> None:
    """Takes Shardwright's wrappers and hooks off an `isolated` model, so one rank can run it."""
    for module in modules_in(model):
        dynamo.undo_compile(module)
        for name, value in list(vars(module).items()):
            value = vars(module)[name] = without_wrappers(value)
            if _is_ours(value):
                del vars(module)[name]
        for hooks in hook_tables(module):
            for key in [key for key, hook in hooks.items() if _is_ours(hook)]:
                del hooks[key]


@contextmanager
def with_whole_weights(model: nn.Module) -> Iterator[None]:
    """Makes a split model a plain one for a while. All ranks enter it, and each holds all of it."""
    wholes = {id(weight): whole(weight.detach()) for weight in model.parameters()}
    with restoring_attributes(map(vars, modules_in(model))):
        remove_parallelism(model)
        with ParameterSlots(modules_in(model)).substituted(wholes):
            yield
