"""Packed documents in models with scans and convolutions, against each document alone."""

import contextlib
import copy

import pytest
import torch

import shardwright as sw
from checks import assert_same, assert_same_gradients
from hybrid_models import build_hybrid, kernel_library, launches
from models import VOCABULARY, make_batch
from ranks import on_ranks

LENGTHS = [9, 2, 5, 11, 1, 3, 7, 4]


def _samples():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in LENGTHS]


def _loss_of_each_alone(reference):
    rows = [ids[None] for ids in _samples() if len(ids) > 1]
    total = sum(
        reference(ids, labels=ids, use_cache=False).loss * (ids.numel() - 1) for ids in rows
    )
    loss = total / (sum(LENGTHS) - len(LENGTHS))
    loss.backward()
    return loss.detach()


def _check_loader(name, parallel, with_library=False):
    """Returns the batch."""
    reference = build_hybrid(name)
    model, expected = copy.deepcopy(reference), _loss_of_each_alone(reference)
    with kernel_library(model) if with_library else contextlib.nullcontext():
        sw.parallelize(model, make_batch() | {"use_cache": False}, parallel)
        (batch,) = sw.BalancedLoader(_samples(), model, batch_size=len(LENGTHS), max_tokens=16)
        # The first step with such a batch also captures the model.
        sw.forward_backward(model, batch)
        model.zero_grad()
        launches.clear()
        assert_same(sw.forward_backward(model, batch), expected)
    assert_same_gradients(model, reference)
    return batch


@pytest.mark.sweep(3)
@pytest.mark.parametrize("parallel", ["dp=2", "cp=2", "tp=2", "pp=2"])
@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "lfm2", "mamba2"])
@on_ranks(2)
def test_documents_share_rows_and_stay_apart(name, parallel):
    assert len(_check_loader(name, parallel)["seq_idx"]) <= 4


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
@on_ranks(2)
def test_a_kernel_library_is_told_of_the_documents(name):
    _check_loader(name, "cp=2", with_library=True)
    assert launches
    assert all(has_documents for _, _, has_documents in launches)


@on_ranks(2)
def test_a_scan_that_cannot_restart_gets_a_row_for_each():
    batch = _check_loader("jamba", "dp=2")
    assert "seq_idx" not in batch
    assert len(batch["input_ids"]) == len(LENGTHS)


@on_ranks(2)
def test_a_loader_that_does_not_know_the_model_is_refused():
    model = sw.parallelize(build_hybrid("qwen3_5_text"), make_batch(), "dp=2")
    (batch,) = sw.BalancedLoader(_samples(), batch_size=len(LENGTHS), max_tokens=16)
    with pytest.raises(ValueError, match="Give the loader the model"):
        sw.forward_backward(model, batch)
