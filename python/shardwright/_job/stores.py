"""Object stores, through fsspec. What a command reads from one, it first copies into a folder."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from shardwright._job.paths import Address, note_copy

# Present in a copy that is as it was downloaded.
UNCHANGED = ".unchanged"
# The names under which file systems say which version of a file they have.
_CHECKSUMS = ("etag", "md5hash", "generation", "blob_id", "digest", "content-md5")
_TIMES = ("mtime", "lastmodified", "last_modified", "last-modified", "updated", "created")


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


@contextmanager
def reaching(address: str) -> Iterator[None]:
    """Makes an OSError of whatever a store's client raises."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
        if isinstance(error, FileNotFoundError):
            reason = f"not found ({reason})"
        raise OSError(f"cannot use {address}: {reason or type(error).__name__}") from error


def open_store(address: Address) -> tuple[Any, str]:
    """Returns the file system, and the address as a path within it."""
    import fsspec

    system, path = fsspec.url_to_fs(str(address))
    # Another job, or this one's first rank, may have written since.
    system.invalidate_cache()
    return system, path.rstrip("/")


def files_below(system: Any, folder: str) -> dict[str, Any]:
    """Returns what the store says of each file, by its name within the folder."""
    system.invalidate_cache()
    return {
        name.removeprefix(f"{folder}/"): about
        for name, about in sorted(system.find(folder, detail=True).items())
        if about["type"] == "file" and name.startswith(f"{folder}/") and not name.endswith("/")
    }


def versions_of(files: Mapping[str, Any]) -> dict[str, Any]:
    """A file whose store names no version counts as new each time."""

    def version_of(about: Mapping[str, Any]) -> object:
        known = {key.lower(): value for key, value in about.items()}
        return next(filter(None, map(known.get, _CHECKSUMS + _TIMES)), None) or uuid.uuid4()

    return {name: (about["size"], str(version_of(about))) for name, about in files.items()}


def download(
    system: Any,
    files: Mapping[str, Any],
    copy: Path,
    address: str,
    finish: Callable[[], object] = lambda: None,
) -> None:
    """Fills the folder `copy` with these files, once, however many processes ask for it."""
    import filelock

    from shardwright import _C

    if odd := [name for name in files if {"..", "/"} & set(PurePosixPath(name).parts)]:
        raise ValueError(f"the name {odd[0]} leads out of its folder")
    note_copy(copy, address)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{copy}.lock"):
        paths = {name: copy / name for name in files}
        if (copy / UNCHANGED).exists() and all(map(Path.is_file, paths.values())):
            return
        # It is refused while a run writes there.
        with closing(_C.WriterLock(copy)):
            for path in copy.glob("[!.]*"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            for name, path in paths.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                system.get_file(files[name]["name"], os.fspath(path))
                if files[name]["size"] not in (None, path.stat().st_size):
                    raise ValueError(f"{name} has changed while it was downloaded")
                _C.sync_to_disk(path)
            finish()
            (copy / UNCHANGED).touch()
