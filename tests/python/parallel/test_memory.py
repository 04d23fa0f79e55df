"""What saves memory: recomputation, offload, the chunked loss, and never building the whole
model."""

import json
import math

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from checks import assert_same, assert_same_gradients, whole
from models import VOCABULARY, build, make_batch
from ranks import on_ranks
from training import Network, settings, train_side_by_side


class Watch(TorchDispatchMode):
    """Notes each operator, with its result's shape."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        self.calls.append((operator.__name__, tuple(getattr(result, "shape", ()))))
        return result

    def count(self, name):
        return sum(called == name for called, _ in self.calls)


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": "full"},
        {"recompute": "selective"},
        {"recompute": ["*.*.*.mlp"], "offload_activations": True},
        {"loss_chunk": 6, "offload_policy": sw.CPUOffloadPolicy()},
    ],
)
@pytest.mark.parametrize(("name", "parallel"), [("gpt2", "fsdp=2"), ("llama", "tp=2")])
@on_ranks(2)
def test_the_result_stays_the_same(name, parallel, options):
    model, reference = sw.parallelize(build(name), make_batch(), parallel, **options), build(name)
    train_side_by_side(model, reference, steps=2, micro_batch=2)
    for network in (model, reference):
        network.zero_grad()
        network(**make_batch()).loss.backward()
    assert_same_gradients(model, reference, 1e-3)


@on_ranks(2)
def test_full_recomputation_repeats_products_and_selective_only_what_is_cheap():
    def counts(recompute):
        model = sw.parallelize(build("llama"), make_batch(), "fsdp=2", recompute=recompute)
        with Watch() as watch:
            sw.forward_backward(model, make_batch())
        return watch.count("mm.default"), watch.count("silu.default")

    (products, gates), selective, full = map(counts, ("none", "selective", "full"))
    assert selective == (products, 2 * gates)
    assert full[0] > products


@on_ranks(2)
def test_the_chunked_loss_holds_the_logits_of_so_many_tokens():
    batch = make_batch(4, 40)
    model = sw.parallelize(build("llama"), batch, "dp=2", loss_chunk=6)
    with torch.profiler.profile() as profile:
        sw.forward_backward(model, batch)
    tiles = [own for own in profile.events() if own.name == "aten::addmm_"]
    # The hidden states' gradient takes one product for each tile.
    assert len(tiles) == math.ceil(VOCABULARY / (6 * VOCABULARY // 80))
    counted = {**batch, "num_items_in_batch": torch.tensor(50)}
    assert_same(sw.forward_backward(model, counted), build("llama")(**counted).loss.detach())
    assert_same(model(**batch).logits, build("llama")(**batch).logits)
    with pytest.raises(ValueError, match=r"whose head is an nn\.Linear"):
        sw.parallelize(nn.LayerNorm(4), {"input": torch.ones(2, 4)}, loss_chunk=6)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@on_ranks(4)
def test_a_model_on_meta_is_initialised_alike_on_any_layout(name):
    config = build(name).config
    states = []
    for parallel in ("dp=4", "fsdp=4", "fsdp=2,tp=2"):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        sw.manual_seed(3)
        with sw.record_collectives() as records:
            sw.parallelize(model, make_batch(), parallel)
        assert max(record.bytes for record in records) <= 64
        states.append({key: whole(value) for key, value in model.state_dict().items()})
        torch.testing.assert_close(states[-1], states[0], rtol=0, atol=0)
    assert next(iter(states[0].values())).std().item() == pytest.approx(
        config.initializer_range, rel=0.05
    )
    reference = build(name)
    reference.load_state_dict(states[0])
    train_side_by_side(model, reference, steps=1)


@on_ranks(2)
def test_a_parameter_on_meta_that_nothing_initialises_is_reported():
    with torch.device("meta"):
        model, layers = Network(), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    with pytest.raises(ValueError, match=r"nothing initialises \['blocks.0.scale'"):
        sw.parallelize(model, {"x": torch.ones(2, 4)}, "fsdp=2")
    with settings(parallel_mode="data_parallel"):
        sw.parallelize(layers, {"input": torch.ones(2, 4)})
    assert layers[1].running_var.tolist() == [1] * 4


def saved(model, folder, **options):
    if dist.get_rank() == 0:
        model.save_pretrained(folder, **options)
    dist.barrier()
    return folder


@pytest.mark.parametrize(
    ("name", "parallel"), [("gpt2", "fsdp=2,tp=2"), ("llama-9-heads", "fsdp=4")]
)
@on_ranks(4)
def test_from_pretrained_reads_only_this_ranks_slices(name, parallel, tmp_path):
    reference = build(name).bfloat16()
    saved(reference, tmp_path, max_shard_size="10KB")
    reads, read = [], sw._C.read_own_slices
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sw._C, "read_own_slices", lambda *arguments: reads.append(read(*arguments)))
        model = sw.from_pretrained(tmp_path, parallel=parallel)
    assert sum(reads) < 0.3 * sum(parameter.nbytes for parameter in reference.parameters())
    train_side_by_side(
        model,
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32),
        steps=1,
    )


@on_ranks(2)
def test_from_pretrained_names_what_is_wrong_with_a_folder(tmp_path):
    folder = saved(build("llama"), tmp_path / "whole")
    weights, config = (
        (folder / "model.safetensors").read_bytes(),
        json.loads((folder / "config.json").read_text()),
    )
    own = tmp_path / f"rank-{dist.get_rank()}"
    own.mkdir()
    for content, changes, message in [
        (weights[:-5], {}, "not a whole safetensors file"),
        (b"version https://git-lfs", {}, "not a whole safetensors file"),
        (weights, {"num_hidden_layers": 3}, "stores no model.layers.2"),
        (weights, {"intermediate_size": 8}, "has the shape"),
    ]:
        (own / "model.safetensors").write_bytes(content)
        (own / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(ValueError, match=message):
            sw.from_pretrained(own, parallel="fsdp=2")


@on_ranks(2)
def test_selective_recomputation_with_offload():
    options = {"recompute": "selective", "offload_activations": True}
    model = sw.parallelize(build("llama"), make_batch(), "fsdp=2", **options)
    train_side_by_side(model, build("llama"), steps=1)


@on_ranks(2)
def test_recomputation_keeps_a_cache_that_is_wanted():
    model = sw.parallelize(build("llama"), make_batch(), "tp=2", recompute="full").eval()
    ids = make_batch()["input_ids"]
    cache = model(ids[:, :-1]).past_key_values
    expected = build("llama")(ids).logits[:, -1:]
    assert_same(model.train()(ids[:, -1:], past_key_values=cache).logits, expected)
    with pytest.raises(ValueError, match="never called"):
        sw.parallelize(build("llama"), make_batch(), "dp=2", recompute=["model.layers"])


@on_ranks(2)
def test_a_chunked_loss_leaves_the_last_logits_differentiable():
    model = sw.parallelize(build("llama"), make_batch(), "dp=2", loss_chunk=4)
    reference = build("llama")
    for network in (model, reference):
        output = network(**make_batch())
        (output.loss + output.logits[:, -1].square().mean()).backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_meta_initialisation_keeps_given_values_and_misses_no_buffer():
    batch = {"x": torch.ones(2, 4)}
    model = Network()
    model.head = nn.Linear(4, 2, device="meta")
    model.reset_parameters = lambda: [nn.init.ones_(parameter) for parameter in model.parameters()]
    sw.parallelize(model, batch, "fsdp=2")
    assert_same(model.blocks[0].up.weight, Network().blocks[0].up.weight)
    assert_same(model.head.weight, torch.ones(2, 4))
    model = Network()
    model.order = nn.Buffer(torch.arange(4, device="meta"))
    with pytest.raises(ValueError, match="nothing initialises"):
        sw.parallelize(model, batch, "fsdp=2")


@on_ranks(2)
def test_adapters_are_added_before_loading_and_refused_after(tmp_path):
    import peft

    def with_lora(model, **options):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    if dist.get_rank() == 0:
        build("llama").save_pretrained(tmp_path)
    dist.barrier()
    for parallel in ("fsdp=2", "pp=2"):
        model = sw.from_pretrained(tmp_path, parallel=parallel, prepare=with_lora)
        train_side_by_side(model, with_lora(build("llama")), steps=2)
    with pytest.raises(ValueError, match="not read yet"):
        sw.from_pretrained(tmp_path, prepare=lambda network: with_lora(network, use_dora=True))
    with pytest.raises(RuntimeError, match="prepare"):
        with_lora(sw.from_pretrained(tmp_path, parallel="fsdp=2"))


@on_ranks(2)
def test_a_stored_head_is_not_dropped_for_a_tie(tmp_path):
    if dist.get_rank() == 0:
        build("llama").save_pretrained(tmp_path)
    dist.barrier()
    config = transformers.AutoConfig.from_pretrained(tmp_path, tie_word_embeddings=True)
    with pytest.raises(ValueError, match="values of its own"):
        sw.from_pretrained(tmp_path, config=config)
