"""Folders of derived files, which are made once however many ranks and runs ask for them."""

import hashlib
import json
import os
import shutil
import socket
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from shardwright._job.errors import UsageError
from shardwright._job.paths import local_path

# Part of every entry's name, so versions can share a cache. Raise it when tokens or files change.
VERSION = 4
_ABOUT = "about.json"
_BYTES_AT_ONCE = 1 << 20


def default_cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwright")
    try:
        return local_path(os.environ.get("SHARDWRIGHT_CACHE") or usual)
    except ValueError as error:
        raise UsageError(f"cannot keep tokens in the cache: {error}.") from error


def _checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while data := file.read(_BYTES_AT_ONCE):
            checksum = zlib.crc32(data, checksum)
    return checksum


def _description(folder: Path, facts: dict[str, Any]) -> dict[str, Any]:
    """Returns what an entry's about.json must say, from the files as they are now."""
    paths = [path for path in folder.iterdir() if path.name != _ABOUT]
    return {
        "version": VERSION,
        "files": {path.name: [path.stat().st_size, _checksum_of(path)] for path in paths},
        "facts": facts,
        "checksum_of_facts": zlib.crc32(json.dumps(facts).encode()),
    }


def _facts_in(folder: Path) -> dict[str, Any] | None:
    """Returns the facts stored with an entry, or None unless all its bytes are as written."""
    try:
        about = json.loads((folder / _ABOUT).read_text())
        return dict(about["facts"]) if about == _description(folder, about["facts"]) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _make(folder: Path, make: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    # The locks of some network file systems hold only within a host.
    staged = folder.with_name(f"{folder.name}.{socket.gethostname()}.part")
    for leftover in (staged, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    staged.mkdir()
    try:
        facts = make(staged)
        (staged / _ABOUT).write_text(json.dumps(_description(staged, facts)))
        for path in staged.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        try:
            staged.rename(folder)
        except OSError:
            if (theirs := _facts_in(folder)) is None:
                raise
            return theirs
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return facts


def cached(
    cache: Path, kind: str, inputs: Any, make: Callable[[Path], dict[str, Any]]
) -> tuple[Path, dict[str, Any]]:
    """Returns the folder for these inputs, and the facts that `make` gave when it filled it."""
    digest = hashlib.sha256(json.dumps([VERSION, inputs]).encode()).hexdigest()[:32]
    folder = cache / f"{kind}-{digest}"
    if facts := _facts_in(folder):
        return folder, facts
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            return folder, _facts_in(folder) or _make(folder, make)
    except OSError as error:
        raise UsageError(
            f"cannot write tokens to {cache}: {error.strerror or error}. "
            "Choose another --data-cache."
        ) from error
