"""The options that a run stores, and how --resume takes them up again."""

import argparse
import glob
import os
from pathlib import Path
from typing import Any

from shardwright._cli.arguments import parse_arguments, train_parser
from shardwright._cli.option_files import VERSION, options_by_key, takes_paths
from shardwright._cli.typed_options import trainer_options
from shardwright._job.errors import UsageError
from shardwright._job.local_ranks import is_restart
from shardwright._job.paths import Address
from shardwright._train import resumed_run, run_folder, stored_run
from shardwright._train.adapters import USUAL_SCALE
from shardwright._train.inputs import Inputs, check_fields
from shardwright._train.options import StoredOptions
from shardwright._train.parallel_options import check_parallel
from shardwright._train.rank_options import rank_count_for

# These are about one start of a run. Every other option is stored.
_OF_ONE_START = ("out", "overwrite", "resume", "new-data")
# These give way if they do not fit the ranks, the options that are given, or those before them.
_YIELDING = (
    "parallel",
    "zero-stage",
    "schedule",
    "sequence-parallel",
    "cp-method",
    "text-field",
    "prompt-field",
    "completion-field",
)


def _absolute(path: Path) -> str:
    path = Path(os.path.expanduser(path))
    if ".." in path.parts:
        path = path.parent.resolve() / path.name
    is_pattern = not path.exists() and glob.escape(str(path)) != str(path)
    return str(Path(glob.escape(os.getcwd()) if is_pattern else os.getcwd(), path))


def _stored_value(action: argparse.Action, value: Any) -> Any:
    """Gives a value as an option file has it, with paths that hold from any working folder."""
    if isinstance(value, list):
        return [_stored_value(action, item) for item in value]
    if isinstance(value, Address):
        return str(value)
    if isinstance(value, Path):
        return _absolute(value)
    if isinstance(value, str) and takes_paths(action):
        # A text may also be a name, such as a preset's or a model's on the Hub.
        is_folder = "DIR" in str(action.metavar) and os.path.isdir(value)
        return _absolute(Path(value)) if is_folder or os.path.isfile(value) else value
    return value


def options_to_store(arguments: argparse.Namespace) -> StoredOptions:
    """Lists the options that have a value, defaults too, since another release may have others."""
    return {"version": VERSION} | {
        key: _stored_value(action, value)
        for key, action in options_by_key(train_parser()).items()
        if key not in _OF_ONE_START and (value := getattr(arguments, action.dest)) is not None
    }


def with_found_defaults(stored: StoredOptions, inputs: Inputs) -> StoredOptions:
    """Adds the defaults that go by the model or the machine, since a resume may have others."""
    if rank := stored.get("lora-rank"):
        stored = stored | {"lora-alpha": stored.get("lora-alpha", USUAL_SCALE * rank)}
    return stored | {"lr": inputs.peak_lr, "seq-len": inputs.seq_len, "dtype": inputs.dtype}


def _fits(words: list[str], stored: StoredOptions) -> bool:
    options = trainer_options(parse_arguments(words, stored))
    try:
        check_parallel(options.plan, rank_count_for(options.nproc), True)
        check_fields(options)
    except UsageError:
        return False
    return True


def _fitting(words: list[str], stored: StoredOptions) -> StoredOptions:
    kept = {key: value for key, value in stored.items() if key not in _YIELDING}
    try:
        rank_count_for(kept.get("nproc"))
    except UsageError:
        # The launcher has started another number of ranks.
        del kept["nproc"]
    for key in _YIELDING:
        if key in stored and _fits(words, kept | {key: stored[key]}):
            kept[key] = stored[key]
    return kept


def _local_places(out: Any, resume: Any) -> tuple[Path | None, Path | None, Address | None]:
    """Returns --out and --resume as local paths, and the address that the run is to write to."""
    resumed = stored_run.split_address(resume)[0] if isinstance(resume, Address) else None
    out = out or resumed
    store = out if isinstance(out, Address) else None
    # A restart goes on from the newest checkpoint, whichever the job began with.
    if store and is_restart():
        out = stored_run.local_copy(store, with_checkpoint=True)
    if resumed:
        resume = stored_run.local_copy(resume, with_checkpoint=True)
    if isinstance(out, Address):
        own = stored_run.copy_around(resume) if out == resumed else None
        out = own or stored_run.local_copy(out, with_checkpoint=False)
    return out, resume, store


def resumed_arguments(
    arguments: argparse.Namespace, words: list[str]
) -> tuple[argparse.Namespace, StoredOptions | None]:
    """Fills in what --resume leaves to the run: its folder, and the options that are not given.
    Also returns the options of the checkpoint that it goes on from, or None if that has none."""
    out, resume, store = _local_places(arguments.out, arguments.resume)
    if resume is None:
        arguments.out, arguments.store = out, store
        return arguments, {}
    out = out or run_folder.run_of(resume)
    stored, saved = resumed_run.stored_options(resume, out)
    if arguments.out is None and not (stored and out):
        if not resume.exists():
            raise UsageError(f"cannot resume from {resume}: there is no such folder.")
        if stored:
            raise UsageError(f"{resume} is not in a run's folder, so give --out.")
        raise UsageError(f"{resume} holds no options, so repeat those of its run, with --out.")
    arguments = parse_arguments(words, _fitting(words, stored))
    arguments.out, arguments.resume, arguments.store = out, resume, store
    return arguments, saved or None


def changes_between(earlier: StoredOptions, now: StoredOptions) -> dict[str, str]:
    """Describes each option that differs, by its key."""

    def shown(value: Any) -> str:
        words = map(str, value if isinstance(value, list) else [value])
        return "not set" if value in (None, []) else " ".join(words)

    return {
        key: f"--{key} was {shown(earlier.get(key))}, and is now {shown(now.get(key))}."
        for key in earlier | now
        if earlier.get(key) != now.get(key)
    }
