"""The files of what the `datasets` library has saved or loaded."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwright._job.errors import UsageError

_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")


def split_for(names: Sequence[str], is_held_out: bool, advice: str) -> str:
    """Chooses the split to train on or to evaluate with, and never one for the other's purpose."""
    wanted = _HELD_OUT if is_held_out else ("train",)
    if found := [name for own in wanted for name in names if name.lower() == own]:
        return found[0]
    if len(names) == 1 and not is_held_out and names[0].lower() not in _HELD_OUT:
        return names[0]
    raise ValueError(f"it has the splits {list(names)}, and no '{wanted[0]}'. {advice}")


def files_of_split(dataset: Any) -> list[Path]:
    return [Path(entry["filename"]) for entry in dataset.cache_files]


def is_saved_dataset(folder: Path) -> bool:
    """Says whether `save_to_disk` has written the folder. Others have such names too."""
    has_splits = (folder / "dataset_dict.json").is_file() and any(folder.glob("*/state.json"))
    return has_splits or ((folder / "state.json").is_file() and any(folder.glob("*.arrow")))


def is_part_of_saved(name: str) -> bool:
    own = r"(data|cache)-[\w-]+\.arrow|(state|dataset_info|dataset_dict)\.json"
    return bool(re.fullmatch(own, name))


def saved_files(folder: Path, is_held_out: bool, skipped: dict[Path, str]) -> list[Path]:
    """Lists its files. The folder may also have the results of `map`, which are not the data."""
    if find_spec("datasets") is None:
        raise UsageError(f"{folder} needs the datasets library: pip install 'shardwright[train]'")
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder), keep_in_memory=False)
        if isinstance(dataset, dict):
            split = split_for(list(dataset), is_held_out, f"Name one, as in {folder}/NAME")
            skipped |= {folder / name: "another split" for name in dataset if name != split}
            dataset = dataset[split]
    except Exception as error:  # A damaged folder can raise anything.
        raise UsageError(f"cannot read {folder}: {str(error).rstrip('.')}.") from error
    return files_of_split(dataset)
