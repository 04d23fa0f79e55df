"""What a run's folder holds, and whether a run may write there."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

from shardwright import _C
from shardwright._checkpoint import pytorch_format
from shardwright._job.errors import UsageError
from shardwright._job.file_limits import read_limited
from shardwright._job.local_ranks import is_restart, job_name
from shardwright._job.paths import Address, place
from shardwright._train.options import RunOptions, StoredOptions
from shardwright._train.replacement import NEW_RUN, interrupted_replacement
from shardwright._train.run_files import CHECKPOINTS, METRICS, MODEL, OPTIONS, OUTPUTS, OWNER, STEP
from shardwright._train.stored_run import local_copy


def checkpoints_in(folder: Path) -> list[Path]:
    """Lists a run's checkpoints, the newest first. A checkpoint gives only itself."""
    if any((folder / name).exists() for name in (_C.MANIFEST_NAME, pytorch_format.NAME)):
        return [folder]
    if replacement := interrupted_replacement(folder):
        series = replacement.checkpoints(folder)
    else:
        series = _C.numbered_folders(folder / CHECKPOINTS, STEP)
        series = series or _C.numbered_folders(folder, STEP)
    return list(series.values())[::-1]


def run_of(resume: Path) -> Path | None:
    """Finds the folder of the run that is `resume`, or has it among its checkpoints."""
    if (resume / OPTIONS).is_file() or (resume / CHECKPOINTS).is_dir():
        return resume
    named = (path for given in (resume, resume.resolve()) for path in (given, given.parent))
    return next((path.parent for path in named if path.name == CHECKPOINTS), None)


def restarts_here(out: Path) -> bool:
    return is_restart() and (out / OWNER).is_file() and (out / OWNER).read_text() == job_name()


def options_file_in(folder: Path, more_bytes: int = 0) -> StoredOptions:
    """Reads the options with which a run was last started, if its folder has them."""
    # Imported late, because the library does without it.
    import yaml

    paths = [folder / NEW_RUN / OPTIONS] if interrupted_replacement(folder) else []
    if not (path := next(filter(Path.is_file, [*paths, folder / OPTIONS]), None)):
        return {}
    try:
        return dict(yaml.safe_load(read_limited(path, "an option file", more_bytes)))
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UsageError(
            f"cannot read {path}: {' '.join(str(error).split())}. Without that file, the run takes "
            "its checkpoint's options."
        ) from error


def checkpoints_to_resume(folder: Path) -> list[Path]:
    """Lists a run's checkpoints. Until it has one, it goes on from where it began."""
    if own := checkpoints_in(folder):
        return own
    if not (origin := options_file_in(folder).get("resume")):
        return []
    given = place(origin)
    return [local_copy(given, with_checkpoint=True) if isinstance(given, Address) else given]


def starting_points(resume: Path | None, out: Path) -> list[Path]:
    given = [] if resume is None else checkpoints_to_resume(resume)
    return [*checkpoints_in(out), *given] if restarts_here(out) else given


def _step_of(line: str) -> float:
    try:
        return int(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, LookupError, TypeError):
        return math.inf


def metrics_until(out: Path, step: float) -> list[str]:
    path = out / METRICS
    lines = path.read_text(errors="replace").splitlines(True) if path.exists() else []
    return [line for line in lines if _step_of(line) <= step]


def _goes_on_in_out(options: RunOptions, steps: float) -> bool:
    """Says whether resuming in --out loses only the steps since its newest checkpoint."""
    out, resume = options.out, options.resume
    if resume is None:
        return False
    if (out / MODEL).exists() and any(
        steps < step < math.inf for step in map(_step_of, metrics_until(out, math.inf))
    ):
        return False
    if not (own := checkpoints_in(out)):
        return resume.resolve() == out.resolve() and not (out / MODEL).exists()
    return [path.resolve() for path in checkpoints_in(resume)[:1]] == [own[0].resolve()]


def is_taken(options: RunOptions, steps: float) -> bool:
    """Says whether a run of `steps` would replace another, and refuses that unless it is asked for.
    It also refuses a run that has nothing to resume from."""
    out, resume = options.out, options.resume
    if restarts_here(out) or _goes_on_in_out(options, steps):
        return False
    if resume is not None and not checkpoints_to_resume(resume):
        problem = (
            f"it holds neither {_C.MANIFEST_NAME} nor {CHECKPOINTS}/{STEP}N"
            if resume.is_dir()
            else "there is no such folder"
        )
        raise UsageError(f"cannot resume from {resume}: {problem}.")
    has_run = any((out / name).exists() for name in OUTPUTS)
    if has_run and not options.overwrite:
        hint = f", go on with --resume {out}," if checkpoints_in(out) else ","
        raise UsageError(
            f"{out} holds an earlier run. Choose another --out{hint} or pass --overwrite."
        )
    return has_run


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other jobs out of a run's folder, and finishes what a killed one has decided."""
    is_new = not out.exists()
    with contextlib.ExitStack() as closing:
        try:
            closing.callback(_C.WriterLock(out).close)
            if replacement := interrupted_replacement(out):
                replacement.finish(out)
        except (ValueError, OSError) as error:
            raise UsageError(f"cannot write to {out}: {error}.") from error
        try:
            yield
        finally:
            closing.close()
            if is_new:
                # It stays unless the run has written nothing.
                with contextlib.suppress(OSError):
                    out.rmdir()


def check_folders(options: RunOptions, steps: float) -> None:
    """Refuses a run of `steps` that cannot write, cannot resume, or would replace another."""
    out = options.out
    existing = next(path for path in [out, *out.absolute().parents] if os.path.lexists(path))
    if not existing.is_dir():
        raise UsageError(f"cannot write to {out}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write to {out}: no permission for {existing}.")
    with locked(out) if existing == out else contextlib.nullcontext():
        is_taken(options, steps)
