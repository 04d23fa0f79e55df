"""Keeping a run's address equal to its local copy, on a thread of the first rank."""

import re
import time
import uuid
from collections.abc import Collection
from concurrent import futures
from pathlib import Path, PurePosixPath

from shardwright._checkpoint.weight_files import is_exported
from shardwright._job import stores
from shardwright._job.paths import Address
from shardwright._train import stored_run
from shardwright._train.run_files import CHECKPOINTS, MODEL, STEP

# Names the job that has last begun to write there. An earlier one then stops.
WRITER = ".writer"
_SECONDS_BETWEEN_NOTES = 60
_KEPT = "not-uploaded-"
# Where a model's files wait while the store has another.
_WAITING = f"{MODEL}/.uploading"


def _folder_of(name: str) -> str:
    return str(PurePosixPath(name).parent)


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
            is_unchanged = (copy / stores.UNCHANGED).exists()
            if not is_unchanged or stores.versions_of(outline) != stored_run.copied_versions[copy]:
                raise ValueError("another job is writing there")
            self._put(WRITER, self._token)
        (copy / stores.UNCHANGED).unlink()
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

    def _upload_sealed(self, seal: str, remote: Collection[str]) -> set[str]:
        """Returns the names that the seal's folder now has from this run."""
        folder = _folder_of(seal)
        paths = {f"{folder}/{path.name}": path for path in (self._copy / folder).glob("[!.]*")}
        others = paths.keys() - {seal}
        # A checkpoint's shards have new names in each save, but a model's files do not.
        old_seals = [
            name
            for name in remote
            if _folder_of(name) == MODEL == folder and stored_run.is_seal(name)
        ]
        for name in others:
            self._put(f"{_WAITING}/{paths[name].name}" if old_seals else name, paths[name])
        self._expect_own()
        self._remove(old_seals)
        for name in others if old_seals else ():
            self._system.mv(f"{self._root}/{_WAITING}/{paths[name].name}", f"{self._root}/{name}")
        self._put(seal, paths[seal])
        for name in others:
            paths[name].unlink()
        return set(paths)

    def _remove_replaced(self, gone: set[str], new: set[str], replaces_run: bool) -> None:
        """Removes the notes and seals that the run has, and the files that no seal stands for."""
        remote = stores.files_below(self._system, self._root)
        renewed = set(map(_folder_of, new))
        sealed = {_folder_of(name) for name in remote.keys() - gone if stored_run.is_seal(name)}

        def is_replaced(name: str) -> bool:
            folder, path = _folder_of(name), PurePosixPath(name)
            if name.startswith(f"{MODEL}/"):
                is_stale = folder == MODEL and MODEL in renewed and is_exported(path.name)
                return is_stale or replaces_run or folder == _WAITING
            is_shard = re.fullmatch(rf"{CHECKPOINTS}/{STEP}\d+/shard-[\w-]+\.safetensors", name)
            return name in gone or (bool(is_shard) and (folder in renewed or folder not in sealed))

        self._remove(list(filter(is_replaced, remote.keys() - new)))

    def _upload(self, saving: futures.Future[None] | None, replaces_run: bool) -> None:
        futures.wait([saving] if saving else [])
        with stores.reaching(self._address):
            stamps, remote = self._local_stamps(), stores.files_below(self._system, self._root)
            gone, new = self._stamps.keys() - stamps.keys(), set[str]()
            if not replaces_run:
                self._upload_notes(stamps)
            for seal in sorted(filter(stored_run.is_seal, stamps)):
                if stamps[seal] != self._stamps.get(seal):
                    new |= self._upload_sealed(seal, remote)
                    self._stamps[seal] = stamps[seal]
            self._expect_own()
            if replaces_run:
                # While both runs are there, each checkpoint goes by its own options.
                self._remove(list(filter(stored_run.is_note, remote)))
                self._stamps = {
                    name: own for name, own in self._stamps.items() if stored_run.is_seal(name)
                }
            self._remove_replaced(gone, new, replaces_run)
            self._stamps = {name: own for name, own in self._stamps.items() if name in stamps}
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
