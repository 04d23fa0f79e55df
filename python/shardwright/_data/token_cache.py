"""Folders of derived files, which are made once however many ranks and runs ask for them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from shardwright._job.errors import UsageError

# Part of every entry's name, so versions can share a cache. Raise it when tokens or files change.
VERSION = 2
_ABOUT = "about.json"


def default_cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwright")
    return Path(os.environ.get("SHARDWRIGHT_CACHE") or usual)


def _sizes_in(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _ABOUT}


def _facts_in(folder: Path) -> dict[str, Any] | None:
    """Returns the facts stored with an entry, or None unless the entry is whole."""
    try:
        about = json.loads((folder / _ABOUT).read_text())
        is_whole = about["version"] == VERSION and about["files"] == _sizes_in(folder)
        return dict(about["facts"]) if is_whole else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _make(folder: Path, make: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    staged = folder.with_suffix(".part")
    for leftover in (staged, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    staged.mkdir()
    try:
        facts = make(staged)
        about = {"version": VERSION, "files": _sizes_in(staged), "facts": facts}
        (staged / _ABOUT).write_text(json.dumps(about))
        for path in staged.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        staged.rename(folder)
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
