"""What `plan` says of a run's time, cost and limits, and how it prices the options for speed."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import shardwright as sw
from hybrid_models import build_hybrid
from models import build, make_batch
from shardwright import _C
from shardwright._hf.capture import capture
from shardwright._plan.clusters import find_cluster, preset
from shardwright._plan.options import Options
from shardwright._plan.planner import Planning
from shardwright._plan.task import Task

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
LLAMA_8B |= {"vocab_size": 128256, "max_position_embeddings": 2**24, "dtype": "bfloat16"}


@pytest.fixture
def plan(here, capsys):
    """Plans 8 blocks of Llama 8B's, which with its embeddings have 2.8 billion parameters."""
    transformers.LlamaConfig(num_hidden_layers=8, **LLAMA_8B).to_json_file("config.json")

    def run(cluster, *words, length=4096, rows=16):
        words += ("--seq-len", length, "--global-batch", rows, "--json")
        assert here("plan", "--model", "config.json", "--cluster", cluster, *words) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_time_and_cost_follow_from_the_step(plan, tmp_path):
    answer = plan("h100:8", "--tokens", "2e9", "--price", 2.5, "--report", "plan.html")
    rate = 16 * 4096 / answer["step_seconds"]
    assert answer["tokens_per_second"] == pytest.approx(rate)
    multiplied = 8 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 4096 * 128256
    flops = 6 * multiplied + 12 * 8 * 4096 * 4096
    assert answer["mfu"] == pytest.approx(rate * flops / 8 / 989e12, rel=1e-3)
    assert answer["days"] == pytest.approx(2e9 / rate / 86400)
    assert answer["cost"] == pytest.approx(2e9 / rate / 3600 * 8 * 2.5)
    page = (tmp_path / "plan.html").read_text()
    assert all(text in page for text in (">Days<", ">Cost<", ">32<", "Fewest ranks that fit"))
    assert not {"days", "cost"} & plan("h100:8").keys()


def test_a_price_needs_the_tokens(here, capsys):
    words = "--cluster", "h100:8", "--seq-len", 64, "--global-batch", 8, "--price", 2
    assert here("plan", *words) == 2
    assert "--price needs --tokens" in capsys.readouterr().err


def test_the_limits_are_where_plans_stop_fitting(plan):
    answer = plan("rtx4090:8", rows=1)
    assert answer["fewest_ranks"] == 4
    for count in (2, 4):
        # Two ranks would have 21 GiB of weights, gradients and moments each.
        assert bool(plan(f"rtx4090:{count}", rows=1)["offload"]) == (count == 2)
    longest = answer["longest_row"]
    for length in (longest, longest * 5 // 4):
        other = plan("rtx4090:8", length=length, rows=1)
        assert (other["fits"] and not other["offload"]) == (length == longest)


def test_a_saved_plan_keeps_the_offload_that_it_needs(plan):
    first = plan("rtx4090:1", "--save", "plan.json")
    assert first["fits"]
    assert first["offload"] == list(sw.Plan.load("plan.json").offload) == ["parameters"]
    assert "Its host must hold" in first["advice"]
    assert (first["fewest_ranks"], first["longest_row"]) == (4, None)
    again = plan("rtx4090:1", "--parallel", "plan.json")
    assert again["peak_memory_bytes"] == pytest.approx(first["peak_memory_bytes"], rel=1e-3)


def test_compilation_and_fp8_are_priced(plan):
    given = "h100:8", "--parallel", "fsdp=8", "--micro-batch", 2, "--zero-stage", 3
    eager, compiled = plan(*given), plan(*given, "--compile")
    assert 0.7 < compiled["step_seconds"] / eager["step_seconds"] < 0.95
    assert compiled["memory_bytes"]["activations"] < 0.9 * eager["memory_bytes"]["activations"]
    assert (
        0.6 < plan(*given, "--compile", "--float8")["step_seconds"] / compiled["step_seconds"] < 0.9
    )
    # Unfused, the casts take more than the products gain.
    assert plan(*given, "--float8")["step_seconds"] > eager["step_seconds"]
    # The logits alone would take 3.9 GiB in fp32.
    assert eager["memory_bytes"]["scratch"] < 2 * 4096 * 128256 * 4


def test_quantized_weights_are_not_kept_whole(plan):
    given = "h100:1", "--lora-rank", 8, "--micro-batch", 1
    plain, quantized = (
        plan(*given)["memory_bytes"],
        plan(*given, "--quantize", "nf4")["memory_bytes"],
    )
    assert quantized["weights"] < 0.6 * plain["weights"]
    assert quantized["activations"] == pytest.approx(plain["activations"], rel=0.02)


def forecast_with(**options):
    with torch.device("meta"):
        model = build("llama", hidden_size=256, intermediate_size=1024)
    task = Task("auto", None, Options(**options), _C.Settings(), preset("cpu"), 2, "cpu")
    example = make_batch(8, 128) | {"use_cache": False}
    planned, _ = Planning(model, example, replace(task, only_estimates=True)).run()
    return planned.explanation._forecasts[0]


def test_a_reference_model_adds_a_forward_pass():
    seconds = forecast_with(frozen_pass_count=1).mean_seconds
    assert seconds["frozen_models"] == pytest.approx(seconds["computation"] / 3, rel=0.2)


def test_each_next_plan_needs_less_until_none_does():
    peaks = [forecast_with(failed_plan_count=count).peak_bytes for count in range(3)]
    assert peaks[1] <= 0.8 * peaks[0]
    assert peaks[2] < peaks[1]
    with pytest.raises(ValueError, match="has run out of memory, and no plan needs clearly less"):
        forecast_with(failed_plan_count=20)


def test_a_buffer_in_fp32_leaves_a_model_priced_in_bf16(here, capsys):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    transformers.MiniMaxConfig(vocab_size=64, **sizes).to_json_file("config.json")
    words = "--model", "config.json", "--cluster", "h100:1", "--seq-len", 512, "--global-batch", 1
    kept = {}
    for dtype in ("bf16", "fp32"):
        assert here("plan", *words, "--dtype", dtype, "--json") == 0
        kept[dtype] = json.loads(capsys.readouterr().out)["memory_bytes"]["activations"]
    assert kept["bf16"] < 0.75 * kept["fp32"]


@pytest.mark.parametrize("name", ["qwen3_next", "mamba", "nemotron_h"])
def test_a_scan_is_one_node_at_any_length(name):
    model = build_hybrid(name)
    graphs = [
        capture(
            model, make_batch(2, length) | {"use_cache": False}, "cpu", only_estimates=True
        ).graph
        for length in (256, 1024)
    ]
    assert graphs[0].node_count() == graphs[1].node_count()


@pytest.mark.parametrize(
    ("name", "peak"),
    [("b200", 2250), ("gb200", 2500), ("l40s", 362), ("rtx4090", 165), ("mi300x", 1307)],
)
def test_presets_stay_below_their_data_sheets(name, peak, tmp_path):
    (tmp_path / "ours.toml").write_text(f'version = 1\nname = "Ours"\npreset = "{name}"')
    for cluster in (preset(name), find_cluster(tmp_path / "ours.toml")):
        assert cluster.peak_flops(True) == peak * 1e12
        assert 0.45 < cluster.device["bf16_flops_per_second"] / cluster.peak_flops(True) < 1


def test_frozen_weights_are_priced_in_their_stored_precision(here, capsys):
    config = transformers.LlamaConfig(num_hidden_layers=2, dtype=torch.bfloat16)
    config.to_json_file("config.json")
    words = "--model", "config.json", "--cluster", "cpu:1", "--seq-len", 8, "--global-batch", 1
    assert here("plan", *words, "--lora-rank", 1, "--json") == 0
    with torch.device("meta"):
        count = transformers.LlamaForCausalLM(config).num_parameters()
    weights = json.loads(capsys.readouterr().out)["memory_bytes"]["weights"]
    assert weights == pytest.approx(2 * count, rel=0.01)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seq-len 1024 --model rwkv.json", "as a loop over its tokens does"),
        ("--seq-len 8 --parallel dp=4 --rank 3 --rehearse --device cpu", "rank 3 gets no rows"),
        ("--seq-len 8 --save same --report same", "name the same file"),
    ],
)
def test_what_cannot_be_answered_is_refused(here, capsys, words, message):
    transformers.RwkvConfig(hidden_size=16, num_hidden_layers=2).to_json_file("rwkv.json")
    assert here("plan", "--cluster", "cpu:4", "--global-batch", 2, *words.split()) == 2
    assert message in capsys.readouterr().err
