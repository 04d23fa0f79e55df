"""A one-process training script. It names nothing of Shardwright, and tests also run it split.

python trainer_script.py KIND MODEL_FOLDER OUTPUT_FOLDER '{"arguments": {}, "lora": true}'
"""

import json
import random
import sys

import datasets
import peft
import torch
import torch.nn.functional as F
import transformers
import trl

kind, source, output = sys.argv[1:4]
choices = json.loads(sys.argv[4])
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
draws = random.Random(0)


def text(least=2, most=9):
    return "".join(draws.choices("abcdefgh ", k=draws.randint(least, most)))


def tokens():
    return tokenizer(text(4, 14))["input_ids"]


def rows_of(make_row):
    rows = [make_row() for _ in range(29)]
    return datasets.Dataset.from_list(rows[:22]), datasets.Dataset.from_list(rows[22:])


class GradientLog(transformers.TrainerCallback):
    """Logs each gradient's product with a fixed tensor, which any wrong element would change."""

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        entry = {}
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                probe = torch.arange(weight.numel()).view(weight.shape).cos()
                entry[f"gradient/{name}"] = (weight.grad * probe).sum().item()
        state.log_history.append(entry)


class ContrastiveTrainer(transformers.Trainer):
    """Its loss joins the rows, reads the weights before the model runs, and logs."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        scores = -F.cross_entropy(
            outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none"
        ).sum(1)
        loss = (0.1 * scores).logsumexp(0) - 0.2 * scores.mean()
        if model.training:
            self.log({"best_score": scores.max().item()})
        return (loss, outputs) if return_outputs else loss


def mean_prediction(prediction):
    predictions = prediction.predictions
    predictions = predictions[0] if isinstance(predictions, tuple) else predictions
    return {"mean": float(predictions[predictions != -100].mean())}


model_class, config_class = transformers.AutoModelForCausalLM, transformers.TrainingArguments
arguments, others = {}, {}
if kind in ("trainer", "own-loss", "masked"):
    trainer_class = ContrastiveTrainer if kind == "own-loss" else transformers.Trainer
    data = rows_of(lambda: {"input_ids": tokens()})
    others["data_collator"] = transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm=kind == "masked", mlm_probability=0.5
    )
    others["compute_metrics"] = mean_prediction
    if kind == "masked":
        model_class = transformers.AutoModelForMaskedLM
elif kind == "seq2seq":
    trainer_class, config_class = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
    model_class = transformers.AutoModelForSeq2SeqLM
    data = rows_of(lambda: {"input_ids": tokens(), "labels": tokens()})
    others["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer)
    others["compute_metrics"] = mean_prediction
    arguments = {"predict_with_generate": True, "generation_max_length": 5}
elif kind == "sft":
    trainer_class, config_class = trl.SFTTrainer, trl.SFTConfig
    data = rows_of(lambda: {"prompt": text(), "completion": text()})
    arguments = {"max_length": 24, "pad_to_multiple_of": None}
elif kind == "kto":
    trainer_class, config_class = trl.KTOTrainer, trl.KTOConfig
    data = rows_of(lambda: {"prompt": text(), "completion": text(), "label": draws.random() < 0.5})
    arguments = {"pad_to_multiple_of": None}
else:
    trainer_class, config_class = trl.DPOTrainer, trl.DPOConfig
    data = rows_of(lambda: {"prompt": text(), "chosen": text(), "rejected": text()})
    arguments = {"pad_to_multiple_of": None}
    if kind == "reward":
        trainer_class, config_class = trl.RewardTrainer, trl.RewardConfig
        model_class = transformers.AutoModelForSequenceClassification

transformers.set_seed(0)
model = model_class.from_pretrained(source, **({"num_labels": 1} if kind == "reward" else {}))
if choices.get("lora"):
    task = {"reward": "SEQ_CLS", "seq2seq": "SEQ_2_SEQ_LM"}.get(kind, "CAUSAL_LM")
    lora = peft.LoraConfig(
        task_type=task, r=4, target_modules="all-linear", init_lora_weights=False
    )
    if choices["lora"] == "prompt":
        lora = peft.PromptTuningConfig(task_type=task, num_virtual_tokens=3)
    if kind in ("sft", "dpo", "kto", "reward"):
        others["peft_config"] = lora
    else:
        model = peft.get_peft_model(model, lora)

arguments = {
    "output_dir": output,
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "learning_rate": 1e-2,
    # Adam would otherwise magnify the rounding of gradients that are almost zero.
    "adam_epsilon": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    **arguments,
    **choices["arguments"],
}
trainer = trainer_class(
    model=model,
    args=config_class(**arguments),
    train_dataset=data[0],
    eval_dataset=data[1],
    processing_class=tokenizer,
    callbacks=[GradientLog()],
    **others,
)
trainer.train(resume_from_checkpoint=choices.get("resume"))
trainer.evaluate()
if "compute_metrics" in others:
    trainer.log(trainer.predict(data[1]).metrics)
trainer.save_model(f"{output}/final")
trainer.save_state()
