"""What a step leaves out or starts early gives the gradients of one process."""

import copy

import pytest
import torch
from torch import nn

import shardwright as sw
from checks import assert_as_exact_as_plain, assert_same, assert_same_gradients
from models import build, make_batch
from ranks import on_ranks
from shardwright import _C
from shardwright._compat.processor import types_without_fast_products
from training import check_step


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2"])
@on_ranks(2)
def test_a_large_embeddings_gradient_is_kept_as_rows(parallel, is_tied):
    reference = build("llama", vocab_size=8200, tie_word_embeddings=is_tied, pad_token_id=7)
    batch = make_batch(4, 80)
    batch["input_ids"] = batch["input_ids"] * (batch["input_ids"] % 2 * 80 + 1)
    batch["input_ids"][:, 3] = 7
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
    with torch.profiler.profile() as profile:
        check_step(model, reference, batch, micro_batch=1)
    names = [event.name for event in profile.events()]
    assert any("RowLookup" in name for name in names)
    for network in (model, reference):
        network(**batch).loss.backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_hook_keeps_the_heads_gradient_that_it_has_seen():
    reference = build("llama", vocab_size=4100, tie_word_embeddings=True)
    model, seen = sw.parallelize(copy.deepcopy(reference), make_batch(), "dp=2"), []
    for network in (model, reference):
        weight = network.lm_head.weight
        (used := weight + 0).register_hook(seen.append)
        hidden = network.model(make_batch()["input_ids"]).last_hidden_state
        nn.functional.linear(hidden, used).square().mean().backward()
    assert_same(*seen)
    assert_same_gradients(model, reference)


def early_sums(model, batch):
    sw.forward_backward(model, batch)
    with torch.profiler.profile() as profile:
        sw.forward_backward(model, batch)
    events = [event for event in profile.events() if event.name.startswith("shardwright::")]
    last_pass = max(
        (event for event in events if event.name.split()[0].endswith(("::pipeline", "::step"))),
        key=lambda event: event.time_range.start,
    ).time_range
    sums = [event for event in events if event.name == "shardwright::all_reduce (start)"]
    return [event for event in sums if event.time_range.start < last_pass.end]


@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("dp=2,fsdp=2", {}),
        ("dp=2,pp=2", {"schedule": "1f1b"}),
        ("dp=2,pp=2", {"schedule": "zb-v"}),
    ],
)
@on_ranks(4)
def test_the_replicas_sums_start_before_the_last_pass_ends(parallel, options):
    reference = build("llama", num_hidden_layers=4, hidden_size=256, intermediate_size=512)
    batch = make_batch(8)
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel, micro_batch=1, **options)
    assert early_sums(model, batch)
    check_step(model, reference, batch)
    # Labels that are shifted already spoil the estimate that the early passes divide by.
    batch["shift_labels"] = batch["input_ids"].masked_fill(batch["input_ids"] % 3 > 0, -100)
    for network in (model, reference):
        network.zero_grad()
    sw.forward_backward(model, batch)
    reference(**batch).loss.backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_widened_products_round_once():
    _C.widen_products_of([torch.bfloat16])
    try:
        left, right = torch.randn(2, 32, 64).bfloat16(), torch.randn(2, 64, 48).bfloat16()
        exact = left.float() @ right.float()
        with _C.WideProductsEverywhere():
            results = [left @ right, torch.bmm(left, right, out=left.new_empty(0))]
            added = left.new_ones(32, 48).addmm_(left[0], right[0])
        assert all(result.equal(exact.bfloat16()) for result in results)
        assert_same(added, (exact[0] + 1).bfloat16())
        reference, batch = build("llama", hidden_size=64), make_batch(4, 32)
        model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2")
        with torch.autocast("cpu", torch.bfloat16):
            sw.forward_backward(model, batch)
        assert_as_exact_as_plain(model, reference, batch, "cpu")
    finally:
        _C.widen_products_of(types_without_fast_products())
