"""An address is never taken for a local path."""

import os
from pathlib import Path

import pytest
import torch

import shardwright as sw
from models import build

OPTIONS = {
    "train": "config model tokenizer data-cache cluster parallel",
    "verify": "model",
    "plan --cluster cpu:2 --seq-len 8 --global-batch 2": "report save cluster model",
    "calibrate": "out",
    "checkpoint export run --out new": "out model",
}


@pytest.mark.parametrize("command", OPTIONS)
def test_no_other_option_takes_an_address_for_a_path(here, capsys, command):
    for key in OPTIONS[command].split():
        assert here(*command.split(), f"--{key}", "s3://bucket/run") == 2
        assert "s3://bucket/run is an address" in capsys.readouterr().err
    assert not os.listdir()


def test_nor_does_a_file_or_a_variable(here, monkeypatch, capsys):
    Path("run.toml").write_text('data-cache = "gs://bucket/run"')
    assert here("train", "--config", "run.toml") == here("train", "--out", "s3:/b/run") == 2
    for name in ("SHARDWRIGHT_CACHE", "SHARDWRIGHT_CLUSTER"):
        monkeypatch.setenv(name, "gs://bucket/run")
        assert here("train", "--out", "run") == 2
    assert capsys.readouterr().err.count("is an address") == 4
    assert os.listdir() == ["run.toml"]


@pytest.mark.parametrize(
    "path", ["s3://bucket/a.json", Path("gs://b/a.json"), "zip::s3://b/a.json"]
)
def test_no_function_takes_an_address_for_a_path(here, path):
    model = sw.parallelize(torch.nn.Linear(3, 1), {"input": torch.ones(2, 3)})
    for call in [
        lambda: sw.save({}, path),
        lambda: sw.load({}, path),
        lambda: sw.save_pretrained(build("llama"), path),
        lambda: sw.from_pretrained(path),
        lambda: sw.plan_of(model).save(path),
        lambda: sw.Plan.load(path),
        lambda: sw.explain(model).save_report(path),
        lambda: sw.parallelize(torch.nn.Linear(3, 1), {"input": torch.ones(2, 3)}, cluster=path),
        lambda: sw.set_auto_parallel_context(strategy_ckpt_save_file=os.fspath(path)),
    ]:
        with pytest.raises((ValueError, sw.CheckpointError), match="is an address"):
            call()
    assert not os.listdir()


def test_a_colon_elsewhere_is_part_of_a_name(here):
    for name in ("10:30/step-1", "runs/a:/b"):
        sw.save({"step": 1}, name)
        assert sw.load({"step": 0}, name) == {"step": 1}
