"""What `train` makes of its data: steps, evaluation, and positions in checkpoints."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from commands import launch, metrics_in
from data_files import megatron
from models import SMALL, build
from shardwright._data import corpus
from shardwright._train import trainer

RUN = ["train", "--model", "start", "--tokenizer", "bytes", "--device", "cpu", "--lr", "1e-3"]


def write_texts(name, texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def drawn_texts(count, seed):
    draw = random.Random(seed)
    lengths = [1 + int(draw.lognormvariate(2, 1)) for _ in range(count)]
    return ["".join(draw.choices("abcdef", k=length)) for length in lengths]


def check_eval_loss(run, texts):
    model = AutoModelForCausalLM.from_pretrained(f"{run}/model")
    tokenizer = AutoTokenizer.from_pretrained(f"{run}/model")
    documents = [torch.tensor([[*tokenizer.encode(text), 256]]) for text in texts]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    expected = total / sum(map(len, texts))
    assert metrics_in(run)[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def train(here):
    build("llama", vocab_size=257).save_pretrained("start")
    return lambda *words: here(*RUN, *words)


@pytest.mark.sweep(0)
def test_a_balanced_run_equals_one_rank_and_goes_on_from_it(train):
    write_texts("a.jsonl", drawn_texts(30, 0))
    write_texts("held.jsonl", held := [text[:31] for text in drawn_texts(15, 1)])
    words = ["--data", "a.jsonl", "--seq-len", 32, "--global-batch", 4, "--steps", 6]
    assert train(*words, "--save-every", 2, "--out", "alone") == 0
    words += [
        "--eval-data",
        "held.jsonl",
        "--eval-every",
        4,
        "--resume",
        "alone/checkpoints/step-2",
    ]
    result = launch(*RUN, *words, "--nproc", 4, "--parallel", "dp=2,pp=2", "--out", "run")
    assert "The slowest replica had" in result.stdout
    for ours, alone in zip(metrics_in("run"), metrics_in("alone")[2:], strict=True):
        assert ("eval_loss" in ours) == (ours["step"] in (4, 6))
        for name in ("loss", "grad_norm", "tokens"):
            assert ours[name] == pytest.approx(alone[name], rel=1e-4)
    check_eval_loss("run", held)


def test_a_model_with_dropout_keeps_positions_that_do_not_begin_at_zero(here):
    sizes = SMALL | {"vocab_size": 257, "initializer_range": 0.5}
    config = AutoConfig.for_model("roberta", **sizes, is_decoder=True)
    AutoModelForCausalLM.from_config(config).save_pretrained("start")
    write_texts("a.jsonl", texts := [text[:31] for text in drawn_texts(15, 1)])
    words = ["--data", "a.jsonl", "--eval-data", "a.jsonl", "--seq-len", 32, "--steps", 1]
    assert here(*RUN, *words, "--out", "run") == 0
    check_eval_loss("run", texts)


def test_evaluating_leaves_dropout_as_it_was(here):
    build("gpt2", vocab_size=257, resid_pdrop=0.1).save_pretrained("start")
    write_texts("a.jsonl", drawn_texts(20, 0))
    words = [*RUN, "--data", "a.jsonl", "--steps", 3]
    assert here(*words, "--out", "a") == 0
    assert here(*words, "--eval-data", "a.jsonl", "--eval-every", 1, "--out", "b") == 0
    assert [line["loss"] for line in metrics_in("a")] == [line["loss"] for line in metrics_in("b")]


@pytest.mark.parametrize(
    ("position", "found"),
    [
        ({"source": "5:a5a42058", "document": 7, "token": 9}, "no version"),
        ({"version": 2, "unversioned": {"document": 7, "token": 9}}, "no version"),
        ({"version": 1}, "version 1"),
    ],
)
def test_a_position_of_another_version_is_refused(train, monkeypatch, capsys, position, found):
    write_texts("a.jsonl", drawn_texts(5, 0))
    words = ["--data", "a.jsonl", "--seq-len", 8, "--global-batch", 1]
    with monkeypatch.context() as patch:
        patch.setattr(trainer.TrainingBatches, "state_dict", lambda _: position)
        assert train(*words, "--steps", 1, "--save-every", 1, "--out", "old") == 0
    assert train(*words, "--steps", 2, "--resume", "old", "--out", "new") == 2
    assert f"has {found}, and this Shardwright reads only version 2" in capsys.readouterr().err


def test_the_data_begins_anew_under_another_seed(train, capsys):
    write_texts("a.jsonl", drawn_texts(5, 0))
    words = ["--data", "a.jsonl", "--seq-len", 8, "--global-batch", 1]
    assert train(*words, "--steps", 1, "--save-every", 1, "--out", "old") == 0
    for seed in (0, 1):
        assert train(*words, "--steps", 2, "--resume", "old", "--seed", seed, "--out", seed) == 0
        assert ("begins anew" in capsys.readouterr().out) == bool(seed)


def test_a_token_that_the_model_lacks_stops_the_run(train, capsys, monkeypatch):
    megatron("set", [[[1, 2, 300]]])
    assert train("--eval-data", "set", "--out", "a") == 2
    assert "set.bin has the token 300, but the model has 257" in capsys.readouterr().err
    monkeypatch.setattr(corpus, "_TOKENS_CHECKED_AHEAD", 2)
    assert train("--data", "set", "--out", "a") == 1
    assert "set.bin has the token 300, but the model has 257" in capsys.readouterr().err
