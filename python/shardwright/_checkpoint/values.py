"""Python values as JSON, without pickling. docs/checkpoint-format.md lists the forms."""

import collections
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwright._checkpoint.objects import join

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


@dataclass(frozen=True)
class Reference:
    """A stored tensor that has not been read."""

    name: str
    is_array: bool = False


@dataclass(frozen=True)
class Unreadable:
    """A value that only running its pickle would give. It matters only if it is asked for."""


def encode(value: Any, path: str, special: Callable[[Any, str], Any]) -> Any:
    """Turns a value into JSON. `special` does tensors and objects, and gives None for the rest."""

    def inner(item: Any, key: object) -> Any:
        return encode(item, join(path, key), special)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, str) or type(value) in (bool, int, float):
        return value
    if (own := special(value, path)) is not None:
        return own
    if isinstance(value, list):
        return [inner(item, index) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        if not isinstance(value, collections.Counter) and all(type(key) is str for key in value):
            return {"dict": {key: inner(item, key) for key, item in value.items()}}
        pairs = [[inner(key, key), inner(item, key)] for key, item in value.items()]
        return {"counter" if isinstance(value, collections.Counter) else "pairs": pairs}
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), path, special)}
    if isinstance(value, set):
        return {"set": encode(sorted(value, key=repr), path, special)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    raise ValueError(
        f"{path} is a {type(value).__name__}, which cannot be stored without pickling. Give it "
        "state_dict and load_state_dict methods, or store plain values."
    )


def decode(encoded: Any) -> Any:
    """Undoes `encode`, with References for tensors. Anything malformed raises a built-in error."""
    if isinstance(encoded, list):
        return [decode(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind in ("tensor", "array"):
        return Reference(content, kind == "array")
    if kind == "dict":
        return {key: decode(item) for key, item in content.items()}
    if kind in ("pairs", "counter"):
        pairs = {decode(key): decode(item) for key, item in content}
        return collections.Counter(pairs) if kind == "counter" else pairs
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(decode, content))
    makers: dict[str, Any] = {"float": float, "bytes": bytes.fromhex, "dtype": _DTYPES.__getitem__}
    return makers[kind](content)


def map_references(value: Any, change: Callable[[Reference], Any]) -> Any:
    if isinstance(value, Reference):
        return change(value)
    if type(value) is dict:
        return {key: map_references(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_references(item, change) for item in value)
    return value
