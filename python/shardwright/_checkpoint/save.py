"""sw.save"""

import os
import warnings
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

from shardwright import _C
from shardwright._checkpoint import objects
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_all
from shardwright._checkpoint.saved_state import saved_state_of

# Its thread is joined before the interpreter ends.
_background = futures.ThreadPoolExecutor(1, "shardwright-save")
_running: list[futures.Future[None]] = []


def wait_for_background_save() -> None:
    futures.wait(_running)
    _running.clear()


def begin_save(
    ranks: _C.CheckpointRanks,
    state: Mapping[str, Any],
    folder: Path,
    keep: int | None = None,
    copies: bool = False,
) -> _C.CheckpointSave:
    """Does all of a save that needs the state. With `copies`, the state may then change."""

    def encode() -> _C.SavedState:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep is a positive number of checkpoints, not {keep!r}")
        saved = saved_state_of(state)
        saved.random_state = {
            name: generator.get_state() for name, generator in objects.generators().items()
        }
        return saved

    saved = run_on_all(ranks, "the state to save", encode)
    joins_ragged = _C.Settings()["optimizer_weight_shard_aggregated_save"]
    return _C.CheckpointSave(ranks, saved, folder, keep, copies, joins_ragged)


def _warn_of_failure(future: futures.Future[None]) -> None:
    if error := future.exception():
        warnings.warn(f"a background save has failed: {error}", stacklevel=1)


def save(
    state: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    background: bool = False,
    keep: int | None = None,
) -> futures.Future[None] | None:
    """Writes a checkpoint that any layout and rank count can load. Every rank must call it.

    `state` holds models, optimizers, other objects with a `state_dict`, tensors and plain values.
    PyTorch's random state is stored too. The checkpoint appears whole or not at all. With
    `background`, it is written from a copy in host memory while training goes on, and the returned
    future says when it is safe. With `keep`, only that many of a numbered series such as step-10
    and step-20 stay.
    """
    wait_for_background_save()
    folder = Path(path)
    saving = begin_save(checkpoint_ranks(f"save {folder}"), state, folder, keep, background)
    if not background:
        saving.finish()
        return None
    future = _background.submit(saving.finish)
    future.add_done_callback(_warn_of_failure)
    _running.append(future)
    return future
