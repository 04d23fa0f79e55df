"""--overwrite: putting a new run in the place of an old one, so that a kill leaves one whole.

The new run is written beside the old one until it has a checkpoint or a model. A journal then
decides for it. Every move after that can be repeated, so the next run finishes what a kill has
interrupted.
"""

import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from shardwright import _C
from shardwright._train import run_files
from shardwright._train.run_files import CHECKPOINTS, MODEL, STEP

# There is one in --out, and one in its checkpoints/, which may be a link to another disk.
NEW_RUN = ".new-run"
_JOURNAL = ".replacing.json"


def staged_checkpoint(out: Path, step: int) -> Path:
    return out / CHECKPOINTS / NEW_RUN / f"{STEP}{step}"


@dataclass(frozen=True)
class Replacement:
    step: int | None
    """Of the new run's checkpoint, if it has one."""
    keeps_until: int
    """The last of the old checkpoints that lead up to the new run, or -1."""
    removes_model: bool

    def carry_out(self, out: Path) -> None:
        run_files.write_whole(out / _JOURNAL, json.dumps(asdict(self)))
        _C.sync_to_disk(out)
        self.finish(out)

    def checkpoints(self, out: Path) -> dict[int, Path]:
        """Finds the new run's checkpoints by their steps, however far the moves have come."""
        found = _C.numbered_folders(out / CHECKPOINTS, STEP)
        kept = {step: path for step, path in found.items() if step <= self.keeps_until}
        if self.step is None:
            return kept
        staged = staged_checkpoint(out, self.step)
        return kept | {self.step: staged} if staged.exists() else found

    def finish(self, out: Path) -> None:
        new = out / NEW_RUN
        if os.path.lexists(out / MODEL) and (self.removes_model or (new / MODEL).exists()):
            (out / MODEL).rename(new / "old-model")
        notes = run_files.METRICS, run_files.PLAN, run_files.OPTIONS, run_files.TRACKERS
        for name in (MODEL, *notes, run_files.OWNER):
            if (new / name).exists():
                os.replace(new / name, out / name)
        for path in (out / run_files.TENSORBOARD).glob(run_files.EVENT_FILES):
            path.unlink()
        self._replace_checkpoints(out)
        _C.sync_to_disk(out)
        (out / _JOURNAL).unlink()
        for folder in (new, out / CHECKPOINTS / NEW_RUN):
            shutil.rmtree(folder, ignore_errors=True)

    def _replace_checkpoints(self, out: Path) -> None:
        kept = self.checkpoints(out).values()
        for path in _C.numbered_folders(out / CHECKPOINTS, STEP).values():
            if path not in kept:
                _C.remove_checkpoint(path)
        if self.step is not None and (staged := staged_checkpoint(out, self.step)).exists():
            place = out / CHECKPOINTS / staged.name
            for users_file in list(place.glob("*")):
                os.replace(users_file, staged / users_file.name)
            staged.rename(place)
            _C.sync_to_disk(place.parent)


def interrupted_replacement(out: Path) -> Replacement | None:
    path = out / _JOURNAL
    return Replacement(**json.loads(path.read_bytes())) if path.is_file() else None
