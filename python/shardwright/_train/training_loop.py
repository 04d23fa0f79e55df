"""A whole training run: its steps, evaluations, checkpoints and final export."""

import math
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any, TypeAlias

import torch

import shardwright as sw
from shardwright import _C
from shardwright._checkpoint.export import save_merged
from shardwright._hf.stored_weights import listed
from shardwright._job.errors import RunError, StoppedError
from shardwright._parallel.state import state_of
from shardwright._train.adapters import trained_weights
from shardwright._train.batches import count_live_tokens
from shardwright._train.inputs import Inputs
from shardwright._train.metrics import Record
from shardwright._train.options import Notify, RunOptions, TrainerOptions
from shardwright._train.parallel_options import has_next_plan
from shardwright._train.recovery import Recovery
from shardwright._train.run_writer import RunWriter
from shardwright._train.signals import agreed_signal, noting_signals
from shardwright._train.time_use import TimeUse
from shardwright._train.trainer import Trainer

# Given the steps that are done and all steps, it gives a function to call with each step's record.
StepProgress: TypeAlias = Callable[[int, int], AbstractContextManager[Callable[[Record], None]]]

_EXPORT_DTYPES: dict[str | None, Any] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def _run_step(trainer: Trainer, time_use: TimeUse, step: int) -> Record:
    started = time.perf_counter()
    batch = trainer.next_batch()
    data_seconds = time.perf_counter() - started
    with _C.WaitLedger(trainer.device) as ledger:
        loss = trainer.compute_gradients(batch)
        grad_norm = trainer.update(step, loss)
        tokens = count_live_tokens(batch)
        times = time_use.record(started, data_seconds, ledger, tokens)
    loads = {path: load.tolist() for path, load in sw.expert_loads(trainer.model).items()}
    return {
        "step": step,
        "loss": loss,
        "grad_norm": grad_norm,
        "tokens": tokens,
        **times,
        "lr": trainer.learning_rate(step),
        **({"expert_loads": loads} if loads else {}),
    }


def _name_idle_adapters(trainer: Trainer) -> None:
    """A model may read a layer's weight without calling it, as Mamba does with dt_proj."""
    if idle := [name for name, own in trained_weights(trainer.model).items() if own.grad is None]:
        trainer.notify(f"The first step has not used {listed(idle, 4)}.")


def _stop(recovery: Recovery, step: int, number: int) -> StoppedError:
    if recovery.saved_step < step:
        recovery.save(step)
    recovery.wait()
    name = signal.Signals(number).name
    return StoppedError(f"stopped by {name}. {recovery.how_to_go_on()}", number)


def _run_steps(
    trainer: Trainer,
    run: RunOptions,
    recovery: Recovery,
    writer: RunWriter,
    signals: set[int],
    progress: StepProgress,
) -> None:
    done, last = recovery.saved_step, trainer.steps
    time_use = TimeUse(trainer, run.peak_flops)
    job = state_of(trainer.model).job_mesh
    with progress(done, last) as show:
        for step in range(done + 1, last + 1):
            with recovery.saving_on_failure(step):
                record = _run_step(trainer, time_use, step)
            if step == 1 and trainer.options.lora.lora_rank:
                _name_idle_adapters(trainer)
            if trainer.options.eval_data and (step == last or step % (run.eval_every or last) == 0):
                record["eval_loss"] = trainer.evaluate()
            show(record)
            writer.write(record)
            recovery.after_step(step)
            if step < last and (number := agreed_signal(job, signals)):
                raise _stop(recovery, step, number)
    if done < last:
        trainer.notify(time_use.summary())


def _export(trainer: Trainer, run: RunOptions, path: Path) -> None:
    tokenizer, dtype = (
        trainer.inputs.source.tokenizer,
        _EXPORT_DTYPES.get(run.export_dtype, "source"),
    )
    if run.merge:
        save_merged(trainer.model, path, tokenizer, dtype)
    else:
        sw.save_pretrained(trainer.model, path, tokenizer=tokenizer, dtype=dtype)


def _write_run(
    trainer: Trainer, run: RunOptions, writer: RunWriter, progress: StepProgress
) -> None:
    recovery = Recovery(trainer, run, writer)
    recovery.resume()
    if trainer.options.epochs:
        writer.expect_room_for(trainer.steps)
    if (warmup := trainer.options.warmup_steps or 0) > trainer.steps:
        trainer.notify(f"The run ends after {trainer.steps} steps, within its warm-up of {warmup}.")
    trainer.model.train()
    writer.begin(recovery.saved_path, recovery.saved_step, sw.plan_of(trainer.model))
    if writer.has_old_run:
        trainer.notify(
            f"The earlier run stays until this one has a checkpoint or a model. Until then, the "
            f"metrics go to {writer.folder}."
        )
    with noting_signals() as signals:
        try:
            _run_steps(trainer, run, recovery, writer, signals, progress)
        except RunError:
            # The folder stays locked until nothing writes to it.
            recovery.wait()
            raise
        recovery.wait()
        recovery.expect_finite_weights(trainer.steps)
        _export(trainer, run, writer.model_path())
        writer.finish(is_adapter=bool(trainer.options.lora.lora_rank) and not run.merge)


def train(
    options: TrainerOptions, run: RunOptions, inputs: Inputs, notify: Notify, progress: StepProgress
) -> None:
    """Runs or resumes the steps, and writes the metrics, the checkpoints and the model."""
    trainer = Trainer(options, inputs, notify)
    notify(sw.plan_of(trainer.model))
    if has_next_plan(options.plan) and inputs.rank_count > 1:
        notify(sw.explain(trainer.model))
    try:
        with closing(RunWriter(run, options.steps or math.inf)) as writer:
            _write_run(trainer, run, writer, progress)
    except sw.CheckpointError as error:
        raise RunError(f"{error}.") from error
    if (report := trainer.data.loader.report).imbalance_before > 1 + 1e-9:
        notify(
            f"The slowest replica had {report.imbalance_after:.3f} times the average work; dealt "
            f"in order, it would have had {report.imbalance_before:.3f}."
        )
    notify(f"Wrote metrics.jsonl, plan.json and model/ to {run.out}.")
