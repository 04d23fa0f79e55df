"""An optimizer's state in the one file that `torch.save` would write, which no rank holds whole."""

import collections
import os
from typing import Any

import torch

from shardwright import _C
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_all, run_on_first
from shardwright._checkpoint.slabs import own_slabs
from shardwright._compat.serialization import save_without_data
from shardwright._tensor.nested import tensors_in


def _write_slabs(path: str, state: Any, offsets: list[int], ranks: _C.CheckpointRanks) -> None:
    tensors = {str(place): tensor for place, tensor in enumerate(tensors_in(state))}
    slabs = own_slabs(tensors, {}, tensors.keys(), ranks.rank, ranks.count)
    try:
        with open(path, "r+b") as file:
            for name, first_row, rows in slabs:
                row_bytes = rows.nbytes // len(rows) if rows.dim() else 0
                file.seek(offsets[int(name)] + first_row * row_bytes)
                file.write(rows.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            os.fsync(file.fileno())
    finally:
        # The other ranks need this one's shards even if it has failed.
        collections.deque(slabs, maxlen=0)


def save_optimizer_file(optimizer: torch.optim.Optimizer, path: str) -> None:
    """All ranks write at once, each its own rows. The file appears whole or not at all."""
    ranks, state = checkpoint_ranks(f"save {path}"), optimizer.state_dict()
    unfinished = f"{path}.unfinished"
    text = run_on_first(
        ranks,
        "an optimizer's file",
        lambda: b" ".join(b"%d" % offset for offset in save_without_data(state, unfinished)),
    )
    offsets = list(map(int, text.split()))
    run_on_all(
        ranks, "an optimizer's rows", lambda: _write_slabs(unfinished, state, offsets, ranks)
    )
    run_on_first(ranks, "an optimizer's commit", lambda: os.replace(unfinished, path))


def load_optimizer_file(optimizer: torch.optim.Optimizer, path: str) -> None:
    """Splits the stored tensors as their parameters are. A rank reads only the pages it needs."""
    stored = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    numbers = [number for group in stored["param_groups"] for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def placed(value: Any, parameter: torch.Tensor, name: str) -> Any:
        if not torch.is_tensor(value):
            return value
        if name == "step" or value.shape != parameter.shape:
            return value.clone()
        target = torch.empty_like(parameter.detach(), dtype=value.dtype)
        if _C.needs_region(target, region := [[(0, extent)] for extent in value.shape]):
            _C.fill_from_region(target, region, value)
        return target

    # PyTorch itself refuses groups of other lengths.
    for number, parameter in zip(numbers, parameters, strict=False):
        own = stored["state"].get(number, {})
        own.update({name: placed(value, parameter, name) for name, value in own.items()})
    optimizer.load_state_dict(stored)
