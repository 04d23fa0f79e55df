"""Walks the entries of a batch, at any depth, under names such as "targets['boxes']"."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardwright._compat.pytree import tree_flatten, tree_unflatten

SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})


def is_array(value: Any) -> bool:
    """Returns whether it is a tensor or a NumPy array with a first dimension."""
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def is_list(value: Any) -> bool:
    """Returns whether it is a sequence of like things. A named tuple is a record instead."""
    return isinstance(value, list | tuple | range) and not hasattr(value, "_fields")


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _flattened_once(value: Any) -> Any:
    return tree_flatten(value, is_leaf=lambda part: part is not value)


def parts_of(value: Any) -> Mapping[Any, Any]:
    """Returns what a container holds, by key or position, and nothing for any other value."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if _is_record(value):
        # Some configs of transformers raise when a field is read in the usual way.
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: object.__getattribute__(value, name) for name in names}
    parts, shape = _flattened_once(value)
    return {} if shape.is_leaf() else dict(enumerate(parts))


def _copy_of_mapping(value: MutableMapping[Any, Any]) -> Any:
    if not (isinstance(value, OrderedDict) and _is_record(value)):
        return copy.copy(value)
    # A model's output checks all its fields when it is copied, which takes as long as a small loss.
    result = OrderedDict.__new__(type(value))
    for key, part in OrderedDict.items(value):
        OrderedDict.__setitem__(result, key, part)
    vars(result).update(vars(value))
    return result


def _with_parts(value: Any, changed: Mapping[Any, Any]) -> Any:
    if isinstance(value, MutableMapping):
        result = _copy_of_mapping(value)
        for key, part in changed.items():
            result[key] = part
        return result
    if isinstance(value, SimpleNamespace) or _is_record(value):
        result = copy.copy(value)
        for key, part in changed.items():
            object.__setattr__(result, key, part)
        return result
    parts = {**parts_of(value), **changed}
    if isinstance(value, Mapping):
        return parts
    if is_list(value):
        return type(value)(parts.values())
    return tree_unflatten(list(parts.values()), _flattened_once(value)[1])


def _named_parts(container: Any, name: str | None) -> Iterator[tuple[Any, str, Any]]:
    for key, part in parts_of(container).items():
        if type(part) not in SCALARS:
            yield key, key if name is None else f"{name}[{key!r}]", part


def find_entries(
    container: Any, is_wanted: Callable[[str, Any], bool], name: str | None = None
) -> Iterator[tuple[str, Any]]:
    """Yields the outermost arrays and lists that are wanted, in order, each with its name."""
    for _, own_name, part in _named_parts(container, name):
        if (is_array(part) or is_list(part)) and is_wanted(own_name, part):
            yield own_name, part
        elif not isinstance(part, torch.Tensor | np.ndarray):
            yield from find_entries(part, is_wanted, own_name)


def map_entries(
    container: Any,
    names: Collection[str],
    change: Callable[[str, Any], Any],
    name: str | None = None,
) -> Any:
    """Replaces the named entries with `change(name, entry)`, in copies of what holds them."""
    changed = {}
    for key, own_name, part in _named_parts(container, name):
        if own_name in names:
            changed[key] = change(own_name, part)
        elif not isinstance(part, torch.Tensor | np.ndarray):
            inner = map_entries(part, names, change, own_name)
            changed |= {} if inner is part else {key: inner}
    return _with_parts(container, changed) if changed else container


def map_nested_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Replaces every tensor, in copies of what holds it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in SCALARS or isinstance(value, np.ndarray):
        return value
    parts = ((key, part, map_nested_tensors(part, change)) for key, part in parts_of(value).items())
    changed = {key: new for key, old, new in parts if new is not old}
    return _with_parts(value, changed) if changed else value
