"""Made-up inputs for a traced graph, with other values for the sizes that it leaves open."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._tensor.layout import to_shaped
from shardwright._tensor.tensor import layout_of

# No product of two equals a third, and none is a size that models like.
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23)
_MOST_TRIES = 64


def _ways(tensor: torch.Tensor, dim: int) -> int:
    """Returns into how many pieces a dimension is split."""
    factors = _C.layout_of(tensor).to_tuple()[0][dim] if _C.is_distributed(tensor) else ()
    return math.prod(size for _, parts, _ in factors for _, size, _ in parts)


def _zeros_like(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    zeros = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device).zero_()
    if _C.is_distributed(tensor):
        mesh = _C.mesh_of(tensor)
        zeros = _C.redistribute(zeros, mesh, to_shaped(layout_of(tensor), mesh.grid, shape))
    return zeros.requires_grad_(tensor.requires_grad)


def _other_values(
    real: dict[Any, int], ways: dict[Any, int], conditions: Sequence[Any], is_uneven: bool
) -> dict[Any, int]:
    """Changes as many symbols as the conditions allow. Equal ones may have to stay equal."""
    chosen, primes = dict(real), iter(_PRIMES)
    for value in dict.fromkeys(real.values()):
        equals = [symbol for symbol in real if real[symbol] == value]
        count = math.lcm(*(ways[symbol] for symbol in equals))
        others = (count * prime - (is_uneven and count > 1) for prime in primes)
        other = next((own for own in others if own != value), value)
        parts = (itertools.combinations(equals, size) for size in range(len(equals), 0, -1))
        for part in itertools.islice(itertools.chain(*parts), _MOST_TRIES):
            trial = chosen | dict.fromkeys(part, other)
            if not any(condition.subs(trial) == False for condition in conditions):  # noqa: E712
                chosen = trial
                break
    return chosen


def at_other_sizes(traced: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Yields small inputs that lie as `inputs` do, and nothing if no size is open."""
    shapes, conditions = dynamo.traced_sizes(traced)
    real, ways = dict[Any, int](), defaultdict[Any, int](lambda: 1)
    for value, shape in zip(inputs, shapes, strict=True):
        for dim, size in enumerate(shape):
            if size.is_symbol:
                real[size] = value.shape[dim] if torch.is_tensor(value) else value
                ways[size] = math.lcm(ways[size], _ways(value, dim))

    def resized(chosen: dict[Any, int], value: Any, shape: Sequence[Any]) -> Any:
        sizes = [size.subs(chosen) for size in shape]
        if not all(size.is_number for size in sizes):
            return value
        if not torch.is_tensor(value):
            return int(sizes[0]) if sizes else value
        numbers = tuple(map(int, sizes))
        return value if numbers == value.shape else _zeros_like(value, numbers)

    # Unequal pieces show which numbers are a piece's size, and which its offset.
    even, uneven = (_other_values(real, ways, conditions, kind) for kind in (False, True))
    for chosen in [even] * (even != real) + [uneven] * (uneven != even):
        # A layout may state sizes of its own.
        with suppress(ValueError):
            yield [resized(chosen, *pair) for pair in zip(inputs, shapes, strict=True)]
