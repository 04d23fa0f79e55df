"""A job whose first steps run out of memory goes on with a leaner plan."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import LlamaConfig

import shardwright as sw
from commands import LOOPBACK_TORCHRUN, command_on_ranks, metrics_in
from shardwright._job.devices import is_out_of_memory
from shardwright._job.local_ranks import FAILED_PLANS
from shardwright._job.next_plan import FirstSteps

# It gives the last rank's tensors a real limit, which the planner knows nothing of.
CAPPED = """
import os, re, resource, sys
from shardwright._cli.main import main
from shardwright._parallel.parallelize import _Parallelization

def apply_and_cap(self, fill, usual=_Parallelization.apply):
    usual(self, fill)
    if self.job.rank == self.job.rank_count - 1:
        used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + int(os.environ["ROOM"]), -1))

resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
_Parallelization.apply = apply_and_cap
sys.exit(main())
"""
SCRIPT = """
import json, torch, transformers
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("."))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(257, (128, 256))]
options = transformers.TrainingArguments(
    "out", per_device_train_batch_size=32, max_steps=4, logging_steps=1, save_strategy="no",
    use_cpu=True, report_to=[],
)
trainer = transformers.Trainer(model, options, train_dataset=data)
trainer.train()
json.dump([line["loss"] for line in trainer.state.log_history[:4]], open("losses.json", "w"))
"""
# All of a rank's 4,096 tokens keep 4 * 4 * 2,048 floats each, which is 512 MiB.
SIZES = {"hidden_size": 16, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 257}
WORDS = ("--model", "config.json", "--seq-len", 256, "--global-batch", 32, "--steps", 2)
WORDS += ("--device", "cpu", "--cluster", "h100", "--dtype", "fp32")
SAID = "has run out of memory. All ranks go on with the next plan"


@pytest.fixture
def capped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LlamaConfig(num_attention_heads=2, **SIZES).to_json_file("config.json")
    (tmp_path / "capped.py").write_text(CAPPED)

    def run(room, launcher, *words):
        monkeypatch.setenv("ROOM", str(room << 20))
        command = [sys.executable, *launcher, "capped.py", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)

    return run


TWO_RANKS = ("-m", "torch.distributed.run", *LOOPBACK_TORCHRUN, "--nproc-per-node=2")


def test_train_finishes_on_the_next_plan_with_the_same_losses(capped):
    command_on_ranks("dp=2", "train", *WORDS, "--out", "free")
    result = capped(500, TWO_RANKS, "train", *WORDS, "--parallel", "auto,dp=2", "--out", "capped")
    assert result.returncode == 0, result.stderr
    assert f"rank 1 {SAID}" in result.stderr
    assert sw.Plan.load("capped/plan.json") != sw.Plan.load("free/plan.json")
    for key in ("step", "loss", "grad_norm"):
        own, expected = ([line[key] for line in metrics_in(out)] for out in ("capped", "free"))
        assert own == pytest.approx(expected, rel=1e-4)


@pytest.mark.sweep(0)
def test_a_script_finishes_on_the_next_plan_with_the_same_losses(capped, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], capture_output=True, check=True)
    expected = json.loads((tmp_path / "losses.json").read_text())
    (tmp_path / "losses.json").unlink()
    words = "--parallel", "auto,dp=2", "--cluster", "h100", "--global-batch", 32, "script.py"
    result = capped(500, TWO_RANKS, "run", *words)
    assert result.returncode == 0, result.stderr
    assert f"rank 1 {SAID}" in result.stderr
    assert json.loads((tmp_path / "losses.json").read_text()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.sweep(0)
def test_a_layout_that_was_given_is_not_replaced(capped):
    result = capped(500, (), "train", *WORDS, "--parallel", "dp=1", "--out", "capped")
    assert result.returncode == 1
    assert "can't allocate memory" in result.stderr
    assert SAID not in result.stderr


def test_the_allocators_error_is_told_from_others():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(too_large.value)
    assert not is_out_of_memory(RuntimeError(f"the step failed on rank 1: {too_large.value}"))


@pytest.mark.parametrize("is_training", [False, True])
def test_only_a_plan_in_use_is_blamed(is_training, monkeypatch):
    verdicts = []
    monkeypatch.setattr(FirstSteps, "_start_again", lambda _, store, rank: verdicts.append(rank))
    with pytest.raises(MemoryError), FirstSteps("cpu").watching(lambda: is_training):
        raise MemoryError
    assert verdicts == [0] * is_training


def test_the_next_plan_does_not_go_on_with_the_run_that_it_overwrites(here, monkeypatch):
    def run_out(*_):
        raise MemoryError

    words = "train", "--device", "cpu", "--seq-len", 64, "--steps", 2, "--out", "run"
    # Another process with the same parent, as in one shell.
    monkeypatch.setattr(os, "getppid", os.getpid)
    command = sys.executable, "-m", "shardwright", *map(str, words), "--save-every", "1"
    subprocess.run(command, capture_output=True, check=True)
    earlier = metrics_in("run")
    words += "--overwrite", "--seed", 1, "--cluster", "h100"
    with monkeypatch.context() as patch, contextlib.suppress(MemoryError):
        patch.setattr(FirstSteps, "_start_again", lambda *_: None)
        patch.setattr("shardwright._train.trainer.Trainer.compute_gradients", run_out)
        here(*words)
    assert metrics_in("run") == earlier
    monkeypatch.setenv(FAILED_PLANS, "1")
    assert here(*words) == 0
    assert metrics_in("run")[0]["loss"] != earlier[0]["loss"]
