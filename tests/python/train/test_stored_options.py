"""A resumed run knows its options."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import GPT2Config, GPT2LMHeadModel

import shardwright as sw
from commands import metrics_in, tiny_model, without_times
from shardwright._cli.arguments import parse_arguments, train_parser
from shardwright._cli.option_files import options_by_key
from shardwright._cli.stored_options import options_to_store, resumed_arguments
from shardwright._hf.causal_lm import byte_tokenizer

STORED = Path(__file__).parents[1] / "stored"
FILE = """
model = "start"
tokenizer = "bytes"
data = ["texts/*.jsonl"]
text-field = "body"
steps = 4
lr = 3e-3
weight-decay = 0.2
seed = 5
"""
WORDS = ["--config", "run.toml", "--seq-len", 16, "--global-batch", 2, "--device", "cpu"]


def write_texts(name, word):
    lines = (json.dumps({"body": f"{word} {number}" * 3}) + "\n" for number in range(20))
    Path(name).write_text("".join(lines))


def lines_in(run):
    return list(map(without_times, metrics_in(run)))


@pytest.fixture
def train(here, monkeypatch):
    """Trains `whole` to its end, and leaves a copy in `run` as if that had died after step 2."""
    Path("a [b]/texts").mkdir(parents=True)
    monkeypatch.chdir("a [b]")
    tiny_model("start")
    write_texts("texts/a.jsonl", "pier")
    Path("run.toml").write_text(FILE)
    assert here("train", *WORDS, "--peak-flops", 1e9, "--save-every", 2, "--out", "whole") == 0
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("model", "step-4"))
    return lambda *words: here("train", *words)


@pytest.mark.parametrize("name", ["run", "run/checkpoints", "run/checkpoints/step-2"])
def test_resume_alone_goes_on_exactly_from_any_folder(train, monkeypatch, capsys, name):
    Path("run.toml").unlink()
    monkeypatch.chdir("texts")
    assert train("--resume", f"../{name}") == 0
    assert "is now" not in (printed := capsys.readouterr().out)
    assert "Going on from ../run/checkpoints/step-2" in printed
    assert lines_in("../run") == lines_in("../whole")
    for path in Path("../whole/model").iterdir():
        assert Path("../run/model", path.name).read_bytes() == path.read_bytes()


def test_a_run_without_a_checkpoint_knows_where_it_began(train):
    shutil.rmtree("run/checkpoints")
    assert train("--resume", "run") == 0
    assert train("--config", "whole/options.yaml", "--out", "again") == 0
    assert lines_in("run") == lines_in("again") == lines_in("whole")

    assert train("--resume", "whole/checkpoints/step-2", "--lr", 1e-2, "--out", "branch") == 0
    expected = lines_in("branch")
    for name in ("model", "checkpoints"):
        shutil.rmtree(f"branch/{name}")
    assert train("--resume", "branch") == 0
    assert lines_in("branch") == expected
    assert [line["step"] for line in expected] == [3, 4]


@pytest.mark.parametrize("source", ["words", "file"])
def test_an_option_that_differs_takes_effect_is_printed_and_stays(train, capsys, source):
    Path("new.yaml").write_text("lr: 0.5\nweight_decay: 1.0\nsteps: 3\n")
    words = ["--lr", 0.5, "--weight-decay", 1, "--steps", 3]
    assert train("--resume", "run", *(words if source == "words" else ["--config=new.yaml"])) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if "is now" in line] == [
        "--steps was 4, and is now 3.",
        "--lr was 0.003, and is now 0.5.",
        "--weight-decay was 0.2, and is now 1.0.",
    ]
    before, after = (
        sw.load({"model": None, "optimizer": None}, f"run/checkpoints/step-{step}")
        for step in (2, 3)
    )
    group, *_ = after["optimizer"]["param_groups"]
    assert (group["lr"], group["weight_decay"]) == (pytest.approx(0.05), 1)
    # No token stands this late in a row, so only the decay moves its position's embedding.
    old, new = (state["model"]["transformer.wpe.weight"][-1] for state in (before, after))
    torch.testing.assert_close(new, old * 0.95)
    assert train("--resume", "run", "--steps", 4) == 0
    assert capsys.readouterr().out.count("is now") == 1
    assert metrics_in("run")[-1]["lr"] == pytest.approx(0.05)


def test_other_data_must_be_asked_for(train, capsys):
    shutil.copy("texts/a.jsonl", "moved.jsonl")
    write_texts("texts/a.jsonl", "quay")
    write_texts("other.jsonl", "dock")
    for words in ([], ["--seed", 6], ["--seq-len", 12], ["--data", "other.jsonl", "--seq-len", 12]):
        assert train("--resume", "run", *words) == 2
        assert "pass --new-data" in capsys.readouterr().err
    assert train("--resume", "run", "--data", "moved.jsonl", "--out", "same") == 0
    assert lines_in("same") == lines_in("whole")[2:]
    assert train("--resume", "run", "--data", "moved.jsonl", "--seq-len", 12, "--out", "cut") == 2
    assert train("--resume", "same", "--seq-len", 12, "--steps", 5) == 0
    assert "the data begins anew" in capsys.readouterr().out
    assert train("--resume", "run", "--data", "other.jsonl", "--new-data") == 0
    assert "the data begins anew" in (printed := capsys.readouterr().out)
    assert f"and is now {Path.cwd() / 'other.jsonl'}." in printed
    assert train("--resume", "run", "--steps", 5) == 0


def test_changed_options_outlast_a_start_that_saved_nothing(train, capsys):
    assert train("--resume", "run", "--lr", 0.5, "--seed", 6, "--seq-len", 12) == 0
    expected = lines_in("run")
    for name in ("model", "checkpoints/step-4"):
        shutil.rmtree(f"run/{name}")
    assert train("--resume", "run/checkpoints/step-2", "--out", "unchanged") == 0
    assert lines_in("unchanged") == lines_in("whole")[2:]
    capsys.readouterr()
    assert train("--resume", "run") == 0
    assert "--lr was 0.003, and is now 0.5." in capsys.readouterr().out
    assert lines_in("run") == expected


def test_a_default_rate_stays_when_the_first_weights_are_gone(here):
    tiny_model("start")
    tokenizer = byte_tokenizer(256)
    tokenizer.add_tokens(["pier"])
    tokenizer.save_pretrained("start")
    write_texts("a.jsonl", "pier")
    words = ["--model", "start", "--data", "a.jsonl", "--text-field", "body", "--steps", 2]
    assert here("train", *words, *WORDS[2:], "--save-every", 1, "--out", "start/run") == 0
    # The folder is left with neither weights nor a tokenizer, but has those of the run below it.
    for path in [*Path("start").glob("token*"), Path("start/model.safetensors")]:
        path.unlink()
    assert here("train", "--resume", "start/run/checkpoints/step-1", "--out", "later") == 0
    assert lines_in("later") == lines_in("start/run")[1:]


def test_a_run_of_the_first_release_resumes_as_it_did(here, capsys):
    """It began from trained weights without a tokenizer, and took each byte for a token."""
    old = Path(shutil.copytree(STORED / "run-version-1", "old"))
    expected = metrics_in(old)
    GPT2LMHeadModel(GPT2Config.from_pretrained(old)).save_pretrained("start")
    write_texts("a.jsonl", "pier")
    assert here("train", "--resume", old) == 2
    assert "holds no options, so repeat those of its run" in capsys.readouterr().err
    words = "train --model start --data a.jsonl --text-field body --steps 4 --seq-len 32"
    words = [*words.split(), "--global-batch", 2, "--device", "cpu", "--resume", old]
    assert here(*words, "--out", old) == 0
    assert "begins anew" not in capsys.readouterr().out
    for line, original in zip(lines_in(old), expected, strict=True):
        assert line == pytest.approx(without_times(original), rel=1e-5)
    assert here("train", "--resume", old, "--steps", 5) == 0
    assert len(lines_in(old)) == 5
    write_texts("a.jsonl", "quay")
    assert here(*words, "--out", "new") == 0
    assert "the data begins anew" in capsys.readouterr().out


def test_a_damaged_manifest_gives_no_options(train):
    manifest = Path("whole/checkpoints/step-4/manifest.json")
    expected, text = lines_in("whole"), manifest.read_text()
    assert "0.003" in text
    manifest.write_text(text.replace("0.003", "0.007"))
    assert train("--resume", "whole") == 0
    assert lines_in("whole") == expected


def test_every_option_is_stored_and_read_back(here):
    arguments = parse_arguments(["train", "--config", str(STORED / "options-version-1.toml")])
    for key, action in options_by_key(train_parser()).items():
        # The file has steps, which rule epochs out.
        if getattr(arguments, action.dest) is None and key != "epochs":
            Path(key).touch()
            value = action.choices[0] if action.choices else key if action.type is None else "3"
            value = action.nargs == 0 or (action.type or str)(value)
            setattr(arguments, action.dest, [value] if action.nargs == "+" else value)
    stored = options_to_store(arguments)
    left_out = set(options_by_key(train_parser())) - set(stored)
    assert left_out == {"out", "overwrite", "resume", "new-data", "epochs"}
    assert stored["tokenizer"] == str(Path.cwd() / "tokenizer")
    assert options_to_store(parse_arguments(["train", "--out=run"], stored)) == stored


@pytest.mark.parametrize(
    ("words", "launched", "expected"),
    [
        ("", None, (4, "pp=2,fsdp=2", 2, "gpipe", "body")),
        ("", 4, (4, "pp=2,fsdp=2", 2, "gpipe", "body")),
        ("--parallel fsdp=4", None, (4, "fsdp=4", 2, None, "body")),
        ("--nproc 1", None, (1, "auto", 2, None, "body")),
        ("", 2, (None, "auto", 2, "gpipe", "body")),
        ("--prompt-field question", None, (4, "pp=2,fsdp=2", 2, "gpipe", None)),
    ],
)
def test_stored_options_give_way_to_what_they_do_not_fit(
    here, monkeypatch, words, launched, expected
):
    stored = {"nproc": 4, "parallel": "pp=2,fsdp=2", "zero-stage": 2, "schedule": "gpipe"}
    stored["text-field"] = "body"
    Path("options.yaml").write_text(yaml.safe_dump(stored))
    if launched:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", str(launched))
    words = ["train", "--resume", ".", *words.split()]
    arguments, _ = resumed_arguments(parse_arguments(words), words)
    assert tuple(getattr(arguments, key.replace("-", "_")) for key in stored) == expected


def test_a_run_needs_a_folder(here, capsys):
    for words, message in [([], "give --out"), (["--resume", "nowhere"], "no such folder")]:
        assert here("train", *words) == 2
        assert message in capsys.readouterr().err
