"""A record of the collectives that this rank starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shardwright import _C


class Collective(NamedTuple):
    kind: str
    """all_reduce, all_gather, reduce_scatter, all_to_all, permute, exchange or broadcast."""
    ranks: tuple[int, ...]
    bytes: int
    """The larger of this rank's input and output."""


_open_records: dict[int, list[Collective]] = {}


def note_collective(collective: Collective) -> None:
    """Records a collective that a dry run only pretends to start."""
    for records in _open_records.values():
        records.append(collective)


@contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """Records the collectives that this rank starts within the context, on any thread.

    Returns:
        A context that yields a list. Each record in it has the collective's `kind`, its `ranks`,
        and the `bytes` of this rank's input or output, whichever is larger.

    Example:
        x = sw.ones(8, 4, device_mesh=mesh["tp"], placements=[sw.Shard(0)])
        with sw.record_collectives() as records:
            x.full_tensor()
        assert [record.kind for record in records] == ["all_gather"]
    """
    records: list[Collective] = []

    def append(kind: str, ranks: list[int], size: int) -> None:
        records.append(Collective(kind, tuple(ranks), size))

    _open_records[id(records)] = records
    try:
        with _C.CollectiveListener(append):
            yield records
    finally:
        del _open_records[id(records)]
