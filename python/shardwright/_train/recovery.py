"""Saving, resuming and stopping a training run."""

import json
import math
import signal
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import shardwright as sw
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_first
from shardwright._checkpoint.saved_state import expect_equal_replicas
from shardwright._job.agreement import agree
from shardwright._job.errors import RunError, UsageError
from shardwright._parallel.state import state_of
from shardwright._train import run_folder
from shardwright._train.options import RunOptions
from shardwright._train.trainer import Trainer

_STOPS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def noting_signals() -> Iterator[set[int]]:
    """Defers SIGTERM and SIGINT, and yields the set of those received. A second Ctrl-C raises."""
    received: set[int] = set()

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    previous = {number: signal.signal(number, note) for number in _STOPS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Recovery:
    def __init__(self, trainer: Trainer, options: RunOptions) -> None:
        self._trainer, self._options, self._steps = trainer, options, trainer.options.steps
        self._saving: Future[None] | None = None
        self.saved_step = 0

    def _state(self, step: int) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "data": trainer.data,
            "step": step,
        }

    def resume(self) -> Path | None:
        """Loads the newest checkpoint that is whole, if one was asked for."""
        listed = run_on_first(
            checkpoint_ranks("resume"),
            "the checkpoints to resume from",
            lambda: json.dumps(list(map(str, run_folder.starting_points(self._options)))).encode(),
        )
        problems = []
        for path in json.loads(listed):
            try:
                self.saved_step = sw.load(self._state(0), path)["step"]
            except sw.CheckpointError as error:
                problems.append(error)
                continue
            if self.saved_step > self._steps:
                raise UsageError(
                    f"{path} is at step {self.saved_step}, beyond --steps {self._steps}."
                )
            for problem in problems:
                self._trainer.notify(f"Skipping a checkpoint: {problem}")
            self._trainer.notify(f"Going on from {path}.")
            if self._trainer.data.has_other_source:
                self._trainer.notify(
                    "The samples or the seed are not the checkpoint's, so the data begins anew."
                )
            return Path(path)
        if problems:
            raise UsageError(f"{problems[0]}.")
        return None

    def path_for(self, step: int) -> Path:
        return Path(self._options.out, run_folder.CHECKPOINTS, f"{run_folder.STEP}{step}")

    def expect_finite_weights(self, step: int) -> None:
        weights = [parameter.detach() for parameter in self._trainer.model.parameters()]
        if not math.isfinite(float(torch.nn.utils.get_total_norm(weights))):
            raise RunError(f"step {step} left weights that are not finite. Try a lower --lr.")

    def save(self, step: int) -> None:
        self.wait()
        self.expect_finite_weights(step)
        state = {**self._state(step), "tokenizer": self._trainer.inputs.source.tokenizer}
        self._saving = sw.save(state, self.path_for(step), background=True, keep=self._options.keep)
        self.saved_step = step

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def after_step(self, step: int) -> None:
        options = self._options
        if options.save_every and (step % options.save_every == 0 or step == self._steps):
            self.save(step)
        elif options.check_every and step % options.check_every == 0:
            expect_equal_replicas(self._state(step))

    def agreed_signal(self, received: set[int]) -> int | None:
        """Returns a signal that any rank has received, so that all stop after the same step."""
        mesh = state_of(self._trainer.model).job_mesh
        own = [number in received for number in _STOPS]
        flags = agree(mesh.communicator, mesh.grid, "going on", flags=own).flags
        return next((number for number, flag in zip(_STOPS, flags, strict=True) if flag), None)
