"""Files that are far too large for their kind are refused before they are parsed."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import shardwright as sw
from models import build
from shardwright._job.file_limits import read_limited

STORED = Path(__file__).parents[1] / "stored"
TRAIN = "train --device cpu --out run --tokenizer bytes"
PLAN = "plan --seq-len 8 --global-batch 2"


def grow(path, megabytes):
    Path(path).touch()
    os.truncate(path, megabytes * 10**6 + 1)


@pytest.mark.parametrize(
    ("name", "megabytes", "words"),
    [
        ("options.toml", 1, f"{TRAIN} --config options.toml"),
        ("options.yaml", 1, f"{TRAIN} --config options.yaml"),
        ("cluster.toml", 1, f"{PLAN} --cluster cluster.toml:2"),
        ("plan.json", 32, f"{TRAIN} --parallel plan.json"),
        ("model/config.json", 16, f"{PLAN} --cluster h100:2 --model model/config.json"),
        ("model/config.json", 16, f"{TRAIN} --model model"),
        ("model/generation_config.json", 16, f"{TRAIN} --model model"),
        ("model/model.safetensors.index.json", 64, f"{TRAIN} --model model"),
        ("model/options.yaml", 1, "train --resume model"),
        ("model/manifest.json", 32, "checkpoint inspect model"),
        ("model/.metadata", 32, "checkpoint inspect model"),
    ],
)
def test_a_command_names_the_file_and_its_limit(name, megabytes, words, here, capsys):
    build("llama", vocab_size=257).save_pretrained("model", max_shard_size="30KB")
    grow(name, megabytes)
    assert here(*words.split()) == 2
    message = capsys.readouterr().err
    assert f"{name} is too large" in message
    assert f" {megabytes} MB" in message


def test_a_file_without_an_end_is_refused():
    with pytest.raises(ValueError, match="too large"):
        read_limited("/dev/zero", "a cluster file")


def test_a_manifest_may_grow_with_its_shards(tmp_path):
    folder = Path(shutil.copytree(STORED / "checkpoint-version-1", tmp_path / "old"))
    with (folder / "manifest.json").open("a") as file:
        file.write(" " * 33_000_000)
    with pytest.raises(sw.CheckpointError, match="too large for a manifest"):
        sw.load({}, folder, random_state=False)
    grow(folder / f"shard-{'0' * 16}-00002.safetensors", 200)
    sw.load({}, folder, random_state=False)


def test_a_refusal_names_the_way_to_open_the_file(tmp_path, monkeypatch):
    folder = Path(shutil.copytree(STORED / "checkpoint-version-1", tmp_path / "old"))
    with (folder / "manifest.json").open("a") as file:
        file.write(" " * 33_000_000)
    for read in (
        lambda: sw.load({}, folder, random_state=False),
        lambda: read_limited(folder / "manifest.json", "a plan"),
    ):
        for value, message in [("", "SHARDWRIGHT_MAX_FILE_MB=34 "), ("1GB", "whole number")]:
            monkeypatch.setenv("SHARDWRIGHT_MAX_FILE_MB", value)
            with pytest.raises((sw.CheckpointError, ValueError), match=message):
                read()
        monkeypatch.setenv("SHARDWRIGHT_MAX_FILE_MB", "34")
        read()


def test_no_manifest_is_written_that_would_be_refused(tmp_path):
    sw.save({"values": torch.ones(2)}, tmp_path)
    with pytest.raises(sw.CheckpointError, match="as tensors"):
        sw.save({"values": "x" * 33_000_000}, tmp_path)
    assert sw.load({"values": torch.zeros(2)}, tmp_path)["values"].tolist() == [1, 1]
