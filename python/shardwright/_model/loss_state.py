"""The Python state that a loss can reach without a call: counters, logs and caches."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

# Larger tables and modules are data and models, and copying them for each step would take long.
_MOST_ENTRIES = 256
_MOST_MODULES = 8
_MOST_DEPTH = 6
_NUMBERS = bool, int, float
_EMPTY_CELL = CellType()


class Change(NamedTuple):
    before: Any
    """None for an entry that is new."""
    now: Any

    @property
    def is_update(self) -> bool:
        """Returns whether a number or a tensor has got another value, unlike a cache or a log."""
        if isinstance(self.before, _NUMBERS) and isinstance(self.now, _NUMBERS):
            return self.before != self.now
        kinds = torch.Tensor, *_NUMBERS
        return isinstance(self.before, kinds) and isinstance(self.now, kinds)


def _is_large(module: nn.Module) -> bool:
    return next(islice(module.modules(), _MOST_MODULES, None), None) is not None


class LossState:
    """Remembers that state, to tell what has changed it and to undo a call that did not count."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., Any] | None) -> None:
        """Of the model it has only the root's own attributes, since the root computes its loss."""
        self._cells: list[tuple[CellType, Any]] = []
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        # These have only the entries that a function names.
        self._globals: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._lists: list[tuple[list[Any] | deque[Any], int, list[Any]]] = []
        self._seen = {id(model)}
        self._tables.append((vars(model), dict(vars(model))))
        self._visit(loss_fn, 0)

    def _visit(self, value: Any, depth: int) -> None:
        is_skipped = isinstance(value, (torch.Tensor, ModuleType, type, str, *_NUMBERS))
        if is_skipped or value is None or depth > _MOST_DEPTH or id(value) in self._seen:
            return
        self._seen.add(id(value))
        for part in self._remember(value):
            self._visit(part, depth + 1)

    def _remember(self, value: Any) -> list[Any]:
        """Notes what the value holds now, and returns the parts to look into."""
        if isinstance(value, FunctionType):
            return self._remember_function(value)
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, list | deque):
            kept = list(value) if isinstance(value, deque) else value[:_MOST_ENTRIES]
            self._lists.append((value, len(value), kept))
            return []
        table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if not isinstance(table, dict) or len(table) > _MOST_ENTRIES:
            return []
        if isinstance(value, nn.Module) and _is_large(value):
            return []
        self._tables.append((table, dict(table)))
        # Other objects in it may belong to other threads, as a trainer's loader does.
        followed = dict, list, deque, nn.Module
        return [part for part in table.values() if isinstance(part, followed)]

    def _remember_function(self, function: FunctionType) -> list[Any]:
        closure = function.__closure__ or ()
        cells = [(cell, cell.cell_contents) for cell in closure if cell != _EMPTY_CELL]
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

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        for cell, before in self._cells:
            yield before, cell.cell_contents
        for scope, named in self._globals:
            yield from ((before, scope.get(name)) for name, before in named.items())
        for table, entries in self._tables:
            yield from zip(map(entries.get, table), table.values(), strict=True)
        for items, length, kept in self._lists:
            if isinstance(items, list):
                yield from zip(kept, items, strict=False)
                yield from ((None, item) for item in items[length:])
            else:
                # A full deque moves its items along, and updates none.
                known = set(map(id, kept))
                yield from ((None, item) for item in items if id(item) not in known)

    def changes(self) -> list[Change]:
        return [Change(before, now) for before, now in self._pairs() if before is not now]

    def restore(self) -> None:
        for cell, before in self._cells:
            cell.cell_contents = before
        for scope, named in self._globals:
            scope.update(named)
        for table, entries in self._tables:
            for key in table.keys() - entries.keys():
                del table[key]
            table.update(entries)
        for items, length, kept in self._lists:
            if isinstance(items, deque):
                items.clear()
                items.extend(kept)
            else:
                del items[length:]
                items[: len(kept)] = kept
