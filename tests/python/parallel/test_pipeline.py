"""parallelize with a pp degree, on Hugging Face models."""

import contextlib
import copy
import json
import math
import pickle
import re
import xml.etree.ElementTree as ET

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, whole
from models import build, make_batch
from ranks import on_ranks
from training import settings, train_side_by_side

SCHEDULES = ["gpipe", "1f1b", "zb-h1", "interleaved", "interleaved-zb", "zb-v", "search"]
TRANSPORTS = ["plain", "batched", "edges"]


def ranks_for(parallel, **_):
    return math.prod(map(int, re.findall(r"\d+", parallel)))


def pair(name, parallel, layers=4, changes=None, **options):
    reference = build(name, num_hidden_layers=layers, **changes or {})
    return sw.parallelize(copy.deepcopy(reference), make_batch(), parallel, **options), reference


def compare_step(model, reference, batch, **options):
    loss = sw.forward_backward(model, batch, **options)
    expected = reference(**batch).loss
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)


@pytest.mark.sweep(5)
@pytest.mark.parametrize("parallel", ["pp=2", "pp=4"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("schedule", SCHEDULES)
@on_ranks(ranks_for)
def test_every_schedule_and_transport(parallel, name, schedule):
    for transport in TRANSPORTS:
        model, reference = pair(name, parallel, 7, schedule=schedule, transport=transport)
        # Without zero_grad, and with payloads that outgrow, and fall short of, the last step's.
        for rows, length in [(5, 6), (7, 9), (1, 4)]:
            compare_step(model, reference, make_batch(rows, length), micro_batch=2)


@pytest.mark.sweep(6)
@pytest.mark.parametrize(
    ("parallel", "name", "schedule"),
    [
        ("pp=2", "gpt2", "auto"),
        ("pp=2,tp=2", "gpt2", "zb-h1"),
        ("pp=2,tp=2", "llama", "interleaved"),
        ("pp=2,dp=2", "gpt2", "zb-v"),
        ("pp=2,dp=2", "llama", "1f1b"),
        ("pp=2,fsdp=2", "gpt2", "interleaved-zb"),
        ("pp=2,fsdp=2", "gpt2", "zb-v"),
        ("pp=2,fsdp=2", "gpt2", "looped-bfs"),
        ("pp=2,fsdp=2", "gpt2", "dualpipe-v"),
        ("pp=2,fsdp=2", "llama", "gpipe"),
        ("pp=2,tp=2,fsdp=2", "gpt2", "1f1b"),
        ("pp=2,tp=2,fsdp=2", "llama", "zb-h1"),
    ],
)
@on_ranks(ranks_for)
def test_training_with_clipping_matches_one_process(parallel, name, schedule):
    train_side_by_side(*pair(name, parallel, schedule=schedule), steps=3)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("parallel", ["pp=2,tp=2", "pp=2,dp=2", "pp=2,fsdp=2"])
@on_ranks(4)
def test_every_schedule_composes(parallel):
    for index, schedule in enumerate(SCHEDULES):
        for name in ("gpt2", "llama"):
            options = {"schedule": schedule, "transport": TRANSPORTS[index % 3]}
            if "fsdp" in parallel:
                options["zero_stage"] = 1 + index % 3
            model, reference = pair(name, parallel, 3, **options)
            compare_step(model, reference, make_batch(5), micro_batch=1)
            # The second replica has no row.
            compare_step(model, reference, make_batch(1, seed=1))


@pytest.mark.parametrize("parallel", ["pp=2,tp=2", "pp=2,fsdp=2"])
@on_ranks(4, checks=True)
def test_checking_finds_nothing(parallel):
    train_side_by_side(*pair("gpt2", parallel), steps=2)


@pytest.mark.parametrize("style", ["packed", "padded"])
@on_ranks(2)
def test_masks_need_not_be_in_the_example(style):
    for name in ("gpt2", "qwen3"):
        compare_step(*pair(name, "pp=2"), make_batch(style=style), micro_batch=3)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@on_ranks(2)
def test_stock_optimizers(options):
    model, reference = pair("llama", "pp=2")
    optimizers = [
        torch.optim.AdamW(network.parameters(), eps=1e-4, **options)
        for network in (model, reference)
    ]
    for _ in range(2):
        compare_step(model, reference, make_batch())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, value in model.state_dict().items():
        assert_same(value, reference.state_dict()[name])


@on_ranks(2)
def test_clipping_when_one_stage_is_frozen():
    for frozen in (slice(None, 20), slice(-20, None)):
        model, reference = pair("llama", "pp=2", cuts=["model.layers.2"])
        for network in (model, reference):
            for parameter in list(network.parameters())[frozen]:
                parameter.requires_grad_(False)
        compare_step(model, reference, make_batch(), micro_batch=1)
        ours, theirs = (
            nn.utils.clip_grad_norm_(network.parameters(), 0.1) for network in (model, reference)
        )
        assert float(ours) == pytest.approx(float(theirs), rel=1e-5)
        assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_rank_holds_its_own_stages_and_rank_zeros_values():
    reference = build("llama", num_hidden_layers=4)
    model = copy.deepcopy(reference)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(dist.get_rank())
    sw.parallelize(model, make_batch(), "pp=2", cuts=["model.layers.1"])
    for name, parameter in model.named_parameters():
        is_first = name.startswith(("model.embed", "model.layers.0"))
        assert (parameter.to_local().numel() > 0) == (is_first == (dist.get_rank() == 0)), name
        assert_same(parameter, reference.get_parameter(name))


@pytest.mark.parametrize("parallel", ["pp=2", "pp=2,fsdp=2"])
@on_ranks(ranks_for)
def test_loading_and_initialising_in_stages(parallel, tmp_path):
    reference = build("gpt2", num_hidden_layers=4)
    if dist.get_rank() == 0:
        reference.save_pretrained(tmp_path)
    dist.barrier()
    compare_step(sw.from_pretrained(tmp_path, parallel=parallel), reference, make_batch())

    models = []
    for degrees in (parallel, "auto"):
        with torch.device("meta"):
            model = type(reference)(reference.config)
        sw.manual_seed(3)
        models.append(sw.parallelize(model, make_batch(), degrees))
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(whole(ours), whole(theirs))


@pytest.mark.parametrize("parallel", ["pp=2", "pp=2,fsdp=2", "pp=2,tp=2"])
@on_ranks(ranks_for)
def test_evaluation(parallel):
    model, reference = pair("gpt2", parallel, schedule="zb-v")
    batch = make_batch(3)
    expected = reference(**batch)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(sw.forward_backward(model, batch, micro_batch=1), expected.loss.detach())
            assert_same(model(batch["input_ids"]).logits, expected.logits.detach())
    assert all(parameter.grad is None for parameter in model.parameters())
    output = model(**batch)
    assert output.loss.item() == pytest.approx(expected.loss.item())
    with pytest.raises(RuntimeError, match="forward_backward"):
        output.loss.backward()
    prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 3, "pad_token_id": 0}
    assert_same(model.generate(**prompt, use_cache=False), reference.generate(**prompt))
    with pytest.raises(ValueError, match="use_cache=False"):
        model.generate(**prompt, use_cache=True)
    compare_step(model, reference, batch)


@pytest.mark.parametrize("recompute", [None, "full"])
@on_ranks(2)
def test_dropout_is_that_of_any_other_layout(recompute):
    rates = {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2}
    models = [
        pair("gpt2", "dp=2", 3, rates)[0],
        pair("gpt2", "pp=2", 3, rates, schedule="zb-v", recompute=recompute)[0],
    ]
    losses = []
    for model in models:
        sw.manual_seed(5)
        losses.append(sw.forward_backward(model.train(), make_batch(), micro_batch=1))
    assert_same(*losses)
    for first, second in zip(*(model.parameters() for model in models), strict=True):
        assert_same(first.grad, whole(second.grad))


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": "selective"},
        {"offload_activations": True},
        {"loss_chunk": 7},
        {"recompute": "full", "cuts": ["model.layers.1.mlp"]},
    ],
)
@on_ranks(2)
def test_saving_memory(options):
    model, reference = pair("llama", "pp=2", schedule="zb-h1", **options)
    compare_step(model, reference, make_batch(), micro_batch=1)


@on_ranks(2)
def test_the_models_own_checkpointing():
    model, reference = build("llama", num_hidden_layers=3), build("llama", num_hidden_layers=3)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    sw.parallelize(model, make_batch(), "pp=2", schedule="zb-h1")
    compare_step(model, reference, make_batch(), micro_batch=1)
    model, _ = pair("llama", "pp=2", cuts=["model.layers.1.mlp"])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with pytest.raises(RuntimeError, match="checkpointed together"):
        sw.forward_backward(model, make_batch())


@on_ranks(2)
def test_autocast_and_mixed_precision():
    policy = {"mp_policy": sw.MixedPrecisionPolicy(torch.bfloat16)}
    for options, context in [({}, torch.autocast("cpu")), (policy, contextlib.nullcontext())]:
        model, reference = pair("gpt2", "pp=2", schedule="zb-h1", **options)
        with context:
            sw.forward_backward(model, make_batch(), micro_batch=1)
        reference(**make_batch()).loss.backward()
        assert_same_gradients(model, reference, 0.1)


@on_ranks(2)
def test_cuts_count_the_head_and_memory_decides_recomputation():
    def plan_for(vocabulary, **options):
        with torch.device("meta"):
            sizes = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": vocabulary}
            model = build("llama", num_hidden_layers=8, **sizes)
        batch = make_batch(16, 256)
        return sw.plan_of(sw.parallelize(model, batch, "pp=2", schedule="1f1b", **options))

    assert plan_for(101).stages.modules[1][0] == "model.layers.4"
    assert plan_for(2500).stages.modules[1][0].startswith("model.layers.4.")
    assert plan_for(2500, recompute="full").stages.modules[1][0] in (
        "model.layers.4",
        "model.layers.5",
    )
    assert plan_for(20000).stages.modules[1][0].startswith(("model.layers.6", "model.layers.7"))
    with pytest.raises(ValueError, match="a rank needs about") as refusal:
        plan_for(101, memory_limit=1e6)
    least = int(re.findall(r"about (\d+)", str(refusal.value))[0])
    counts = [len(plan_for(101, memory_limit=least * factor).recomputed) for factor in (1, 1.5, 10)]
    assert counts[0] > counts[1] > counts[2] == 0


@on_ranks(2)
def test_recomputation_for_memory_keeps_the_gradients():
    with pytest.raises(ValueError, match="a rank needs about") as refusal:
        pair("llama", "pp=2", memory_limit=1)
    least = int(re.findall(r"about (\d+)", str(refusal.value))[0])
    model, reference = pair("llama", "pp=2", memory_limit=least)
    assert sw.plan_of(model).recomputed
    compare_step(model, reference, make_batch())


@on_ranks(2)
def test_own_schedule_cuts_and_plan():
    rows = ["0F0 0F1 0F2 0I2 0B0 0B1 0W2", "1F0 1F1 1F2 1B2 1I1 1B0 1W1"]
    cuts = ["transformer.h.1.mlp"]
    model, reference = pair("gpt2", "pp=2", schedule=sw.PipelineSchedule(rows), cuts=cuts)
    plan = sw.plan_of(model)
    assert plan.stages.modules[1][0] == cuts[0]
    assert sw.Plan.from_json(plan.to_json()) == plan
    compare_step(model, reference, make_batch(5))
    with pytest.raises(ValueError, match="the schedule has 3"):
        sw.forward_backward(model, make_batch(5), micro_batch=1)
    model, reference = pair("gpt2", plan)
    assert sw.plan_of(model) == plan
    compare_step(model, reference, make_batch(2))


@on_ranks(2)
def test_the_setting():
    with settings(pipeline_stages=2):
        assert sw.plan_of(pair("llama", "auto")[0]).parallel == "pp=2"
        with pytest.raises(ValueError, match="conflicts with pipeline_stages"):
            pair("llama", "pp=1,dp=2")
    with settings(parallel_mode="data_parallel"), pytest.raises(ValueError, match="conflicts"):
        pair("llama", "pp=2")


@on_ranks(2)
def test_refusals_leave_the_model_as_it_was():
    model = build("llama")
    for options, message in [
        ({"schedule": "2f2b"}, "schedule is one of"),
        ({"transport": "post"}, "transport is one of"),
        ({"cuts": ["model.layers.9"]}, "no module of that name"),
        ({"cuts": ["model.embed_tokens"]}, "leaves a stage without"),
        ({"cuts": ["model.layers.1", "lm_head"]}, "takes 2 stages, not 3"),
        ({"schedule": sw.PipelineSchedule.named("1f1b", 3, 4)}, "pp is 2"),
        ({"memory_limit": -1}, "positive number of bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.parallelize(model, make_batch(), "pp=2", **options)
    with pytest.raises(ValueError, match="without a pp degree"):
        sw.parallelize(model, make_batch(), "dp=2", schedule="1f1b")
    sw.parallelize(model, make_batch(), "pp=2")
    with pytest.raises(RuntimeError, match="only in a call of the whole model"):
        model.model(make_batch()["input_ids"])
    assert len(model(**make_batch(), output_hidden_states=True).hidden_states) == 3
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)


@on_ranks(2)
def test_timelines(tmp_path):
    model, _ = pair("llama", "pp=2", schedule="zb-h1")
    sw.forward_backward(model, make_batch(), micro_batch=1)
    rows = sw.PipelineSchedule.named("zb-h1", 2, 4).rows
    for timeline in sw.timelines_of(model):
        assert [" ".join(action for action, _, _ in own) for own in timeline.actions] == rows
        assert 0 < timeline.bubble_rate < 1
        path = tmp_path / str(dist.get_rank())
        timeline.save(path.with_suffix(".json"))
        events = json.loads(path.with_suffix(".json").read_text())["traceEvents"]
        assert sum(event["ph"] == "X" for event in events) == 24
        timeline.save(path.with_suffix(".svg"))
        assert len(ET.parse(path.with_suffix(".svg")).findall(".//{*}title")) == 24
