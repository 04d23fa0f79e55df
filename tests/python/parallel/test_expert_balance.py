"""Balancing experts by their routers' bias, against the same rule in one process."""

import copy
import re

import pytest
import torch
import transformers

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import SMALL, build, make_batch
from ranks import on_ranks, ranks_in

RATE = 0.02
_SMALL = {**SMALL, "num_key_value_heads": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
# The bias is a buffer of the block, a frozen parameter with two dimensions, and of another name.
OTHERS = {
    "minimax_m2": ({"num_local_experts": 6, "head_dim": 8}, "e_score_correction_bias"),
    "ernie4_5_moe": (
        {"moe_num_experts": 6, "moe_k": 2, "moe_layer_start_index": 0},
        "gate.moe_statics.e_score_correction_bias",
    ),
    "afmoe": ({"num_experts": 6, "num_dense_layers": 0, "head_dim": 8}, "expert_bias"),
}


class OneProcess:
    """DeepSeek-V3's rule on a plain model."""

    def __init__(self, name="deepseek"):
        if name in OTHERS:
            changes, self.bias = OTHERS[name]
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(name, **_SMALL, **changes)
            self.model = transformers.AutoModelForCausalLM.from_config(config)
            with torch.no_grad():
                for parameter in filter(lambda own: own.requires_grad, self.model.parameters()):
                    parameter.add_(torch.randn_like(parameter), alpha=0.05)
        else:
            self.bias = "gate.e_score_correction_bias"
            self.model = build(name, first_k_dense_replace=0)
        self.choices = {block.mlp.experts: [] for block in self.model.model.layers}

    def biases_of(self, model):
        state = model.state_dict(keep_vars=True)
        return [state[f"model.layers.{index}.mlp.{self.bias}"] for index in range(2)]

    def backward(self, batch):
        is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten() > 0

        def note(layer, inputs):
            self.choices[layer].append(inputs[1][is_real].flatten())

        hooks = [layer.register_forward_pre_hook(note) for layer in self.choices]
        (loss := self.model(**batch).loss).backward()
        for hook in hooks:
            hook.remove()
        return loss.detach()

    def balance_beside(self, model):
        sw.balance_experts(model, RATE)
        pairs = zip(self.biases_of(model), self.biases_of(self.model), strict=True)
        for (ours, theirs), choices in zip(pairs, self.choices.values(), strict=True):
            load = torch.cat(choices).bincount(minlength=theirs.numel()).double()
            choices.clear()
            assert load.std() > 0
            theirs.add_((load.mean() - load).sign().float(), alpha=RATE)
            assert_same(ours, theirs)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    ("name", "parallel", "options"),
    [
        ("deepseek", "fsdp=2,ep=2", {"recompute": "full"}),
        ("deepseek", "dp=2,tp=2", {"sequence_parallel": True}),
        ("deepseek", "pp=2,dp=2,ep=2", {"recompute": "selective"}),
        ("deepseek", "cp=2,dp=2,ep=2", {"mixes_samples": True}),
        ("minimax_m2", "dp=2", {}),
        ("ernie4_5_moe", "fsdp=2,ep=2", {}),
        ("afmoe", "pp=2,fsdp=2", {}),
    ],
)
@on_ranks(ranks_in)
def test_the_bias_moves_as_in_one_process(name, parallel, options):
    alone = OneProcess(name)
    example = make_batch() | {"use_cache": False}
    model = sw.parallelize(copy.deepcopy(alone.model), example, parallel, **options)
    for step in range(3):
        # Gradients may be accumulated over several calls, and an evaluation does not count.
        for part in range(1 + step % 2):
            batch = example | make_batch(5, seed=step + 3 * part, style="padded")
            assert_same(sw.forward_backward(model, batch, micro_batch=1), alone.backward(batch))
        with torch.no_grad():
            sw.forward_backward(model, example)
        assert_same_gradients(model, alone.model)
        alone.balance_beside(model)


@pytest.mark.parametrize("options", [{}, {"mixes_samples": True}])
@on_ranks(2)
def test_a_loaders_padding_does_not_count(options):
    alone, example = OneProcess(), make_batch(style="packed")
    model = sw.parallelize(copy.deepcopy(alone.model), example, "dp=2,ep=2", **options)
    lengths = [30, 3, 9, 4, 5]
    samples = [{"input_ids": make_batch(1, size, size)["input_ids"][0]} for size in lengths]
    (batch,) = sw.BalancedLoader(samples, model, batch_size=5, max_tokens=30, lengths=lengths)
    sw.forward_backward(model, batch)
    for sample in samples:
        alone.backward(dict.fromkeys(("input_ids", "labels"), sample["input_ids"][None]))
    alone.balance_beside(model)


@on_ranks(2)
def test_checkpoints_and_exports_have_the_bias(tmp_path):
    alone, batch = OneProcess(), make_batch()
    model, other = (
        sw.parallelize(copy.deepcopy(alone.model), batch, parallel)
        for parallel in ("pp=2", "fsdp=2,ep=2")
    )
    sw.forward_backward(model, batch)
    alone.backward(batch)
    alone.balance_beside(model)
    sw.save({"model": model}, tmp_path / "saved")
    sw.load({"model": other}, tmp_path / "saved")
    sw.save_pretrained(other, tmp_path / "exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert_same(alone.biases_of(exported), alone.biases_of(alone.model))


@on_ranks(2)
def test_what_cannot_be_balanced_is_refused():
    import peft

    batch, lora = make_batch(), peft.LoraConfig(r=2, target_modules=["o_proj"])
    for plain, message in [
        # Its router's bias changes the experts' weights too.
        (build("gpt-oss", "eager").requires_grad_(False), "have no selection bias"),
        (build("deepseek").bfloat16(), "is torch.bfloat16, in which small steps are rounded away"),
        (peft.get_peft_model(build("deepseek"), lora), "a saved adapter would not have it"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            sw.balance_experts(sw.parallelize(plain, batch, "dp=2"))
    policy = sw.MixedPrecisionPolicy(torch.bfloat16)
    model = sw.parallelize(OneProcess("ernie4_5_moe").model, batch, "fsdp=2", mp_policy=policy)
    with pytest.raises(ValueError, match="is a parameter, so the router gets it in"):
        sw.balance_experts(model)
    model = sw.parallelize(build("deepseek"), batch, "dp=2")
    sw.forward_backward(model, batch)
    with pytest.raises(ValueError, match="rate is a number of at least 0"):
        sw.balance_experts(model, -1)
    sw.balance_experts(model)
    with pytest.raises(RuntimeError, match="has no loads"):
        sw.balance_experts(model)


@pytest.mark.sweep(0)
@on_ranks(2)
def test_an_adapter_that_saves_the_router_has_its_bias(tmp_path):
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["o_proj"], modules_to_save=["gate"])
    model = peft.get_peft_model(build("deepseek"), lora)
    sw.forward_backward(sw.parallelize(model, batch := make_batch(), "fsdp=2,ep=2"), batch)
    sw.balance_experts(model, 0.5)
    sw.save_pretrained(model, tmp_path)
    loaded = peft.PeftModel.from_pretrained(build("deepseek"), tmp_path)
    assert_same(sw.forward_backward(model, batch), loaded(**batch).loss)
    assert loaded(**batch).loss != build("deepseek")(**batch).loss
