"""cp and ep in the planner, the dry run and the commands."""

import json
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardwright as sw
from commands import launch, metrics_in
from models import build, make_batch
from ranks import on_ranks
from shardwright._plan.live_bytes import peak_of_second_step
from training import check_step, settings


@pytest.fixture
def plan(here, capsys):
    def run(config, cluster, length, rows, *words):
        config.to_json_file("config.json")
        sizes = ["--cluster", cluster, "--seq-len", length, "--global-batch", rows]
        assert here("plan", "--model", "config.json", *sizes, "--json", *words) == 0
        return json.loads(capsys.readouterr().out)

    return run


def _long_llama():
    return transformers.LlamaConfig(
        num_hidden_layers=8, num_key_value_heads=8, max_position_embeddings=131072
    )


def test_long_rows_get_cp(plan):
    found = plan(_long_llama(), "h100:32", 131072, 1, "--report", "plan.html")
    without = plan(_long_llama(), "h100:32", 131072, 1, "--parallel", "auto,cp=1")
    assert found["fits"]
    assert found["degrees"]["cp"] > 1
    assert found["step_seconds"] < without["step_seconds"]
    assert found["seconds"]["context_parallel"] > 0


def test_the_method_is_the_fastest_of_those_allowed(plan):
    methods = ("ring", "ulysses", "hybrid")
    words = (_long_llama(), "h100:64", 131072, 1, "--parallel", "cp=64")
    times = {method: plan(*words, "--cp-method", method)["step_seconds"] for method in methods}
    # Half of the ranks would get no head under Ulysses.
    assert times["hybrid"] < min(times["ring"], times["ulysses"])
    assert plan(*words)["step_seconds"] == times["hybrid"]


def test_experts_too_large_for_a_host_are_planned(plan):
    config = transformers.DeepseekV3Config(num_hidden_layers=5, n_routed_experts=512)
    found = plan(config, "h100:32", 2048, 64, "--parallel", "auto,pp=1,tp=1", "--rank", 9)
    assert found["fits"]
    assert found["degrees"]["ep"] > 1
    routed = [entry for entry in found["dry_run"]["collectives"] if entry["degree"] == "ep"]
    assert {entry["kind"]: len(entry["ranks"]) for entry in routed} == dict.fromkeys(
        ["all_gather", "all_to_all"], found["degrees"]["ep"]
    )


@on_ranks(2)
def test_auto_splits_a_lone_row():
    changes = {"num_attention_heads": 1, "num_key_value_heads": 1}
    batch = make_batch(1, 4096)
    model = sw.parallelize(build("llama", **changes), batch, cluster="cpu")
    assert sw.plan_of(model).parallel == "cp=2"
    assert "attend by ring" in str(sw.plan_of(model))
    check_step(model, build("llama", **changes), batch)


CASES = [
    ("llama", "cp=4", {"cp_method": "ring"}),
    ("llama", "cp=4", {"cp_method": "ulysses", "recompute": "full"}),
    ("llama", "cp=4", {"cp_method": "hybrid"}),
    ("llama", "fsdp=2,cp=2", {"cp_method": "ring", "micro_batch": 2}),
    ("qwen3-moe", "dp=4,ep=2", {}),
    ("qwen3-moe", "fsdp=4,ep=2", {}),
]


def _tokens_apart(records):
    """Returns the bytes of the all-to-alls, and how often each record occurs without those."""
    tokens = sum(record.bytes for record in records if record.kind == "all_to_all")
    return tokens, Counter(
        record[:2] if record.kind == "all_to_all" else record for record in records
    )


@on_ranks(4)
def compare_with_a_real_step(case, planned, held):
    name, parallel, options = CASES[case]
    model = sw.parallelize(build(name), make_batch(8, 32), parallel, **options)
    sw.forward_backward(model, make_batch(8, 32))
    with sw.record_collectives() as records:
        sw.forward_backward(model, make_batch(8, 32))
    (tokens, others), (priced_tokens, priced) = _tokens_apart(records), planned[dist.get_rank()]
    assert others == priced
    # Experts are not chosen equally often.
    assert tokens == pytest.approx(priced_tokens, rel=0 if name == "llama" else 0.2)
    own = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert own == pytest.approx(held[dist.get_rank()], rel=0.01)


@pytest.mark.parametrize("case", range(len(CASES)))
def test_a_dry_run_has_the_collectives_and_the_shards_of_a_real_one(case):
    (name, parallel, options), planned, held = CASES[case], [], []
    for rank in range(4):
        with settings(device_num=4, global_rank=rank):
            model = sw.parallelize(build(name), make_batch(8, 32), parallel, **options)
        with sw.record_collectives() as records:
            sw.forward_backward(model, make_batch(8, 32))
        planned.append(_tokens_apart(records))
        held.append(sum(parameter.to_local().numel() for parameter in model.parameters()))
    compare_with_a_real_step(case=case, planned=planned, held=held)


@pytest.mark.parametrize(
    ("name", "parallel", "rows"), [("llama", "cp=2", 1), ("mixtral", "dp=2,ep=2", 8)]
)
@on_ranks(2)
def test_predicted_memory(name, parallel, rows):
    batch = make_batch(rows, 1024 // rows) | {"use_cache": False}
    with torch.device("meta"):
        model = build(name, hidden_size=128, intermediate_size=256)

    def make_step():
        sw.parallelize(model, batch, parallel)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return lambda: (optimizer.zero_grad(), sw.forward_backward(model, batch), optimizer.step())

    peak = torch.tensor(peak_of_second_step(make_step))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    assert sw.explain(model).peak_memory_bytes == pytest.approx(int(peak), rel=0.15)


@pytest.mark.sweep(0)
def test_training_balances_experts_alike_on_any_layout(here):
    build("deepseek", vocab_size=257).save_pretrained("start")
    arguments = ["train", "--model", "start", "--lr", "1e-3", "--steps", 3, "--seq-len", 40]
    arguments += ["--global-batch", 3, "--device", "cpu", "--save-every", 2, "--tokenizer", "bytes"]
    arguments += ["--expert-bias-rate", 0.01]
    assert here(*arguments, "--out", "alone") == 0
    launch(*arguments, "--nproc", 2, "--parallel", "fsdp=2,ep=2", "--out", "run")
    assert (
        here(
            "train",
            "--resume",
            "run/checkpoints/step-2",
            "--nproc",
            1,
            "--parallel",
            "dp=1",
            "--out",
            "resumed",
        )
        == 0
    )
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    alone, *others = (
        load_file(f"{out}/model/model.safetensors")[name] for out in ("alone", "run", "resumed")
    )
    assert alone.abs().max() == pytest.approx(0.03)
    torch.testing.assert_close(others, [alone, alone], rtol=0, atol=0)


@pytest.mark.sweep(0)
@pytest.mark.parametrize("has_auxiliary_loss", [False, True])
def test_training_resuming_and_exporting(here, has_auxiliary_loss):
    start = build("mixtral", vocab_size=257, output_router_logits=has_auxiliary_loss)
    start.save_pretrained("start")
    arguments = ["train", "--model", "start", "--lr", "1e-3", "--steps", 3, "--seq-len", 40]
    arguments += ["--global-batch", 3, "--device", "cpu", "--save-every", 2, "--tokenizer", "bytes"]
    assert here(*arguments, "--out", "alone") == 0
    launch(*arguments, "--nproc", 4, "--parallel", "fsdp=2,cp=2,ep=4", "--out", "run")
    arguments += ["--resume", "run/checkpoints/step-2", "--nproc", 1]
    assert here(*arguments, "--out", "resumed") == 0
    for ours, alone in zip(metrics_in("run"), metrics_in("alone"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(
            (alone["loss"], alone["grad_norm"]), rel=1e-4
        )
        assert sum(ours["expert_loads"]["model.layers.1.mlp.experts"]) >= 2 * ours["tokens"]
    assert metrics_in("resumed")[-1]["loss"] == pytest.approx(alone["loss"], rel=1e-4)

    assert here("checkpoint", "export", "run", "--out", "exported") == 0
    names = ("start", "run/model", "exported")
    original, saved, exported = (load_file(f"{name}/model.safetensors") for name in names)
    assert set(saved) == set(original)
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)
