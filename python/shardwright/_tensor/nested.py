"""Finding and replacing the tensors in a module's arguments and results."""

import dataclasses
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        # Some configs of transformers raise when a field is read in the usual way.
        for field in dataclasses.fields(value):
            yield from tensors_in(object.__getattribute__(value, field.name))


def is_cache(value: Any) -> bool:
    """Returns whether the value holds a Hugging Face model's past keys and values."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


class _Pickler(pickle.Pickler):
    describe: Callable[[torch.Tensor], Any]

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return [self.describe(value)]
        return [] if is_cache(value) else None


class _Unpickler(pickle.Unpickler):
    make: Callable[[Any], torch.Tensor]

    def persistent_load(self, description: Any) -> Any:
        return self.make(description[0]) if description else None


def outline_of(value: Any, describe: Callable[[torch.Tensor], Any]) -> bytes:
    """Pickles a value for another rank of this job, with a description in each tensor's place.

    A cache becomes None, because no rank has all of it.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.describe = describe
    pickler.dump(value)
    return file.getvalue()


def from_outline(outline: bytes, make: Callable[[Any], torch.Tensor]) -> Any:
    """Rebuilds what `outline_of` pickled, and has `make` turn each description into a tensor."""
    unpickler = _Unpickler(io.BytesIO(outline))
    unpickler.make = make
    return unpickler.load()


def without_cache(value: Any) -> Any:
    """Replaces a Hugging Face cache with None, since a repeated call would add its keys again."""
    return None if is_cache(value) else value
