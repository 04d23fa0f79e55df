"""`shardwright run` around a script: its arguments, output, files, random numbers and failures."""

import json
import os
import random
import socket
import subprocess
import sys
import textwrap

import numpy
import pytest

from commands import LOOPBACK_TORCHRUN
from shardwright._cli.arguments import parse_arguments

RUN = [sys.executable, "-m", "shardwright", "run", "--device", "cpu"]


def start(folder, command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    return subprocess.Popen(
        command,
        cwd=folder,
        env=environment | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(process):
    output, errors = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))


@pytest.mark.parametrize(
    ("words", "script", "arguments"),
    [
        ("a.py --nproc 4 -m -- -h", "a.py", "--nproc 4 -m -- -h"),
        ("--nproc 2 -m tool.train --parallel x", "tool.train", "--parallel x"),
        ("--offload activations parameters a.py b", "a.py", "b"),
        ("--sequence-parallel --parallel=tp=2 -- -a.py --", "-a.py", "--"),
    ],
)
def test_what_follows_the_script_is_its_own(words, script, arguments):
    parsed = parse_arguments(["run", *words.split()])
    assert (parsed.script, parsed.script_arguments) == (script, arguments.split())
    assert parsed.is_module == (script == "tool.train")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nproc 2", "required: script"),
        ("--nproc 2 missing.py", "cannot find the script missing.py"),
        ("--nproc 2 -m missing.train", "cannot find the module missing.train"),
        ("--nproc 2 --parallel tp=3 a.py", "tp=3"),
        ("--nproc 2 --parallel dp=2 --schedule 1f1b a.py", "--schedule needs a pp degree"),
    ],
)
def test_wrong_arguments_start_no_rank(here, tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    (tmp_path / "a.py").touch()
    assert here("run", *words.split()) == 2
    assert message in capsys.readouterr().err


# Each rank is the slower one in turn, so that any write that is not waited for shows.
FILES = """
    import gzip, json, logging, os, pathlib, shutil, subprocess, sys, tempfile, time
    import numpy, torch
    from safetensors.torch import load_file, save_file
    from torch.utils.tensorboard import SummaryWriter
    from neighbour import append

    def work(out):
        assert not os.path.exists(out)
        os.makedirs(f"{out}/inner")
        with open(f"{out}/a.json", "x") as file:
            json.dump([1, 2], file)
            time.sleep(0.1 * (RANK == 0))
        assert json.load(open(f"{out}/a.json")) == [1, 2]
        with open(f"{out}/a.json", "r+") as file:
            file.write(file.read())
        for count in (1, 2, 3):
            append(f"{out}/lines", "line")
            time.sleep(0.05 * (RANK == SLOW))
            assert len(open(f"{out}/lines").readlines()) == count
        folder = pathlib.Path(out, "deep/er")
        folder.mkdir(parents=True)
        (folder / "b").write_text("text")
        (folder / "b").rename(folder / "c")
        shutil.copy(folder / "c", f"{out}/d")
        shutil.rmtree(folder)
        open(f"{out}/raw", "ab", buffering=0).write(b"raw")
        assert open(f"{out}/raw").read() == "raw"
        try:
            open(f"{out}/no/folder", "w")
        except FileNotFoundError as error:
            append(f"{out}/lines", error.strerror)
        torch.save(torch.arange(3), f"{out}/e.pt")
        numpy.savez(f"{out}/f.npz", values=torch.load(f"{out}/e.pt"))
        save_file({"x": torch.tensor(numpy.load(f"{out}/f.npz")["values"])}, f"{out}/g.st")
        with gzip.open(f"{out}/h.gz", "at") as file:
            file.write(str(load_file(f"{out}/g.st")))
        append(f"{out}/lines", gzip.open(f"{out}/h.gz", "rt").read())
        for name in ("e.pt", "f.npz", "h.gz"):
            os.remove(f"{out}/{name}")
        with tempfile.TemporaryDirectory() as scratch, tempfile.NamedTemporaryFile() as own:
            append(f"{scratch}/i", "scratch")
            own.write(b"own")
            append(f"{out}/lines", open(f"{scratch}/i").read())
        logging.getLogger(out).addHandler(logging.FileHandler(f"{out}/log"))
        logging.getLogger(out).warning("logged")

    RANK = int(os.environ.get("RANK", 0))
    for SLOW in (0, 1):
        time.sleep(0.2 * (RANK == SLOW))
        work(f"out/{SLOW}")
    if RANK == 0:
        append("out/first", "the first rank's")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    append("out/all", "everyone's")
    with SummaryWriter("events") as tracker:
        tracker.add_scalar("loss", 1.0)
    print(__name__, sys.argv, "transformers" in sys.modules, flush=True)
    print("to the standard error", file=sys.stderr)
    subprocess.run(["echo", "from a child"])
    left_open = open("out/left open", "a")
    left_open.write("once")
    pathlib.Path(f"rank-{RANK}").write_text("own")
    if RANK == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        append("out/guarded", "the last rank's")
"""
NEIGHBOUR = """
    def append(path, text):
        with open(path, "a") as file:
            print(text, file=file)
"""


def test_output_and_files_are_those_of_one_process(tmp_path):
    words = ["code/script.py", "--nproc", "$$5 ${local_rank}", "--", ""]
    processes = {}
    for name, command in {"alone": [sys.executable], "run": [*RUN, "--nproc", "2"]}.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name / "code/script.py", FILES)
        write(tmp_path / name / "code/neighbour.py", NEIGHBOUR)
        processes[name] = start(tmp_path / name, [*command, *words])
    alone, run = map(finish, processes.values())
    assert (alone.returncode, run.returncode) == (0, 0), alone.stderr + run.stderr

    def files_in(folder):
        paths = folder.rglob("*")
        return {path.relative_to(folder): path.is_dir() or path.read_bytes() for path in paths}

    assert files_in(tmp_path / "run/out") == files_in(tmp_path / "alone/out")
    assert sorted(path.name for path in tmp_path.glob("run/rank-*")) == ["rank-0", "rank-1"]
    assert len(os.listdir(tmp_path / "run/events")) == 1
    assert run.stdout == alone.stdout
    assert run.stderr.count("to the standard error") == 1
    assert run.stderr.count("code/script.py has built no transformers.Trainer") == 1


UNSEEDED = """
    import json, os, random, sys
    import numpy, torch

    drawn = [
        random.random(),
        random.Random().random(),
        numpy.random.rand(),
        numpy.random.default_rng().random(),
        torch.rand(1).item(),
    ]
    seeded = [random.Random(1).random(), numpy.random.default_rng(seed=1).random()]
    with open(f"drawn-{os.environ['RANK']}", "w") as file:
        json.dump([__name__, drawn, list(set("abcdefghijklmnop")), seeded], file)
    print("leaving")
    sys.exit(int(sys.argv[1]))
"""


def test_a_module_without_seeds_joins_torchrun_and_slurm(tmp_path):
    write(tmp_path / "tool/__main__.py", UNSEEDED)
    torchrun = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK_TORCHRUN]
    command = [*torchrun, "--nproc-per-node=2", "-m", "--", *RUN[2:], "-m", "tool", "0"]
    result = finish(start(tmp_path, command))
    assert (result.returncode, result.stdout) == (0, "leaving\n"), result.stderr

    def drawn():
        first, second = (json.loads((tmp_path / f"drawn-{rank}").read_text()) for rank in (0, 1))
        assert first == second
        assert first[0] == "__main__"
        assert first[3] == [random.Random(1).random(), numpy.random.default_rng(1).random()]
        return first[1]

    earlier = drawn()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    step = {"JOB_ID": "1", "STEP_ID": "0", "NTASKS": "2", "TASKS_PER_NODE": "2", "NODEID": "0"}
    tasks = [
        start(
            tmp_path,
            [*RUN, "-m", "tool", "7"],
            MASTER_PORT=port,
            **{f"SLURM_{name}": value for name, value in (step | own).items()},
        )
        for own in ({"PROCID": rank, "LOCALID": rank} for rank in "01")
    ]
    results = [(result.returncode, result.stdout) for result in map(finish, tasks)]
    assert results == [(7, "leaving\n"), (7, "")]
    assert set(earlier).isdisjoint(drawn())


FAILING = """
    import os, sys
    import torch

    print("before")
    if sys.argv[1] == "all":
        raise KeyError("on all ranks")
    if os.environ["RANK"] == "1":
        print("unseen", file=sys.stderr)
        sys.exit(5) if sys.argv[1] == "exit" else 1 / 0
    torch.distributed.barrier()
"""


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("how", "status", "lines"),
    [
        ("all", 1, ["Traceback", "script.py", "KeyError: 'on all ranks'"]),
        ("one", 1, ["has failed on rank 1", "Traceback", "script.py", "ZeroDivisionError"]),
        ("exit", 5, ["has failed on rank 1"]),
    ],
)
def test_a_failure_ends_the_job_and_shows_once(tmp_path, how, status, lines):
    write(tmp_path / "script.py", FAILING)
    result = finish(start(tmp_path, [*RUN, "--nproc", "2", "script.py", how]))
    assert (result.returncode, result.stdout) == (status, "before\n"), result.stderr
    assert [result.stderr.count(line) for line in lines] == [1] * len(lines), result.stderr
    assert not any(word in result.stderr for word in ("unseen", "_run/", "no transformers"))
