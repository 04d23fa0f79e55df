"""One rank of fine_tuning.py, which runs a step at a time when it is told to.

Its arguments are the port of the benchmark's store, the job's name, its settings as JSON, and the
words of the recipe's command.
"""

import datetime
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

port, name, settings, *words = sys.argv[1:]
store = dist.TCPStore("127.0.0.1", int(port), timeout=datetime.timedelta(hours=1))
started = 0.0


def end_turn(step: int, tokens: int) -> None:
    """A turn runs from the end of one step to the end of the next, with its data and its log."""
    global started
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    report = {"seconds": time.perf_counter() - started, "tokens": tokens, "peak": peak}
    store.set(f"{name}/{step}/{os.environ['RANK']}", json.dumps(report))
    store.wait([f"{name}/{step}/go"])
    started = time.perf_counter()


def run_ours() -> None:
    from shardwright._cli.main import main
    from shardwright._train.run_writer import RunWriter

    write = RunWriter.write

    def write_and_wait(writer: RunWriter, record: Any) -> None:
        write(writer, record)
        # The record counts the tokens of all ranks.
        end_turn(record["step"], record["tokens"] * (dist.get_rank() == 0))

    RunWriter.write = write_and_wait  # type: ignore[method-assign,assignment]
    sys.argv[1:] = [*words, *json.loads(settings), "--save-every=1000"]
    sys.exit(main())


def run_rival() -> None:
    import datasets
    import peft
    import transformers
    import trl

    from shardwright._cli.arguments import parse_arguments

    tokens = [0]

    class Counting(trl.SFTTrainer):
        def get_batch_samples(self, *arguments: Any) -> Any:
            batches, count = super().get_batch_samples(*arguments)
            tokens[0] = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
            return batches, count

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            end_turn(state.global_step, tokens[0])

    recipe = parse_arguments(words)
    usual = {"max_length": recipe.seq_len, "gradient_checkpointing": False, "bf16": False}
    usual |= {"use_cpu": True, "ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    rank = recipe.lora_rank
    trainer = Counting(
        transformers.AutoModelForCausalLM.from_pretrained(recipe.model, dtype=torch.float32),
        trl.SFTConfig(name, learning_rate=recipe.lr, **usual | json.loads(settings)),
        train_dataset=datasets.Dataset.from_list(
            list(map(json.loads, Path("tokens.jsonl").read_text().splitlines()))
        ),
        peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
    )
    trainer.add_callback(Turns)
    trainer.train()


run_ours() if name == "Shardwright" else run_rival()
