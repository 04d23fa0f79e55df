"""A hosted trainer's checkpoints are those of one process, and resume on any layout."""

import shutil

import pytest
import torch

import shardwright as sw
from ranks import on_ranks
from shardwright._checkpoint import slabs
from shardwright._checkpoint.optimizer_file import load_optimizer_file, save_optimizer_file
from trainer_runs import (
    assert_same_runs,
    assert_same_weights,
    compare_with_one_process,
    log_of,
    run_hosted,
    run_script,
    words_for,
    write_model,
)
from training import Network, mean_square

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5}


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("kind", "model", "lora", "first", "second"),
    [
        ("sft", "mixtral", False, (2, "fsdp=2,ep=2"), (4, "pp=2,tp=2")),
        ("dpo", "llama", True, (4, "fsdp=2,tp=2"), (2, "pp=2")),
    ],
)
def test_a_checkpoint_resumes_on_other_ranks(tmp_path, kind, model, lora, first, second):
    source = write_model(tmp_path / "model", model)

    def words(name, rows, **choices):
        arguments = SAVING | {"gradient_accumulation_steps": 2}
        return words_for(kind, source, tmp_path / name, rows, arguments, lora=lora, **choices)

    run_script(*words("alone", 4))
    run_hosted(ranks=first[0], words=words("first", 4 // first[0]), parallel=first[1], options={})
    assert_same_runs(tmp_path / "first", tmp_path / "alone")
    stored = [
        torch.load(tmp_path / name / "checkpoint-4/optimizer.pt") for name in ("first", "alone")
    ]
    assert stored[0]["param_groups"] == stored[1]["param_groups"]
    torch.testing.assert_close(stored[0]["state"], stored[1]["state"], rtol=1e-3, atol=1e-5)

    shutil.copytree(tmp_path / "first/checkpoint-2", tmp_path / "second/checkpoint-2")
    resumed = words("second", 4 // second[0], resume=True)
    run_hosted(ranks=second[0], words=resumed, parallel=second[1], options={})
    assert_same_weights(tmp_path / "second", tmp_path / "alone")
    losses = [
        [entry["loss"] for entry in log_of(tmp_path / name) if "loss" in entry]
        for name in ("second", "alone")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_checkpoints_go_to_and_from_a_plain_trainer(tmp_path):
    source = write_model(tmp_path / "model", "gpt2")

    def words(name, rows, resume=None):
        resume = resume and str(tmp_path / resume)
        return words_for("trainer", source, tmp_path / name, rows, SAVING, resume=resume)

    run_script(*words("alone", 4))
    resumed = words("split", 1, "alone/checkpoint-2")
    run_hosted(ranks=2, words=resumed, parallel="fsdp=2", options={"global_batch": 4})
    run_script(*words("back", 4, "split/checkpoint-4"))
    for name in ("split", "back"):
        assert_same_weights(tmp_path / name / "final", tmp_path / "alone/final")


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("parallel", "lora"), [("fsdp=2", False), ("pp=2", True)])
def test_the_best_model_is_kept_and_loaded(tmp_path, parallel, lora):
    # Calling the highest loss the best makes an early checkpoint win.
    arguments = SAVING | {"save_steps": 1, "max_steps": 4, "save_total_limit": 2}
    arguments |= {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
    arguments |= {"load_best_model_at_end": True, "greater_is_better": True}
    options = {"zero_stage": 2} if parallel == "fsdp=2" else {}
    compare_with_one_process(
        tmp_path, "trainer", parallel, options=options, arguments=arguments, lora=lora
    )
    assert_same_weights(tmp_path / "split/final", tmp_path / "split/checkpoint-1", 0)


def test_a_run_with_dropout_resumes_exactly(tmp_path):
    source = write_model(tmp_path / "model", attention_dropout=0.3)
    for name, resume in (("whole", None), ("resumed", str(tmp_path / "whole/checkpoint-2"))):
        words = words_for("sft", source, tmp_path / name, 2, SAVING, resume=resume)
        run_hosted(ranks=2, words=words, parallel="tp=2", options={})
    assert_same_weights(tmp_path / "resumed/final", tmp_path / "whole/final", 0)


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_an_optimizers_file_is_written_in_slabs(tmp_path, layout):
    batch, path = {"x": torch.randn(4, 4)}, str(tmp_path / "optimizer.pt")
    reference, model = Network(0), sw.parallelize(Network(0), batch, layout)
    optimizers = [torch.optim.AdamW(own.parameters()) for own in (reference, model, model)]
    mean_square(reference(**batch)).backward()
    sw.forward_backward(model, batch, mean_square)
    for optimizer in optimizers[:2]:
        optimizer.step()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slabs, "SLAB_BYTES", 16)
        save_optimizer_file(optimizers[1], path)
    expected = optimizers[0].state_dict()["state"]
    torch.testing.assert_close(torch.load(path)["state"], expected)
    load_optimizer_file(optimizers[2], path)
    for number, weight in enumerate(model.parameters()):
        moment = optimizers[2].state[weight]["exp_avg"]
        assert sw.layout_of(moment) == sw.layout_of(weight)
        torch.testing.assert_close(moment.full_tensor(), expected[number]["exp_avg"])
