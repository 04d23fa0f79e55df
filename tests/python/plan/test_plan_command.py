"""shardwright plan and calibrate, cluster files, and the planner's predictions."""

import json
from html.parser import HTMLParser

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaConfig

import shardwright as sw
from commands import launch
from models import build, make_batch
from planner_accuracy import Outcome, evaluate, figures_of
from published_runs import read_runs
from ranks import on_ranks
from shardwright._plan.cluster_fit import fitted, scaled
from shardwright._plan.clusters import find_cluster, preset, preset_names
from shardwright._plan.live_bytes import peak_of_second_step

SIZES = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
RACKS = """version = 1
name = "<script>alert(1)</script> & racks"
ranks = 32
preset = "h100"
[[network]]
ranks = 8
latency_seconds = 1e-5
bytes_per_second = 3e11
[[network]]
latency_seconds = 1e-5
bytes_per_second = 4e10
"""


@pytest.fixture
def plan(here, capsys):
    """Plans 20 blocks of Llama 70B's, which have 18 billion parameters."""
    LlamaConfig(num_hidden_layers=20, max_position_embeddings=4096, **SIZES).to_json_file(
        "<i>big.json"
    )

    def run(cluster, *words):
        sizes = ("--seq-len", 4096, "--global-batch", 64)
        assert (
            here("plan", "--model", "<i>big.json", "--cluster", cluster, *sizes, "--json", *words)
            == 0
        )
        return json.loads(capsys.readouterr().out)

    return run


def test_the_best_plan_fits_and_keeps_what_is_given(plan):
    best = plan("h100:32")
    assert best["fits"]
    assert 18 * 17.6e9 / 32 > best["memory_bytes"]["optimizer"] >= 8 * 17.6e9 / 32
    assert best["peak_memory_bytes"] <= best["memory_limit_bytes"] == 85e9
    # Six operations for each parameter and token, at 30% to 70% of an H100's peak.
    assert 0.3 < 6 * 17.4e9 * best["tokens_per_second"] / 32 / 989e12 < 0.7
    assert all(
        not other["fits"] or other["step_seconds"] > 0.98 * best["step_seconds"]
        for other in best["runners_up"]
    )
    fixed = plan(
        "h100:32",
        "--parallel",
        "auto,tp=4",
        "--micro-batch",
        2,
        "--recompute",
        "full",
        "--schedule",
        "gpipe",
    )
    assert (fixed["degrees"]["tp"], fixed["micro_batch"], fixed["schedule"]) == (4, 2, "gpipe")
    assert fixed["recomputed_modules"] == 20
    assert fixed["step_seconds"] > 1.2 * best["step_seconds"]


def test_when_nothing_fits(plan):
    answer = plan("a100-40gb:2")
    assert not answer["fits"]
    assert "GiB too many. It fits on 8 ranks" in answer["advice"]
    assert plan("a100-40gb:4")["offload"] == ["parameters"]
    assert (answer := plan("a100-40gb:8"))["fits"]
    assert not answer["offload"]


def test_a_saved_plan_gets_the_same_figures(plan):
    first = plan(
        "h100:32", "--parallel", "pp=2,fsdp=4,tp=4", "--memory-limit", 20, "--save", "new/plan.json"
    )
    again = plan("h100:32", "--parallel", "new/plan.json", "--rank", 31)
    assert first["recomputed_modules"] > 0
    for key in ("step_seconds", "peak_memory_bytes"):
        assert again[key] == pytest.approx(first[key], rel=1e-3)
    assert {entry["degree"] for entry in again["dry_run"]["collectives"]} == {"pp", "fsdp", "tp"}


def test_the_report_keeps_names_as_text(plan, tmp_path):
    class Page(HTMLParser):
        def __init__(self):
            super().__init__()
            self.tags, self.text = set(), ""

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            assert not {"src", "href"} & set(dict(attributes))

        def handle_data(self, data):
            self.text += data

    (tmp_path / "racks.toml").write_text(RACKS)
    plan("racks.toml", "--parallel", "auto,pp=2,tp=2", "--report", "plan.html")
    page = Page()
    page.feed((tmp_path / "plan.html").read_text())
    assert "svg" in page.tags
    assert "script" not in page.tags
    for text in (
        "<i>big.json: pp=2",
        "<script>alert(1)</script> & racks",
        "[28672 over tp, 8192]",
        "Why it loses",
    ):
        assert text in page.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cluster", "h100"], "say how many ranks"),
        (["--cluster", "h100:0"], "must be from 1 to"),
        (["--cluster", "h100:0000000019999999"], "must be from 1 to"),
        (["--cluster", "tpu:8"], "no preset: a100-40gb"),
        (["--cluster", "h100:8", "--parallel", "tp=3"], "product of the degrees"),
        (
            ["--cluster", "h100:8", "--parallel", "dp=8", "--schedule", "1f1b"],
            "without a pp degree",
        ),
        (["--cluster", "h100:64", "--parallel", "pp=64"], "can be cut into at most"),
        (["--cluster", "h100:8", "--rank", "8"], "has 8 ranks"),
        (["--cluster", "h100:8", "--parallel", "gone.json"], "cannot read the plan"),
        (["--cluster", "h100:8", "--report", "."], "cannot write the file"),
    ],
)
def test_wrong_arguments(here, capsys, words, message):
    assert here("plan", "--seq-len", 16, "--global-batch", 8, *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "has version 2"),
        ("version = 1\n", "", "must begin with"),
        ("ranks = 32", "rank = 32", "did you mean 'ranks'"),
        ('preset = "h100"', "", "lacks memory_bytes"),
        ("3e11", "-3e11", "bytes_per_second must be a number"),
        ("3e11", "nan", "bytes_per_second must be a number"),
        ("ranks = 8\n", "", "level 1 of the network lacks ranks"),
        ("ranks = 32", "ranks = ", "line 3"),
    ],
)
def test_wrong_cluster_files(tmp_path, old, new, message):
    (tmp_path / "racks.toml").write_text(RACKS.replace(old, new))
    with pytest.raises(ValueError, match=message):
        find_cluster(tmp_path / "racks.toml")


@pytest.mark.parametrize("name", preset_names())
def test_a_cluster_is_written_as_it_is_read(tmp_path, name):
    (tmp_path / "own.toml").write_text(preset(name).to_toml(), encoding="utf-16", newline="\r\n")
    assert find_cluster(tmp_path / "own.toml") == preset(name)


def test_fitting_finds_the_figures_behind_measurements():
    def predict(cluster):
        rate, overhead = (
            cluster.device["fp32_flops_per_second"],
            cluster.software["seconds_per_operator"],
        )
        return [work / rate + 1000 * overhead for work in (1e7, 1e9, 1e11)]

    start = preset("cpu")
    truth = scaled(start, {"fp32_flops_per_second": 0.6, "seconds_per_operator": 3})
    found = fitted(
        start, {"fp32_flops_per_second": 2, "seconds_per_operator": 4}, predict, predict(truth)
    )
    assert predict(found) == pytest.approx(predict(truth), rel=0.01)


def test_calibrate_writes_a_file_that_train_takes(tmp_path):
    launch(
        "calibrate", "--nproc", 2, "--device", "cpu", "--rounds", 1, "--out", tmp_path / "here.toml"
    )
    cluster = find_cluster(tmp_path / "here.toml")
    assert cluster.rank_count == 2
    assert cluster.network[0] != preset("cpu").network[0]._replace(ranks=2)
    words = [
        "--nproc",
        2,
        "--device",
        "cpu",
        "--steps",
        1,
        "--seq-len",
        16,
        "--out",
        tmp_path / "run",
    ]
    assert "Why it loses" in launch("train", "--cluster", tmp_path / "here.toml", *words).stdout


@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("dp=2", {"micro_batch": 1}),
        ("fsdp=2", {"zero_stage": 2}),
        ("tp=2", {"sequence_parallel": True}),
        ("pp=2", {"recompute": "selective"}),
        ("auto", {"memory_limit": 7e6}),
    ],
)
@on_ranks(2)
def test_predicted_memory_is_that_of_live_tensors(parallel, options):
    with torch.device("meta"):
        model = build("llama", hidden_size=96, intermediate_size=256, num_hidden_layers=6)
    batch = make_batch(8, 32) | {"use_cache": False}

    def make_step():
        sw.parallelize(model, batch, parallel, **options)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return lambda: (optimizer.zero_grad(), sw.forward_backward(model, batch), optimizer.step())

    peak = torch.tensor(peak_of_second_step(make_step))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    assert sw.explain(model).peak_memory_bytes == pytest.approx(int(peak), rel=0.1)
    assert peak <= options.get("memory_limit", peak)


def test_the_figures_of_published_runs(tmp_path):
    outcomes = [Outcome("a", 1, 2, 9, 10), Outcome("a", 3, 1.5, 9, None), Outcome("b", 5, 4, 3, 2)]
    assert figures_of(outcomes) == pytest.approx(
        {"runs": 3, "mean_error": 1.75 / 3, "mean_regret": 1 / 3, "median_memory_error": 0.3}
    )
    (tmp_path / "runs.csv").write_text(
        "dataset,group,arch,gpu,gpus,tp,pp,layers,hidden,heads,vocab,global_batch,seq_len,step_time_s\n"
        "own,one,llama,H100,8,2,2,4,512,8,1000,16,128,0.01\n"
        "own,one,llama,TPU,8,2,2,4,512,8,1000,16,128,0.01\n"
    )
    result = evaluate(read_runs(tmp_path / "runs.csv"))["own"]
    assert (result["runs"], result["skipped"]) == (1, {"no preset for TPU": 1})
