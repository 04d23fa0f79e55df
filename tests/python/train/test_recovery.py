"""Saving, stopping and resuming `shardwright train`, and the checkpoint command."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright as sw
from commands import launch, metrics_in
from models import build, make_batch
from ranks import on_ranks
from shardwright._checkpoint.saved_state import expect_equal_replicas
from shardwright._train import trainer

RUN = [
    "train",
    "--model",
    "start",
    "--tokenizer",
    "bytes",
    "--lr",
    "1e-3",
    "--seq-len",
    "24",
    "--global-batch",
    "4",
    "--device",
    "cpu",
]


@pytest.fixture
def train(here):
    build("gpt2", vocab_size=257, resid_pdrop=0.1).save_pretrained("start")
    return lambda *words: here(*RUN, *words)


def losses_in(folder):
    return {line["step"]: line["loss"] for line in metrics_in(folder)}


def steps_saved(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def test_resuming_gives_the_same_run(train, here, capsys):
    assert train("--steps", 7, "--save-every", 3, "--out", "a") == 0
    assert steps_saved("a") == [3, 6, 7]
    straight = losses_in("a")
    assert train("--steps", 7, "--resume", "a/checkpoints/step-3", "--out", "b") == 0
    assert losses_in("b") == {step: straight[step] for step in (4, 5, 6, 7)}
    assert (
        Path("a/model/model.safetensors").read_bytes()
        == Path("b/model/model.safetensors").read_bytes()
    )

    assert here("checkpoint", "verify", "a") == here("checkpoint", "inspect", "a") == 0
    assert "step: 7" in capsys.readouterr().out
    assert here("checkpoint", "export", "a", "--out", "exported") == 0
    ids = AutoTokenizer.from_pretrained("exported")("the statement", return_tensors="pt").input_ids
    assert torch.equal(
        *(
            AutoModelForCausalLM.from_pretrained(name)(ids).logits
            for name in ("exported", "a/model")
        )
    )

    shard = next(Path("a/checkpoints/step-7").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9000] + bytes(9000))
    assert here("checkpoint", "verify", "a") == 2
    assert shard.name in capsys.readouterr().err
    assert here("checkpoint", "export", "a", "--out", "earlier", "--model", "start") == 0
    assert "step-6 to earlier" in capsys.readouterr().out
    build("llama").save_pretrained("other")
    assert here("checkpoint", "export", "a", "--out", "wrong", "--model", "other") == 2
    assert "has no model.embed_tokens.weight" in capsys.readouterr().err
    assert train("--steps", 7, "--resume", "a", "--out", "a", "--save-every", 1, "--keep", 2) == 0
    assert "Going on from a/checkpoints/step-6" in capsys.readouterr().out
    assert [line["loss"] for line in metrics_in("a")] == list(straight.values())
    assert steps_saved("a") == [6, 7]


def test_no_earlier_run_is_overwritten_unasked(train, here, capsys, monkeypatch):
    assert train("--steps", 2, "--save-every", 1, "--resume", "a", "--out", "a") == 0
    # As when torchrun restarts a job that has just been refused this folder.
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "another")
    for words, message in [
        (["--out", "a"], "earlier run"),
        (["--resume", "a/checkpoints/step-1", "--out", "a"], "earlier run"),
        (["--resume", "a", "--steps", 1, "--out", "a"], "earlier run"),
        (["--resume", "nowhere", "--out", "b"], "no such folder"),
        (["--resume", "start", "--out", "b"], "holds neither"),
        (["--resume", "a", "--steps", 1, "--out", "b"], "beyond --steps"),
        (["--resume", "a", "--optimizer", "muon", "--out", "b"], "Muon here, but AdamW"),
    ]:
        assert train(*words) == 2
        assert message in capsys.readouterr().err
    assert here("checkpoint", "export", "a", "--out", "start") == 2
    assert steps_saved("a") == [1, 2]
    assert train("--steps", 1, "--out", "a", "--overwrite") == 0
    assert steps_saved("a") == []


@pytest.mark.parametrize("poisoned", ["gradient", "weight"])
def test_nothing_that_is_not_finite_is_saved(train, monkeypatch, poisoned):
    update = trainer.Trainer.update

    def update_badly(self, step, loss):
        weight = next(self.model.parameters())
        if step == 2 and poisoned == "gradient":
            weight.grad.fill_(torch.inf)
        norm = update(self, step, loss)
        if step == 2:
            weight.data.fill_(torch.nan)
        return norm

    monkeypatch.setattr(trainer.Trainer, "update", update_badly)
    assert train("--steps", 3, "--save-every", 1, "--out", "a") == 1
    sw.load({}, "a/checkpoints/step-1")
    assert steps_saved("a") == [1]


@on_ranks(4)
def test_replicas_that_have_drifted_are_found():
    model = sw.parallelize(build("llama"), make_batch(), "dp=2,fsdp=2")
    expect_equal_replicas({"model": model})
    if dist.get_rank() == 3:
        model.lm_head.weight.to_local().data.view(torch.int32)[0] ^= 1
    with pytest.raises(sw.CheckpointError, match=r"lm_head.weight.*\[1\] than on ranks \[3\]"):
        expect_equal_replicas({"model": model})


@contextlib.contextmanager
def running(*words):
    command = [sys.executable, "-m", "shardwright", *RUN, *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def has_more_lines(path, count):
    return path.exists() and path.read_text().count("\n") > count


def ranks_of(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks through /proc")
def test_a_kill_and_a_signal_lose_nothing(train):
    steps = ["--steps", 10**6, "--warmup-steps", 2]
    with running(
        *steps, "--nproc", 2, "--parallel", "pp=2", "--save-every", 4, "--keep", 1, "--out", "a"
    ) as job:
        wait_until(job, lambda: steps_saved("a"))
        os.kill(max(first := ranks_of(job)), signal.SIGKILL)
        wait_until(job, lambda: ranks_of(job) and not set(first) & set(ranks_of(job)))
        before = max(steps_saved("a"))
        wait_until(job, lambda: max(steps_saved("a"), default=0) > before)
        job.send_signal(signal.SIGTERM)
        errors = job.communicate(timeout=120)[1]
    assert job.returncode == 128 + signal.SIGTERM
    assert "ended by SIGKILL; starting again" in errors
    stopped = [line["step"] for line in metrics_in("a")]
    assert stopped == list(range(1, steps_saved("a")[-1] + 1))

    for out, resume in [("a", ["--resume", "a", "--nproc", 1]), ("b", [])]:
        with running(*steps, *resume, "--out", out) as job:
            metrics = Path(out, "metrics.jsonl")
            wait_until(job, functools.partial(has_more_lines, metrics, len(stopped)))
            job.send_signal(signal.SIGINT)
            assert job.wait(120) == 128 + signal.SIGINT
        assert steps_saved(out)[-1] == json.loads(metrics.read_text().splitlines()[-1])["step"]
    ours, straight = (list(losses_in(out).values())[: len(stopped) + 1] for out in "ab")
    assert ours == pytest.approx(straight, rel=1e-3)


RESTARTING = """
import os, signal, time
import torch
import shardwright as sw

is_first_attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0", int(os.environ["RANK"])
# A late rank leaves the other time to find the dead attempt's addresses.
time.sleep(0 if is_first_attempt else 2 * rank)
x = sw.distribute_tensor(torch.ones(4), sw.init_device_mesh("cpu", (2,)), [sw.Shard(0)])
assert x.full_tensor().sum() == 4
if is_first_attempt and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
print("total", x.full_tensor().sum().item())
"""


def test_torchrun_restarts_a_job_on_the_same_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "job.py").write_text(RESTARTING)
    options = (
        "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --max-restarts=1"
    )
    result = launch(
        *options.split(), "--nproc-per-node=2", tmp_path / "job.py", module="torch.distributed.run"
    )
    assert result.stdout.count("4.0") == 2
