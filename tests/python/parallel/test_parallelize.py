import copy
import math

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import shardwright as sw
from checks import (
    S0,
    R,
    assert_as_exact_as_plain,
    assert_same,
    assert_same_gradients,
    kinds,
    line,
    may_gather,
    whole,
)
from models import build, make_batch
from ranks import on_ranks

LAYOUTS = ["dp=2", "tp=2", "tp=4", "dp=2,tp=2"]


def rank_count(parallel, **_):
    return math.prod(int(item.split("=")[1]) for item in parallel.split(","))


def prepare(name, parallel, **changes):
    reference = build(name, **changes)
    return sw.parallelize(copy.deepcopy(reference), make_batch(), parallel), reference


def check_step(model, reference, batch, **options):
    expected = reference(**batch).loss
    expected.backward()
    assert_same(sw.forward_backward(model, batch, **options), expected.detach())
    assert_same_gradients(model, reference)


@pytest.mark.sweep(6)
@pytest.mark.parametrize("parallel", LAYOUTS)
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
@on_ranks(rank_count)
def test_matches_one_process_with_accumulation(name, parallel):
    model, reference = prepare(name, parallel)
    assert sw.plan_of(model).mixes_samples is None
    check_step(model, reference, make_batch(), micro_batch=1)
    check_step(model, reference, make_batch(5, 7, seed=1, style="packed"), micro_batch=2)
    check_step(model, reference, make_batch(3, 12, seed=2, style="padded"))


@pytest.mark.sweep(8)
@pytest.mark.parametrize("parallel", ["tp=2", "tp=4"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["gpt2-3-heads", "llama-9-heads", "llama-1-kv-head", "phi3"])
@on_ranks(rank_count)
def test_head_counts_that_do_not_divide(name, attention, parallel):
    model, reference = prepare(name, parallel, attention=attention)
    check_step(model, reference, make_batch())
    check_step(model, reference, make_batch(style="packed"), micro_batch=3)


@pytest.mark.parametrize("parallel", LAYOUTS)
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
@on_ranks(rank_count)
def test_plain_backward_works_too(name, parallel):
    model, reference = prepare(name, parallel)
    for batch in (make_batch(), make_batch(3, style="packed"), make_batch(style="padded")):
        expected, actual = reference(**batch), model(**batch)
        assert_same(actual.logits, expected.logits)
        expected.loss.backward()
        actual.loss.backward()
        assert_same_gradients(model, reference)
    check_step(model, reference, make_batch(seed=3))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
@on_ranks(2)
def test_real_models(name):
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    batch = make_batch(2, 12, style="packed")
    model = sw.parallelize(copy.deepcopy(reference), batch, "tp=2")
    loss = sw.forward_backward(model, batch, micro_batch=1)
    assert_same(loss, reference(**batch).loss.detach())
    assert_as_exact_as_plain(model, reference, batch)
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert held < 0.54 * reference.num_parameters()


@pytest.mark.sweep(8)
@pytest.mark.parametrize("style", ["plain", "packed"])
@pytest.mark.parametrize("parallel", ["tp=2", "tp=4"])
@pytest.mark.parametrize("name", ["llama", "llama-9-heads", "gpt2", "qwen3"])
@on_ranks(rank_count)
def test_a_block_takes_two_reductions_each_way(name, parallel, style):
    batch = make_batch(style=style)
    for blocks in (1, 3):
        depth = "n_layer" if name == "gpt2" else "num_hidden_layers"
        model, _ = prepare(name, parallel, **{depth: blocks})
        with sw.record_collectives() as forward:
            loss = model(**batch).loss
        with sw.record_collectives() as backward:
            loss.backward()
        # Besides the blocks: the embedding and the loss forward, and the head backward.
        assert kinds(forward) == ["all_reduce"] * (2 * blocks + 1) + ["all_gather"]
        activation = batch["input_ids"].numel() * model.config.hidden_size * 4
        assert [record.bytes for record in forward[:-1]] == [activation] * (2 * blocks + 1)
        assert sum(record.bytes == activation for record in backward) == 2 * blocks + 1
        # The rest is buckets of parameter gradients, and does not grow with the depth.
        assert len(backward) <= 2 * blocks + 3


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3"])
@on_ranks(2)
def test_each_rank_holds_only_its_share(name):
    model, _ = prepare(name, "tp=2")
    for key, parameter in model.named_parameters():
        if parameter.dim() == 2:
            stored = parameter.to_local().untyped_storage().nbytes() / 4
            assert stored == pytest.approx(parameter.numel() / 2, rel=0.011), key


@on_ranks(4)
def test_layouts_follow_the_heads():
    def layout(model, path):
        return sw.layout_of(model.get_parameter(path))

    gpt2, _ = prepare("gpt2", "tp=4")
    fused = (sw.Factor(3), sw.Factor(32, "tp"))
    assert layout(gpt2, "transformer.h.0.attn.c_attn.weight") == sw.Layout(None, fused)
    assert gpt2.lm_head.weight is gpt2.transformer.wte.weight

    llama, _ = prepare("llama", "tp=4")
    shared_head = sw.Layout(sw.AxisPart("tp", size=2, stride=2), None)
    assert layout(llama, "model.layers.1.self_attn.k_proj.weight") == shared_head
    assert layout(llama, "model.layers.1.self_attn.q_proj.weight") == sw.Layout("tp", None)

    odd, _ = prepare("llama-9-heads", "dp=2,tp=2")
    groups = sw.Layout(sw.Factor(axes="tp", sizes=(24, 12)), None)
    assert layout(odd, "model.layers.0.self_attn.q_proj.weight") == groups


@on_ranks(2)
def test_planning_needs_no_weights():
    real, _ = prepare("llama", "tp=2")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(real.config)
    sw.parallelize(model, make_batch(style="padded"), "tp=2")
    assert sw.plan_of(model) == sw.plan_of(real)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(4)
def test_gradient_checkpointing(reentrant):
    model, reference = prepare("qwen3", "dp=2,tp=2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = make_batch(style="packed")
    check_step(model, reference, batch, micro_batch=1)
    reference(**batch).loss.backward()
    model(**batch).loss.backward()
    assert_same_gradients(model, reference)


@on_ranks(4)
def test_autocast():
    model, reference = prepare("llama", "dp=2,tp=2")
    batch = make_batch()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(**batch).logits.dtype == torch.bfloat16
        loss = sw.forward_backward(model, batch)
        expected = reference(**batch).loss
    expected.backward()
    # bfloat16 has 8 bits, and the two sum in different orders.
    assert_same(loss, expected.detach(), rtol=2**-8, atol=0)
    assert_same_gradients(model, reference, tolerance=2**-4)


@on_ranks(4)
def test_dropout_does_not_depend_on_the_layout():
    results = []
    for parallel, micro_batch, recompute in [
        ("tp=4", None, False),
        ("dp=2,tp=2", 1, True),
        ("dp=4", None, False),
    ]:
        model, reference = prepare(
            "gpt2", parallel, resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2
        )
        if recompute:
            model.gradient_checkpointing_enable()
        torch.manual_seed(dist.get_rank())
        loss = sw.forward_backward(model, make_batch(), micro_batch=micro_batch)
        results.append([loss, *(whole(parameter.grad) for parameter in model.parameters())])
    torch.testing.assert_close(results[1], results[0])
    torch.testing.assert_close(results[2], results[0])
    assert abs(loss - reference.eval()(**make_batch()).loss) > 1e-4
    assert sw.forward_backward(model, make_batch()) != loss


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks(4)
def test_evaluation_and_generation(mode):
    model, reference = prepare("llama", "dp=2,tp=2")
    batch = make_batch(style="padded")
    with mode():
        assert_same(model(**batch).loss, reference(**batch).loss)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    with mode(), may_gather():
        expected = reference.generate(batch["input_ids"], **options)
        assert_same(model.generate(batch["input_ids"], **options), expected)
    check_step(model, reference, batch)


@on_ranks(4)
def test_a_batch_of_distributed_tensors():
    model, reference = prepare("llama", "dp=2,tp=2")
    batch = make_batch(5)
    mesh = model.lm_head.weight.device_mesh
    split = {key: sw.distribute_tensor(value, mesh, [S0, R]) for key, value in batch.items()}
    expected = reference(**batch).loss
    expected.backward()
    assert_same(sw.forward_backward(model, split, micro_batch=2), expected.detach())
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_replicas_or_micro_batches_with_nothing_to_do():
    model, reference = prepare("llama", "dp=2")
    check_step(model, reference, make_batch(1))
    for dead_rows in ([0], [1], [2, 3]):
        batch = make_batch()
        batch["labels"][dead_rows] = -100
        check_step(model, reference, batch, micro_batch=1)
    check_step(model, reference, {**make_batch(), "num_items_in_batch": 50}, micro_batch=1)


@on_ranks(2)
def test_a_failure_on_one_replica_stops_all_and_changes_nothing():
    model, reference = prepare("llama", "dp=2")
    check_step(model, reference, make_batch())
    batch = make_batch()
    batch["labels"][3, -1] = 1000
    with pytest.raises((IndexError, RuntimeError), match=r"1000|replicas \[1\]"):
        sw.forward_backward(model, batch, micro_batch=1)
    assert_same_gradients(model, reference)
    check_step(model, reference, make_batch())


@on_ranks(2)
def test_a_stored_plan_can_be_used_again():
    plan = sw.plan_of(prepare("llama-9-heads", "tp=2")[0])
    stored = sw.Plan.from_json(plan.to_json())
    assert stored == plan
    model, reference = prepare("llama-9-heads", stored)
    check_step(model, reference, make_batch())
    with pytest.raises(ValueError, match=r"another model: model\.embed_tokens\.weight"):
        prepare("llama", stored)


@on_ranks(2)
def test_wrong_arguments():
    model = build("llama")
    with pytest.raises(ValueError, match="on 2 ranks: the product of the degrees is 6"):
        sw.parallelize(model, make_batch(), "dp=2,tp=3")
    with pytest.raises(TypeError, match="a batch is a dict"):
        sw.parallelize(model, make_batch()["input_ids"], "tp=2")
    with pytest.raises(ValueError, match=r"ranks \[1\] arrived at another plan"):
        sw.parallelize(build("llama", num_hidden_layers=1 + dist.get_rank()), make_batch(), "tp=2")
    with pytest.raises(ValueError, match="has not been through"):
        sw.forward_backward(model, make_batch())
    assert sw.plan_of(sw.parallelize(model, make_batch())).parallel == "dp=2"
    with pytest.raises(ValueError, match="already distributed"):
        sw.parallelize(model, make_batch(), "tp=2")
    with pytest.raises(ValueError, match="has no loss"):
        sw.forward_backward(model, {"input_ids": make_batch()["input_ids"]})
    with pytest.raises(ValueError, match="micro_batch is a positive"):
        sw.forward_backward(model, make_batch(), micro_batch=0)


@pytest.mark.parametrize("name", ["llama-9-heads", "gpt2"])
@on_ranks(2)
def test_every_way_of_generating_under_tp(name):
    model, reference = (network.eval() for network in prepare(name, "tp=2"))
    batch = make_batch(2, 6, style="padded")
    prompt = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    prompt |= {"max_new_tokens": 4, "pad_token_id": 0}
    ways = [{"num_beams": 2}, {"cache_implementation": "static"}, {"repetition_penalty": 1.5}]
    with may_gather():
        for way in [*ways, {"do_sample": True, "top_k": 1}]:
            assert (
                model.generate(**prompt, **way).tolist()
                == reference.generate(**prompt, **way).tolist()
            )
        # Ranks that are seeded apart must still draw the same tokens.
        torch.manual_seed(torch.distributed.get_rank())
        drawn = model.generate(**prompt, do_sample=True, top_p=0.9)
    first, second = line()._handle.all_gather(torch.tensor(drawn.tolist()))
    assert first.equal(second)
