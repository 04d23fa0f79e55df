"""Dealing out a model's tensors among the ranks that export it.

A shard may be thousands of short stretches of a file, which file systems write slowly. So the ranks
of a tensor's mesh first exchange it for slabs, which are runs of whole rows.
"""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import torch

from shardwright import _C
from shardwright._tensor.layout import Factor, Layout, to_shaped

# A smaller tensor goes to one rank.
SLAB_BYTES = 32 << 20


# By name, a tensor on the mesh that has a computed one, and the function that computes it.
Computed: TypeAlias = Mapping[str, tuple[torch.Tensor, Callable[[], torch.Tensor]]]


class Slab(NamedTuple):
    name: str
    first_row: int
    rows: torch.Tensor


def _shares(tensor: torch.Tensor, rank_count: int, turn: int) -> list[int]:
    """Says how many rows each rank takes, beginning with the rank at the position `turn`."""
    row_count = tensor.shape[0] if tensor.dim() else 1
    count = min(rank_count, row_count, -(-tensor.nbytes // SLAB_BYTES))
    shares = [0] * rank_count
    for index in range(count):
        shares[(turn + index) % rank_count] = (row_count + index) // count
    return shares


def _exchanged(tensor: torch.Tensor, shares: list[int]) -> torch.Tensor:
    """Returns this rank's rows. The tensor stays on its mesh, whose groups exist already."""
    mesh = _C.mesh_of(tensor)
    rows = Factor(axes=tuple(range(len(mesh.grid.shape))), sizes=shares)
    dims = [rows, *[None] * (tensor.dim() - 1)] if tensor.dim() else []
    layout = to_shaped(Layout(*dims), mesh.grid, tensor.shape)
    return _C.local_of(_C.redistribute(tensor.to(mesh.device), mesh, layout), False, None)


def own_slabs(
    tensors: Mapping[str, torch.Tensor],
    computed: Computed,
    of_first_rank: Collection[str],
    rank: int,
    rank_count: int,
) -> Iterator[Slab]:
    """Yields what this rank writes. It must take all of them, since they come by collectives.

    Plain tensors count as replicated, but for those `of_first_rank`. Those that are `computed` are
    on meta in `tensors`, and are made one at a time.
    """
    turns: collections.Counter[tuple[int, ...]] = collections.Counter()
    waiting: list[Slab] = []
    everyone = tuple(range(rank_count))
    # Neighbours in this order take about as long to write.
    for name in sorted(tensors, key=lambda name: -tensors[name].nbytes):
        tensor, compute = computed.get(name) or (tensors[name], tensors[name].detach)
        is_distributed = _C.is_distributed(tensor)
        plain_ranks = (0,) if name in of_first_rank else everyone
        ranks = tuple(_C.mesh_of(tensor).grid.ranks) if is_distributed else plain_ranks
        if rank not in ranks or tensor.numel() == 0:
            continue
        tensor = compute()
        shares, position = _shares(tensor, len(ranks), turns[ranks]), ranks.index(rank)
        first_row = sum(shares[:position])
        if is_distributed:
            tensor = _exchanged(tensor, shares)
        elif tensor.dim():
            tensor = tensor.narrow(0, first_row, shares[position])
        if shares[position]:
            waiting.append(Slab(name, first_row, tensor))
        # No rank writes until all of its mesh have a slab, or they would wait for it in turn.
        rounds, turns[ranks] = divmod(turns[ranks] + len(ranks) - shares.count(0), len(ranks))
        while rounds and waiting:
            yield waiting.pop()
    yield from waiting
