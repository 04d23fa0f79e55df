"""Keeping a run's address equal to its local copy, on a thread of the first rank."""

import contextlib
import shutil
import time
import uuid
from collections.abc import Collection
from concurrent import futures
from pathlib import Path, PurePosixPath

from shardwright import _C
from shardwright._job import stores
from shardwright._job.paths import Address
from shardwright._train import stored_run
from shardwright._train.run_files import CHECKPOINTS, MODEL, STEP

# Names the job that has last begun to write there. An earlier one then stops.
WRITER = ".writer"
_SECONDS_BETWEEN_NOTES = 60
_KEPT = "not-uploaded-"


def _folder_of(name: str) -> str:
    return str(PurePosixPath(name).parent)


def discard_copies(copy: Path) -> None:
    """Removes the local copies of this one's address, but for those that a run is writing."""
    for folder in copy.parent.iterdir():
        if folder.is_dir() and not folder.name.startswith(_KEPT):
            with (
                contextlib.suppress(ValueError, OSError),
                contextlib.closing(_C.WriterLock(folder)),
            ):
                shutil.rmtree(folder)


class Uploader:
    """Its methods raise an OSError for what has failed, also for an upload that ran earlier."""

    def __init__(self, address: Address, copy: Path) -> None:
        self._address, self._copy, self._token = address, copy, uuid.uuid4().hex.encode()
        self._thread = futures.ThreadPoolExecutor(1, "shardwright-upload")
        self._running: list[futures.Future[None]] = []
        self._last_notes, self.has_failed = time.monotonic(), False
        with stores.reaching(address):
            self._system, self._root = stores.open_store(address)
            outline = stored_run.outline_of(stores.files_below(self._system, self._root))
            if stores.versions_of(outline) != stored_run.copied_versions[copy]:
                raise ValueError("another job is writing there")
            self._put(WRITER, self._token)
        (copy / stores.UNCHANGED).unlink(missing_ok=True)
        # Those of the local files that the store has as they are.
        self._stamps = self._local_stamps()

    def _local_stamps(self) -> dict[str, tuple[int, ...]]:
        stamps: dict[str, tuple[int, ...]] = {}
        for path in self._copy.rglob("*"):
            name = path.relative_to(self._copy).as_posix()
            if stored_run.is_note(name) or stored_run.is_seal(name):
                status = path.stat()
                stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns
        return stamps

    def _put(self, name: str, data: bytes | Path) -> None:
        path = f"{self._root}/{name}"
        # Object stores have no folders, and making one there would make a bucket.
        if self._system.root_marker == "/":
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        if isinstance(data, Path):
            self._system.put_file(str(data), path)
        else:
            self._system.pipe_file(path, data)

    def _remove(self, names: Collection[str]) -> None:
        for name in sorted(names, key=lambda name: not stored_run.is_seal(name)):
            self._system.rm_file(f"{self._root}/{name}")

    def _expect_own(self) -> None:
        self._system.invalidate_cache()
        if self._system.cat_file(f"{self._root}/{WRITER}") != self._token:
            raise ValueError("another job has taken it over")

    def _upload_notes(self, stamps: dict[str, tuple[int, ...]]) -> None:
        self._expect_own()
        for name in filter(stored_run.is_note, stamps):
            if stamps[name] != self._stamps.get(name):
                self._put(name, (self._copy / name).read_bytes())
                self._stamps[name] = stamps[name]

    def _upload_sealed(self, seal: str, remote: Collection[str]) -> None:
        folder = _folder_of(seal)
        old = {name for name in remote if _folder_of(name) == folder}
        paths = {f"{folder}/{path.name}": path for path in (self._copy / folder).glob("[!.]*")}
        # A checkpoint's shards have new names in each save, so its old ones hold until the seal.
        if folder == MODEL:
            self._remove(set(filter(stored_run.is_seal, old)))
        for name in paths.keys() - {seal}:
            self._put(name, paths[name])
        self._expect_own()
        self._put(seal, paths[seal])
        for name in paths.keys() - {seal}:
            paths[name].unlink()
        self._remove({name for name in old - paths.keys() if _is_ours(name, folder == MODEL)})

    def _upload(self, saving: futures.Future[None] | None, replaces_run: bool) -> None:
        futures.wait([saving] if saving else [])
        with stores.reaching(self._address):
            stamps, remote = self._local_stamps(), stores.files_below(self._system, self._root)
            self._expect_own()
            if replaces_run:
                # While both runs are there, each checkpoint goes by its own options.
                self._remove([name for name in remote if stored_run.is_note(name)])
            else:
                self._upload_notes(stamps)
            seals = set(filter(stored_run.is_seal, stamps))
            for seal in sorted(seals):
                if stamps[seal] != self._stamps.get(seal):
                    self._upload_sealed(seal, remote)
                    self._stamps[seal] = stamps[seal]
            # These have been replaced, or were left by a killed upload.
            kept, had_model = set(map(_folder_of, seals)), MODEL in map(_folder_of, self._stamps)
            self._remove(
                [
                    name
                    for name in stores.files_below(self._system, self._root)
                    if name not in stamps
                    and _folder_of(name) not in kept
                    and (name in self._stamps or _is_ours(name, had_model))
                ]
            )
            self._stamps = {name: own for name, own in self._stamps.items() if name in stamps}
            if replaces_run:
                self._stamps = {name: self._stamps[name] for name in seals}
                self._upload_notes(stamps)

    def start(self, saving: futures.Future[None] | None = None, replaces_run: bool = False) -> None:
        """Uploads all that is new, once `saving` has ended."""
        self._running.append(self._thread.submit(self._upload, saving, replaces_run))

    def note_step(self) -> None:
        """Uploads the metrics now and then. If that fails, the next upload has them too."""
        is_idle = all(upload.done() for upload in self._running)
        if is_idle and time.monotonic() - self._last_notes > _SECONDS_BETWEEN_NOTES:
            self._last_notes = time.monotonic()
            self._thread.submit(lambda: self._upload_notes(self._local_stamps()))

    def wait(self) -> None:
        running, self._running = self._running, []
        try:
            for upload in running:
                upload.result()
        except OSError as error:
            self.has_failed = True
            raise OSError(f"{error}. What was not uploaded is in {self.place_to_keep}") from error

    @property
    def place_to_keep(self) -> Path:
        return self._copy.with_name(_KEPT + self._token.decode()[:8])

    def close(self) -> None:
        self._thread.shutdown()
        self.has_failed |= any(upload.exception() for upload in self._running)


def _is_ours(name: str, with_model: bool) -> bool:
    """Says whether train writes such a file into a checkpoint, or as a model's weights."""
    path = PurePosixPath(name)
    if with_model and path.parent.name == MODEL and len(path.parts) == 2:
        return not path.name.startswith(".")
    return path.match(f"{CHECKPOINTS}/{STEP}*/shard-*.safetensors") and len(path.parts) == 3
