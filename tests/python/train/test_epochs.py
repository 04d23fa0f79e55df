"""Epochs, mixtures and schedules, and resuming each on another number of ranks."""

import collections
import random
from pathlib import Path

import numpy as np
import pytest

from commands import command_on_ranks, metrics_in, trainer_for
from corpora import open_corpus
from data_files import json_lines, write
from models import build
from shardwright._data import passes
from shardwright._data.mixture import Mixture
from shardwright._train.schedules import lr_fraction

RUN = ["--model", "start", "--tokenizer", "bytes", "--device", "cpu", "--lr", "1e-3"]
RUN += ["--seq-len", 32, "--global-batch", 2]


def write_texts(name, letter, count, longest):
    lengths = random.Random(letter).choices(range(1, longest), k=count)
    write(
        name,
        json_lines({"text": f"{index:02}" + letter * own} for index, own in enumerate(lengths)),
    )
    return sum(lengths) + 2 * count


@pytest.fixture
def train(here):
    build("llama", vocab_size=257).save_pretrained("start")
    write_texts("b.jsonl", "b", 7, 5)
    write_texts("a.jsonl", "a", 23, 25)
    return lambda *words: here("train", *RUN, *words)


def assert_same_steps(ours, theirs):
    for first, second in zip(ours, theirs, strict=True):
        for name in ("step", "tokens", "lr", "loss", "grad_norm"):
            assert first[name] == pytest.approx(second[name], rel=1e-4)


@pytest.mark.parametrize("packing", ["--packing", "--no-packing"])
def test_each_sample_comes_once_in_an_epoch(train, packing):
    trainer = trainer_for(".", *RUN, "--data", "a.jsonl", "--epochs", 2, packing)
    steps = []
    for _ in range(trainer.steps):
        ids = trainer.next_batch()["input_ids"].full_tensor()
        text = "".join(trainer.inputs.source.tokenizer.batch_decode(ids))
        steps.append([own.lstrip("!")[:2] for own in text.split("<|end|>")[:-1]])
    seen = collections.Counter(number for step in steps for number in step)
    assert seen == {f"{index:02}": 2 for index in range(23)}
    assert trainer.data.steps_left() == 0
    assert (set(map(len, steps)) == {2}) == (packing == "--no-packing")


def test_steps_are_counted_in_parts_as_at_once(train, monkeypatch):
    dataset = passes.Passes(open_corpus("a.jsonl", seq_len=32), 0, 40.5)
    expected = [dataset.count_steps(position, 32) for position in (0, 17)]
    monkeypatch.setattr(passes, "_POSITIONS_AT_ONCE", 1)
    assert [dataset.count_steps(position, 32) for position in (0, 17)] == expected


def test_epochs_resume_on_other_ranks_and_may_be_raised(train, capsys):
    labels = write_texts("a.jsonl", "a", 23, 25)
    words = ["--data", "a.jsonl", "--lr-schedule", "linear", "--min-lr", 0, "--save-every", 3]
    assert train(*words, "--epochs", 1, "--out", "whole") == 0
    assert sum(line["tokens"] for line in metrics_in("whole")) == labels
    assert metrics_in("whole")[-1]["lr"] == 0
    command_on_ranks("fsdp=2", "train", "--resume", "whole/checkpoints/step-3", "--out", "rest")
    assert_same_steps(metrics_in("rest"), metrics_in("whole")[3:])
    assert train("--resume", "whole", "--epochs", 2) == 0
    assert sum(line["tokens"] for line in metrics_in("whole")) == 2 * labels
    assert train("--resume", "whole", "--epochs", 1) == 2
    assert "beyond --epochs 1" in capsys.readouterr().err
    assert train("--resume", "whole", "--steps", count := len(metrics_in("whole")) + 1) == 0
    assert len(metrics_in("whole")) == count


@pytest.mark.parametrize("weights", [(1, 1, 0), (0.2, 0.7, 0.1), (1, 50, 3)])
def test_a_mixture_has_its_shares_of_the_tokens(train, weights):
    write_texts("c.jsonl", "c", 5, 12)
    corpora = [open_corpus(f"{letter}.jsonl") for letter in "abc"]
    mixture, tokens, samples = Mixture(corpora, weights, 0), np.zeros(3), [[], [], []]
    letters = [corpus[0]["input_ids"][2] for corpus in corpora]
    for position, length in enumerate(mixture.lengths[np.arange(3000)]):
        ids = mixture[position]["input_ids"]
        assert len(ids) == length
        tokens[source := letters.index(ids[2])] += length
        samples[source].append(tuple(ids[:2]))
    assert tokens / tokens.sum() == pytest.approx(np.array(weights) / sum(weights), abs=0.005)
    for corpus, own in zip(corpora, samples, strict=True):
        assert len(set(own[: len(corpus)])) == min(len(own), len(corpus))


def test_a_mixture_resumes_on_other_ranks(train, capsys):
    words = ["--data", "a.jsonl", "b.jsonl", "--data-weights", 1, 3, "--steps", 5]
    assert train(*words, "--save-every", 2, "--out", "whole") == 0
    assert "Data for 75.0% of the tokens: 7 documents" in capsys.readouterr().out
    command_on_ranks("dp=2", "train", "--resume", "whole/checkpoints/step-2", "--out", "rest")
    assert_same_steps(metrics_in("rest"), metrics_in("whole")[2:])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0]),
        ("constant", [0.5, *[1] * 12]),
        ("wsd", [0.5, *[1] * 10, 0.5, 0]),
    ],
)
def test_schedules(shape, expected):
    assert [lr_fraction(step, 13, 2, shape, 0) for step in range(13)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--epochs 1 --steps 2", "not allowed with argument"),
        ("--config both.toml", "not allowed with argument"),
        ("--epochs 0", "above 0"),
        ("--min-lr 1", "is above --lr"),
        ("--data a.jsonl --data-weights 1 2", "has 2 numbers, but --data has 1"),
        ("--data a.jsonl --data-weights 0", "are 0"),
        ("--data a.jsonl --data-weights 1 --epochs 1", "Give --steps instead"),
    ],
)
def test_wrong_options_are_refused(train, capsys, words, message):
    Path("both.toml").write_text("epochs = 1\nsteps = 2")
    assert train(*words.split(), "--out", "run") == 2
    assert message in capsys.readouterr().err
