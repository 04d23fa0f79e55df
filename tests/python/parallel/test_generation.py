"""`generate` draws the tokens of one process under any layout, and gathers each weight once."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from transformers import T5Config, T5ForConditionalGeneration

import shardwright as sw
from checks import assert_same, kinds
from models import VOCABULARY, build, make_batch
from ranks import on_ranks
from training import check_step

SAMPLING = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 6, "pad_token_id": 0}


def prompts(rows=5):
    batch = make_batch(rows, 8, style="padded")
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}


def assert_same_samples(model, reference, **options):
    torch.manual_seed(3)
    expected, next_draw = reference.generate(**prompts(), **SAMPLING | options), torch.rand(2)
    torch.manual_seed(3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="a pipelined model generates without a cache")
        assert_same(model.generate(**prompts(), **SAMPLING | options), expected)
    assert_same(torch.rand(2), next_draw)


@pytest.mark.parametrize(
    ("name", "parallel", "has_adapter"),
    [
        ("llama", "dp=2", False),
        ("llama-9-heads", "fsdp=2", False),
        ("llama", "fsdp=2", True),
        ("gpt2", "pp=2", False),
        ("llama", "pp=2,fsdp=2", True),
        ("mistral", "cp=2", False),
        ("llama", "fsdp=2,tp=2", True),
        ("mixtral", "fsdp=2,ep=2", False),
    ],
)
@on_ranks(lambda parallel, **_: 2 ** (parallel.count("=") - parallel.count("ep")))
def test_samples_are_those_of_one_process(name, parallel, has_adapter):
    reference = build(name)
    if has_adapter:
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        reference = peft.get_peft_model(reference, config)
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), parallel)
    assert_same_samples(model, reference)
    assert_same_samples(copy.deepcopy(model), reference, num_return_sequences=2)
    check_step(model, reference, make_batch())


@on_ranks(2)
def test_an_encoder_and_a_decoder_generate():
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 2, "num_heads": 4}
    config = T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, dropout_rate=0, **sizes)
    reference = T5ForConditionalGeneration(config)
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), "fsdp=2")
    assert_same_samples(model, reference)
    assert_same_samples(model, reference, do_sample=False, top_p=1.0, num_beams=2)


@on_ranks(2)
def test_ranks_that_are_seeded_apart_follow_the_first_and_stay_apart():
    model = sw.parallelize(build("llama"), make_batch(), "fsdp=2")
    reference = build("llama")
    torch.manual_seed(0)
    expected = reference.generate(**prompts(), **SAMPLING)
    own = torch.manual_seed(dist.get_rank()).get_state()
    assert_same(model.generate(**prompts(), **SAMPLING), expected)
    assert torch.get_rng_state().equal(own) == (dist.get_rank() > 0)


def gathers_of_weights(model, tokens):
    with sw.record_collectives() as records:
        model.generate(**prompts(), min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
    return len(kinds(record for record in records if "sharded parameters" in record.purpose))


@on_ranks(2)
def test_weights_are_gathered_once_as_far_as_they_fit():
    def sharded(**options):
        model = build("llama", num_hidden_layers=12)
        return sw.parallelize(model, make_batch(2, 4), "fsdp=2", zero_stage=3, **options)

    roomy = sharded()
    assert gathers_of_weights(roomy, 5) == gathers_of_weights(roomy, 1) == 13
    assert all(sw.Replicate() not in weight.placements[:1] for weight in roomy.parameters())
    tight = sharded(memory_limit=sw.explain(roomy).peak_memory_bytes)
    assert 13 < gathers_of_weights(tight, 5) < 5 * 13
    assert_same_samples(tight, build("llama", num_hidden_layers=12))
