"""sw.save"""

import atexit
import os
import sys
import warnings
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

from shardwright import _C
from shardwright._checkpoint import objects
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_all
from shardwright._checkpoint.saved_state import saved_state_of


class _BackgroundSave(futures.Future[None]):
    """A future that knows whether the program has asked how the save ended."""

    is_seen = False
    failure: Exception | None = None

    def run(self, saving: _C.CheckpointSave) -> None:
        try:
            saving.finish()
        except Exception as error:
            self.failure = error
            self.set_exception(error)
            warnings.warn(f"a background save has failed: {error}", stacklevel=1)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error


# Its thread is joined before the interpreter ends.
_background = futures.ThreadPoolExecutor(1, "shardwright-save")
_running: list[_BackgroundSave] = []


def wait_for_background_save() -> None:
    """Waits for the last save, and raises its failure on all ranks unless one has asked for it."""
    futures.wait(_running)
    if not _running or (last := _running.pop()).failure is None:
        return
    (differs,) = checkpoint_ranks("go on").agree("a failed save", [last.is_seen], None)
    if not (last.is_seen or differs):
        raise _C.CheckpointError(f"a background save has failed: {last.failure}")


@atexit.register
def _exit_if_a_save_was_lost() -> None:
    for last in _running:
        if last.failure is not None and not last.is_seen:
            try:
                print(f"shardwright: a background save has failed: {last.failure}", file=sys.stderr)
                sys.stdout.flush()
            finally:
                # Nothing else changes the exit code this late.
                os._exit(1)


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


def save(
    state: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    background: bool = False,
    keep: int | None = None,
) -> futures.Future[None] | None:
    """Writes a checkpoint that any layout and rank count can load. Every rank must call it.

    The checkpoint appears whole or not at all, and includes PyTorch's random state.

    Args:
        state: A dict of models, optimizers, other objects with a `state_dict`, tensors and plain
            values.
        path: The folder, which all ranks must see. One that another job is saving to is refused.
        background: Whether to write from a copy in host memory while training goes on.
        keep: How many checkpoints of a numbered series, such as step-10 and step-20, stay. By
            default all do.

    Returns:
        With `background`, a future that says when the checkpoint is safe, and otherwise None. A
        failure that nobody has read from the future is raised by the next save or load, or ends the
        process with 1.

    Example: docs/guides/resuming.md#in-your-own-loop
    """
    wait_for_background_save()
    folder = Path(path)
    saving = begin_save(checkpoint_ranks(f"save {folder}"), state, folder, keep, background)
    if not background:
        saving.finish()
        return None
    future = _BackgroundSave()
    future.set_running_or_notify_cancel()
    _background.submit(future.run, saving)
    _running.append(future)
    return future
