"""Finding the data files that names, folders and patterns stand for, and the kind of each."""

import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path

from shardwright._data.readers.text_files import chunks_of, reading
from shardwright._job.errors import UsageError

_KINDS = {
    ".txt": "text",
    ".text": "text",
    ".jsonl": "json lines",
    ".ndjson": "json lines",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".idx": "megatron",
}
_UNREAD_COMPRESSIONS = (".zst", ".zstd", ".xz", ".bz2", ".lz4", ".br")


def _suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_megatron(path: Path) -> bool:
    return path.suffix == ".idx"


def _files_in(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    found, seen = [], set()
    with reading(folder):
        for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            # Links may lead to a folder twice, or in a circle.
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
            found += [Path(parent, name) for name in names if not name.startswith(".")]
    # Training on the rest of the folder would lose their records without a word.
    for path in sorted(set(found)):
        is_compressed = (
            path.suffix.lower() in _UNREAD_COMPRESSIONS and _suffix_of(Path(path.stem)) in _KINDS
        )
        if is_compressed and not path.with_suffix("").exists():
            raise UsageError(f"cannot read {path}: only gzip is unpacked. Unpack it first.")
    if not (known := sorted(path for path in found if _suffix_of(path) in _KINDS)):
        raise UsageError(f"the folder {folder} has no file that ends in {', '.join(_KINDS)}.")
    return known


def _files_for(given: Path) -> list[Path]:
    if given.is_dir():
        return _files_in(given)
    if given.suffix == ".bin":
        return [given.with_suffix(".idx")]
    if given.exists():
        return [given]
    if (index := Path(f"{given}.idx")).exists():
        return [index]
    if glob.escape(str(given)) == str(given):
        return [given]
    if not (matches := sorted(glob.glob(str(given), recursive=True))):
        raise UsageError(f"no file matches {given}.")
    return [file for match in matches for file in _files_for(Path(match))]


def _distinct_files_for(given: Path) -> list[Path]:
    """Lists each file once, though a folder or a pattern may reach it by several links."""
    files: dict[str, Path] = {}
    with reading(given):
        # Unlike Path's method, this leaves a name that only looks like a user's home.
        for file in _files_for(Path(os.path.expanduser(given))):
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def find_files(given: Sequence[Path]) -> list[Path]:
    """Expands folders and patterns. Each of Megatron's pairs appears once, as its .idx."""
    files: list[Path] = []
    for file in (file for name in given for file in _distinct_files_for(name)):
        with reading(file):
            file.stat()
        if not file.is_file():
            raise UsageError(f"{file} is not a regular file, and data is read more than once.")
        if _suffix_of(file) == ".idx" and not is_megatron(file):
            raise UsageError(
                f"{file}: Megatron's files must be unpacked, and end in .bin and .idx."
            )
        if not (is_megatron(file) and file in files):
            files.append(file)
    return files


def kind_of(path: Path, limit: int) -> str:
    """Returns a file's format by its ending, except that JSON is also known by its first line."""
    kind = _KINDS.get(_suffix_of(path), "text")
    if kind not in ("text", "json", "json lines"):
        return kind
    # A line of the limit's length is enough to tell, and a longer one is refused later.
    first = next((line.strip() for _, line in chunks_of(path, limit) if line.strip()), "")
    if kind != "text" and first.startswith("["):
        return "json"
    try:
        is_object = first.startswith("{") and isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        is_object = False
    return "json lines" if is_object or (kind == "json" and not first) else kind
