"""Two writers of one folder, and background saves that fail."""

import atexit
import contextlib
import os
import signal
import threading
from concurrent import futures

import pytest
import torch
import torch.distributed as dist

import kills
import shardwright as sw
from models import build
from ranks import fork_server, on_ranks
from shardwright import _C
from shardwright._checkpoint import save


def test_racing_savers_tear_no_checkpoint():
    assert kills.race_savers(20).total() == 20


@contextlib.contextmanager
def paused_save(folder):
    """Holds a background save at its first write."""
    going_on = threading.Event()
    _C.set_save_probe(
        lambda: (threading.current_thread() is threading.main_thread() or going_on.wait()) and None
    )
    saving = sw.save({"x": torch.ones(3)}, folder, background=True)
    # What follows stands for another job, which would not wait for this one's save.
    save._running.clear()
    try:
        yield
    finally:
        going_on.set()
        futures.wait([saving])
        _C.set_save_probe(None)
    saving.result()


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_that_is_being_written_is_refused(here, tmp_path, capsys, exists):
    folder, model = tmp_path / "step-1", build("llama")
    (tmp_path / "link").symlink_to(tmp_path)
    sw.save({"model": model}, "source")
    if exists:
        sw.save({"x": torch.zeros(3)}, folder)
    with paused_save(folder):
        for name in (folder, "link/step-1/"):
            with pytest.raises(sw.CheckpointError, match="another job is writing there"):
                sw.save({}, name, background=exists)
            with pytest.raises(sw.CheckpointError, match="another job is writing there"):
                sw.save_pretrained(model, name)
        assert here("checkpoint", "export", "source", "--out", folder, "--overwrite") == 2
        assert "another job is writing there" in capsys.readouterr().err
        sw.save({}, "step-2", keep=1)
    assert sw.load({"x": None}, folder)["x"].sum() == 3
    assert len(os.listdir(folder)) == 2


def lock_fork_and_die(folder, connection):
    _lock = _C.WriterLock(folder)
    if os.fork() == 0:
        connection.send(None)
        connection.recv()
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_worker_of_a_dead_job_keeps_no_lock(tmp_path):
    ours, theirs = fork_server().Pipe()
    job = fork_server().Process(target=lock_fork_and_die, args=(tmp_path, theirs))
    job.start()
    theirs.close()
    ours.recv()
    job.join()
    try:
        assert os.listdir(tmp_path) == [".shardwright-lock"]
        sw.save({}, tmp_path)
    finally:
        ours.send(None)
    assert len(os.listdir(tmp_path)) == 2


def failed_save(folder):
    def fail_in_background():
        if threading.current_thread() is not threading.main_thread() and errors:
            raise errors.pop()

    errors = [OSError("no space left")]
    _C.set_save_probe(fail_in_background)
    futures.wait([saving := sw.save({}, folder, background=True)])
    _C.set_save_probe(None)
    return saving


@on_ranks(2)
def test_a_failure_that_nobody_read_is_raised_once(tmp_path):
    failed_save(tmp_path)
    with pytest.raises(sw.CheckpointError, match=r"a background save has failed.*no space left"):
        sw.save({}, tmp_path)
    saving = failed_save(tmp_path)
    assert dist.get_rank() == 0 or saving.exception()
    sw.save({}, tmp_path)


def fail_to_save_and_end(folder, reads_failure):
    saving = failed_save(folder)
    if reads_failure:
        saving.exception()
    # A process of multiprocessing's leaves this out.
    atexit._run_exitfuncs()


@pytest.mark.parametrize("reads_failure", [False, True])
def test_a_lost_last_save_changes_the_exit_code(tmp_path, reads_failure):
    job = fork_server().Process(target=fail_to_save_and_end, args=(tmp_path, reads_failure))
    job.start()
    job.join()
    assert job.exitcode == (0 if reads_failure else 1)
