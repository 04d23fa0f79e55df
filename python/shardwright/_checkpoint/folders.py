"""Putting a checkpoint in its place, so that a kill at any moment leaves the old one or the new."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from shardwright._checkpoint import manifest

_UNFINISHED = ".unfinished"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _beside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}{_UNFINISHED}")


def make_staging(folder: Path) -> Path:
    """An empty folder for the new files. It clears away what a killed save has left."""
    # A folder that exists may be a mount point, so files can only be moved within it.
    staging = folder / _UNFINISHED if os.path.lexists(folder) else _beside(folder)
    shutil.rmtree(staging, ignore_errors=True)
    made = [path for path in staging.absolute().parents if not path.exists()]
    staging.mkdir(parents=True)
    for path in made:
        sync(path.parent)
    return staging


def commit(folder: Path, staging: Path, sizes: Mapping[str, int], text: str) -> None:
    """One rename decides: that of the folder if it is new, and otherwise that of the manifest."""
    for name, size in sizes.items():
        if not (staging / name).is_file() or (staging / name).stat().st_size != size:
            raise ValueError(
                f"the first rank cannot see {staging / name}; all ranks must share the folder"
            )
    (staging / manifest.NAME).write_text(text, encoding="ascii")
    sync(staging / manifest.NAME)
    if staging.parent != folder:
        sync(staging)
        os.rename(staging, folder)
        sync(folder.parent)
        return
    for name in sizes:
        os.rename(staging / name, folder / name)
    sync(folder)
    os.rename(staging / manifest.NAME, folder / manifest.NAME)
    sync(folder)
    shutil.rmtree(staging, ignore_errors=True)
    for path in list(folder.iterdir()):
        if manifest.SHARD_NAME.fullmatch(path.name) and path.name not in sizes:
            path.unlink(missing_ok=True)


def split_number(folder: Path) -> tuple[str, int]:
    if not (found := re.fullmatch(r"(.*?)([0-9]+)", folder.name)):
        raise ValueError(
            f"keep needs a name that ends in a number, such as step-10, not {folder.name}"
        )
    return found[1], int(found[2])


def numbered(parent: Path, prefix: str) -> dict[int, Path]:
    """The folders whose names are the prefix and a number, in ascending order."""
    paths = parent.iterdir() if parent.is_dir() else []
    found = (
        path
        for path in paths
        if path.is_dir() and re.fullmatch(re.escape(prefix) + "[0-9]+", path.name)
    )
    return dict(sorted((int(path.name[len(prefix) :]), path) for path in found))


def remove(folder: Path) -> None:
    """It stops being a checkpoint at once, and not file by file. The user's own files stay."""
    paths = list(folder.iterdir())
    shards = [path for path in paths if manifest.SHARD_NAME.fullmatch(path.name)]
    if folder.is_symlink():
        folder.unlink()
        return
    if (
        {path.name for path in paths}
        - {path.name for path in shards}
        - {manifest.NAME, _UNFINISHED}
    ):
        for path in [folder / manifest.NAME, *shards]:
            path.unlink(missing_ok=True)
        return
    shutil.rmtree(_beside(folder), ignore_errors=True)
    os.rename(folder, _beside(folder))
    shutil.rmtree(_beside(folder), ignore_errors=True)


def keep_last(folder: Path, count: int) -> None:
    prefix, own = split_number(folder)
    earlier = [
        path
        for number, path in numbered(folder.parent, prefix).items()
        if number < own and manifest.is_checkpoint(path)
    ]
    for path in earlier[::-1][count - 1 :]:
        remove(path)
    for path in list(folder.parent.iterdir()):
        left = re.fullmatch(rf"\.{re.escape(prefix)}([0-9]+){re.escape(_UNFINISHED)}", path.name)
        if left and int(left[1]) < own:
            shutil.rmtree(path, ignore_errors=True)
