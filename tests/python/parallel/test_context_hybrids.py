"""Context parallel for scans, convolutions, sinks, soft caps and windows, against one process."""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds
from hybrid_models import FIELDS, build_hybrid, kernel_library, launches
from kernel_models import launches as attention_launches
from kernel_models import use_attention
from models import build, make_batch
from ranks import on_ranks
from training import check_step

NO_CACHE = {"use_cache": False}
MAIN = ["qwen3_5_text", "nemotron_h", "gpt_oss"]


def _parallelized(reference, parallel, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="cp gives this model")
        return sw.parallelize(
            copy.deepcopy(reference), make_batch() | NO_CACHE, parallel, **options
        )


def _padded_on_left(length):
    batch = make_batch(3, length)
    live = torch.arange(length) >= torch.tensor([[0], [2], [length // 2]])
    return batch | {"attention_mask": live.long()} | NO_CACHE


def _saved_bytes(model, batch):
    """What a forward pass keeps for the backward pass on this rank, apart from the weights."""
    kept = {}

    def memory_of(tensor):
        return (tensor.to_local() if isinstance(tensor, sw.DTensor) else tensor).untyped_storage()

    def keep(tensor):
        memory = memory_of(tensor.detach())
        kept[memory.data_ptr()] = memory

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        model(**batch)
    weights = {memory_of(weight.detach()).data_ptr() for weight in model.parameters()}
    return sum(memory.nbytes() for address, memory in kept.items() if address not in weights)


def _check_any_batch(name, **changes):
    reference = build_hybrid(name, **changes)
    model = _parallelized(reference, "cp=4")
    # Convolutions and windows reach over several ranks in the short rows.
    for style, length in (("plain", 70), ("padded", 13), ("packed", 6), ("plain", 3)):
        check_step(model, reference, make_batch(2, length, style=style) | NO_CACHE)
    check_step(model, reference, _padded_on_left(18))
    # This one fills a cache.
    check_step(model, reference, make_batch(2, 21))
    return model, reference


@pytest.mark.parametrize("name", MAIN)
@on_ranks(4)
def test_a_rank_saves_about_its_share(name):
    model, reference = _check_any_batch(name)
    for batch in (make_batch(1, 256), make_batch(1, 256) | NO_CACHE):
        assert 0 < _saved_bytes(model, batch) <= 0.35 * _saved_bytes(reference, batch)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", [name for name in FIELDS if name not in MAIN])
@on_ranks(4)
def test_other_layers(name):
    _check_any_batch(name)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("groups", "heads"), [(1, 2), (3, 3), (3, 6)])
@on_ranks(4)
def test_heads_that_do_not_divide(groups, heads):
    _check_any_batch("qwen3_5_text", linear_num_key_heads=groups, linear_num_value_heads=heads)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", [*MAIN, "jamba"])
@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("cp=2,tp=2", {}),
        ("cp=2,tp=2", {"cp_method": "ring", "sequence_parallel": True}),
        ("cp=2,fsdp=2", {"recompute": "selective"}),
        ("cp=4", {"cp_method": "hybrid", "recompute": "full"}),
        ("cp=2,dp=2", {"mixes_samples": True}),
        ("cp=2,pp=2", {}),
    ],
)
@on_ranks(4, checks=True)
def test_beside_other_degrees(name, parallel, options):
    reference = build_hybrid(name)
    model = _parallelized(reference, parallel, **options)
    for style in ("plain", "padded"):
        check_step(model, reference, make_batch(3, 11, style=style) | NO_CACHE)


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
@on_ranks(2)
def test_a_kernel_library_gets_own_tokens_or_own_heads(name):
    reference, batch = build_hybrid(name), make_batch(2, 20) | NO_CACHE
    reference(**batch).loss.backward()
    with kernel_library(reference):
        model = _parallelized(reference, "cp=2")
        launches.clear()
        sw.forward_backward(model, batch)
    assert_same_gradients(model, reference)
    (_, convolved, _), (_, scanned, _) = launches
    assert convolved[2] == 10 + 3 * dist.get_rank()
    assert scanned[1:3] == (20, 1 if name == "qwen3_5_text" else 4)


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
@on_ranks(2)
def test_under_tp_a_kernel_library_gets_half_of_the_heads(name):
    reference, batch = build_hybrid(name), make_batch(2, 20) | NO_CACHE
    with kernel_library(reference):
        reference(**batch).loss.backward()
        (_, all_channels, _), (_, all_heads, _) = launches
        model = _parallelized(reference, "tp=2")
        model.zero_grad()
        launches.clear()
        with sw.record_collectives() as records:
            sw.forward_backward(model, batch)
    assert_same_gradients(model, reference)
    (_, convolved, _), (_, scanned, _) = launches
    assert (2 * convolved[1], 2 * scanned[2]) == (all_channels[1], all_heads[2])
    assert len(records) <= 4 * len(reference.model.layers) + 4


@pytest.mark.parametrize("method", ["ring", "ulysses"])
@on_ranks(2)
def test_a_window_fetches_only_the_keys_that_it_shows(method):
    model = _parallelized(build("mistral"), "cp=2", cp_method=method)
    with sw.record_collectives() as records:
        sw.forward_backward(model, make_batch(1, 64) | NO_CACHE)
    assert "all_to_all" not in kinds(records)
    config = model.config
    edge = (config.sliding_window - 1) * config.num_key_value_heads * 2 * config.head_dim * 4
    assert [record.bytes for record in records if record.kind == "permute"] == [edge] * 4


@pytest.mark.parametrize("name", ["gpt_oss", "gemma2"])
@on_ranks(2)
def test_sinks_and_caps_need_no_whole_mask(name):
    length = 1024
    model, batch = build_hybrid(name), make_batch(1, length, style="packed")
    with torch.profiler.profile(profile_memory=True) as profile:
        sw.forward_backward(sw.parallelize(model, batch, "cp=2", cp_method="ring"), batch)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
    assert 0 < max(sizes) < length**2


@on_ranks(2)
def test_eager_attention_stays_where_tiles_would_differ():
    reference, batch = build_hybrid("gemma2"), make_batch(2, 12) | NO_CACHE
    model = _parallelized(reference, "cp=2")
    ours, theirs = (own(**batch, output_attentions=True) for own in (model, reference))
    for weights, expected in zip(ours.attentions, theirs.attentions, strict=True):
        assert_same(weights, expected)
    file = sys.modules[type(reference).__module__]
    usual = file.eager_attention_forward

    def with_another_cap(*arguments, softcap, **keywords):
        return usual(*arguments, softcap=softcap / 2, **keywords)

    with mock.patch.object(file, "eager_attention_forward", with_another_cap):
        check_step(sw.parallelize(build_hybrid("gemma2"), batch, "cp=2"), reference, batch)


@on_ranks(2)
def test_an_attention_kernel_gets_all_tokens_of_some_heads():
    reference = build_hybrid("gpt_oss")
    model = _parallelized(use_attention(copy.deepcopy(reference), "varlen"), "cp=2")
    attention_launches.clear()
    check_step(model, reference, make_batch(1, 11, style="packed"))
    assert set(attention_launches) == {("attention", (1, 2, 11, 8))}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", MAIN)
@on_ranks(2)
def test_generation_goes_on_from_a_split_prompt(name):
    reference = build_hybrid(name).eval()
    model = _parallelized(reference, "cp=2")
    prompt = {"input_ids": make_batch(2, 9)["input_ids"], "max_new_tokens": 3, "do_sample": False}
    ours, theirs = (
        own.generate(**prompt, output_logits=True, return_dict_in_generate=True)
        for own in (model, reference)
    )
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits), rtol=1e-4, atol=1e-5)
