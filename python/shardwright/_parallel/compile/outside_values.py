"""The values outside a block's own attributes that its code names, and a program would freeze."""

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from shardwright._parallel.compile.program import is_constant

# Their globals are caches and registries, which may change on one rank alone.
_LIBRARIES = frozenset({"torch", "transformers", "peft", "shardwright", *sys.stdlib_module_names})


def _is_library(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0] in _LIBRARIES


@functools.cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Returns the names of the globals, attributes and keys that the code may read."""
    inner = (name for part in code.co_consts if type(part) is CodeType for name in _names_in(part))
    keys = (part for part in code.co_consts if type(part) is str)
    return tuple(dict.fromkeys((*code.co_names, *keys, *inner)))


def _tables_of(value: Any) -> list[Mapping[Any, Any]]:
    if isinstance(value, dict):
        return [value]
    if isinstance(value, ModuleType):
        return [] if _is_library(value) else [vars(value)]
    classes = (value if isinstance(value, type) else type(value)).__mro__
    own = [] if isinstance(value, type) else [getattr(value, "__dict__", {})]
    return own + [vars(kind) for kind in classes if not _is_library(kind)]


class _Walk:
    def __init__(self) -> None:
        self._seen: set[tuple[int, int]] = set()

    def values(self, value: Any, names: tuple[str, ...], owner: Any = None) -> Iterator[Any]:
        """Yields the data that code with these names can reach from a value that `owner` has."""
        if is_constant(value) or isinstance(value, torch.Tensor | list | tuple):
            yield value
        elif isinstance(value, MethodType | staticmethod | classmethod):
            yield from self.values(value.__func__, names, getattr(value, "__self__", owner))
        elif isinstance(value, property):
            yield from self.values(value.fget, names, owner)
        elif isinstance(value, FunctionType):
            yield from self._read_by(value, owner)
        elif (key := (id(value), id(names))) not in self._seen:
            self._seen.add(key)
            for table in _tables_of(value):
                for name in filter(table.__contains__, names):
                    yield from self.values(table[name], names, value)

    def _read_by(self, function: FunctionType, owner: Any) -> Iterator[Any]:
        if (key := (id(function), id(owner))) in self._seen:
            return
        self._seen.add(key)
        names = _names_in(function.__code__)
        reached = [getattr(function, "__wrapped__", None)]
        if not _is_library(function):
            reached += [owner, function.__globals__]
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # It may still be empty.
                    reached.append(cell.cell_contents)
        for value in reached:
            yield from self.values(value, names, owner)


def outside_values(modules: Sequence[nn.Module]) -> list[Any]:
    """Returns what the user's code in these modules may read from globals, closures and objects."""
    walk, names = _Walk(), ("forward",)
    return [value for module in modules for value in walk.values(module, names)]
