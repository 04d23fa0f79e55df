"""A run at an address. It works in a local copy, which has no shards but those that it needs.

A checkpoint or a model in the store counts only with its seal, the one file that is uploaded last
and removed first.
"""

import contextlib
import fcntl
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from shardwright import _C
from shardwright._checkpoint import sources
from shardwright._data.token_cache import default_cache
from shardwright._job import stores
from shardwright._job.errors import UsageError
from shardwright._job.paths import Address
from shardwright._train import run_files
from shardwright._train.run_files import CHECKPOINTS, MODEL, STEP

_NOTES = (run_files.OPTIONS, run_files.METRICS, run_files.PLAN, run_files.OWNER, run_files.TRACKERS)
_SEAL = re.compile(
    rf"{CHECKPOINTS}/{STEP}\d+/{re.escape(_C.MANIFEST_NAME)}|{MODEL}/(adapter_)?config\.json"
)
# By local copy, the versions of the notes and seals that it was made from.
copied_versions: dict[Path, dict[str, Any]] = {}
# By local copy, the file whose shared lock keeps other processes from removing it.
_uses: dict[Path, TextIO] = {}


def is_note(name: str) -> bool:
    """Says whether a file of a run is one of the small ones, which change as it goes on."""
    return name in _NOTES or name.startswith(f"{run_files.TENSORBOARD}/events.")


def is_seal(name: str) -> bool:
    return bool(_SEAL.fullmatch(name))


def outline_of(files: dict[str, Any]) -> dict[str, Any]:
    return {name: about for name, about in files.items() if is_note(name) or is_seal(name)}


def split_address(address: Address) -> tuple[Address, str]:
    """Returns the address of the run, and the name within it of the checkpoint, if one is meant."""
    within = re.fullmatch(rf"(.*//.*)/({CHECKPOINTS}/{STEP}\d+)", address)
    return (Address(within[1]), within[2]) if within else (address, "")


def _newest_first(seals: Iterable[str]) -> list[str]:
    steps = [
        int(own[1]) for name in seals if (own := re.match(rf"{CHECKPOINTS}/{STEP}(\d+)", name))
    ]
    return [f"{CHECKPOINTS}/{STEP}{step}" for step in sorted(steps, reverse=True)]


class _DamagedError(ValueError):
    pass


def _open_use(copy: Path) -> TextIO:
    copy.parent.mkdir(parents=True, exist_ok=True)
    return open(f"{copy}.used", "w")


def _copy_with(
    system: Any, run: Address, files: dict[str, Any], checkpoint: str, may_be_skipped: bool
) -> Path:
    # Another program's checkpoint need not lie in a run's folder.
    is_checkpoint = bool({_C.MANIFEST_NAME, ".metadata"} & files.keys())
    outline = files if is_checkpoint else outline_of(files)
    wanted = outline | {name: files[name] for name in files if name.startswith(f"{checkpoint}/")}
    has_model, versions = (
        any(name.startswith(f"{MODEL}/") for name in files),
        stores.versions_of(outline),
    )
    name = stores.digest_of([versions, list(wanted), has_model])
    copy = default_cache().resolve() / "runs" / stores.digest_of(run) / name
    if copy not in _uses:
        _uses[copy] = _open_use(copy)
        fcntl.flock(_uses[copy], fcntl.LOCK_SH)

    def finish() -> None:
        if has_model:
            (copy / MODEL).mkdir(exist_ok=True)
        try:
            if may_be_skipped:
                folder = copy / checkpoint
                sources.open_source(folder, sources.manifest_text(folder)).verify_all()
        except ValueError as error:
            raise _DamagedError from error

    stores.download(system, wanted, copy, run, finish)
    copied_versions[copy] = versions
    return copy


def local_copy(address: Address, with_checkpoint: bool) -> Path:
    """Returns the local place of a run or of a checkpoint, with that or the newest whole one."""
    run, given = split_address(address) if with_checkpoint else (address, "")
    try:
        with stores.reaching(address):
            system, root = stores.open_store(run)
            files = stores.files_below(system, root)
            found = _newest_first(filter(is_seal, files)) if with_checkpoint and not given else []
            *newer, oldest = found or [given]
            for checkpoint in newer:
                with contextlib.suppress(_DamagedError):
                    return _copy_with(system, run, files, checkpoint, may_be_skipped=True)
            return _copy_with(system, run, files, oldest, may_be_skipped=False) / given
    except OSError as error:
        raise UsageError(f"{error}.") from error


def copy_around(path: Path) -> Path | None:
    """Returns the local copy of a run that this path is or lies in."""
    return next((own for own in (path, *path.parents) if own in copied_versions), None)


def discard_copies() -> None:
    """Ends this process's use of its copies, and removes those of their runs that nobody uses."""
    folders = {copy.parent for copy in _uses}
    while _uses:
        _uses.popitem()[1].close()
    for mark in (mark for folder in folders for mark in folder.glob("*.used")):
        with _open_use(copy := mark.with_suffix("")) as use, contextlib.suppress(OSError):
            fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(copy)
