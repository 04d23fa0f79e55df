"""The Python state that a loss function can reach without a call: counters, logs and caches."""

import functools
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

# Larger tables are data, and copying them for each step would take long.
_MOST_ENTRIES = 256
_MOST_DEPTH = 4
_NUMBERS = bool, int, float


class LossState:
    """Remembers that state, to tell what has changed it and to undo a call that did not count."""

    def __init__(self, loss_fn: Callable[..., Any] | None) -> None:
        self.loss_fn = loss_fn
        self._cells: list[tuple[CellType, Any]] = []
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._globals: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._lists: list[tuple[list[Any], int, list[Any]]] = []
        self._seen: set[int] = set()
        self._visit(loss_fn, 0)

    def _visit(self, value: Any, depth: int) -> None:
        is_skipped = isinstance(value, (torch.Tensor, ModuleType, type, str, *_NUMBERS))
        if is_skipped or value is None or depth > _MOST_DEPTH or id(value) in self._seen:
            return
        self._seen.add(id(value))
        for part in self._remember(value, depth):
            self._visit(part, depth + 1)

    def _remember(self, value: Any, depth: int) -> list[Any]:
        """Notes what the value holds now, and returns the parts to look into."""
        if isinstance(value, FunctionType):
            return self._remember_function(value)
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, list):
            self._lists.append((value, len(value), value[:_MOST_ENTRIES]))
            return []
        table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if not isinstance(table, dict) or len(table) > _MOST_ENTRIES:
            return []
        # The model is no part of its loss, but a module that is the loss function is.
        if isinstance(value, nn.Module) and depth > 0:
            return []
        self._tables.append((table, dict(table)))
        # Any object that another holds is too far away, and another thread may be writing to it.
        return [part for part in table.values() if isinstance(part, dict | list)]

    def _remember_function(self, function: FunctionType) -> list[Any]:
        cells = []
        for cell in function.__closure__ or ():
            if cell != CellType():
                cells.append((cell, cell.cell_contents))
        self._cells += cells
        scope = function.__globals__
        named = {name: scope[name] for name in function.__code__.co_names if name in scope}
        self._globals.append((scope, named))
        # A library's functions keep nothing of the user's.
        own = [
            value
            for value in named.values()
            if not isinstance(value, FunctionType) or value.__globals__ is scope
        ]
        return [*(value for _, value in cells), *own, *(function.__defaults__ or ())]

    def _changes(self) -> Iterator[tuple[Any, Any]]:
        """Yields each old value with the one in its place, which is None if there was none."""
        for cell, before in self._cells:
            yield before, cell.cell_contents
        for scope, named in self._globals:
            yield from ((before, scope.get(name)) for name, before in named.items())
        for table, entries in self._tables:
            yield from ((entries.get(key), value) for key, value in table.items())
        for items, length, first in self._lists:
            yield from zip(first, items, strict=False)
            yield from ((None, item) for item in items[length:])

    def has_new_numbers(self) -> bool:
        """Returns whether a number has changed, as a count of steps does."""
        return any(
            isinstance(before, _NUMBERS)
            and before is not now
            and before == before
            and before != now
            for before, now in self._changes()
            if isinstance(now, _NUMBERS)
        )

    def new_values(self) -> list[Any]:
        return [now for before, now in self._changes() if before is not now]

    def restore(self) -> None:
        for cell, before in self._cells:
            cell.cell_contents = before
        for scope, named in self._globals:
            scope.update(named)
        for table, entries in self._tables:
            for key in table.keys() - entries.keys():
                del table[key]
            table.update(entries)
        for items, length, first in self._lists:
            del items[length:]
            items[: len(first)] = first
