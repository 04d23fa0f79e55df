"""dataset_strategy: batches of which each rank passes only its part."""

import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from shardwright import _C
from shardwright._hf.media import media_names
from shardwright._job.agreement import agree
from shardwright._job.job import current_job
from shardwright._model.batch import (
    Batch,
    count_rows,
    find_samples,
    map_tensors,
    per_sample_inputs,
    shared_inputs,
)
from shardwright._model.entries import find_entries, map_entries
from shardwright._parallel.bins import Bins
from shardwright._tensor.mesh import init_device_mesh
from shardwright._tensor.nested import tensors_in


def _concatenated(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    items = [item for part in parts for item in part]
    return tuple(items) if isinstance(parts[0], tuple) else items


@dataclass(frozen=True)
class DatasetStrategy:
    """Joins the ranks' parts of a batch into distributed tensors.

    `parts` has the number of parts of each dimension, for each tensor of a batch in order. Without
    it, each rank has its own rows.
    """

    device_type: str
    rank_count: int
    parts: Sequence[Sequence[int]] | None
    # The entries that had a row for each sample in the example, and those that had not.
    per_sample: frozenset[str]
    shared: frozenset[str]

    def _joined(self, tensor: torch.Tensor, parts: Sequence[int], is_even: bool) -> torch.Tensor:
        if _C.is_distributed(tensor) or math.prod(parts) == 1:
            return tensor
        # Neighbouring ranks hold the same part, as those of one replica do.
        mesh = init_device_mesh(
            self.device_type, (*parts, self.rank_count // math.prod(parts))
        )._handle
        placements = [*map(_C.Shard, range(len(parts))), _C.Replicate()]
        shape = [size * count for size, count in zip_longest(tensor.shape, parts, fillvalue=1)]
        local = tensor.to(mesh.device)
        return _C.from_local(local, mesh, placements, shape if is_even else None, False, ())

    def example_for_planning(self, batch: Batch) -> tuple[Batch, int]:
        """Returns samples of the whole batch's shape, and its row count, without communication."""
        if self.parts is None:
            return batch, count_rows(batch) * self.rank_count
        waiting = iter(self.parts)
        tiled = map_tensors(batch, lambda tensor: tensor.tile(tuple(next(waiting, ())[1:])))
        return tiled, count_rows(batch) * self.parts[0][0]

    def _own_entries(self, batch: Batch) -> dict[str, Any]:
        """Returns the entries that have this rank's rows, but for tensors that have `parts`."""
        plain = batch
        if isinstance(batch, Mapping):
            plain = {name: value for name, value in batch.items() if not _C.is_distributed(value)}
        samples = find_samples(plain, self.per_sample, self.shared)
        if self.parts is None:
            samples.expect_unambiguous()
        # Each rank's images follow those of the ranks before it, as its rows do.
        names = samples.names | (media_names(plain) if isinstance(plain, Mapping) else set())
        entries = find_entries(plain, lambda name, _: name in names)
        return {
            name: entry
            for name, entry in entries
            if self.parts is None or next(tensors_in(entry), None) is None
        }

    def _exchange(self, batch: Batch) -> tuple[dict[str, Any], bool]:
        """Returns the own entries, with those joined that are no tensors, and whether all ranks'
        tensors have the same shapes, so that none need hear each other's."""
        job = current_job(self.device_type).communicator
        voters = job, range(self.rank_count), "the batch's parts"
        try:
            own = self._own_entries(batch)
            others = {name: entry for name, entry in own.items() if not torch.is_tensor(entry)}
            message = pickle.dumps(map_tensors(others, torch.Tensor.cpu)) if others else None
        except Exception as error:
            agree(*voters, failure=f"{type(error).__name__}: {error}")
            raise
        names = repr(sorted(own)) + repr(sorted(batch))
        shapes = repr([tuple(tensor.shape) for tensor in tensors_in(batch)])
        begins_rows = self.parts is None or job.rank % (self.rank_count // self.parts[0][0]) == 0
        outcome = agree(
            *voters,
            gathered=[message] if message and begins_rows else [],
            compared=[names.encode(), shapes.encode()],
        )
        if outcome.failure is not None:
            raise ValueError(f"rank {outcome.failed_rank} refused the call: {outcome.failure}")
        if outcome.differs[0]:
            raise ValueError(
                "the ranks' parts of the batch must have the same keys, and rows in the same "
                f"entries. Rank {job.rank} has {sorted(batch)}, with rows in {sorted(own)}."
            )
        parts = list(map(pickle.loads, outcome.gathered))
        joined = {name: _concatenated([part[name] for part in parts]) for name in others}
        return own | joined, not outcome.differs[1]

    def whole_batch(self, batch: Batch) -> Batch:
        """Returns the batch with distributed tensors. A loader's batch is distributed already."""
        if isinstance(batch, Bins):
            return batch
        entries, is_even = self._exchange(batch)
        # Ranks may list their keys in different orders.
        for name in sorted(entries):
            if torch.is_tensor(entries[name]):
                entries[name] = self._joined(entries[name], [self.rank_count], is_even)
        joined: Batch = map_entries(dict(batch), entries, lambda name, _: entries[name])
        if self.parts is None:
            return joined
        waiting = list(self.parts)

        def join(tensor: torch.Tensor) -> Any:
            if not waiting or len(waiting[0]) != tensor.dim():
                raise ValueError(
                    f"dataset_strategy is {self.parts}, but the batch has a tensor of shape "
                    f"{tuple(tensor.shape)} in place {len(self.parts or ()) - len(waiting)}"
                )
            return self._joined(tensor, waiting.pop(0), is_even)

        return map_tensors(joined, join)


def dataset_strategy_of(
    settings: _C.Settings, example: Batch, device_type: str, rank_count: int
) -> DatasetStrategy | None:
    strategy = settings["dataset_strategy"]
    if strategy == "full_batch":
        return None
    for parts in () if strategy == "data_parallel" else strategy:
        if rank_count % math.prod(parts):
            raise ValueError(
                f"dataset_strategy has the parts {parts}, which do not divide {rank_count} ranks"
            )
    rows = count_rows(example)
    shared = [
        name
        for name, value in example.items()
        if isinstance(value, torch.Tensor) and value.shape[:1] != (rows,)
    ]
    return DatasetStrategy(
        device_type,
        rank_count,
        None if strategy == "data_parallel" else strategy,
        frozenset(per_sample_inputs(example)),
        frozenset({*shared, *shared_inputs(example)}),
    )
