"""`sw.trainer` in a script's own hands: what scripts do around training, and what is refused."""

import copy
import dataclasses
import pickle

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import shardwright as sw
from checks import assert_same, whole
from models import build, make_batch
from ranks import on_ranks
from shardwright._hosting.install import host_all_trainers
from trainer_runs import letter_tokenizer
from training import Network

ROWS = [{"input_ids": ids, "labels": ids} for ids in make_batch(8)["input_ids"]]


def arguments(folder, **changes):
    usual = {"per_device_train_batch_size": 2, "max_steps": 2, "learning_rate": 0.1}
    usual |= {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    usual |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "disable_tqdm": True}
    return TrainingArguments(str(folder), use_cpu=True, report_to="none", **usual | changes)


def descend(model, loss_of=lambda model, batch: model(**batch).loss, rows=ROWS, steps=2):
    """Does in plain PyTorch what those arguments ask of two ranks."""
    optimizer = torch.optim.SGD([own for own in model.parameters() if own.requires_grad], 0.1)
    for start in range(0, 4 * steps, 4):
        loss_of(model.train(), transformers.default_data_collator(rows[start:][:4])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_same_weights(model, reference, tolerance=1e-5):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours, whole(theirs), rtol=0, atol=tolerance)


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_a_trained_adapter_generates_and_merges(tmp_path, layout):
    def adapted():
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
        return peft.get_peft_model(build("llama"), config)

    reference, model = descend(adapted()).eval(), adapted()
    sw.trainer(Trainer, layout)(model, arguments(tmp_path), train_dataset=ROWS).train()
    given = {"input_ids": ROWS[0]["input_ids"][None], "max_new_tokens": 3, "use_cache": False}
    assert torch.equal(model.eval().generate(**given), reference.generate(**given))
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same_weights(merged, reference.merge_and_unload())


@on_ranks(2)
def test_a_subclass_may_compute_with_weights_first_and_run_backward_itself(tmp_path):
    def loss_of(model, batch):
        return model.model.norm.weight.square().sum() + model(**batch).loss

    class Own(sw.trainer(Trainer, "tp=2")):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := loss_of(model, inputs)).backward()
            return loss.detach()

    reference, model = descend(build("llama"), loss_of), build("llama")
    Own(model, arguments(tmp_path), train_dataset=ROWS).train()
    assert sw.plan_of(model).parallel == "tp=2"
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_plain_module_trains_on_a_stream_that_can_be_read_once(tmp_path):
    class Regression(Network):
        def forward(self, x):
            return (super().forward(x).square().mean(),)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return remaining

    remaining = iter(rows := [{"x": row} for row in torch.randn(8, 4)])
    reference = descend(Regression(0), lambda model, batch: model(**batch)[0], rows)
    trainer = sw.trainer(Trainer, "fsdp=2")(
        model_init=lambda: Regression(0), args=arguments(tmp_path), train_dataset=Stream()
    )
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), reference.state_dict())


@on_ranks(2)
def test_all_ranks_follow_a_callback_that_decides_on_the_first(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.is_world_process_zero:
                control.should_save = control.should_training_stop = True

    model = sw.parallelize(build("llama"), make_batch(), "fsdp=2")
    # A folder with the time in its name differs between ranks.
    args = arguments(tmp_path / str(torch.distributed.get_rank()))
    trainer = sw.trainer(Trainer)(model, args, train_dataset=ROWS, callbacks=[Stop])
    assert trainer.train().global_step == 1
    assert (tmp_path / "0/checkpoint-1/trainer_state.json").exists()
    assert_same_weights(model, descend(build("llama"), steps=1))


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_bf16_is_as_exact_as_in_one_process(tmp_path, layout):
    def cast_loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch).loss

    exact, plain = descend(build("llama")), descend(build("llama"), cast_loss)
    args = arguments(tmp_path, bf16=True, gradient_checkpointing=True)
    sw.trainer(Trainer, layout)(model := build("llama"), args, train_dataset=ROWS).train()
    assert sw.plan_of(model).recomputed

    def error_of(model):
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        return sum((whole(ours) - theirs).square().sum().item() for ours, theirs in pairs) ** 0.5

    assert 0.5 * error_of(plain) < error_of(model) < 1.5 * error_of(plain)


class SquaredLogits(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(inputs["input_ids"]).logits.square().mean()


@pytest.mark.parametrize("kind", [Trainer, SquaredLogits])
@on_ranks(2)
def test_dropout_is_the_same_under_any_layout(tmp_path, kind):
    models = []
    for layout, options in [("dp=2", {}), ("tp=2", {}), ("pp=2", {}), ("dp=2", {"micro_batch": 1})]:
        models.append(build("gpt2", resid_pdrop=0.3, attn_pdrop=0.3))
        sw.trainer(kind, layout, **options)(models[-1], arguments(tmp_path), None, ROWS).train()
        assert_same_weights(models[-1], models[0])


@on_ranks(2)
def test_an_interrupted_step_leaves_no_gradient_behind(tmp_path):
    class Interrupted(SquaredLogits):
        calls = 0

        def compute_loss(self, *given, **keywords):
            self.calls += 1
            if self.calls == 2:
                raise KeyboardInterrupt
            return super().compute_loss(*given, **keywords)

    args = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    trainer = sw.trainer(Interrupted, "dp=2")(build("llama"), args, train_dataset=ROWS)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()

    def loss_of(model, batch):
        return sum(model(ids).logits.square().mean() for ids in batch["input_ids"].chunk(2))

    assert_same_weights(trainer.model, descend(build("llama"), loss_of))


@on_ranks(2)
def test_the_arguments_count_all_ranks_once(tmp_path):
    hosted, args = sw.trainer(Trainer), arguments(tmp_path)
    own = hosted(build("llama"), args).args
    args.max_steps = 7
    assert (own.max_steps, own.train_batch_size, args.train_batch_size) == (7, 4, 2)
    for again in (args, own, copy.deepcopy(own), dataclasses.replace(own, max_steps=1)):
        assert hosted(build("llama"), again).args.train_batch_size == 4
    assert own.to_dict()["per_device_train_batch_size"] == 2

    class Copying(Trainer):
        def __init__(self, model, args, read):
            rows = read(args)["per_device_train_batch_size"]
            super().__init__(model, arguments(tmp_path, per_device_train_batch_size=rows))

    for read in (
        lambda args: args.to_dict(),
        lambda args: {"per_device_train_batch_size": args.per_device_train_batch_size},
    ):
        assert sw.trainer(Copying)(build("llama"), args, read).args.train_batch_size == 4
    stored = pickle.dumps(own)
    assert b"shardwright" not in stored
    assert pickle.loads(stored).per_device_train_batch_size == 2
    assert sw.trainer(Trainer, global_batch=1)(build("llama"), args).args.train_batch_size == 1


@on_ranks(2)
def test_conflicts_say_what_to_remove(tmp_path):
    hosted = sw.trainer(Trainer, "dp=2")
    conflicts = {"fsdp": True, "deepspeed": {"zero_optimization": {}}, "optim": "adamw_8bit"}
    for name, value in (conflicts | {"auto_find_batch_size": True}).items():
        with pytest.raises(ValueError, match=f"remove {name}="):
            hosted(build("llama"), arguments(tmp_path, **{name: value}))
    (model := build("llama")).hf_device_map = {"": "cpu"}
    with pytest.raises(ValueError, match="remove device_map"):
        hosted(model, arguments(tmp_path))
    with pytest.raises(ValueError, match="Remove fully_shard"):
        hosted(sw.fully_shard(build("llama")), arguments(tmp_path))
    with host_all_trainers("tp=2"), pytest.raises(ValueError, match="Remove one of them"):
        hosted(build("llama"), arguments(tmp_path))
    with pytest.raises(TypeError, match="no option 'zero'"):
        sw.trainer(Trainer, zero=1)
    with pytest.raises(TypeError, match="takes transformers"):
        sw.trainer(nn.Module)


@on_ranks(2)
def test_a_split_model_is_refused_by_a_plain_trainer(tmp_path):
    sw.trainer(Trainer)
    model = sw.parallelize(build("llama"), make_batch(), "tp=2")
    with pytest.raises(RuntimeError, match=r"sw\.trainer\(Trainer\)"):
        Trainer(model, arguments(tmp_path), train_dataset=ROWS).train()
    with pytest.raises(RuntimeError, match="cannot go to a plain Trainer or to accelerate"):
        accelerate.Accelerator(cpu=True).prepare(model)


@on_ranks(2)
def test_a_pipeline_refuses_a_gradient_that_it_could_not_give(tmp_path):
    class OwnBackward(SquaredLogits):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.compute_loss(model, inputs).backward()

    class Switching(SquaredLogits):
        def compute_loss(self, model, inputs, **_):
            loss = super().compute_loss(model, inputs)
            model.eval()
            return loss

    class WithoutCall(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model.forward(**inputs).loss

    class Hooked(SquaredLogits):
        def compute_loss(self, model, inputs, **_):
            with model.model.norm.register_forward_hook(lambda *_: None):
                return super().compute_loss(model, inputs)

    for kind, text in [
        (Hooked, "not what a hook of the model sees"),
        (OwnBackward, r"accelerator\.backward"),
        (Switching, "have changed since the call"),
        (WithoutCall, r"Call model\(\.\.\.\)"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=text):
            sw.trainer(kind, "pp=2")(build("llama"), arguments(tmp_path), None, ROWS).train()


@on_ranks(2)
def test_auto_plans_for_the_largest_training_batch(tmp_path):
    def trained(memory_limit=None, **changes):
        data = datasets.Dataset.from_list([{"input_ids": [3] * size} for size in [8] * 7 + [900]])
        collator = transformers.DataCollatorForLanguageModeling(letter_tokenizer(), mlm=False)
        args = arguments(tmp_path, max_steps=1, gradient_checkpointing=True, **changes)
        hosted = sw.trainer(Trainer, "auto,dp=2", memory_limit=memory_limit, micro_batch=2)
        hosted(model := build("llama"), args, collator, data, data).train()
        return model

    roomy = trained()
    assert not sw.plan_of(roomy).recomputed
    peak = sw.explain(roomy).peak_memory_bytes
    # The first batch alone has a hundredth of the activations, and would fit.
    assert sw.plan_of(trained(peak - 500_000)).recomputed
    evaluated = trained(eval_on_start=True, per_device_eval_batch_size=4)
    assert sw.explain(evaluated).peak_memory_bytes < peak


@pytest.mark.parametrize("effect", ["counts", "stores"])
@on_ranks(2)
def test_micro_batches_refuse_a_model_that_would_notice_them(tmp_path, effect):
    class Noticing(Network):
        calls = 0

        def forward(self, x):
            output = super().forward(x)
            self.calls += effect == "counts"
            self.stored = output.sum(1) if effect == "stores" else None
            return {"scores": output}

    class Own(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs)["scores"].square().mean()

    (model := Noticing(0)).calls = 0
    hosted, rows = sw.trainer(Own, "dp=2", micro_batch=1), [{"x": row} for row in torch.ones(8, 4)]
    with pytest.raises((RuntimeError, ValueError), match="under pp or micro_batch"):
        hosted(model, arguments(tmp_path), None, rows).train()


@on_ranks(2)
def test_a_hook_collects_only_the_scripts_own_call(tmp_path):
    def loss_with_hook(model):
        seen = []
        model.model.layers[0].register_forward_hook(lambda _, __, output: seen.append(output))

        def loss_of(model, batch, **_):
            seen.clear()
            return model(**batch).loss + sum(hidden.square().mean() for hidden in seen)

        return loss_of

    reference, model = build("llama"), build("llama")
    descend(reference, loss_with_hook(reference))
    own = type("Own", (Trainer,), {"compute_loss": staticmethod(loss_with_hook(model))})
    sw.trainer(own, "fsdp=2")(model, arguments(tmp_path), None, ROWS).train()
    assert_same_weights(model, reference)
