"""GRPO and RLOO, alone and split: completions, rewards, logs, gradients and weights agree."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import datasets
import pandas
import pytest
import torch.distributed as dist
import trl

import shardwright as sw
from ranks import on_ranks
from shardwright._hosting.install import host_all_trainers
from trainer_runs import (
    assert_same_logs,
    assert_same_weights,
    files_in,
    log_of,
    run_script,
    words_for,
    write_model,
)

SCRIPT = Path(__file__).parents[1] / "grpo_script.py"
ACCUMULATING = {"gradient_accumulation_steps": 2}
WITH_REFERENCE = {"beta": 0.5}
REUSING = {"num_iterations": 2, "epsilon": 0.02}


def script_words(folder, output, rows, kind="grpo", **choices):
    return SCRIPT, *words_for(kind, folder / "model", folder / output, rows, **choices)[1:]


def run_split(words, parallel, **options):
    with host_all_trainers(parallel, **options), contextlib.redirect_stdout(None):
        return run_script(*words)


@on_ranks(lambda ranks, **_: ranks)
def run_hosted(ranks, words, parallel, options, calls=None):
    variables = run_split(words, parallel, **options)
    trainer, logs = variables["trainer"], [None] * ranks
    dist.all_gather_object(logs, trainer._logs["advantages"])
    assert all(own == logs[0] for own in logs)
    assert calls is None or variables["calls"] == (calls if dist.get_rank() == 0 else [])
    models = [trainer.model, trainer.ref_model, *trainer.reward_funcs]
    for model in filter(lambda own: hasattr(own, "parameters"), models):
        assert sw.plan_of(model).parallel == sw.plan_of(trainer.model).parallel
    assert "Generating takes" in str(sw.explain(trainer.model))
    assert ("frozen models" in str(sw.explain(trainer.model))) == (
        sum(hasattr(own, "parameters") for own in models) > 1
    )


def assert_same_runs(actual, expected, tolerance=1e-4):
    assert files_in(actual) == files_in(expected)
    assert_same_logs(log_of(actual), log_of(expected), tolerance)
    assert_same_weights(actual, expected, tolerance)
    for path in expected.rglob("*.parquet"):
        ours, theirs = map(pandas.read_parquet, (actual / path.relative_to(expected), path))
        pandas.testing.assert_frame_equal(ours, theirs)


def compare(folder, parallel, ranks=2, model="llama", options=(), rows=None, **choices):
    write_model(folder / "model", model)
    calls = run_script(*script_words(folder, "alone", 4, **choices))["calls"]
    assert ("roll" in calls and "reset" in calls) == ("tools" in choices)
    words = script_words(folder, "split", rows or 4 // ranks, **choices)
    run_hosted(ranks=ranks, words=words, parallel=parallel, options=dict(options), calls=calls)
    assert_same_runs(folder / "split", folder / "alone")


ON_FIXED_COMPLETIONS = {
    "fsdp=2,tp=2": {"ranks": 4, "arguments": WITH_REFERENCE | ACCUMULATING | REUSING},
    "pp=2": {"lora": True, "arguments": WITH_REFERENCE | REUSING},
    "cp=2": {
        "rollout": True,
        "arguments": {"loss_type": "grpo", "top_entropy_quantile": 0.5, "entropy_coef": 0.1},
    },
}


@pytest.mark.parametrize("parallel", ON_FIXED_COMPLETIONS)
def test_fixed_completions_train_as_in_one_process(tmp_path, parallel):
    compare(tmp_path, parallel, fixed=True, **ON_FIXED_COMPLETIONS[parallel])


SAMPLED = {
    "auto": {
        "rewards": ["letters", "noisy", "remote", "quick"],
        "arguments": WITH_REFERENCE | {"log_completions": True, "generation_batch_size": 8},
    },
    "fsdp=2": {"lora": True, "rewards": ["model", "judged"], "arguments": WITH_REFERENCE},
    "fsdp=2,ep=2": {
        "model": "mixtral",
        "options": {"global_batch": 4},
        "rows": 1,
        "arguments": {"per_device_eval_batch_size": 8},
    },
    "tp=2": {"kind": "rloo", "arguments": WITH_REFERENCE | ACCUMULATING},
    "pp=2": {"rewards": ["model"], "arguments": {"cast_lm_head_to_fp32": True, "max_steps": 2}},
    "dp=2": {
        "tools": True,
        "arguments": {
            "max_completion_length": 200,
            "generation_kwargs": {"max_new_tokens": 3},
            "max_steps": 1,
        },
    },
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("parallel", SAMPLED)
def test_its_own_samples_are_those_of_one_process(tmp_path, parallel):
    compare(tmp_path, parallel, **SAMPLED[parallel])


def test_a_run_resumes_on_other_ranks(tmp_path):
    write_model(tmp_path / "model")
    arguments = WITH_REFERENCE | {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    choices = {"arguments": arguments | REUSING, "rewards": ["letters", "noisy"]}
    run_script(*script_words(tmp_path, "alone", 4, **choices))
    words = script_words(tmp_path, "split", 2, **choices)
    run_hosted(ranks=2, words=words, parallel="tp=2", options={})
    checkpoint = str(tmp_path / "split" / "checkpoint-2")
    words = script_words(tmp_path, "resumed", 1, resume=checkpoint, **choices)
    run_hosted(ranks=4, words=words, parallel="fsdp=4", options={})
    assert_same_weights(tmp_path / "resumed" / "final", tmp_path / "alone" / "final")


@on_ranks(2)
def expect_errors(folder):
    for name in ("use_vllm", "use_transformers_continuous_batching", "use_liger_kernel"):
        with pytest.raises(ValueError, match=f"remove {name}=True from the GRPOConfig"):
            run_split(script_words(folder, "split", 2, arguments={name: True}), "fsdp=2")
    with pytest.raises(ValueError, match=r"`generation_batch_size` \(2\) must be divisible"):
        run_split(script_words(folder, "split", 1), "fsdp=2")
    with pytest.raises(ValueError, match="DistillationTrainer cannot train a split model"):
        sw.trainer(trl.DistillationTrainer)(str(folder / "model"))
    with pytest.raises(ZeroDivisionError, match="no reward today"):
        run_split(script_words(folder, "split", 2, rewards=["failing", "model"]), "fsdp=2")


def test_every_rank_raises_what_cannot_work(tmp_path):
    write_model(tmp_path / "model")
    expect_errors(folder=tmp_path)


@on_ranks(2)
def size_batches(folder):
    def trainer_for(global_batch=None, **sizes):
        kind = sw.trainer(trl.GRPOTrainer, "dp=2", global_batch=global_batch)
        fixed = {"use_cpu": True, "bf16": False, "report_to": "none", "num_generations": 4}
        config = trl.GRPOConfig(str(folder / "out"), **fixed, **sizes)
        prompts = datasets.Dataset.from_dict({"prompt": ["a"]})
        # TRL would otherwise report the trainer to the Hub.
        with mock.patch.dict(os.environ, CI="1"):
            return kind(str(folder / "model"), len, config, prompts)

    def sizes_for(*arguments, **keywords):
        args = trainer_for(*arguments, **keywords).args
        return args.generation_batch_size, args.steps_per_generation

    assert sizes_for(per_device_train_batch_size=1, steps_per_generation=2) == (4, 2)
    assert sizes_for(per_device_train_batch_size=2, generation_batch_size=24) == (24, 6)
    assert sizes_for(8, per_device_train_batch_size=2, generation_batch_size=24) == (24, 3)
    assert sizes_for(8, per_device_train_batch_size=2, gradient_accumulation_steps=2) == (16, 2)
    with pytest.raises(
        ValueError, match=r"whole groups of num_generations=4\. Change global_batch"
    ):
        sizes_for(3, per_device_train_batch_size=2)


def test_a_generation_batch_counts_for_the_whole_job(tmp_path):
    write_model(tmp_path / "model")
    size_batches(folder=tmp_path)


def test_an_adapter_generates_on_weights_gathered_in_bf16(tmp_path):
    write_model(tmp_path / "model")
    choices = {"lora": True, "arguments": {"bf16": True, "max_steps": 1}}
    run_script(*script_words(tmp_path, "alone", 4, **choices))
    words = script_words(tmp_path, "split", 2, **choices)
    run_hosted(ranks=2, words=words, parallel="fsdp=2", options={})
    ours, theirs = (log_of(tmp_path / name)[1] for name in ("split", "alone"))
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.05)
