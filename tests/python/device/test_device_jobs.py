"""Whole jobs: how ranks find each other and their devices, `train`, and how a failure ends them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from accelerator import DEVICE, needs_accelerator, needs_simulation, rank_count
from commands import launch, metrics_in
from ranks import FOLDER


@contextlib.contextmanager
def slurm_tasks(count, *words):
    """As under a plain srun, nothing ends the other tasks when one ends."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shared = {
        "SLURM_JOB_ID": 5,
        "SLURM_STEP_ID": 0,
        "SLURM_NODEID": 0,
        "SLURM_STEP_NUM_TASKS": count,
        "SLURM_STEP_TASKS_PER_NODE": count,
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": 1,
        "PYTHONPATH": os.pathsep.join([FOLDER, os.environ.get("PYTHONPATH", "")]),
    }
    tasks = []
    try:
        for rank in range(count):
            own = shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
            tasks.append(
                subprocess.Popen(
                    [sys.executable, *map(str, words)],
                    env=os.environ | {name: str(value) for name, value in own.items()},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
        yield tasks
    finally:
        for task in tasks:
            task.kill()
            task.wait()


def outputs_of(tasks, code):
    outputs = [task.communicate(timeout=200)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [code] * len(tasks), "\n".join(outputs)
    return outputs


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("parallel", "place"),
    [("tp=2", "between steps"), ("fsdp=2,tp=2", "forward"), ("pp=2,tp=2", "forward")],
)
def test_a_rank_that_raises_ends_the_job(parallel, place, tmp_path):
    script, note = Path(__file__).with_name("failing_rank.py"), tmp_path / "raised"
    with slurm_tasks(rank_count(parallel), script, parallel, place, note) as tasks:
        outputs = outputs_of(tasks, 1)
    # This is the promise itself, against a time-out of ten minutes or more.
    assert time.time() - float(note.read_text()) < 10
    assert sum("planted" in output for output in outputs) > 1, outputs


@needs_simulation
@pytest.mark.parametrize(
    ("choice", "expected"),
    [("pass", [0, 1]), ("torch.sim.set_device(3 - 3 * rank)", [3, 0])],
)
def test_a_rank_takes_its_own_device_unless_the_program_chose(choice, expected):
    script = f"""
import os, torch, shardwright as sw
rank = int(os.environ["SLURM_PROCID"])
{choice}
ones = torch.ones(4, device="sim")
tensor = sw.distribute_tensor(ones, sw.init_device_mesh("sim", (2,)), [sw.Shard(0)])
print(tensor.sum().item(), tensor.device.index)
"""
    with slurm_tasks(2, "-c", script) as tasks:
        assert outputs_of(tasks, 0) == [f"4.0 {index}\n" for index in expected]


TRAIN = ["train", "--steps", 4, "--seq-len", 32, "--global-batch", 4, "--dtype", "fp32"]


def test_train_resumes_on_another_layout_and_follows_the_cpu(here):
    assert here(*TRAIN, "--device", "cpu", "--out", "alone") == 0
    launch(*TRAIN, "--nproc", 4, "--parallel", "fsdp=2,tp=2", "--save-every", 2, "--out", "first")
    resumed = [*TRAIN, "--resume", "first/checkpoints/step-2", "--out", "second"]
    with slurm_tasks(2, "-m", "shardwright", *resumed) as tasks:
        output = outputs_of(tasks, 0)[0]
    assert ("priced as the preset" in output) == (DEVICE != "cpu")
    expected = metrics_in("alone")
    for run in ("first", "second"):
        assert [line["step"] for line in metrics_in(run)][-2:] == [3, 4]
        for line in metrics_in(run):
            for name in ("loss", "grad_norm", "tokens"):
                assert line[name] == pytest.approx(expected[line["step"] - 1][name], rel=1e-4)


def test_a_task_that_refuses_its_inputs_ends_the_others(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("")
    with slurm_tasks(2, "-m", "shardwright", *TRAIN, "--out", tmp_path) as tasks:
        outputs = [task.communicate(timeout=200)[0] for task in tasks]
        assert [task.returncode for task in tasks] == [2, 1], outputs
    assert "--overwrite" in outputs[0]


@needs_accelerator
def test_train_computes_in_bf16_and_exports_the_sources_dtype(here):
    words = ["train", "--steps", 2, "--seq-len", 32, "--global-batch", 2]
    assert here(*words, "--dtype", "bf16", "--export-dtype", "bf16", "--out", "source") == 0
    assert here(*words, "--out", "default") == 0
    assert metrics_in("default")[0]["loss"] == metrics_in("source")[0]["loss"]
    assert here(*words, "--model", "source/model", "--out", "tuned") == 0
    for run, dtype in (("default", torch.float32), ("tuned", torch.bfloat16)):
        assert {
            tensor.dtype for tensor in load_file(f"{run}/model/model.safetensors").values()
        } == {dtype}
        assert f"torch.{json.loads(Path(run, 'model/config.json').read_text())['dtype']}" == str(
            dtype
        )
