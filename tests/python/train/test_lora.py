"""`train --lora-rank`, against peft in one process."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import shardwright as sw
from commands import command_on_ranks, metrics_in, trainer_for, without_times
from models import build, make_batch
from ranks import on_ranks, ranks_in
from shardwright._hf.causal_lm import byte_tokenizer

SIZES = {"vocab_size": 257, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 192}
RUN = ["--model", "base", "--device", "cpu", "--lora-rank", 4, "--seq-len", 32, "--global-batch", 4]
RUN += ["--data", "texts.jsonl", "--lr", 0.01]
TEXTS = [f"Sample {index} is {'very ' * (index % 4)}short." for index in range(40)]
IDS = make_batch(2, 12)["input_ids"]


def write_base(name="llama", dtype=torch.bfloat16):
    sizes = {"vocab_size": 257, "n_embd": 64} if name == "gpt2" else SIZES
    build(name, tie_word_embeddings=True, **sizes).to(dtype).save_pretrained("base")
    byte_tokenizer(257).save_pretrained("base")
    Path("texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))


def base_model(**options):
    return AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32, **options)


@pytest.fixture
def train(here):
    write_base()
    return lambda *words: here("train", *RUN, *words)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("quantize", [[], ["--quantize", "nf4"]], ids=["lora", "qlora"])
@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2", "pp=2", "cp=2", "fsdp=2,tp=2"])
def test_any_layout_trains_and_merges_as_one_process(train, parallel, quantize):
    words = [*quantize, "--steps", 3, "--merge", "--export-dtype", "fp32"]
    assert train(*words, "--out", "alone") == 0
    command_on_ranks(parallel, "verify", *RUN, *quantize)
    command_on_ranks(parallel, "train", *RUN, *words, "--out", "run")
    for ours, alone in zip(metrics_in("run"), metrics_in("alone"), strict=True):
        assert ours["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-4)
    merged = (load_file(f"{run}/model/model.safetensors") for run in ("run", "alone"))
    torch.testing.assert_close(*merged, rtol=0, atol=2e-4)


def test_experts_take_adapters_under_ep(here):
    write_base("mixtral")
    words = [*RUN, "--lora-targets", "q_proj", "gate_up_proj", "down_proj", "--quantize", "nf4"]
    command_on_ranks("fsdp=2,ep=2", "verify", *words)
    words = [*words[:-2], "--steps", 2, "--save-every", 2, "--export-dtype", "fp32"]
    command_on_ranks("fsdp=2,ep=2", "train", *words, "--merge", "--out", "run")
    assert here("checkpoint", "export", "run", "--out", "adapter") == 0
    adapted = peft.PeftModel.from_pretrained(base_model(), "adapter")
    merged = AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())
    experts = [own.model.layers[0].mlp.experts.down_proj for own in (merged, base_model())]
    assert not torch.equal(*experts)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_peft_loads_the_adapter_and_transformers_the_merged_model(here, name):
    write_base(name)
    assert here("train", *RUN, "--steps", 3, "--save-every", 3, "--out", "run") == 0
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("run/model", dtype=torch.float32)
    expected = adapted(IDS).logits
    assert (expected - base_model()(IDS).logits).abs().max() > 0.01
    assert here("checkpoint", "export", "run", "--out", "copy") == 0
    files = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("copy", "run/model"))
    torch.testing.assert_close(*files, rtol=0, atol=0)
    assert here("train", "--resume", "run", "--merge", "--export-dtype", "fp32") == 0
    assert not list(Path("run/model").glob("adapter*"))
    assert here("checkpoint", "export", "run", "--out", "run/model", "--overwrite") == 2
    merged = AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(merged(IDS).logits, expected, rtol=0, atol=1e-4)


def test_quantized_weights_are_those_of_bitsandbytes(train):
    assert train("--quantize", "nf4", "--steps", 3, "--save-every", 3, "--out", "run") == 0
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = peft.PeftModel.from_pretrained(base_model(quantization_config=settings), "run/model")
    assert train("--resume", "run", "--merge", "--export-dtype", "fp32") == 0
    merged = AutoModelForCausalLM.from_pretrained("run/model")
    # In evaluation, bitsandbytes may compute in bf16.
    torch.testing.assert_close(merged(IDS).logits, theirs.train()(IDS).logits, rtol=0, atol=1e-4)


@on_ranks(ranks_in)
def _check_frozen_weights(folder, parallel, words, sizes):
    trainer = trainer_for(folder, *RUN, *words, "--parallel", parallel)
    trainer.update(1, trainer.compute_gradients(trainer.next_batch()))
    weights = dict(trainer.model.named_parameters())
    frozen = [weight for name, weight in weights.items() if "lora_" not in name]
    assert {weight.dtype for weight in frozen} == sizes
    assert all(weight.grad is None and weight not in trainer.optimizer.state for weight in frozen)
    plan = sw.plan_of(trainer.model)
    assert plan.zero_stage == 3 or not plan.gathered_by


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        (["--dtype", "fp32"], {torch.bfloat16}),
        (["--dtype", "bf16", "--quantize", "nf4"], {torch.bfloat16, torch.uint8, torch.int32}),
    ],
    ids=["lora", "qlora"],
)
def test_frozen_weights_are_held_once_as_they_were_stored(train, words, sizes):
    _check_frozen_weights(folder=Path.cwd(), parallel="dp=2", words=words, sizes=sizes)


def test_a_checkpoint_holds_only_what_trains_and_resumes_exactly(train, capsys):
    assert train("--steps", 4, "--save-every", 2, "--out", "whole") == 0
    stored = load_file(next(Path("whole/checkpoints/step-2").glob("*.safetensors")))
    trained = sum(
        own.numel() for own in load_file("whole/model/adapter_model.safetensors").values()
    )
    assert (
        3 * trained
        <= sum(own.numel() for own in stored.values() if own.is_floating_point())
        < 3.1 * trained
    )
    resume = ["--resume", "whole/checkpoints/step-2", "--out", "rest"]
    assert train(*resume) == 0
    assert list(map(without_times, metrics_in("rest"))) == list(
        map(without_times, metrics_in("whole")[2:])
    )
    shutil.rmtree("rest")
    assert train(*resume, "--lora-alpha", 1) == 2
    assert "--lora-alpha cannot change" in capsys.readouterr().err
    write_base(dtype=torch.float16)
    assert train(*resume) == 2
    assert "were trained on other weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lora-targets", "q_proj", "qproj"], "has qproj, but the model has only embed_tokens"),
        (["--lora-targets", "lm_head"], "whose weight is tied"),
        (["--model", "base/config.json"], "needs a --model with trained weights"),
        (["--model", "run/model", "--overwrite"], "which its adapters need"),
    ],
)
def test_wrong_options_are_refused(train, capsys, words, message):
    if "--overwrite" in words:
        shutil.copytree("base", "run/model")
    assert train(*words, "--out", "run") == 2
    assert message in capsys.readouterr().err


def test_flags_of_lora_need_its_rank(here, capsys):
    for words in (["--merge"], ["--quantize", "nf4"], ["--lora-alpha", 2]):
        assert here("train", *words, "--out", "run") == 2
        assert f"{words[0]} needs --lora-rank" in capsys.readouterr().err
