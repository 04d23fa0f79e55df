"""Each trainer, alone and split: logs, gradients, evaluation, files and final weights agree."""

import pytest
import torch

from ranks import on_ranks
from shardwright._hosting.install import host_all_trainers
from shardwright._parallel.state import state_in_step
from trainer_runs import compare_with_one_process, run_script, words_for, write_model

ACCUMULATING = {"gradient_accumulation_steps": 2}
CASES = {
    "trainer-fsdp": ("trainer", "fsdp=2", {"arguments": ACCUMULATING}),
    "trainer-pp-lora": ("trainer", "pp=2", {"lora": True, "arguments": ACCUMULATING}),
    "trainer-ep": ("trainer", "dp=2,ep=2", {"model": "mixtral"}),
    "random-collator-auto": ("masked", "auto", {"model": "bert", "arguments": ACCUMULATING}),
    "own-loss-tp": ("own-loss", "tp=2", {"arguments": ACCUMULATING}),
    "own-loss-pp": ("own-loss", "pp=2", {}),
    "own-loss-micro-batches": ("own-loss", "dp=2", {"options": {"micro_batch": 1}}),
    "seq2seq-tp": ("seq2seq", "tp=2", {"model": "t5"}),
    "seq2seq-pp-generating-first": (
        "seq2seq",
        "pp=2",
        {"model": "t5", "arguments": {"eval_on_start": True, "max_steps": 1}},
    ),
    "seq2seq-fsdp-lora": ("seq2seq", "fsdp=2", {"model": "t5", "lora": True}),
    "sft-dp": ("sft", "dp=2", {"arguments": ACCUMULATING}),
    "sft-fsdp-tp-tied": ("sft", "fsdp=2,tp=2", {"ranks": 4, "model": "llama-9-heads"}),
    "sft-cp-packing": ("sft", "cp=2", {"arguments": {"packing": True}}),
    "sft-pp": ("sft", "pp=2", {"arguments": ACCUMULATING}),
    "sft-ep": ("sft", "fsdp=2,ep=2", {"model": "mixtral"}),
    "sft-fsdp-prompt-tuning": ("sft", "fsdp=2", {"lora": "prompt"}),
    "sft-auto-lora": ("sft", "auto", {"lora": True}),
    "dpo-fsdp": (
        "dpo",
        "fsdp=2",
        {"arguments": {"sync_ref_model": True, "ref_model_sync_steps": 2}},
    ),
    "dpo-pp-lora": ("dpo", "pp=2", {"lora": True}),
    "dpo-dp-lora": ("dpo", "dp=2", {"lora": True, "arguments": ACCUMULATING}),
    "dpo-zero-1": ("dpo", "fsdp=2", {"options": {"zero_stage": 1}, "arguments": ACCUMULATING}),
    "dpo-tp-precomputed": ("dpo", "tp=2", {"arguments": {"precompute_ref_log_probs": True}}),
    "kto-pp": ("kto", "pp=2", {}),
    "kto-fsdp-lora": ("kto", "fsdp=2", {"lora": True}),
    "reward-cp": ("reward", "cp=2", {}),
    "reward-tp-lora": ("reward", "tp=2", {"lora": True}),
}


@pytest.mark.sweep(12)
@pytest.mark.parametrize("case", CASES)
def test_a_script_gives_what_it_gives_alone(tmp_path, case):
    kind, parallel, choices = CASES[case]
    compare_with_one_process(tmp_path, kind, parallel, **choices)


@pytest.mark.sweep(0)
def test_torch_compile_compiles_the_blocks(tmp_path):
    asked = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 2}
    compare_with_one_process(tmp_path, "trainer", "fsdp=2", arguments=asked)


@on_ranks(2)
def count_passes(words):
    rows = []

    def note(module, arguments):
        if isinstance(module, torch.nn.Embedding) and state_in_step() is not None:
            rows.append(len(arguments[0]))

    with host_all_trainers("pp=2"), torch.nn.modules.module.register_module_forward_pre_hook(note):
        run_script(*words)
    assert set(rows) == {1}


def test_a_pipeline_runs_both_passes_of_trl_in_micro_batches(tmp_path):
    source = write_model(tmp_path / "model")
    count_passes(words=words_for("sft", source, tmp_path / "out", 2, {"max_steps": 1}))
