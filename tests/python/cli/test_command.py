"""The shardwright command, from its arguments to its files."""

from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoTokenizer, BloomConfig, T5Config

import shardwright as sw
from commands import LOOPBACK_TORCHRUN, launch, metrics_in, without_times
from models import build
from shardwright._cli import train
from shardwright._train import trainer
from shardwright._train.schedules import lr_fraction

EXAMPLES = Path(__file__).parents[3] / "examples"
BYTES = ["--tokenizer", "bytes"]
SHORT = ["--steps", "4", "--seq-len", "24", "--global-batch", "5", "--device", "cpu"]


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("parallel", "flags"),
    [
        ("dp=2,tp=2", ""),
        ("pp=2,fsdp=2", "--schedule zb-h1 --check-every 2"),
        ("fsdp=2,tp=2", "--recompute full --loss-chunk 16 --offload parameters"),
    ],
)
def test_parallel_training_equals_one_rank(here, parallel, flags):
    build("gpt2", vocab_size=257, resid_pdrop=0.1).save_pretrained("start")
    arguments = ["train", "--model", "start", *BYTES, "--lr", "1e-3", *SHORT]
    assert here(*arguments, "--out", "alone") == 0
    arguments += ["--nproc", 4, "--parallel", parallel, "--micro-batch", 2, *flags.split()]
    result = launch(*arguments, "--out", "run")
    assert "tokens/s" in result.stderr

    assert [line["step"] for line in metrics_in("run")] == [1, 2, 3, 4]
    for ours, alone in zip(metrics_in("run"), metrics_in("alone"), strict=True):
        assert without_times(ours) == pytest.approx(without_times(alone), rel=1e-4)
        parts = [ours[f"{name}_seconds"] for name in ("compute", "communication", "data")]
        assert min(parts) > 0
        assert sum(parts) + ours["bubbles_seconds"] == pytest.approx(ours["seconds"])
        assert (ours["bubbles_seconds"] > 0) == ("pp" in parallel)
        assert alone["communication_seconds"] == alone["bubbles_seconds"] == 0
    assert "% communication" in result.stdout
    assert sw.Plan.load("run/plan.json").parallel == parallel

    ids = AutoTokenizer.from_pretrained("run/model")("the statement", return_tensors="pt").input_ids
    models = [
        AutoModelForCausalLM.from_pretrained(name) for name in ("run/model", "alone/model", "start")
    ]
    losses = [model(input_ids=ids, labels=ids).loss.item() for model in models]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0] < losses[2]
    assert models[0].lm_head.weight is models[0].transformer.wte.weight


@pytest.mark.sweep(0)
def test_a_compiled_run_follows_an_eager_one(here, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := tmp_path / "compiled"))
    assert here("train", *SHORT, "--out", "eager") == 0
    launch("train", *SHORT, "--nproc", 2, "--parallel", "tp=2", "--compile", "--out", "run")
    for ours, eager in zip(metrics_in("run"), metrics_in("eager"), strict=True):
        assert without_times(ours) == pytest.approx(without_times(eager), rel=1e-4)
    assert any(cache.rglob("*.so"))


@pytest.mark.parametrize("name", ["llama-9-heads", "mixtral"])
def test_mfu_counts_the_operations_of_a_step(here, name):
    model, ids = build(name, "eager", vocab_size=257), torch.ones(1, 24, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    model.save_pretrained("start")
    words = ["--model", "start", *BYTES, "--peak-flops", 1e9]
    assert here("train", *words, *SHORT, "--out", "run") == 0
    for line in metrics_in("run"):
        per_token = line["mfu"] * 1e9 * line["seconds"] / line["tokens"]
        assert per_token == pytest.approx(counter.get_total_flops() / 24, rel=1e-3)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("words", ["tp=2", "fsdp=2 --zero-stage 2 --dtype bf16 --optimizer muon"])
def test_verify_passes_in_parallel(words):
    result = launch("verify", "--nproc", 2, "--parallel", *words.split(), *SHORT)
    assert f"{words.split()[0]} matches one process" in result.stdout


def test_verify_names_the_first_wrong_gradient(here, monkeypatch, capsys):
    compute = trainer.Trainer.compute_gradients

    def faulty(self, batch):
        loss = compute(self, batch)
        for block in self.model.model.layers[1:]:
            block.mlp.up_proj.weight.grad.mul_(1.001)
        return loss

    monkeypatch.setattr(trainer.Trainer, "compute_gradients", faulty)
    assert here("verify", *SHORT) == 1
    assert "gradient of model.layers.1.mlp.up_proj.weight differs" in capsys.readouterr().err


def test_the_example_learns(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = launch(
        *LOOPBACK_TORCHRUN,
        "--nproc-per-node=2",
        EXAMPLES / "parallelize.py",
        module="torch.distributed.run",
    )
    assert float(result.stdout.split()[-1]) < 3


def test_a_model_that_cannot_pack_gets_one_document_a_row(here, capsys):
    BloomConfig(vocab_size=257, hidden_size=16, n_layer=1, n_head=2).to_json_file("bloom.json")
    assert here("train", "--model", "bloom.json", "--out", "run", "--dtype", "bf16", *SHORT) == 0
    assert "each row holds one document" in capsys.readouterr().out


def test_a_loss_that_is_not_finite_stops_the_run(here, capsys):
    model = build("llama", vocab_size=257)
    with torch.no_grad():
        model.lm_head.weight[7] = torch.inf
    model.save_pretrained("broken")
    assert here("train", "--model", "broken", *BYTES, "--out", "run", *SHORT) == 1
    assert "step 1 gave the loss nan" in capsys.readouterr().err
    assert not Path("run/model").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data missing.jsonl", "cannot read missing.jsonl: No such file"),
        ("--data earlier", "metrics.jsonl, line 1, column 1"),
        ("--model ./missing", "cannot find the model ./missing"),
        ("--model no/such/model", "cannot find the model no/such/model"),
        ("--model earlier", "has no config.json"),
        ("--model t5.json", "not a causal language model"),
        ("--model earlier/metrics.jsonl", "cannot read the model"),
        ("--parallel dp=2,tp=3", "on 2 ranks: the product of the degrees is 6"),
        ("--parallel tp=2,ep=2", "must divide their product"),
        ("--parallel dp=2 --cp-method ring", "--cp-method needs a cp degree"),
        ("--parallel dp=2 --zero-stage 2", "needs an fsdp degree"),
        ("--steps 0", "at least 1"),
        ("--lr nan", "expected a number"),
        ("--seq-len 9999", "the model has 2048 positions"),
        ("--out earlier", "holds an earlier run"),
        ("--out t5.json/run", "is not a folder"),
        ("--device abacus", "has no 'abacus' device"),
    ],
)
def test_wrong_input_gets_one_message_before_any_rank_starts(
    here, monkeypatch, capsys, words, message
):
    Path("earlier").mkdir()
    Path("earlier/metrics.jsonl").write_text("kept")
    T5Config().to_json_file("t5.json")
    monkeypatch.setattr(train, "launch", lambda *_: pytest.fail("ranks were started"))
    assert here("train", "--nproc", 2, "--device", "cpu", "--out", "run", *words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("run").exists()
    assert Path("earlier/metrics.jsonl").read_text() == "kept"


def test_the_learning_rate_warms_up_and_decays():
    fractions = [lr_fraction(step, steps=7, warmup=2) for step in range(7)]
    assert fractions == pytest.approx([0.5, 1, 1, 0.868198, 0.55, 0.231802, 0.1])
