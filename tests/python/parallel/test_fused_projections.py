"""Weights that are fused from unequal parts, of which each rank has its share of every part."""

import copy

import pytest
import torch
import transformers

import shardwright as sw
from checks import assert_same, check_function, kinds, line, whole
from hybrid_models import build_hybrid
from models import build, make_batch
from ranks import on_ranks, ranks_in
from training import check_step

# 8 queries, 4 keys and 2 values.
PARTS = sw.Layout(None, sw.Factor(axes="tp", sizes=(4, 4, 2, 2, 1, 1)))


def _split(tensor):
    query, key, value = tensor.split([8, 4, 2], -1)
    return query.sin(), key * 2, value.exp()


def _sliced_and_joined(tensor):
    return torch.cat([tensor[:, 8:12].cos(), tensor[:, :8] * 3], -1)


def _across_parts(tensor):
    return tensor[:, 3:9], tensor.softmax(-1), tensor.view(3, 7, 2), tensor.cumsum(-1)


@pytest.mark.parametrize("function", [_split, _sliced_and_joined, _across_parts])
@on_ranks(2)
def test_operators_on_segments(function):
    check_function(function, [torch.randn(3, 14)], line(), [PARTS])


@on_ranks(2)
def test_cutting_at_the_parts_moves_nothing():
    tensor = sw.distribute_tensor(torch.randn(3, 14), line(), PARTS).requires_grad_()
    with sw.record_collectives() as records:
        pieces = [*_split(tensor), _sliced_and_joined(tensor)]
        torch.autograd.backward(pieces, [torch.ones_like(piece) for piece in pieces])
    assert not records
    assert [piece.to_local().shape[1] for piece in pieces] == [4, 2, 1, 6]


def _model(name):
    return build(name) if name == "phi3" else build_hybrid(name)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", ["phi3", "qwen3_5_text", "nemotron_h", "mamba2"])
@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("tp=3", {}),
        ("tp=4", {}),
        ("fsdp=2,tp=2", {"sequence_parallel": True}),
        ("pp=2,tp=2", {"recompute": "full"}),
    ],
    ids=str,
)
@on_ranks(ranks_in)
def test_beside_other_degrees(name, parallel, options):
    reference, batch = _model(name), make_batch(3, 11, style="padded") | {"use_cache": False}
    check_step(
        sw.parallelize(copy.deepcopy(reference), batch, parallel, **options), reference, batch
    )


@on_ranks(2)
def test_a_block_takes_only_its_four_sums():
    model, batch = sw.parallelize(build("phi3"), make_batch(), "tp=2"), make_batch()
    with sw.record_collectives() as records:
        model.model(batch["input_ids"]).last_hidden_state.sum().backward()
    assert set(kinds(records)) == {"all_reduce"}


@pytest.mark.parametrize("name", ["phi3", "mamba2"])
@on_ranks(2)
def test_stored_forms_and_generation(name, tmp_path):
    reference, batch = _model(name), make_batch()
    model = sw.parallelize(copy.deepcopy(reference), batch, "tp=2")
    sw.save({"model": model}, tmp_path / "checkpoint")
    sw.save_pretrained(model, tmp_path / "export")
    plan = sw.Plan.from_json(sw.plan_of(model).to_json())
    sharded = sw.parallelize(copy.deepcopy(reference), batch, "fsdp=2")
    with torch.no_grad():
        for parameter in sharded.parameters():
            parameter.zero_()
    sw.load({"model": sharded}, tmp_path / "checkpoint")
    loaded = sw.from_pretrained(tmp_path / "export", batch, plan)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    for other in (sharded, loaded, exported):
        for ours, theirs in zip(other.parameters(), reference.parameters(), strict=True):
            assert torch.equal(whole(ours), theirs)
    prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 3, "do_sample": False}
    ours, theirs = (
        own.eval().generate(**prompt, output_logits=True, return_dict_in_generate=True)
        for own in (loaded, reference)
    )
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits), rtol=1e-4, atol=1e-5)
