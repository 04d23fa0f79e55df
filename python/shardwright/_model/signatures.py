"""Signatures for the kernels that have no entry in the rule table."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from shardwright import _C

# For each dimension its factors, major first: the name of a factor that may be split, or the extent
# of one that must be whole. A dimension that is broadcast has none.
Term: TypeAlias = Sequence[Sequence[str | int]]


def signature_of(
    splittable: Mapping[str, int], operands: Sequence[Term], results: Sequence[Term]
) -> _C.Signature:
    """Returns the signature with these terms. `splittable` has the named factors' extents."""
    names, extents = list(splittable), list(splittable.values())

    def number(factor: str | int) -> int:
        if isinstance(factor, str):
            return names.index(factor)
        extents.append(factor)
        return len(extents) - 1

    numbered = [
        [[[number(factor) for factor in dim] for dim in term] for term in terms]
        for terms in (operands, results)
    ]
    return _C.Signature(extents, len(names), *numbered)
