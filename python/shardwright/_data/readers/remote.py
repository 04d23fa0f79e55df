"""Data at an address: files in an object store, and datasets on the Hugging Face Hub."""

import glob
import re
import urllib.parse
from pathlib import Path
from typing import Any

from shardwright._data.readers.splits import files_of_split, split_for
from shardwright._job import stores
from shardwright._job.errors import UsageError
from shardwright._job.paths import Address

_HUB_DATASET = re.compile(r"hf://datasets/([^/@?]+/[^/@?]+)(?:@([^/?]+))?(?:\?(.*))?")


def _hub_files(repository: str, revision: str | None, query: str, is_held_out: bool) -> list[Path]:
    import datasets

    choices = dict(urllib.parse.parse_qsl(query, strict_parsing=bool(query)))
    if unknown := choices.keys() - {"name", "split"}:
        raise ValueError(f"it takes ?name=CONFIG&split=SPLIT, not {min(unknown)}")
    name = revision and urllib.parse.unquote(revision)
    splits = datasets.load_dataset(repository, choices.get("name"), revision=name)
    advice = "Name one, as in '?split=NAME'"
    split = choices.get("split") or split_for(list(splits), is_held_out, advice)
    if split not in splits:
        raise ValueError(f"it has no split '{split}', only {list(splits)}")
    return files_of_split(splits[split])


def _listing(system: Any, path: str) -> tuple[str, dict[str, Any]]:
    """Returns the folder of the files that a name, a folder or a pattern stands for, and those."""
    parent = path.rpartition("/")[0]
    # A web server answers with a page for a folder too.
    if not system.isfile(path) and (files := stores.files_below(system, path)):
        return path, files
    # Megatron's tokens come in two files, and either name stands for both.
    stem = re.sub(r"\.(bin|idx)$", "", path)
    names = [path] if stem == path and system.isfile(path) else [f"{stem}.bin", f"{stem}.idx"]
    found = {name: system.info(name) for name in names if system.isfile(name)}
    if not found and (magic := re.search(r"[*?[]", path)):
        parent, found = path[: magic.start()].rpartition("/")[0], system.glob(path, detail=True)
        for name in [name for name in found if found[name]["type"] != "file"]:
            found |= system.find(name, detail=True)
    if not (files := {name: own for name, own in found.items() if own["type"] == "file"}):
        # If the store could not be reached at all, this says why.
        system.info(path)
        raise ValueError("it holds no file")
    return parent, {name.removeprefix(f"{parent}/"): own for name, own in files.items()}


def _copy_of(address: Address, cache: Path) -> Path:
    system, path = stores.open_store(address)
    folder, files = _listing(system, path)
    rest = path.removeprefix(folder).lstrip("/")
    shown = address.removesuffix(rest).rstrip("/")
    if address.startswith("http") and list(files) == [rest]:
        # Its ending says what the file holds, and a query may be a secret.
        files = {rest.partition("?")[0]: files[rest]}
        (rest,) = files
    copy = cache.absolute() / f"files-{stores.digest_of([address, stores.versions_of(files)])}"
    stores.download(system, files, copy, shown)
    is_pattern = glob.escape(rest) != rest and rest not in files
    return Path(glob.escape(str(copy)) if is_pattern else copy, rest)


def local_data(given: Path | Address, cache: Path, is_held_out: bool) -> list[Path]:
    """Returns local names that stand for the same data. It downloads what the cache lacks."""
    if not isinstance(given, Address):
        return [given]
    try:
        with stores.reaching(given):
            if hub := _HUB_DATASET.fullmatch(given):
                return _hub_files(hub[1], hub[2], hub[3] or "", is_held_out)
            return [_copy_of(given, cache)]
    except OSError as error:
        raise UsageError(f"{error}.") from error
