"""shardwright train"""

import json
import time
from argparse import Namespace

from tqdm import tqdm

import shardwright as sw
from shardwright._cli.inputs import Inputs
from shardwright._cli.launch import is_first_rank
from shardwright._cli.models import save_model
from shardwright._cli.packing import count_live_tokens
from shardwright._cli.trainer import Trainer, say


def train(options: Namespace, inputs: Inputs) -> None:
    trainer = Trainer(options, inputs)
    plan = sw.plan_of(trainer.model)
    say(plan)
    batches = trainer.batches()
    trainer.model.train()
    metrics = options.out / "metrics.jsonl"
    if is_first_rank():
        options.out.mkdir(parents=True, exist_ok=True)
        plan.save(options.out / "plan.json")
        metrics.write_text("")

    with tqdm(range(1, options.steps + 1), unit="step", disable=not is_first_rank()) as progress:
        for step in progress:
            started = time.perf_counter()
            batch = next(batches)
            lr = trainer.schedule.get_last_lr()[0]
            loss = trainer.compute_gradients(batch)
            grad_norm = trainer.update(step, loss)
            seconds = time.perf_counter() - started
            tokens = count_live_tokens(batch)
            progress.set_postfix_str(f"loss {loss:.4f}, {tokens / seconds:,.0f} tokens/s", False)
            if is_first_rank():
                record = {"step": step, "loss": loss, "grad_norm": grad_norm, "tokens": tokens}
                with metrics.open("a") as file:
                    print(json.dumps({**record, "seconds": seconds, "lr": lr}), file=file)

    save_model(trainer.model, inputs.source, options.out / "model")
    say(f"Wrote metrics.jsonl, plan.json and model/ to {options.out}.")
