"""What `train` keeps under --out, and which checkpoint it goes on from."""

import json
import math
import os
from pathlib import Path

from shardwright import _C
from shardwright._checkpoint import pytorch_format
from shardwright._job.errors import UsageError
from shardwright._job.local_ranks import is_restart, job_name
from shardwright._train.options import RunOptions

METRICS, PLAN, CHECKPOINTS, MODEL = OUTPUTS = "metrics.jsonl", "plan.json", "checkpoints", "model"
TENSORBOARD = "tensorboard"
STEP = "step-"
# Says which job wrote the folder, so that its restarts may go on there and no other job's.
_OWNER = ".job"


def checkpoints_in(folder: Path) -> list[Path]:
    """Lists a run's checkpoints, the newest first. A checkpoint gives only itself."""
    if any((folder / name).exists() for name in (_C.MANIFEST_NAME, pytorch_format.NAME)):
        return [folder]
    series = _C.numbered_folders(folder / CHECKPOINTS, STEP) or _C.numbered_folders(folder, STEP)
    return list(series.values())[::-1]


def restarts_here(out: Path) -> bool:
    return is_restart() and (out / _OWNER).is_file() and (out / _OWNER).read_text() == job_name()


def starting_points(options: RunOptions) -> list[Path]:
    given = [] if options.resume is None else checkpoints_in(options.resume)
    return [*checkpoints_in(options.out), *given] if restarts_here(options.out) else given


def _is_in(checkpoint: Path, out: Path) -> bool:
    return checkpoint.resolve().parent == (out / CHECKPOINTS).resolve()


def _goes_on_in_out(options: RunOptions, steps: int) -> bool:
    """Says whether resuming in --out loses only the steps since its newest checkpoint."""
    if options.resume is None:
        return False
    if (options.out / MODEL).exists() and any(
        steps < step < math.inf for step in map(_step_of, _metrics_in(options.out))
    ):
        return False
    if not (own := checkpoints_in(options.out)):
        return (
            options.resume.resolve() == options.out.resolve() and not (options.out / MODEL).exists()
        )
    return [path.resolve() for path in checkpoints_in(options.resume)[:1]] == [own[0].resolve()]


def check_folders(options: RunOptions, steps: int) -> None:
    """Refuses a run of `steps` that cannot write, cannot resume, or would replace another."""
    out, resume = options.out, options.resume
    existing = next(path for path in [out, *out.absolute().parents] if os.path.lexists(path))
    if not existing.is_dir():
        raise UsageError(f"cannot write to {out}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write to {out}: no permission for {existing}.")
    if restarts_here(out) or _goes_on_in_out(options, steps):
        return
    if resume is not None and not checkpoints_in(resume):
        problem = (
            f"it holds neither {_C.MANIFEST_NAME} nor {CHECKPOINTS}/{STEP}N"
            if resume.is_dir()
            else "there is no such folder"
        )
        raise UsageError(f"cannot resume from {resume}: {problem}.")
    if not options.overwrite and any((out / name).exists() for name in OUTPUTS):
        hint = f", go on with --resume {out}," if checkpoints_in(out) else ","
        raise UsageError(
            f"{out} holds an earlier run. Choose another --out{hint} or pass --overwrite."
        )


def _step_of(line: str) -> float:
    try:
        return int(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, LookupError, TypeError):
        return math.inf


def _metrics_in(out: Path) -> list[str]:
    path = out / METRICS
    return path.read_text(errors="replace").splitlines(True) if path.exists() else []


def begin_run(options: RunOptions, start: Path | None, step: int) -> None:
    """Clears away what does not lead up to `step`, which `start` holds."""
    out, metrics = options.out, options.out / METRICS
    out.mkdir(parents=True, exist_ok=True)
    goes_on = start is not None and _is_in(start, out)
    if options.overwrite and not restarts_here(out):
        for number, path in _C.numbered_folders(out / CHECKPOINTS, STEP).items():
            if number > step or not goes_on:
                _C.remove_checkpoint(path)
    (out / _OWNER).write_text(job_name())
    lines = _metrics_in(out) if goes_on else []
    staged = metrics.with_name(f".{METRICS}")
    staged.write_text("".join(line for line in lines if _step_of(line) <= step))
    os.replace(staged, metrics)
