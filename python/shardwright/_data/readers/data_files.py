"""Finding the data files that names, folders and patterns stand for, and the kind of each."""

import glob
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardwright._data.readers.splits import is_part_of_saved, is_saved_dataset, saved_files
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
    ".arrow": "arrow",
    ".feather": "arrow",
    ".idx": "megatron",
}
_UNREAD_COMPRESSIONS = (".xz", ".bz2", ".lz4", ".br")
_ABOUT_THE_DATA = re.compile(
    r"readme.*|(licen[cs]e|copying|changelog|citation|notice)(-[a-z]+)?(\.\w+)?"
)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_NOT_DATA = re.compile(
    r"\.(py|pyc|sh|ipynb|ya?ml|toml|png|jpe?g|webp|bmp|tiff?|gif|svg|md5|sha\d+|crc|lock)"
)
_PROSE = (".md", ".rst", ".html", ".pdf")
_ADVICE = "Give --data the files that you mean, or a pattern for each kind, as in 'folder/*.csv'."


@dataclass
class DataFiles:
    is_held_out: bool
    """Whether they are to evaluate with, which decides between a dataset's splits."""
    taken: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    """Each has the reason."""


def _unpacked_name(path: Path) -> str:
    return re.sub(r"\.(gz|zstd?)$", "", path.name.lower())


def _suffix_of(path: Path) -> str:
    return Path(_unpacked_name(path)).suffix


def is_megatron(path: Path) -> bool:
    return path.suffix == ".idx"


def _holds_records(path: Path) -> bool:
    return _KINDS.get(_suffix_of(path), "text") != "text" and path.name not in _METADATA


def _is_about_the_data(path: Path) -> bool:
    is_named_so = _ABOUT_THE_DATA.fullmatch(_unpacked_name(path))
    return path.name in _METADATA or (bool(is_named_so) and not _holds_records(path))


def _files_below(folder: Path, found_so_far: DataFiles) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    found, seen, skipped = list[Path](), set(), found_so_far.skipped
    with reading(folder):
        for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            # Links may lead to a folder twice, or in a circle.
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
                continue
            seen.add(real)
            if is_saved_dataset(Path(parent)):
                found += (own := saved_files(Path(parent), found_so_far.is_held_out, skipped))
                splits = {
                    os.path.realpath(path) for path in (*skipped, *(file.parent for file in own))
                }
                folders[:] = [
                    name for name in folders if os.path.realpath(Path(parent, name)) not in splits
                ]
                names[:] = [name for name in names if not is_part_of_saved(name)]
            hidden = {name for name in folders + names if name.startswith((".", "__MACOSX"))}
            skipped |= {Path(parent, name): "hidden" for name in sorted(hidden)}
            folders[:] = sorted(set(folders) - hidden)
            found += [Path(parent, name) for name in names if name not in hidden]
    return sorted(found)


def _why_not_data(path: Path, is_beside_records: bool) -> str:
    """Returns why a folder's file of an unknown ending is skipped, or refuses the folder."""
    suffix = _suffix_of(path)
    if suffix in _UNREAD_COMPRESSIONS and _suffix_of(Path(path.stem)) in _KINDS:
        if not path.with_suffix("").exists():
            raise UsageError(
                f"cannot read {path}: only gzip and Zstandard are unpacked. Unpack it first."
            )
        return "also there unpacked"
    if _NOT_DATA.fullmatch(suffix) or (suffix in _PROSE and is_beside_records):
        return "not data"
    if not path.is_file() or not path.stat().st_size:
        return "empty"
    # Training on the rest of the folder would lose its records.
    raise UsageError(
        f"{path} may hold data, but does not end in {', '.join(_KINDS)}. Rename it, or move it "
        f"away. Or: {_ADVICE}"
    )


def _files_in(folder: Path, so_far: DataFiles) -> list[Path]:
    found, skipped = _files_below(folder, so_far), so_far.skipped
    skipped |= {path: "about the data" for path in found if _is_about_the_data(path)}
    known = [path for path in found if _suffix_of(path) in _KINDS and path not in skipped]
    # These would give each record twice.
    twins = {
        path for path in known if path.suffix in (".zst", ".zstd") and path.with_suffix("").exists()
    }
    skipped |= dict.fromkeys(twins, "also there unpacked")
    known = [path for path in known if path not in twins]
    has_records = any(map(_holds_records, known))
    tokens = {path.with_suffix(".bin") for path in known if is_megatron(path)}
    for path in found:
        if _suffix_of(path) not in _KINDS and path not in skipped and path not in tokens:
            skipped[path] = _why_not_data(path, has_records)
    if not known:
        raise UsageError(f"the folder {folder} has no data that ends in {', '.join(_KINDS)}.")
    return known


def _files_for(given: Path, so_far: DataFiles) -> list[Path]:
    if given.is_dir():
        return _files_in(given, so_far)
    if given.suffix == ".bin":
        return [given.with_suffix(".idx")]
    if given.exists():
        return [given]
    if (index := Path(f"{given}.idx")).exists():
        return [index]
    if glob.escape(str(given)) == str(given):
        return [given]
    if not (matches := list(map(Path, sorted(glob.glob(str(given), recursive=True))))):
        raise UsageError(f"no file matches {given}.")
    about = {match for match in matches if _is_about_the_data(match) and match.is_file()}
    if len(about) < len(matches):
        so_far.skipped |= dict.fromkeys(sorted(about), "about the data")
        matches = [match for match in matches if match not in about]
    return [file for match in matches for file in _files_for(match, so_far)]


def _distinct_files_for(given: Path, so_far: DataFiles) -> list[Path]:
    """Lists each file once, though a folder or a pattern may reach it by several links."""
    files: dict[str, Path] = {}
    with reading(given):
        # Unlike Path's method, this leaves a name that only looks like a user's home.
        for file in _files_for(Path(os.path.expanduser(given)), so_far):
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def _expect_readable(file: Path) -> None:
    with reading(file):
        file.stat()
    if not file.is_file():
        raise UsageError(f"{file} is not a regular file, and data is read more than once.")
    if _suffix_of(file) == ".idx" and not is_megatron(file):
        raise UsageError(f"{file}: Megatron's files must be unpacked, and end in .bin and .idx.")


def _expect_one_sort(given: Path, files: Sequence[Path], limit: int) -> None:
    """Refuses plain text among files of records, since it is as often a note as it is data."""
    if records := next(filter(_holds_records, files), None):
        for file in files:
            if not _holds_records(file) and file.stat().st_size and kind_of(file, limit) == "text":
                raise UsageError(
                    f"{given} gives records, as in {records}, and the plain text {file}, which may "
                    f"be a note about them. {_ADVICE}"
                )


def find_files(given: Sequence[Path], limit: int, is_held_out: bool) -> DataFiles:
    """Expands folders and patterns. Each of Megatron's pairs appears once, as its .idx."""
    found, indexes = DataFiles(is_held_out), set[Path]()
    # A shell expands `folder/*` before the command sees it.
    folders_of_records = {path.parent for path in given if _holds_records(path)}
    for name in given:
        if name.parent in folders_of_records and _is_about_the_data(name) and name.is_file():
            found.skipped[name] = "about the data"
            continue
        files = _distinct_files_for(name, found)
        for file in files:
            _expect_readable(file)
        _expect_one_sort(name, files, limit)
        found.taken += [file for file in files if file not in indexes]
        indexes.update(filter(is_megatron, files))
    for file in found.taken:
        found.skipped.pop(file, None)
    return found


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
