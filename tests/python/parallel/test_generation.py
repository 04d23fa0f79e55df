"""`generate` draws the tokens of one process under any layout, and gathers each weight once."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import GenerationConfig, T5Config, T5ForConditionalGeneration

import shardwright as sw
from checks import assert_same, kinds
from models import VOCABULARY, build, make_batch
from ranks import on_ranks
from training import check_step

SAMPLING = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 6, "pad_token_id": 0}


def prompts(rows=5):
    batch = make_batch(rows, 8, style="padded")
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}


def assert_same_samples(model, reference, rows=5, **options):
    options = prompts(rows) | SAMPLING | options
    torch.manual_seed(3)
    expected, next_draw = reference.generate(**options), torch.rand(2)
    torch.manual_seed(3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="a pipelined model generates without a cache")
        assert_same(model.generate(**options), expected)
    assert_same(torch.rand(2), next_draw)


def pair(name, parallel, has_adapter=False, **options):
    reference = build(name)
    if has_adapter:
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        reference = peft.get_peft_model(reference, config)
    return sw.parallelize(copy.deepcopy(reference), make_batch(), parallel, **options), reference


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("name", "parallel", "has_adapter", "zero_stage"),
    [
        ("llama", "dp=2", True, None),
        ("llama-9-heads", "fsdp=2", False, 1),
        ("llama", "fsdp=2", True, 2),
        ("gpt2", "fsdp=2", False, 3),
        ("gpt2", "pp=2", False, None),
        ("llama", "pp=2,fsdp=2", True, 3),
        ("mistral", "cp=2", False, None),
        ("llama", "fsdp=2,tp=2", True, 3),
        ("mixtral", "fsdp=2,ep=2", False, 3),
    ],
)
@on_ranks(lambda parallel, **_: 2 ** (parallel.count("=") - parallel.count("ep")))
def test_tokens_are_those_of_one_process(name, parallel, has_adapter, zero_stage):
    model, reference = pair(name, parallel, has_adapter, zero_stage=zero_stage)
    assert_same_samples(model, reference)
    check_step(model, reference, make_batch())
    for network in (model, reference):
        torch.optim.SGD(network.parameters(), 0.5).step()
    assert_same_samples(model, reference, do_sample=False, top_p=1.0)
    assert_same_samples(copy.deepcopy(model), reference, rows=1, num_return_sequences=3)


@on_ranks(2)
def test_a_replica_caches_its_own_rows_and_can_go_on_from_them():
    model, reference = pair("llama", "fsdp=2")
    options = {"max_new_tokens": 3, "pad_token_id": 0, "return_dict_in_generate": True}
    results = []
    for network in (model, reference):
        first = network.generate(**prompts(4), **options)
        mask = nn.functional.pad(prompts(4)["attention_mask"], (0, 3), value=1)
        results.append(
            network.generate(
                first.sequences,
                attention_mask=mask,
                cache=first.cache,
                output_scores=True,
                **options,
            )
        )
    assert results[0].cache.layers[0].keys.to_local().shape[::2] == (2, 13)
    assert_same(results[0].sequences, results[1].sequences)
    assert_same(results[0].scores[-1], results[1].scores[-1])


@on_ranks(2)
def test_the_first_rank_keeps_the_time():
    model, reference = pair("llama", "dp=2")
    config = GenerationConfig(max_time=1000 * (1 - dist.get_rank()), max_new_tokens=4)
    ids = prompts()["input_ids"]
    assert_same(model.generate(ids, config), reference.generate(ids, max_new_tokens=4))
    assert config.max_time == 1000 * (1 - dist.get_rank())
    stopped = model.generate(ids, max_time=1000 * dist.get_rank(), max_new_tokens=4)
    assert_same(stopped, reference.generate(ids, max_new_tokens=1))


@on_ranks(2)
def test_a_paged_cache_is_refused():
    model, reference = pair("llama", "fsdp=2")
    with pytest.raises(ValueError, match="continuous batching or a paged cache"):
        model.generate(prompts()["input_ids"], cache_implementation="paged", max_new_tokens=2)
    check_step(model, reference, make_batch())


@pytest.mark.parametrize("parallel", ["fsdp=2", "pp=2"])
@on_ranks(2)
def test_an_encoder_and_a_decoder_generate(parallel):
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 2, "num_heads": 4}
    config = T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, dropout_rate=0, **sizes)
    reference = T5ForConditionalGeneration(config)
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), parallel)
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
        model.generate(**prompts(4), min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
    # Each token's ids and scores are gathered too.
    return kinds(records).count("all_gather") - 2 * tokens


@on_ranks(2)
def test_weights_are_gathered_once_as_far_as_they_fit():
    def sharded(**options):
        model = build("llama", num_hidden_layers=12)
        return sw.parallelize(model, make_batch(2, 4), "fsdp=2", zero_stage=3, **options)

    roomy = sharded()
    # The blocks, the embedding, the last norm and the head.
    units = 12 + 3
    assert gathers_of_weights(roomy, 5) == gathers_of_weights(roomy, 1) == units
    assert all(sw.Replicate() not in weight.placements[:1] for weight in roomy.parameters())
    tight = sharded(memory_limit=sw.explain(roomy).peak_memory_bytes)
    assert units < gathers_of_weights(tight, 5) < 5 * units
    assert_same_samples(tight, build("llama", num_hidden_layers=12))
