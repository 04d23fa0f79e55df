"""The one writer of a run's folder."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import yaml

import shardwright as sw
from shardwright import _C
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_all, run_on_first
from shardwright._checkpoint.weight_files import remove_other_kind
from shardwright._job.agreement import from_first
from shardwright._job.job import current_job
from shardwright._job.launcher import is_in_job
from shardwright._job.local_ranks import job_name
from shardwright._job.paths import with_addresses
from shardwright._train import run_files, run_folder
from shardwright._train.metrics import Record, metrics_writer, numbers_in
from shardwright._train.options import RunOptions, StoredOptions
from shardwright._train.replacement import NEW_RUN, Replacement, staged_checkpoint
from shardwright._train.run_files import CHECKPOINTS, METRICS, MODEL, OWNER, STEP
from shardwright._train.trackers import Trackers
from shardwright._train.uploads import Uploader


class RunWriter:
    """Locks --out, and says where each output goes. While an old run stands there, that is beside
    it. All ranks make the same calls, and the first does the work."""

    def __init__(self, options: RunOptions, steps: float) -> None:
        self._options, self._out = options, options.out
        self._closing, self._metrics = contextlib.ExitStack(), contextlib.ExitStack()
        self._write: Callable[[Record], None] = lambda record: None
        self._keeps_until = -1
        self._trackers: Trackers | None = None
        self._uploader: Uploader | None = None

        def lock() -> tuple[bool, StoredOptions]:
            with contextlib.ExitStack() as locking:
                locking.enter_context(run_folder.locked(self._out))
                is_taken = run_folder.is_taken(options, steps)
                self._closing = locking.pop_all()
            return is_taken, options.stored

        job = current_job("cpu")
        # Hosts may spell the same paths differently, and a checkpoint holds one text.
        self.has_old_run, self.stored_options = from_first(
            job.communicator, range(job.rank_count), "the run's folder", lock
        )

    def expect_room_for(self, steps: int) -> None:
        """Refuses to replace a longer run's model. Under --epochs, the steps are known late."""
        job, check = current_job("cpu"), lambda: run_folder.is_taken(self._options, steps)
        from_first(job.communicator, range(job.rank_count), "the run's folder", check)

    def close(self) -> None:
        with self._closing:
            if self._trackers:
                self._trackers.close()
            self._metrics.close()
            if self._uploader:
                self._uploader.close()
        if self._uploader and self._uploader.has_failed:
            self._out.rename(self._uploader.place_to_keep)

    def _on_first(self, work: Callable[[], None]) -> None:
        run_on_first(checkpoint_ranks(f"write to {self._out}"), "the run's files", work)

    @property
    def folder(self) -> Path:
        return self._out / NEW_RUN if self.has_old_run else self._out

    def checkpoint_path(self, step: int) -> Path:
        if self.has_old_run:
            return staged_checkpoint(self._out, step)
        return self._out / CHECKPOINTS / f"{STEP}{step}"

    def model_path(self) -> Path:
        return (self._out if self._is_model_elsewhere() else self.folder) / MODEL

    def _is_model_elsewhere(self) -> bool:
        """Says whether model/ leads to another disk, so that it can only be written in place."""
        return (self._out / MODEL).is_symlink() or os.path.ismount(self._out / MODEL)

    def begin(self, start: Path | None, step: int, plan: sw.Plan) -> None:
        """Writes the options, the plan, and the metrics up to `step`, which `start` holds."""
        if self._options.store:
            self._expect_shared_copy()
        out, options = self._out, self._options
        if start is not None and start.resolve().parent == (out / CHECKPOINTS).resolve():
            self._keeps_until = step

        def start_trackers() -> None:
            name, earlier = (
                Path(options.store or out.resolve()).name,
                out if self._keeps_until >= 0 else None,
            )
            self._trackers = Trackers(options.report_to, name, earlier, self.stored_options)

        job = current_job("cpu")
        from_first(job.communicator, range(job.rank_count), "the run's trackers", start_trackers)
        self._on_first(lambda: self._begin(start, step, plan))

    def _expect_shared_copy(self) -> None:
        ranks = checkpoint_ranks(f"write to {self._out}")

        def mark() -> bytes:
            (path := self._out / f".{uuid.uuid4().hex}").touch()
            return bytes(path)

        def check() -> None:
            if not os.path.exists(path):
                raise ValueError(
                    "its files are put together in the cache, which this host does not share with "
                    "the first. Set SHARDWRIGHT_CACHE to a folder that all hosts see"
                )

        path = run_on_first(ranks, "a mark in the run's folder", mark)
        run_on_all(ranks, "a mark in the run's folder", check)

    def _begin(self, start: Path | None, step: int, plan: sw.Plan) -> None:
        out, folder, options = self._out, self.folder, self.stored_options
        lines = []
        if self._options.store:
            self._uploader = Uploader(self._options.store, out)
        if self._keeps_until >= 0:
            lines = run_folder.metrics_until(out, step)
        elif start is not None:
            options = {**options, "resume": with_addresses(os.path.realpath(start))}
        if self.has_old_run:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            self._closing.callback(self._discard_new_run)
            if is_in_job():
                # A restart must not take the old run for its own, if both jobs have one name.
                (out / OWNER).unlink(missing_ok=True)
        run_files.write_whole(folder / run_files.OPTIONS, yaml.safe_dump(options, sort_keys=False))
        run_files.write_whole(folder / OWNER, job_name())
        run_files.write_whole(folder / METRICS, "".join(lines))
        plan.save(folder / run_files.PLAN)
        self._open_metrics()
        if self._trackers:
            self._trackers.store_ids(folder)
        self.upload()

    def _open_metrics(self) -> None:
        writer = metrics_writer(self.folder, "tensorboard" in self._options.report_to)
        self._write = self._metrics.enter_context(writer)

    def _discard_new_run(self) -> None:
        if self.has_old_run:
            shutil.rmtree(self.folder, ignore_errors=True)

    def write(self, record: Record) -> None:
        self._write(record)
        if self._trackers:
            self._trackers.log(numbers_in(record), record["step"])
        if self._uploader:
            self._uploader.note_step()

    def upload(self, saving: Future[None] | None = None) -> None:
        """Starts to bring the store up to date, once `saving` has ended, if the run is in one."""
        if self._uploader and not self.has_old_run:
            self._uploader.start(saving)

    def wait(self) -> None:
        """Waits for the uploads, and raises their failure on all ranks."""
        if self._options.store:
            self._on_first(self._uploader.wait if self._uploader else lambda: None)

    def finish(self, is_adapter: bool) -> None:
        """Ends a run whose model has been exported."""
        self._on_first(lambda: remove_other_kind(self.model_path(), is_adapter))
        self.replace_old_run(None)
        self._on_first(self._metrics.close)
        self.upload()
        self.wait()

    def replace_old_run(self, step: int | None) -> None:
        """Lets the old run go, now that the checkpoint of `step`, or else the model, is whole."""
        if self.has_old_run:
            self.has_old_run = False
            self._on_first(lambda: self._replace(step))

    def _replace(self, step: int | None) -> None:
        self._metrics.close()
        _C.sync_to_disk(self._out / NEW_RUN / METRICS)
        model = (self._out / MODEL).resolve()
        is_read = any(
            isinstance(value, str) and os.path.isabs(value) and model in _lineage(Path(value))
            for value in self.stored_options.values()
        )
        removes_model = step is not None and not is_read and not self._is_model_elsewhere()
        Replacement(step, self._keeps_until, removes_model).carry_out(self._out)
        self._open_metrics()
        if self._uploader:
            self._uploader.start(replaces_run=True)


def _lineage(path: Path) -> list[Path]:
    return [folder.resolve() for folder in (path, *path.parents)]
