"""A run's folder has one writer, and a run that ends badly loses nothing."""

import contextlib
import fcntl
import math
import os
import shutil
import signal
import sys
import termios
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from commands import metrics_in, tiny_model, without_times
from ranks import fork_server, on_ranks
from shardwright import _C
from shardwright._cli.main import main
from shardwright._train import resumed_run, run_folder, trainer, training_loop

RUN = ["train", "--model", "start", "--tokenizer", "bytes", "--device", "cpu", "--lr", 1e-3]
RUN += ["--seq-len", 16, "--global-batch", 2, "--peak-flops", 1e9, "--warmup-steps", 1]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks through /proc")


@pytest.fixture
def train(here):
    tiny_model("start")
    return lambda *words: here(*RUN, *words)


def files_in(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def steps_saved(run):
    return list(_C.numbered_folders(Path(run, "checkpoints"), "step-"))


def lines_in(run):
    return list(map(without_times, metrics_in(run)))


def spoil(patch, bad_step, what="loss"):
    update = trainer.Trainer.update

    def update_badly(self, step, loss):
        weight = next(self.model.parameters())
        if step == bad_step and what == "gradient":
            weight.grad.fill_(torch.inf)
        if step == bad_step and what == "weight":
            weight.detach()[-1, -1] = torch.nan
        return update(self, step, math.nan if step == bad_step and what != "gradient" else loss)

    patch.setattr(trainer.Trainer, "update", update_badly)


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_the_last_good_step_is_saved_and_goes_on_exactly(train, here, monkeypatch, capsys, what):
    def init_with_counter(self, *arguments):
        init(self, *arguments)
        self.model.register_buffer("calls", torch.zeros(()))
        self.model.register_forward_pre_hook(lambda model, _: model.calls.add_(1) is None or None)

    init = trainer.Trainer.__init__
    words = ["--steps", 5, "--save-every", 2, "--keep", 1]
    assert train(*words, "--out", "whole") == 0
    with monkeypatch.context() as patch:
        spoil(patch, 4, what)
        assert train(*words, "--out", "run") == 1
        assert "--resume goes on from run/checkpoints/step-3" in capsys.readouterr().err
        patch.setattr(trainer.Trainer, "__init__", init_with_counter)
        assert train(*words, "--out", "counted") == 1
    assert sw.load({"model": None}, "counted/checkpoints/step-3")["model"]["calls"] == 3
    assert steps_saved("run") == [2, 3]
    assert here("train", "--resume", "run") == 0
    assert lines_in("run") == lines_in("whole")


@on_ranks(2)
def test_ranks_save_the_last_good_step_and_are_refused_together(tmp_path):
    def train(*words):
        patch.setattr(sys, "argv", ["shardwright", *map(str, [*RUN, "--steps", 4, *words])])
        code = main()
        dist.barrier()
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        variables = {"RANK": dist.get_rank(), "WORLD_SIZE": 2, "SHARDWRIGHT_CACHE": tmp_path}
        for name, value in variables.items():
            patch.setenv(name, str(value))
        patch.setattr("shardwright._job.job.announce_failure", lambda _: None)
        if dist.get_rank() == 0:
            tiny_model("start")
        dist.barrier()
        for parallel, what in [("fsdp=2", "weight"), ("fsdp=2", "gradient"), ("pp=2", "loss")]:
            with patch.context() as spoiling:
                spoil(spoiling, 3, what)
                assert train("--parallel", parallel, "--out", what) == 1
            assert steps_saved(what) == ([] if what == "weight" else [2])
        assert train("--lr", 1 + dist.get_rank(), "--out", "apart") == 2
        # As when the other job comes while this one loads its model.
        patch.setattr("shardwright._train.inputs.check_folders", lambda *_: None)
        lock = _C.WriterLock(Path("busy")) if dist.get_rank() == 1 else None
        assert train("--out", "busy") == 2
        del lock


def test_a_second_run_is_refused(train, monkeypatch, capsys):
    def step_and_intrude(*arguments):
        monkeypatch.setattr(training_loop, "_run_step", run_step)
        for words in (["--overwrite"], ["--resume", "run"], []):
            assert train("--out", "run", *words) == 2
            assert (
                f"another job is writing there (process {os.getpid()} " in capsys.readouterr().err
            )
        return run_step(*arguments)

    run_step = training_loop._run_step
    monkeypatch.setattr(training_loop, "_run_step", step_and_intrude)
    assert train("--steps", 2, "--out", "run") == 0
    assert [line["step"] for line in metrics_in("run")] == [1, 2]


@pytest.mark.parametrize("bad_step", [1, 3])
def test_a_new_run_that_fails_leaves_the_old_one_whole(train, here, monkeypatch, bad_step):
    assert train("--steps", 2, "--save-every", 1, "--out", "run") == 0
    old = files_in("run")
    with monkeypatch.context() as patch:
        spoil(patch, bad_step)
        assert train("--steps", 3, "--seed", 1, "--out", "run", "--overwrite") == 1
    assert {name: data for name, data in files_in("run").items() if ".new-run" not in name} == old
    if bad_step == 3:
        rescued = "run/checkpoints/.new-run/step-2"
        assert here("train", "--resume", rescued, "--out", "run", "--overwrite") == 0
        assert [line["step"] for line in metrics_in("run")] == [3]
    assert not list(Path("run").rglob(".new-run"))


@pytest.mark.parametrize(
    ("words", "new_steps"),
    [("--save-every 2", [2]), ("", []), ("--resume run/checkpoints/step-1 --save-every 2", [1, 2])],
)
def test_a_kill_at_any_moment_of_overwriting_leaves_one_run(train, monkeypatch, words, new_steps):
    assert train("--steps", 3, "--save-every", 1, "--out", "run") == 0
    Path("run/checkpoints/step-2/scores.json").write_text("mine")
    old, moments = files_in("run"), []

    def note_moment():
        if (files := files_in("run")) not in moments:
            moments.append(files)

    def noting(function):
        return lambda *arguments, **keywords: note_moment() or function(*arguments, **keywords)

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, noting(getattr(os, name)))
        _C.set_save_probe(note_moment)
        try:
            assert train("--steps", 2, "--lr", 0.1, *words.split(), "--out=run", "--overwrite") == 0
        finally:
            _C.set_save_probe(None)
    assert steps_saved("run") == sorted({2, *new_steps})
    assert Path("run/checkpoints/step-2/scores.json").read_text() == "mine"
    new, outcomes = files_in("run"), []
    for files in moments:
        shutil.rmtree(killed := Path("killed"), ignore_errors=True)
        for name, data in files.items():
            (killed / name).parent.mkdir(parents=True, exist_ok=True)
            (killed / name).write_bytes(data)
        lr = resumed_run.stored_options(killed, None)[0]["lr"] if new_steps else None
        with run_folder.locked(killed):
            files = files_in(killed)
        outcomes.append(is_new := not old.items() <= files.items())
        assert lr in (None, 0.1 if is_new else 1e-3)
        if is_new:
            needed = ("metrics", "options", "checkpoints" if new_steps else "model")
            assert all(files.get(name) == new[name] for name in new if name.startswith(needed))
            assert all(
                data == new.get(name) for name, data in files.items() if "/." not in f"/{name}"
            )
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(False), outcomes.count(True)) > 5


def test_overwriting_keeps_links_and_the_model_that_the_new_run_reads(train, monkeypatch):
    Path("disk").mkdir()
    Path("run").mkdir()
    Path("run/checkpoints").symlink_to("../disk")
    words = ["--steps", 3, "--out", "run", "--overwrite", "--tensorboard"]
    assert train(*words, "--save-every", 3) == 0
    with monkeypatch.context() as patch:
        spoil(patch, 3)
        assert train(*words, "--save-every", 2, "--model", "run/model") == 1
    assert os.listdir("disk") == ["step-2"]
    assert len(os.listdir("run/tensorboard")) == 1
    assert train("--model", "run/model", "--resume", "run") == 0


def run_on_terminal(folder, terminal, words, ignores_hangup):
    os.chdir(folder)
    os.setsid()
    descriptor = os.open(terminal, os.O_RDWR)
    fcntl.ioctl(descriptor, termios.TIOCSCTTY, 0)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if ignores_hangup else signal.SIG_DFL)
    os.environ["SHARDWRIGHT_CACHE"] = str(folder)
    sys.argv[1:] = map(str, words)
    sys.exit(main())


class Job:
    """The command, on a terminal of its own."""

    def __init__(self, *words, ignores_hangup=False):
        self._window, self._terminal = os.openpty()
        os.set_blocking(self._window, False)
        arguments = Path.cwd(), os.ttyname(self._terminal), words, ignores_hangup
        self.process, self._printed = (
            fork_server().Process(target=run_on_terminal, args=arguments),
            b"",
        )
        self.process.start()

    def wait_for_step(self, step):
        path = Path("run/metrics.jsonl")
        while not path.exists() or path.read_text().count("\n") < step:
            with contextlib.suppress(OSError):
                self._printed += os.read(self._window, 2**16)
            assert self.process.is_alive(), self._printed.decode()
            time.sleep(0.01)

    def hang_up(self):
        os.close(self._window)
        self._window = -1

    def ranks(self):
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(child) for path in lists for child in path.read_text().split()]

    def exit_code(self):
        self.process.join(120)
        return self.process.exitcode

    def close(self):
        self.process.kill()
        for descriptor in {self._window, self._terminal} - {-1}:
            os.close(descriptor)


# The evaluation makes each step print.
ENDLESS = [*RUN, "--steps", 10**6, "--eval-data", "held.txt", "--eval-every", 1, "--out", "run"]


@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_closed_terminal_saves_the_run(train, under_nohup):
    Path("held.txt").write_text("a pier")
    with contextlib.closing(Job(*ENDLESS, ignores_hangup=under_nohup)) as job:
        job.wait_for_step(1)
        job.hang_up()
        if under_nohup:
            job.wait_for_step(len(metrics_in("run")) + 5)
            job.process.terminate()
        assert job.exit_code() == 128 + (signal.SIGTERM if under_nohup else signal.SIGHUP)
    assert steps_saved("run") == [len(metrics_in("run"))]


def is_running(process):
    with contextlib.suppress(OSError):
        # Its files stay open until its last thread has ended.
        state = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
        return state != "Z" or len(os.listdir(f"/proc/{process}/task")) > 1
    return False


@on_linux
def test_ranks_save_on_a_hangup_and_end_with_a_killed_launcher(train, here, capsys):
    Path("held.txt").write_text("a pier")
    with contextlib.closing(Job(*ENDLESS, "--nproc", 2, "--parallel", "tp=2")) as job:
        job.wait_for_step(1)
        job.hang_up()
        for _ in range(5):
            time.sleep(0.02)
            os.kill(job.process.pid, signal.SIGHUP)
        assert job.exit_code() == 128 + signal.SIGHUP
    (saved,) = steps_saved("run")
    assert saved == len(metrics_in("run"))

    with contextlib.closing(Job("train", "--resume", "run")) as job:
        job.wait_for_step(saved + 1)
        assert here("train", "--resume", "run") == 2
        assert "another job is writing there" in capsys.readouterr().err
        ranks = job.ranks()
        assert len(ranks) == 2
        job.process.kill()
        deadline = time.monotonic() + 60
        while (alive := list(filter(is_running, ranks))) and time.monotonic() < deadline:
            time.sleep(0.01)
        for rank in alive:
            os.kill(rank, signal.SIGKILL)
        assert not alive
    assert here("train", "--resume", "run", "--nproc", 1, "--steps", saved + 1) == 0
    assert "--parallel was tp=2, and is now auto." in capsys.readouterr().out
