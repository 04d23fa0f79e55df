"""Running a unit's collectives through the user's objects, which PyTorch's FSDPModule accepts.

Those expect a piece of one length from each rank, so a unit's uneven pieces are padded. They may
use one buffer for all calls, so each call is finished before the next begins.
"""

from typing import Any

import torch
import torch.distributed as dist

from shardwright._job.job import current_job


def _rows_for(comm: Any, count: int, pieces: list[torch.Tensor]) -> torch.Tensor:
    length, like = max(map(len, pieces)), pieces[0]
    flat: torch.Tensor = comm.allocate((count * length,), dtype=like.dtype, device=like.device)
    return flat.view(count, length)


def _pad_into(row: torch.Tensor, piece: torch.Tensor) -> None:
    row[: len(piece)], row[len(piece) :] = piece, 0


def _run(comm: Any, ranks: list[int], device: torch.device, **arguments: Any) -> None:
    if (work := comm(group=current_job(device.type).group(ranks), **arguments)) is not None:
        work.wait()


def all_gather(comm: Any, ranks: list[int], pieces: list[torch.Tensor]) -> None:
    own, rows = ranks.index(dist.get_rank()), _rows_for(comm, len(ranks), pieces)
    _pad_into(rows[own], pieces[own])
    tensors = {"output_tensor": rows.view(-1), "input_tensor": rows[own]}
    _run(comm, ranks, rows.device, **tensors, async_op=False)
    for piece, row in zip(pieces, rows, strict=True):
        piece.copy_(row[: len(piece)])


def reduce_scatter(comm: Any, ranks: list[int], pieces: list[torch.Tensor]) -> None:
    rows, total = _rows_for(comm, len(ranks), pieces), _rows_for(comm, 1, pieces)[0]
    for piece, row in zip(pieces, rows, strict=True):
        _pad_into(row, piece)
    tensors = {"output_tensor": total, "input_tensor": rows.view(-1)}
    _run(comm, ranks, rows.device, **tensors, op=dist.ReduceOp.SUM)
    own = pieces[ranks.index(dist.get_rank())]
    own.copy_(total[: len(own)])


def all_reduce(comm: Any, ranks: list[int], pieces: list[torch.Tensor]) -> None:
    _run(comm, ranks, pieces[0].device, tensor=pieces[0], op=dist.ReduceOp.SUM)
