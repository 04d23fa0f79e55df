"""A one-process GRPO or RLOO script. It names nothing of Shardwright, and tests also run it split.

python grpo_script.py KIND MODEL_FOLDER OUTPUT_FOLDER '{"arguments": {}, "lora": true}'
"""

import asyncio
import json
import random
import sys

import datasets
import peft
import torch
import transformers
import trl

kind, source, output = sys.argv[1:4]
choices = json.loads(sys.argv[4])
tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
draws = random.Random(0)
calls = []


def text(least=2, most=9):
    return "".join(draws.choices("abcdefgh ", k=draws.randint(least, most)))


class StepLog(transformers.TrainerCallback):
    """Logs each gradient's product with a fixed tensor, which any wrong element would change."""

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        entry = {}
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                probe = torch.arange(weight.numel()).view(weight.shape).cos()
                entry[f"gradient/{name}"] = (weight.grad * probe).sum().item()
        state.log_history.append(entry)


def letters(completion_ids, target, log_metric, log_extra, **_):
    calls.append("letters")
    log_metric("first_token", completion_ids[0][0])
    log_extra("length", list(map(len, completion_ids)))
    return [-abs(sum(ids) % 7 - own) for ids, own in zip(completion_ids, target, strict=True)]


def noisy(completions, **_):
    return [random.random() + torch.rand(()).item() for _ in completions]


async def remote(completions, **_):
    calls.append("remote")
    await asyncio.sleep(0.02)
    return [random.random() if index % 3 else None for index, _ in enumerate(completions)]


async def quick(completion_ids, **_):
    return [ids[-1] % 3 for ids in completion_ids]


def judged(completion_ids, **_):
    """Asks the model that trains."""
    firsts = torch.tensor([[1, ids[0]] for ids in completion_ids])
    return (trainer.model.generate(firsts, max_new_tokens=1, pad_token_id=0)[:, -1] % 5).tolist()


def rollout(prompts, trainer):
    calls.append("rollout")
    completions, _, _ = trainer._generate_single_turn(prompts, None, 1)
    return {
        "prompt_ids": tokenizer(prompts)["input_ids"],
        "completion_ids": completions,
        "logprobs": None,
    }


def failing(**_):
    raise ZeroDivisionError("no reward today")


def roll(sides: int) -> int:
    """Rolls a die.

    Args:
        sides: How many it has.
    """
    calls.append("roll")
    return random.randrange(sides)


class Counter:
    def reset(self, **_):
        calls.append("reset")
        self.count = random.randrange(90)
        return f" {self.count}"

    async def add(self, sides: int) -> int:
        """Adds a die's roll.

        Args:
            sides: How many it has.
        """
        self.count += random.randrange(sides)
        return self.count

    def get_reward(self):
        return self.count / 50


trainer_class, config_class = trl.GRPOTrainer, trl.GRPOConfig
if kind == "rloo":
    trainer_class, config_class = trl.RLOOTrainer, trl.RLOOConfig


class FixedCompletions(trainer_class):
    def _generate_single_turn(self, prompt_ids, *others, **keywords):
        fixed = [tokenizer(text(1, 6))["input_ids"] + [2] for _ in prompt_ids]
        return fixed if kind == "rloo" else (fixed, None, None)


class CallingTools(trainer_class):
    def _generate_single_turn(self, prompt_ids, images, num_generations):
        if num_generations == 1:
            return super()._generate_single_turn(prompt_ids, images, num_generations)
        requests = [{"name": name, "arguments": {"sides": 90}} for name in ("roll", "add")]
        texts = [f"<tool_call>\n{json.dumps(own)}\n</tool_call><|im_end|>" for own in requests]
        return [tokenizer(texts[at % 2])["input_ids"] for at in range(len(prompt_ids))], None, None


others = {}
rows = [{"prompt": text(), "target": draws.randrange(7)} for _ in range(16)]
if choices.get("fixed"):
    trainer_class = FixedCompletions
if choices.get("tools"):
    trainer_class, others = CallingTools, {"tools": [roll], "environment_factory": Counter}
    tokenizer.chat_template = trl.chat_template_utils.qwen3_chat_template
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
if choices.get("rollout"):
    others["rollout_func"] = rollout
if choices.get("lora"):
    others["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")

transformers.set_seed(0)
rewards = [
    transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
    if name == "model"
    else globals()[name]
    for name in choices.get("rewards", ["letters"])
]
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
    "num_generations": 4,
    "max_completion_length": 5,
    **choices["arguments"],
}
trainer = trainer_class(
    model=transformers.AutoModelForCausalLM.from_pretrained(source),
    reward_funcs=rewards,
    args=config_class(**arguments),
    train_dataset=datasets.Dataset.from_list(rows[:14]),
    eval_dataset=datasets.Dataset.from_list(rows[14:]),
    processing_class=tokenizer,
    callbacks=[StepLog()],
    **others,
)
trainer.train(resume_from_checkpoint=choices.get("resume"))
trainer.evaluate()
trainer.save_model(f"{output}/final")
trainer.save_state()
