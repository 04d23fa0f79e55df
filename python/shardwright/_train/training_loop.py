"""shardwright train"""

import signal
import time
from argparse import Namespace
from typing import Any

import torch
from tqdm import tqdm

import shardwright as sw
from shardwright import _C
from shardwright._job.errors import RunError, StoppedError
from shardwright._job.local_ranks import is_first_rank, say
from shardwright._plan.modes import is_automatic
from shardwright._train import run_folder
from shardwright._train.inputs import Inputs
from shardwright._train.metrics import metrics_writer
from shardwright._train.packing import count_live_tokens
from shardwright._train.parallel_options import given_plan
from shardwright._train.recovery import Recovery, noting_signals
from shardwright._train.time_use import TimeUse
from shardwright._train.trainer import Trainer

_EXPORT_DTYPES: dict[str, Any] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def _run_step(trainer: Trainer, time_use: TimeUse, step: int) -> dict[str, Any]:
    started = time.perf_counter()
    batch = trainer.next_batch()
    data_seconds = time.perf_counter() - started
    with _C.WaitLedger(trainer.device) as ledger:
        loss = trainer.compute_gradients(batch)
        grad_norm = trainer.update(step, loss)
        tokens = count_live_tokens(batch)
        times = time_use.record(started, data_seconds, ledger, tokens)
    loads = {path: own.tolist() for path, own in sw.expert_loads(trainer.model).items()}
    return {
        "step": step,
        "loss": loss,
        "grad_norm": grad_norm,
        "tokens": tokens,
        **times,
        "lr": trainer.learning_rate(step),
        **({"expert_loads": loads} if loads else {}),
    }


def _evaluates_after(options: Namespace, step: int) -> bool:
    is_due = step == options.steps or step % (options.eval_every or options.steps) == 0
    return is_due and options.eval_data is not None


def _stop(recovery: Recovery, step: int, number: int) -> StoppedError:
    if recovery.saved_step < step:
        recovery.save(step)
    recovery.wait()
    name = signal.Signals(number).name
    return StoppedError(
        f"stopped by {name}. --resume goes on from {recovery.path_for(step)}.", number
    )


def _run_steps(trainer: Trainer, recovery: Recovery, signals: set[int]) -> None:
    options, done = trainer.options, recovery.saved_step
    steps, time_use = range(done + 1, options.steps + 1), TimeUse(trainer)
    progress = tqdm(
        steps, initial=done, total=options.steps, unit="step", disable=not is_first_rank()
    )
    with progress, metrics_writer(options) as write:
        for step in progress:
            record = _run_step(trainer, time_use, step)
            if _evaluates_after(options, step):
                record["eval_loss"] = trainer.evaluate()
                if is_first_rank():
                    progress.write(f"step {step}: evaluation loss {record['eval_loss']:.4f}")
            speed = record["tokens"] / record["seconds"]
            progress.set_postfix_str(f"loss {record['loss']:.4f}, {speed:,.0f} tokens/s", False)
            write(record)
            recovery.after_step(step)
            if step < options.steps and (number := recovery.agreed_signal(signals)):
                raise _stop(recovery, step, number)
    if steps:
        say(time_use.summary())


def train(options: Namespace, inputs: Inputs) -> None:
    trainer = Trainer(options, inputs)
    plan, recovery = sw.plan_of(trainer.model), Recovery(trainer)
    say(plan)
    if (
        isinstance(given_plan(options), str)
        and is_automatic(options.parallel)
        and inputs.rank_count > 1
    ):
        say(sw.explain(trainer.model))
    start = recovery.resume()
    trainer.model.train()
    if is_first_rank():
        run_folder.begin_run(options, start, recovery.saved_step)
        plan.save(options.out / run_folder.PLAN)
    try:
        with noting_signals() as signals:
            _run_steps(trainer, recovery, signals)
            recovery.wait()
            recovery.expect_finite_weights(options.steps)
            sw.save_pretrained(
                trainer.model,
                options.out / run_folder.MODEL,
                tokenizer=inputs.source.tokenizer,
                dtype=_EXPORT_DTYPES.get(options.export_dtype, "source"),
            )
    except sw.CheckpointError as error:
        raise RunError(f"{error}.") from error
    if (report := trainer.data.loader.report).imbalance_before > 1 + 1e-9:
        say(
            f"The slowest replica had {report.imbalance_after:.3f} times the average work; dealt "
            f"in order, it would have had {report.imbalance_before:.3f}."
        )
    say(f"Wrote metrics.jsonl, plan.json and model/ to {options.out}.")
