"""A run at an address. It works in a local copy, which has no shards but those that it needs.

A checkpoint or a model in the store counts only with its seal, the one file that is uploaded last
and removed first.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardwright import _C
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


def is_note(name: str) -> bool:
    """Says whether a file of a run is one of the small ones, which change as it goes on."""
    return name in _NOTES or name.startswith(f"{run_files.TENSORBOARD}/events.")


def is_seal(name: str) -> bool:
    return bool(_SEAL.fullmatch(name))


def outline_of(files: dict[str, Any]) -> dict[str, Any]:
    return {name: about for name, about in files.items() if is_note(name) or is_seal(name)}


def split_address(address: Address) -> tuple[Address, str]:
    """Returns the address of the run, and the name within it of the checkpoint, if one is meant."""
    within = re.fullmatch(rf"(.*//.*)/{CHECKPOINTS}(/{STEP}\d+)?", address)
    if within is None:
        return address, ""
    return Address(within[1]), CHECKPOINTS + within[2] if within[2] else ""


def _newest(names: Iterable[str]) -> str | None:
    steps = [
        int(own[1]) for name in names if (own := re.match(rf"{CHECKPOINTS}/{STEP}(\d+)", name))
    ]
    return f"{CHECKPOINTS}/{STEP}{max(steps)}" if steps else None


def local_copy(address: Address, with_checkpoint: bool) -> Path:
    """Returns the local place of a run or of a checkpoint, with that or with the run's newest."""
    run, checkpoint = split_address(address)
    try:
        with stores.reaching(address):
            system, root = stores.open_store(run)
            files = stores.files_below(system, root)
            # Another program's checkpoint need not lie in a run's folder.
            is_checkpoint = bool({_C.MANIFEST_NAME, ".metadata"} & files.keys())
            wanted = files if is_checkpoint else outline_of(files)
            versions = stores.versions_of(wanted)
            if with_checkpoint and (chosen := checkpoint or _newest(wanted)) and not is_checkpoint:
                wanted |= {
                    name: own for name, own in files.items() if name.startswith(f"{chosen}/")
                }
            name = stores.digest_of([versions, list(wanted)])
            copy = default_cache().resolve() / "runs" / stores.digest_of(run) / name
            stores.download(system, wanted, copy, run)
    except OSError as error:
        raise UsageError(f"{error}.") from error
    copied_versions[copy] = versions
    return copy / checkpoint


def copy_around(path: Path) -> Path | None:
    """Returns the local copy of a run that this path is or lies in."""
    return next((own for own in (path, *path.parents) if own in copied_versions), None)
