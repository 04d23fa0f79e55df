"""Made-up inputs for a traced graph, with other values for the sizes that it leaves open."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._tensor.layout import to_shaped
from shardwright._tensor.tensor import layout_of

# No product of two equals a third, and none is a size that models like.
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23)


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


def at_other_sizes(traced: fx.GraphModule, inputs: Sequence[Any]) -> list[Any] | None:
    """Returns small inputs that lie as `inputs` do, or None if no size is open."""
    shapes = [dynamo.traced_sizes(node) for node in traced.graph.find_nodes(op="placeholder")]
    # By symbol, its real value and the pieces that it is split into.
    symbols: dict[Any, tuple[int, int]] = {}
    for value, shape in zip(inputs, shapes, strict=True):
        for dim, size in enumerate(shape if torch.is_tensor(value) else ()):
            if size.is_symbol:
                ways = math.lcm(_ways(value, dim), symbols.get(size, (0, 1))[1])
                symbols[size] = value.shape[dim], ways
    primes = iter(_PRIMES)
    chosen = {
        symbol: next((ways * prime for prime in primes if ways * prime != real), real)
        for symbol, (real, ways) in symbols.items()
    }

    def resized(value: Any, shape: Sequence[Any]) -> Any:
        sizes = [size.subs(chosen) for size in shape]
        if not all(size.is_number for size in sizes):
            return value
        if not torch.is_tensor(value):
            return int(sizes[0]) if sizes else value
        numbers = tuple(map(int, sizes))
        return value if numbers == value.shape else _zeros_like(value, numbers)

    try:
        return list(map(resized, inputs, shapes)) if chosen else None
    except ValueError:
        # A layout has stated sizes of its own.
        return None
