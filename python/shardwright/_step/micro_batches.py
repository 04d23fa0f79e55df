"""A replica's share of a batch, its micro-batches, and their random numbers."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from shardwright import _C
from shardwright._model.batch import Batch, count_rows, map_samples, map_tensors
from shardwright._parallel.bins import Bins
from shardwright._parallel.state import ParallelState, Replicas
from shardwright._tensor.random import generators_of
from shardwright._tensor.tensor import whole


@dataclass
class MicroBatch:
    arguments: dict[str, Any]
    rows: range
    """Its samples' positions in the whole batch."""
    is_filler: bool = False
    """It counts for nothing, and runs only so that this replica's experts serve the others."""


@dataclass
class Share:
    """The samples that this replica runs."""

    arguments: dict[str, Any]
    rows: range
    """Their positions in the whole batch."""
    total_rows: int
    total_labels: int
    """The whole batch's labels, live or not, or its rows if it has none."""
    bins: Bins | None = None
    """A loader's batch cuts its own micro-batches."""
    spare: dict[str, Any] | None = None
    """A row for fillers, if some replica has none of its own."""


def _own_rows(replicas: Replicas, batch: Batch) -> Share:
    rows = count_rows(batch)
    labels = batch["labels"].numel() if isinstance(batch.get("labels"), torch.Tensor) else rows
    if replicas.have_own_batches:
        sizes = replicas.data_mesh.all_gather(torch.tensor([rows, labels])).cpu()
        first = int(sizes[: replicas.index, 0].sum())
        return Share(dict(batch), range(first, first + rows), *sizes.sum(0).tolist())
    if not replicas.run_apart:
        return Share(map_tensors(batch, whole), range(rows), rows, labels)
    size = -(-rows // replicas.count)
    own = range(rows)[replicas.index * size :][:size]

    def take(tensor: torch.Tensor) -> torch.Tensor:
        if _C.is_distributed(tensor) and not replicas.compute_plain:
            return _C.local_of(replicas.deal_out(tensor), False, None)
        return whole(tensor)[own.start : own.stop]

    share = Share(map_samples(batch, rows, take), own, rows, labels)
    if replicas.share_experts and (replicas.count - 1) * size >= rows:
        share.spare = map_samples(batch, rows, lambda tensor: whole(tensor)[:1])
    return share


def bins_for(replicas: Replicas, batch: Batch) -> Bins | None:
    """The batch, if a loader has already given these replicas their own samples."""
    is_apart = replicas.run_apart or replicas.count == 1
    is_dealt = isinstance(batch, Bins) and is_apart and batch.is_dealt_over(replicas.data_mesh)
    return cast(Bins, batch) if is_dealt else None


def own_share(state: ParallelState, batch: Batch) -> Share:
    if bins := bins_for(state.replicas, batch):
        return Share({}, bins.own_rows, len(bins["input_ids"]), bins["input_ids"].numel(), bins)
    return _own_rows(
        state.replicas, {name: batch[name] for name in batch if name not in state.shared_inputs}
    )


def slices_of(state: ParallelState, share: Share, size: int | None) -> list[slice]:
    """`size` counts one replica's samples."""
    together = 1 if state.replicas.run_apart else state.replicas.count
    step = size * together if size else share.total_rows
    most_rows = -(-share.total_rows // state.replicas.count)
    end = most_rows if state.replicas.share_experts else len(share.rows)
    return [slice(start, start + step) for start in range(0, end, step)]


def micro_batches_of(
    state: ParallelState, batch: Batch, share: Share, slices: Sequence[slice]
) -> list[MicroBatch]:
    shared = {name: batch[name] for name in batch if name in state.shared_inputs}
    device = state.replicas.mesh.device

    def arguments_of(piece: slice | None) -> dict[str, Any]:
        if share.bins:
            arguments = share.bins.cut(piece) if piece else share.bins.padding()
        else:
            own = share.spare or {}
            if piece:
                own = map_samples(share.arguments, len(share.rows), lambda tensor: tensor[piece])
            arguments = map_tensors({**own, **shared}, lambda tensor: tensor.to(device))
        if state.main_input in arguments:
            by_row = not state.replicas.run_apart
            arguments[state.main_input] = state.split(arguments[state.main_input], by_row)
        return arguments

    def take(piece: slice) -> MicroBatch:
        if share.rows[piece] or not state.replicas.share_experts:
            return MicroBatch(arguments_of(piece), share.rows[piece])
        return MicroBatch(arguments_of(slice(0, 1) if share.rows else None), range(1), True)

    return [take(piece) for piece in slices]


def agree_on_seed(mesh: _C.Mesh) -> int:
    return int(mesh.broadcast(torch.randint(2**62, (), device="cpu")))


@contextmanager
def restoring_generators(mesh: _C.Mesh, with_python: bool = False) -> Iterator[None]:
    others = (random.getstate(), np.random.get_state()) if with_python else None
    saved = [(generator, generator.get_state()) for generator in generators_of(mesh.device)]
    try:
        yield
    finally:
        for generator, state in saved:
            generator.set_state(state)
        if others:
            random.setstate(others[0])
            np.random.set_state(others[1])


class Randomness:
    """One micro-batch's. It also seeds plain random operators, so that the ranks of a replica take
    the same branches."""

    def __init__(self, mesh: _C.Mesh, seed: int, rows: range, seeds_python: bool = False) -> None:
        self._seeds_python = seeds_python
        self.keys = _C.MicroBatchRandomness(mesh, seed, rows.start, rows.stop)
        self._seed, self._generators = seed + rows.start, generators_of(mesh.device)

    def reseed(self, place: int) -> None:
        """Gives plain operators the same numbers from here on, whatever ran before."""
        # Some generators read only 32 bits, so the place must change those.
        seed = self._seed + place * 0x9E3779B1
        for generator in self._generators:
            generator.manual_seed(seed)
        if self._seeds_python:
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def __enter__(self) -> None:
        self.keys.activate()
        self.reseed(0)

    def __exit__(self, *error: object) -> None:
        self.keys.deactivate()
