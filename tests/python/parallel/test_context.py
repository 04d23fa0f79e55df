"""Context parallel against one process."""

import copy
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds, whole
from models import VOCABULARY, build, make_batch
from ranks import on_ranks
from training import check_step, mean_square, train_side_by_side

METHODS = ["ulysses", "ring", "hybrid"]
STYLES = ["plain", "packed", "padded"]


def _pair(name, batch, parallel, changes=None, **options):
    reference = build(name, **(changes or {}))
    return sw.parallelize(copy.deepcopy(reference), batch, parallel, **options), reference


@pytest.mark.sweep(6)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral", "llama-9-heads", "deepseek"])
@on_ranks(4)
def test_every_method_on_any_mask_and_length(name, method):
    model, reference = _pair(name, make_batch(), "cp=4", cp_method=method)
    for style, length in zip(STYLES * 2, (16, 21, 13, 5, 3, 40), strict=True):
        check_step(model, reference, make_batch(2, length, style=style))


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("cp=2,tp=2", {"cp_method": "ulysses"}),
        ("cp=2,tp=2", {"cp_method": "ring", "sequence_parallel": True}),
        ("cp=2,fsdp=2", {"cp_method": "ring", "recompute": "selective"}),
        ("cp=2,fsdp=2", {"cp_method": "ulysses", "zero_stage": 1, "loss_chunk": 3}),
        ("cp=2,dp=2", {"recompute": "full", "offload_activations": True}),
        ("cp=2,dp=2", {"mixes_samples": True, "loss_chunk": 4}),
        ("cp=2,pp=2", {"schedule": "zb-h1"}),
    ],
)
@on_ranks(4, checks=True)
def test_with_other_degrees(parallel, options):
    model, reference = _pair("qwen3", make_batch(), parallel, **options)
    for style in STYLES:
        check_step(model, reference, make_batch(3, 11, style=style), micro_batch=1)
    for network in (model, reference):
        network.zero_grad()
    train_side_by_side(model, reference, steps=2)


@pytest.mark.parametrize("method", METHODS)
@on_ranks(4)
def test_many_heads_go_in_rounds(method):
    heads = {"hidden_size": 48, "num_attention_heads": 24, "num_key_value_heads": 12}
    model, reference = _pair("llama", make_batch(), "cp=4", heads, cp_method=method)
    check_step(model, reference, make_batch(2, 19, style="packed"))


@on_ranks(2)
def test_rows_that_begin_with_padding():
    batch = make_batch(3, 24, style="padded")
    batch["attention_mask"] = (torch.arange(24) >= torch.tensor([[0], [7], [15]])).long()
    check_step(*_pair("llama", batch, "cp=2", cp_method="ring"), batch)


@pytest.mark.parametrize("method", ["ring", "ulysses"])
@on_ranks(2)
def test_the_kernel_for_other_devices(method):
    model, reference = _pair("deepseek", make_batch(), "cp=2", cp_method=method)
    grouped = _pair("mistral", make_batch(), "cp=2", {"sliding_window": None}, cp_method=method)
    padded = make_batch(2, 24)
    padded["attention_mask"] = (torch.arange(24) >= torch.tensor([[0], [9]])).long()
    with sdpa_kernel(SDPBackend.MATH):
        check_step(model, reference, make_batch(2, 9, style="packed"))
        check_step(*grouped, padded)
        # Long enough for a tile to be taken in pieces.
        check_step(*grouped, make_batch(1, 2200 if method == "ulysses" else 10))


@pytest.mark.parametrize("method", METHODS)
@on_ranks(4)
def test_full_attention(method):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=24,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=40,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    reference = transformers.BertForMaskedLM(config)
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), "cp=4", cp_method=method)
    for style in ("plain", "padded"):
        batch = make_batch(3, 14, style=style)
        expected = reference(**batch).loss
        expected.backward()
        assert_same(sw.forward_backward(model, batch), expected.detach())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad, rtol=1e-3, atol=1e-6)


class _Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.remember = nn.Linear(8, 24), nn.Linear(8, 16)

    def forward(self, x, memory):
        def heads(tensor):
            return tensor.unflatten(2, (-1, 4)).transpose(1, 2)

        own = F.scaled_dot_product_attention(*map(heads, self.mix(x).chunk(3, 2)), is_causal=True)
        keys, values = map(heads, self.remember(memory).chunk(2, 2))
        return F.scaled_dot_product_attention(own, keys, values, scale=0.3)


@pytest.mark.parametrize("method", METHODS)
@on_ranks(4)
def test_a_plain_module_with_cross_attention(method):
    reference = _Decoder().double()
    batch = {"x": torch.randn(2, 9, 8).double(), "memory": torch.randn(2, 3, 8).double()}
    model = sw.parallelize(copy.deepcopy(reference), batch, "cp=4", cp_method=method)
    for network in (model, reference):
        mean_square(network(**batch)).backward()
    assert_same_gradients(model, reference, 1e-10)


@on_ranks(2)
def test_the_ring_exchanges_keys_and_gathers_no_activation():
    batch = make_batch(1, 64, style="packed")
    model, _ = _pair("llama", batch, "cp=2", cp_method="ring")
    with sw.record_collectives() as records:
        sw.forward_backward(model, batch)
    # For each of two layers and two KV heads: keys forward, and keys and their gradients back.
    assert kinds(records).count("permute") == 2 * 2 * (1 + 1 + 2)
    assert (
        max(record.bytes for record in records if record.kind == "all_gather")
        == batch["input_ids"].nbytes
    )


@pytest.mark.parametrize("method", ["ring", "ulysses"])
@on_ranks(2)
def test_no_tensor_is_as_large_as_the_length_squared(method):
    length = 1024
    for name, style in (("mistral", "plain"), ("llama", "packed"), ("llama", "padded")):
        batch, model = make_batch(2, length, style=style), build(name)
        with torch.profiler.profile(profile_memory=True) as profile:
            sw.forward_backward(sw.parallelize(model, batch, "cp=2", cp_method=method), batch)
        sizes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
        assert 0 < max(sizes) < length**2 / 2, (name, style)


@on_ranks(2)
def test_dropout_is_that_of_one_rank():
    rates = {"attn_pdrop": 0.2, "resid_pdrop": 0.1}
    for style in ("plain", "padded"):
        batch, models = make_batch(2, 9, style=style), []
        for parallel in ("dp=2", "cp=2"):
            models.append(sw.parallelize(build("gpt2", **rates), batch, parallel))
            sw.manual_seed(3)
            sw.forward_backward(models[-1], batch)
        for ours, theirs in zip(*(network.parameters() for network in models), strict=True):
            assert_same(ours.grad, whole(theirs.grad), rtol=1e-3, atol=1e-6)


@on_ranks(2)
def test_calls_generation_and_autocast():
    batch = make_batch(2, 12, style="padded")
    model, reference = _pair("llama", batch, "cp=2", recompute="full")
    for network in (model, reference):
        network(**batch).loss.backward()
    assert_same_gradients(model, reference)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(model(**batch).loss, reference(**batch).loss, rtol=1e-2, atol=0)
    prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 3, "do_sample": False}
    assert_same(model.eval().generate(**prompt), reference.eval().generate(**prompt))


@on_ranks(2)
def test_what_cp_cannot_help_is_said():
    batch = make_batch()
    with warnings.catch_warnings(record=True) as caught:
        model = sw.parallelize(build("llama", "eager"), batch, "cp=2")
    # The first rank plans.
    said = [
        warning
        for warning in caught
        if "bmm needs the tokens of other ranks" in str(warning.message)
    ]
    assert len(said) == (torch.distributed.get_rank() == 0)
    check_step(model, build("llama", "eager"), batch)
    for parallel, options, message in [
        ("dp=2", {"cp_method": "ring"}, "cp_method has no effect under dp=2"),
        ("cp=2", {"cp_method": "hybrid"}, "needs a cp that is a product"),
        ("cp=2", {"cp_method": "zigzag"}, "cp_method is one of"),
        ("cp=2", {"zero_stage": 2}, "give an fsdp degree"),
        ("cp=3", {}, "the product of the degrees is 3"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            sw.parallelize(build("llama"), batch, parallel, **options)
    with pytest.raises(ValueError, match="second dimension"):
        sw.parallelize(nn.Embedding(5, 4), {"input": torch.arange(4)}, "cp=2")


def _sparse_attention_model():
    """Its own code drops the sparse mask unless the attention is called "sdpa" or "eager"."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 16,
        "dense_intermediate_size": 32,
        "head_dim": 8,
    }
    index = {"index_block_size": 2, "index_topk_blocks": 2, "index_head_dim": 8, "index_n_heads": 2}
    config = transformers.AutoConfig.for_model(
        "minimax_m3_vl_text",
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rotary_dim=4,
        layer_types=["indexed_attention"] * 2,
        mlp_layer_types=["dense"] * 2,
        **sizes,
        **index,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("parallel", ["cp=2", "dp=2"])
@on_ranks(2)
def test_a_model_that_branches_on_the_name_of_its_attention(parallel):
    reference, batch = _sparse_attention_model(), make_batch(2, 17)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
        sw.attend_by_document(model)
        check_step(model, reference, batch)
    assert model.config._attn_implementation == "sdpa"


@on_ranks(2)
def test_masks_that_generate_prepares_for_a_static_cache():
    batch = make_batch(2, 12, style="padded") | {"use_cache": False}
    model, reference = _pair("mistral", batch, "cp=2")
    given = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    options = {"max_new_tokens": 3, "cache_implementation": "static", "pad_token_id": 0}
    assert_same(model.generate(**given, **options), reference.generate(**given, **options))


@on_ranks(2)
def test_embeddings_are_the_main_input_wherever_they_stand():
    padded = make_batch(2, 16, style="padded")
    batch = {name: padded[name] for name in ("attention_mask", "labels")}
    batch["inputs_embeds"] = torch.randn(2, 16, 32)
    model, reference = _pair("llama", batch, "cp=2")
    assert model(**batch).logits.to_local().shape[1] == 8
    check_step(model, reference, batch)


@on_ranks(2)
def test_autocast_keeps_attention_on_the_ring():
    batch = make_batch(style="packed")
    model = sw.parallelize(build("llama"), batch, "cp=2", cp_method="ring")
    runs = []
    for is_cast in (False, True):
        with sw.record_collectives() as records, torch.autocast("cpu", enabled=is_cast):
            model(**batch)
        runs.append([record.kind for record in records])
    assert runs[0] == runs[1]
