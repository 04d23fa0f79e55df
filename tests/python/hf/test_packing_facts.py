"""What is decided about packing, against what models do in float64."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import shardwright as sw
from kernel_models import use_attention
from models import VOCABULARY, build, make_batch
from ranks import on_ranks
from shardwright._hf.packing_facts import PackingFacts, packing_facts

CPU = torch.device("cpu")
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = {"num_attention_heads": 4, "intermediate_size": 48}
OTHERS = {
    "mamba": {},
    "qwen3_5_text": ATTENTION
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "bloom": {"num_attention_heads": 4},
    "opt": {"num_attention_heads": 4, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "roberta": ATTENTION | {"is_decoder": True},
    "bert": ATTENTION,
}


def model_named(name, attention):
    if name not in OTHERS:
        return build(name, attention)
    config = AutoConfig.for_model(name, **SIZES, **OTHERS[name])
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@torch.no_grad()
def truth_about(model):
    """Whether it is causal, and whether packed samples then give what they give alone."""
    model = copy.deepcopy(model).double().eval()

    def logits(ids, **given):
        return model(input_ids=ids[None], use_cache=False, **given).logits[0]

    ids = torch.arange(20, 33)
    alone = torch.cat([logits(ids[:7]), logits(ids[7:])])
    packed = logits(ids, position_ids=torch.arange(13)[None] % 7)
    # Some models take their softmax and their norms in fp32 all the same.
    is_causal = bool((logits(ids)[:7] - alone[:7]).abs().max() < 2e-6)
    return is_causal, is_causal and bool((packed - alone).abs().max() < 2e-6)


@pytest.mark.parametrize(
    ("name", "attention", "is_causal", "packs"),
    [
        *(
            (name, attention, True, True)
            for name in ("llama", "gpt2", "mixtral", "qwen3-moe", "deepseek")
            for attention in ("eager", "sdpa")
        ),
        ("gpt-oss", "eager", True, True),
        ("mamba", "eager", True, False),
        ("qwen3_5_text", "sdpa", True, False),
        ("bloom", "eager", True, False),
        ("opt", "sdpa", True, True),
        ("roberta", "sdpa", True, False),
        ("bert", "sdpa", False, False),
    ],
)
def test_the_facts_are_true_in_any_precision(name, attention, is_causal, packs):
    model = model_named(name, attention)
    assert truth_about(model) == (is_causal, packs)
    for network in (copy.deepcopy(model).bfloat16(), model):
        facts = packing_facts(network, CPU)
        assert (facts.is_causal, facts.allow_packing) == (is_causal, packs)


class Leak(nn.Module):
    """Adds the previous token's features, through a gate that is still closed."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.zeros(()))

    def forward(self, hidden):
        return self.inner(hidden) + self.gate * nn.functional.pad(hidden, (0, 0, 1, -1))


def test_a_leak_that_training_would_open_is_found():
    model = build("llama")
    model.model.layers[1].mlp = Leak(model.model.layers[1].mlp)
    assert truth_about(model) == (True, True)
    assert packing_facts(model, CPU) == PackingFacts(True, True, False)


def test_a_leak_through_ids_is_found():
    model = build("llama")

    def add_previous_id(module, arguments, keywords, output):
        previous = nn.functional.pad(keywords["input_ids"], (1, -1))
        output.last_hidden_state = output.last_hidden_state + 0.01 * previous[..., None]

    model.model.register_forward_hook(add_previous_id, with_kwargs=True)
    assert truth_about(model) == (True, False)
    assert packing_facts(model, CPU) == PackingFacts(True, True, False)


@pytest.mark.parametrize("implementation", ["flex_attention", "varlen"])
def test_other_attention_implementations(implementation):
    model = build("gpt-oss", "eager")
    if implementation == "varlen":
        use_attention(model, implementation)
    else:
        model.set_attn_implementation(implementation)
    assert packing_facts(model, CPU).allow_packing
    assert model.config._attn_implementation == implementation


@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("tp=2", {"loss_chunk": 5}),
        ("pp=2", {"recompute": "full"}),
        ("cp=2", {}),
        ("fsdp=2,ep=2", {"mp_policy": sw.MixedPrecisionPolicy(torch.bfloat16)}),
    ],
)
@on_ranks(2)
def test_any_layout_gives_the_same_without_communication(parallel, options):
    for name, packs in (("mixtral", True), ("leaking", False)):
        model = build("mixtral")
        if not packs:
            model.model.norm = Leak(model.model.norm)
        sw.parallelize(model, make_batch(), parallel, **options)
        state = torch.get_rng_state()
        with sw.record_collectives() as records:
            assert packing_facts(model, CPU) == PackingFacts(True, True, packs), name
        assert not records
        assert torch.equal(state, torch.get_rng_state())
        assert all(parameter.grad is None for parameter in model.parameters())
        assert all(module.training for module in model.modules())


@on_ranks(2)
def test_a_compiled_pipeline_is_probed_alone_and_keeps_its_wrappers():
    def attributes_of(model):
        return [
            (name, id(value)) for module in model.modules() for name, value in vars(module).items()
        ]

    for in_place in (True, False):
        model = sw.parallelize(build("llama"), make_batch(), "pp=2")
        if in_place:
            model.compile(backend="eager")
        else:
            model = torch.compile(model, backend="eager")
        before = attributes_of(model), list(map(id, model.parameters()))
        with sw.record_collectives() as records:
            assert packing_facts(model, CPU).allow_packing
        assert not records
        assert (attributes_of(model), list(map(id, model.parameters()))) == before
