"""The start of `copy.deepcopy` for objects that also hold what cannot be copied."""

import copy
from typing import Any, TypeVar

Object = TypeVar("Object")


def twin_of(original: Object, memo: dict[int, Any], *copied: str) -> Object:
    """Returns an object with deep copies of the named attributes, which shares the others."""
    twin = memo[id(original)] = object.__new__(type(original))
    vars(twin).update(vars(original))
    for name in copied:
        setattr(twin, name, copy.deepcopy(getattr(original, name), memo))
    return twin
