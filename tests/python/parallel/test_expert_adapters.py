"""LoRA on the weights of experts, against peft in one process."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import assert_same, whole
from models import build, make_batch
from ranks import on_ranks, ranks_in
from training import overlapping_from

BOTH = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TARGETS = {
    "both": BOTH,
    "down": {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
    # peft turns these into the stacked weights, and gives a fused one twice the rank.
    "modules": {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
    "all-linear": {"target_modules": "all-linear"},
}


def _config(targets, rank=4):
    return peft.LoraConfig(r=rank, lora_alpha=6, init_lora_weights=False, **TARGETS[targets])


def _adapted(model, targets="both"):
    torch.manual_seed(1)
    return peft.get_peft_model(model, _config(targets))


def _check(model, reference, batch):
    """peft changes the order of the reference's parameters, so these go by name."""
    for network in (model, reference):
        network.zero_grad()
    expected = reference(**batch).loss
    expected.backward()
    assert_same(sw.forward_backward(model, batch, micro_batch=1), expected.detach())
    wanted = {name: parameter.grad for name, parameter in reference.named_parameters()}
    assert any("experts" in name and wanted[name] is not None for name in wanted)
    for name, parameter in model.named_parameters():
        if wanted[name] is None:
            assert parameter.grad is None, name
        else:
            error = (whole(parameter.grad) - wanted[name]).abs().max()
            assert error <= 1e-4 * wanted[name].abs().max(), name


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("name", "targets", "parallel", "options"),
    [
        ("mixtral", "both", "fsdp=2", {}),
        ("mixtral", "both", "dp=2,ep=2", {"mixes_samples": True}),
        ("qwen3-moe", "modules", "fsdp=4,ep=2", {"recompute": "full"}),
        ("qwen3-moe", "all-linear", "fsdp=2,ep=2", {"recompute": "selective"}),
        ("gpt-oss", "both", "dp=2,tp=2,ep=2", {}),
        ("deepseek", "all-linear", "tp=2", {}),
        ("mixtral", "all-linear", "pp=2", {}),
        ("qwen3-moe", "down", "pp=2,dp=2,ep=2", {"schedule": "zb-h1"}),
        ("mixtral", "both", "cp=2,ep=2", {}),
    ],
)
@on_ranks(ranks_in)
def test_every_gradient(name, targets, parallel, options):
    reference = _adapted(build(name, "eager" if name == "gpt-oss" else "sdpa"), targets)
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), parallel, **options)
    assert bool(sw.plan_of(model).experts) == ("ep" in parallel)
    _check(model, reference, make_batch(5, style="padded"))
    with overlapping_from(1):
        _check(model, reference, make_batch(1))


@on_ranks(2)
def test_a_model_that_is_sharded_by_hand():
    reference = _adapted(build("qwen3-moe"), "all-linear")
    model = copy.deepcopy(reference)
    for module in (*model.model.model.layers, model):
        sw.fully_shard(module)
    _check(model, reference, make_batch())


@on_ranks(2)
def test_several_adapters_and_none():
    reference, batch = _adapted(build("mixtral")), make_batch()
    reference.add_adapter("other", _config("both", rank=3))
    reference.base_model.set_adapter(["default", "other"])
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2,ep=2")
    _check(model, reference, batch)
    with torch.no_grad(), model.disable_adapter(), reference.disable_adapter():
        assert_same(model(**batch).logits, reference(**batch).logits)


@on_ranks(2)
def test_the_saved_adapter_loads_in_peft(tmp_path):
    base, batch = build("qwen3-moe"), make_batch()
    if dist.get_rank() == 0:
        base.save_pretrained(tmp_path / "base")
    dist.barrier()
    model = sw.from_pretrained(tmp_path / "base", batch, "fsdp=2,ep=2", prepare=_adapted).train()
    layer = model.model.model.layers[0].mlp.experts.get_base_layer()
    assert len(layer.down_proj.to_local()) == 4
    before = sw.forward_backward(model, batch)
    torch.optim.SGD(model.parameters(), 0.5).step()
    sw.save_pretrained(model, tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    _check(model, loaded, batch)
    assert loaded(**batch).loss < before
    with torch.no_grad():
        expected = loaded(**batch).logits
        assert_same(model.merge_and_unload()(**batch).logits, expected)
