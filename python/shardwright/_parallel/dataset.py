"""dataset_strategy: batches of which each rank passes only its part."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from shardwright import _C
from shardwright._job.agreement import agree
from shardwright._job.job import current_job
from shardwright._model.batch import Batch, count_rows, map_tensors
from shardwright._parallel.bins import Bins
from shardwright._tensor.mesh import init_device_mesh
from shardwright._tensor.nested import tensors_in


@dataclass(frozen=True)
class DatasetStrategy:
    """Joins the ranks' parts of a batch into distributed tensors.

    `parts` has the number of parts of each dimension, for each tensor of a batch in order. Without
    it, each rank has its own rows.
    """

    device_type: str
    rank_count: int
    parts: Sequence[Sequence[int]] | None
    # The arguments that had no row for each sample in the example.
    shared: frozenset[str]

    def _have_same_shapes(self, batch: Batch) -> bool:
        """Returns whether all ranks' parts have one shape, so that none need hear each other's."""
        shapes = [tuple(tensor.shape) for tensor in tensors_in(dict(batch))]
        digest = hashlib.blake2b(repr(shapes).encode(), digest_size=8).digest()
        # Any bit in which ranks differ ends up set in both halves.
        own = [*digest, *(255 - byte for byte in digest)]
        job = current_job(self.device_type).communicator
        return list(agree(job, range(self.rank_count), "the batch's parts", flags=own).flags) == own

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

    def whole_batch(self, batch: Batch) -> Batch:
        """Returns the batch with distributed tensors. A loader's batch is distributed already."""
        if isinstance(batch, Bins):
            return batch
        is_even = self._have_same_shapes(batch)
        if self.parts is None:
            own = {name: value for name, value in batch.items() if name not in self.shared}
            by_row = [self.rank_count]
            joined = map_tensors(
                own, lambda part: self._joined(part, by_row[: part.dim()], is_even)
            )
            return {**batch, **joined}
        waiting = list(self.parts)

        def join(tensor: torch.Tensor) -> Any:
            if not waiting or len(waiting[0]) != tensor.dim():
                raise ValueError(
                    f"dataset_strategy is {self.parts}, but the batch has a tensor of shape "
                    f"{tuple(tensor.shape)} in place {len(self.parts or ()) - len(waiting)}"
                )
            return self._joined(tensor, waiting.pop(0), is_even)

        return map_tensors(batch, join)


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
        frozenset(shared),
    )
