"""Searched plans, and annotated ones, give one process's gradients."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds
from models import VOCABULARY, build, make_batch
from ranks import on_ranks
from training import Network, mean_square, settings

FAST_LINKS = Path(__file__).parents[1] / "fast_links.toml"
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}


def images():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 1, 0])}


def bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, **ENCODER)
    return transformers.BertForMaskedLM(config).eval(), make_batch(style="padded")


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=32, num_layers=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).eval(), make_batch()


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=4, **ENCODER)
    return transformers.ViTForImageClassification(config), images()


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1], layer_type="basic"
    )
    return transformers.ResNetForImageClassification(config), images()


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(6, 20), nn.ReLU(inplace=True), nn.Linear(20, 14), nn.Tanh(), nn.Linear(14, 3)
        )

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


MODELS = {
    "llama": lambda: (build("llama"), make_batch()),
    "gpt2": lambda: (build("gpt2"), make_batch()),
    "bert": bert,
    "t5": t5,
    "vit": vit,
    "resnet": resnet,
    "mlp": lambda: (Perceptron(), {"x": torch.randn(4, 6), "labels": torch.tensor([0, 2, 1, 1])}),
}


def check_step(model, reference, batch):
    expected = reference(**batch)["loss"]
    expected.backward()
    assert_same(sw.forward_backward(model, batch), expected.detach())
    assert_same_gradients(model, reference)


def searched(name, parallel, **options):
    torch.manual_seed(0)
    reference, batch = MODELS[name]()
    for key, parameter in reference.named_parameters():
        # Its gradient is zero, but for rounding.
        parameter.requires_grad_(not key.endswith(("key.bias", "k_proj.bias")))
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel, **options)
    check_step(model, reference, batch)
    return sw.plan_of(model)


def is_split(layout):
    return any(factor.axes for dim in layout.dims for factor in dim)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", MODELS)
@on_ranks(4)
def test_searched_plans_match_one_process(name):
    searched(name, "auto")
    for mode, parallel in [
        ("dynamic_programming", "tp=4"),
        ("recursive_programming", "tp=4"),
        ("dynamic_programming", "auto,tp=2"),
    ]:
        with settings(auto_parallel_search_mode=mode):
            plan = searched(name, parallel, cluster=FAST_LINKS)
        assert any(map(is_split, plan.layouts.values())) or plan.activations


@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("tp=4", {"recompute": "full"}),
        ("fsdp=2,tp=2", {"loss_chunk": 7}),
        ("pp=2,tp=2", {}),
        ("dp=2,tp=2", {"mixes_samples": True}),
    ],
)
@on_ranks(4)
def test_sequence_parallel(parallel, options):
    for name in ("llama", "gpt2"):
        reference = build(name)
        model = sw.parallelize(
            build(name), make_batch(), parallel, sequence_parallel=True, **options
        )
        assert sw.Layout(None, "tp", None) in [
            edge.layout for edge in sw.plan_of(model).activations
        ]
        with sw.record_collectives() as records:
            check_step(model, reference, make_batch(5, 7))
        assert "reduce_scatter" in kinds(records)


@pytest.mark.parametrize("parallel", ["pp=2,dp=2", "pp=2,fsdp=2", "fsdp=2,tp=2", "pp=2,tp=2"])
@on_ranks(4)
def test_any_order_of_the_axes(parallel):
    plan = sw.plan_of(sw.parallelize(build("gpt2"), make_batch(), parallel))
    model = sw.parallelize(
        build("gpt2"), make_batch(), replace(plan, order=("tp", "dp", "fsdp", "pp"))
    )
    reference = build("gpt2")
    check_step(model, reference, make_batch())
    mesh = model.transformer.h[0].ln_1.weight.device_mesh.mesh.tolist()
    assert mesh == {"pp=2,tp=2": [[0, 2]], "fsdp=2,tp=2": [[0, 2], [1, 3]]}.get(
        parallel, [[0], [2]]
    )
    assert_same(model(**make_batch()).logits, reference(**make_batch()).logits)
    samples = [{"input_ids": row} for row in make_batch(8)["input_ids"]]
    for network in (model, reference):
        network.zero_grad()
    sw.forward_backward(model, next(iter(sw.BalancedLoader(samples, model, batch_size=8))))
    reference(make_batch(8)["input_ids"], labels=make_batch(8)["input_ids"]).loss.backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_every_rank_gets_the_plan_of_the_first():
    batch = make_batch(2, 4) if dist.get_rank() else make_batch(16, 200)
    model = sw.parallelize(build("llama"), batch, cluster=FAST_LINKS if dist.get_rank() else None)
    texts = [None, None]
    dist.all_gather_object(texts, sw.plan_of(model).to_json() + str(sw.explain(model)))
    assert texts[0] == texts[1]
    assert "16 rows a step on 2 ranks" in texts[0]


@on_ranks(2)
def test_a_limit_that_dp_exceeds():
    def explained(parallel, **options):
        model = sw.parallelize(build("llama", hidden_size=128), make_batch(), parallel, **options)
        return sw.explain(model)

    limit = 0.8 * explained("dp=2").peak_memory_bytes
    assert explained("auto", memory_limit=limit).peak_memory_bytes <= limit
    with pytest.raises(ValueError, match=r"iB too many\. It fits with nothing fixed, as \w+=2"):
        explained("dp=2", memory_limit=limit)
    with pytest.raises(ValueError, match=r"It fits on \d+ ranks"):
        explained("auto", memory_limit=limit / 2)


@on_ranks(2)
def test_a_model_that_updates_buffers_runs_once_in_a_step():
    def make():
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(spectral_norm(nn.Linear(4, 4)), nn.Tanh(), nn.Tanh()) for _ in range(6)
        ]
        return nn.Sequential(*blocks)

    batch = {"input": torch.linspace(-1, 1, 4096).view(-1, 4)}
    free = sw.explain(sw.parallelize(make(), batch, "auto,dp=2")).peak_memory_bytes
    with pytest.raises(ValueError, match="nothing fits"):
        sw.parallelize(make(), batch, "auto,dp=2", memory_limit=0.8 * free)
    model, reference = sw.parallelize(make(), batch, cluster=FAST_LINKS), make()
    sw.forward_backward(model, batch, mean_square)
    mean_square(reference(**batch)).backward()
    assert_same_gradients(model, reference)


# Annotations


class Overwriting(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.same, self.act = nn.Linear(4, 4), nn.Identity(), nn.ReLU(inplace=True)

    def forward(self, x):
        hidden = self.first(x)
        self.act(self.same(hidden))
        return hidden


@on_ranks(2)
def test_an_annotation_never_loses_a_write():
    batch, split = {"x": torch.linspace(-1, 1, 8).view(2, 4)}, ((None, "tp"),)
    for name, strategies in [("act", (split,)), ("same", (None, split))]:
        model = Overwriting()
        sw.shard(getattr(model, name), *strategies)
        with pytest.raises(ValueError, match=f"at '{name}': aten::relu_ writes to it"):
            sw.parallelize(model, batch)
    model = Overwriting()
    sw.shard(model.first, None, split)
    assert_same(sw.parallelize(model, batch)(**batch), Overwriting()(**batch))


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "auto_parallel"])
@on_ranks(4)
def test_annotations_hold(mode):
    model, reference = build("llama"), build("llama")
    first, second = (layer.mlp for layer in model.model.layers)
    sw.shard(first.up_proj.weight, (None, "tp"))
    sw.shard(
        second,
        in_strategy=((2, 2, 1),),
        out_strategy=(sw.Layout("dp", None, "tp"),),
        parameter_plan={"down_proj.weight": (2, 1)},
    )
    seen = []
    second.gate_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    second.register_forward_hook(lambda _, __, output: seen.append(output))
    with settings(parallel_mode=mode):
        sw.parallelize(model, make_batch())
    assert sw.plan_of(model).degrees["tp"] == 2
    check_step(model, reference, make_batch())
    assert [sw.layout_of(output) for output in seen[-2:]] == [
        sw.Layout(None, "tp", None),
        sw.Layout(None, None, "tp"),
    ]
    split = {name: layout for name, layout in sw.plan_of(model).layouts.items() if is_split(layout)}
    own = {
        "model.layers.0.mlp.up_proj.weight": sw.Layout(None, "tp"),
        "model.layers.1.mlp.down_proj.weight": sw.Layout("tp", None),
    }
    assert own.items() <= split.items()
    assert mode == "auto_parallel" or split == own


@on_ranks(2)
def test_semi_auto_parallel_splits_the_rest_by_batch():
    with settings(parallel_mode="semi_auto_parallel"):
        assert searched("llama", "auto", cluster=FAST_LINKS).parallel == "dp=2"


class Product(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.multiply = nn.Parameter(torch.randn(6, 8)), multiply

    def forward(self, x):
        return self.multiply(x.tanh(), self.weight)


@on_ranks(4)
def test_an_annotated_operator():
    multiply = sw.shard(torch.matmul, in_strategy=((2, 1), (1, 2)))
    batch, reference = {"x": torch.arange(24.0).view(4, 6) / 10}, Product(multiply)
    with settings(parallel_mode="semi_auto_parallel"):
        model = sw.parallelize(Product(multiply), batch)
    assert sw.plan_of(model).parallel == "dp=2,tp=2"
    assert sw.layout_of(model(**batch)) == sw.Layout("dp", "tp")
    sw.forward_backward(model, batch, mean_square)
    mean_square(reference(**batch)).backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_propagation_spreads_annotations_and_no_more():
    model, reference = build("llama"), build("llama")
    sw.shard(model.model.layers[0].self_attn.q_proj.weight, ("tp", None))
    with settings(sharding_propagation=True):
        sw.parallelize(model, make_batch())
    split = {
        name.split(".", 3)[3]: one
        for name, one in sw.plan_of(model).layouts.items()
        if is_split(one)
    }
    assert split == {
        **{f"self_attn.{name}_proj.weight": sw.Layout("tp", None) for name in "qkv"},
        "self_attn.o_proj.weight": sw.Layout(None, "tp"),
    }
    check_step(model, reference, make_batch())


@on_ranks(2)
def test_annotations_win_over_a_stored_plan():
    plan = sw.plan_of(sw.parallelize(build("llama"), make_batch(), "tp=2"))
    model = build("llama")
    sw.shard(model.lm_head.weight, (1, 2))
    sw.parallelize(model, make_batch(), plan)
    assert sw.plan_of(model).layouts == {**plan.layouts, "lm_head.weight": sw.Layout(None, "tp")}
    check_step(model, build("llama"), make_batch())


@on_ranks(2)
def test_wrong_annotations():
    for arguments, error, message in [
        ((torch.ones(2), (2,)), TypeError, "takes a parameter and one strategy"),
        ((Network().head.weight, ("tp",)), ValueError, r"has the shape \(2, 4\)"),
        ((Network().head.weight, ("dp", None)), ValueError, "give an fsdp degree"),
        ((Network().head.weight, ("mp", None)), ValueError, "names 'mp'"),
        ((Network().head.weight, (0, 1)), ValueError, "positive numbers"),
        ((Network().head, (2, 1)), TypeError, "a strategy is a Layout"),
        ((Network().head, None, None, {"wieght": (2, 1)}), ValueError, "names 'wieght'"),
    ]:
        with pytest.raises(error, match=message):
            sw.shard(*arguments)
    for strategy, message in [
        (((1, 3),), "does not fit"),
        (((1, 1, 2),), "has the shape"),
        ((None, (1, 2)), "only 1 tensors"),
    ]:
        model = Network()
        sw.shard(model.head, strategy)
        with pytest.raises(ValueError, match=message):
            sw.parallelize(model, {"x": torch.ones(2, 4)})
    with (
        settings(parallel_mode="data_parallel"),
        pytest.raises(ValueError, match="has no effect"),
    ):
        sw.parallelize(model, {"x": torch.ones(2, 4)})
