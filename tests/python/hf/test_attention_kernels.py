"""Attention implementations other than sdpa and eager, against eager attention in one process."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

import shardwright as sw
from checks import assert_same, assert_same_gradients
from kernel_models import launches, use_attention, with_eager_attention
from models import make_batch
from ranks import on_ranks
from shardwright._hf.attention_choice import choose_attention
from shardwright._model.initialize import parameters_on_meta
from training import check_step


def parallel_pair(name, attention, batch, parallel, changes=None, **options):
    reference = with_eager_attention(name, **changes or {})
    model = use_attention(copy.deepcopy(reference), attention)
    sw.parallelize(model, batch, parallel, **options)
    launches.clear()
    return model, reference


def rows_and_heads():
    return {shape[:2] for name, shape in launches if name == "attention"}


# Block masks would otherwise be made by a compiled function, which takes a minute on a CPU.
def without_compiler():
    return torch.compiler.set_stance("force_eager")


@pytest.mark.parametrize(
    ("name", "parallel", "share"),
    [
        ("gpt-oss", "tp=2", (4, 2)),
        ("gemma2", "tp=2", (4, 2)),
        ("gpt-oss", "fsdp=2", (2, 4)),
        ("gemma2", "dp=2", (2, 4)),
        ("gpt-oss", "pp=2", (4, 4)),
    ],
)
@on_ranks(2)
def test_each_rank_attends_with_its_own_rows_and_heads(name, parallel, share):
    batch = make_batch(style="packed")
    with without_compiler():
        model, reference = parallel_pair(name, "blocks", batch, parallel)
        check_step(model, reference, batch, micro_batch=4)
        assert rows_and_heads() == {share}
        check_step(model, reference, make_batch(style="padded") | {"use_cache": False})


@pytest.mark.parametrize("parallel", ["tp=2", "dp=2"])
@on_ranks(2)
def test_flash_attention_keeps_documents_apart_in_any_number_of_rows(parallel):
    batch = make_batch(style="packed")
    model, reference = parallel_pair("gpt-oss", "varlen", batch, parallel)
    check_step(model, reference, batch)
    check_step(model, reference, make_batch(style="padded"))


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 1), (3, 3), (1, 1)])
@on_ranks(2)
def test_heads_need_not_divide(heads, key_heads):
    batch = make_batch(style="packed")
    changes = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    check_step(*parallel_pair("gpt-oss", "varlen", batch, "tp=2", changes), batch)


@pytest.mark.parametrize("attention", ["blocks", "varlen"])
@on_ranks(4)
def test_rows_that_are_split_in_one_program(attention):
    batch = make_batch(5, style="packed")
    with without_compiler():
        model, reference = parallel_pair("gemma2", attention, batch, "dp=2,tp=2")
        mesh = model.lm_head.weight.device_mesh
        positions = sw.distribute_tensor(batch["position_ids"], mesh, [sw.Shard(0), sw.Replicate()])
        for given in (batch, batch | {"position_ids": positions}):
            losses = model(**given).loss, reference(**batch).loss
            for loss in losses:
                loss.backward()
            assert_same(*losses)
            assert_same_gradients(model, reference)
    own_rows = 1 if attention == "varlen" else 3 - dist.get_rank() // 2
    assert rows_and_heads() == {(own_rows, 2)}


@on_ranks(2)
def test_context_parallel_deals_out_the_heads():
    batch = make_batch(style="packed")
    with without_compiler(), warnings.catch_warnings():
        warnings.filterwarnings("error", message="cp gives this model")
        check_step(*parallel_pair("gpt-oss", "blocks", batch, "cp=2"), batch)
    assert rows_and_heads() == {(4, 2)}


@on_ranks(2)
def test_the_real_flex_attention_is_planned_on_meta_and_runs_forward():
    batch = make_batch(style="packed")
    with parameters_on_meta():
        model = with_eager_attention("gpt-oss")
    model.set_attn_implementation("flex_attention")
    plan = sw.plan_of(sw.parallelize(model, batch, "tp=2"))
    assert plan.mixes_samples is None
    assert model.model.layers[0].self_attn.sinks.to_local().shape == (2,)

    reference = with_eager_attention("gemma2")
    model = copy.deepcopy(reference)
    model.set_attn_implementation("flex_attention")
    sw.parallelize(model, batch, "tp=2")
    with without_compiler(), torch.no_grad():
        assert_same(model(**batch).logits, reference(**batch).logits)


def tiny(kind, **changes):
    return AutoConfig.for_model(kind, num_hidden_layers=2, **changes)


@pytest.mark.parametrize(
    ("kind", "changes", "on_cuda", "on_cpu"),
    [
        ("llama", {}, None, None),
        ("gpt_oss", {}, "flex_attention", "eager"),
        ("gemma2", {}, "flex_attention", "eager"),
        ("gemma2", {"attention_dropout": 0.1}, "eager", "eager"),
        ("gpt_oss", {"head_dim": 8}, "eager", "eager"),
        ("bloom", {}, "eager", "eager"),
    ],
)
def test_the_default_attention(kind, changes, on_cuda, on_cpu):
    for device_type, expected in (("cuda", on_cuda), ("cpu", on_cpu)):
        choose_attention(config := tiny(kind, **changes), None, device_type)
        assert config._attn_implementation == expected


@pytest.mark.parametrize(
    ("kind", "name", "device_type", "reason"),
    [
        ("llama", "fast", "cpu", "only possible arguments"),
        ("llama", "flex_attention", "cpu", "no backward pass"),
        ("gemma2", "sdpa", "cuda", "soft cap"),
        ("gpt_oss", "sdpa", "cuda", "does not support"),
        ("bloom", "flex_attention", "cuda", "does not support"),
    ],
)
def test_an_unusable_attention_is_refused(kind, name, device_type, reason):
    config = tiny(kind, hidden_size=256)
    with pytest.raises(ValueError, match=f"(?s)implementation '{name}': .*{reason}"):
        choose_attention(config, name, device_type)
    choose_attention(config, "eager", device_type)
    assert config._attn_implementation == "eager"
