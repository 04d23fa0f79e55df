"""What a run that goes on has stored, read before its model exists."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwright._checkpoint import sources
from shardwright._train import run_folder
from shardwright._train.options import StoredOptions

# No job has such a rank, so none of a checkpoint's files falls to it to check.
_NO_RANK = 2**30


def _readable(paths: Sequence[Path]) -> Iterator[sources.Source]:
    for path in paths:
        # Loading skips a damaged checkpoint too, and says why.
        with contextlib.suppress(ValueError, OSError):
            yield sources.open_source(path, sources.manifest_text(path), _NO_RANK)


def stored_options(resume: Path, out: Path | None) -> tuple[StoredOptions, StoredOptions]:
    """Returns the options of the run's last start, and those of the checkpoint that it goes on
    from. They differ if that start changed some and saved nothing. Release 0.1.0 stored none."""
    folder = out if out is not None and run_folder.restarts_here(out) else resume
    checkpoint = next(_readable(run_folder.checkpoints_to_resume(folder)), None)
    saved = checkpoint.contents.state.get("options") if checkpoint else None
    saved = saved if isinstance(saved, dict) else {}
    # A shell may have given the run more data files than an option file has room for.
    latest = run_folder.options_file_in(folder, more_bytes=4 * len(str(saved)))
    latest.pop("resume", None)
    return latest or saved, saved if checkpoint else latest


def stored_tokenizer(checkpoints: Sequence[Path]) -> dict[str, bytes]:
    """Reads the tokenizer's files from the first of these checkpoints that has them whole."""
    for source in _readable(checkpoints):
        with contextlib.suppress(ValueError, LookupError, AttributeError):
            return {
                Path(name).name: sources.read_whole(source, reference.name).numpy().tobytes()
                for name, reference in source.contents.state["tokenizer"].items()
            }
    return {}


def stored_untrained(checkpoint: Path) -> set[str]:
    """Names the tensors that a checkpoint keeps only for the export, such as a vision tower's."""
    return {
        name
        for source in _readable([checkpoint])
        for name in source.contents.about.get("model", {}).get("untrained", {}).get("tensors", ())
    }
