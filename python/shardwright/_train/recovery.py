"""Saving and resuming a training run."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import shardwright as sw
from shardwright._checkpoint.objects import generators
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_first
from shardwright._checkpoint.saved_state import expect_equal_replicas
from shardwright._hf.model_files import adapter_config_of
from shardwright._hf.stored_weights import listed
from shardwright._hf.untrained import untrained_of
from shardwright._hf.weight_folder import fingerprint_of
from shardwright._job.errors import RunError, UsageError
from shardwright._train import resumed_run, run_folder
from shardwright._train.adapters import trained_weights
from shardwright._train.options import RunOptions
from shardwright._train.run_files import ADAPTER
from shardwright._train.run_writer import RunWriter
from shardwright._train.trainer import Trainer


class Recovery:
    def __init__(self, trainer: Trainer, options: RunOptions, writer: RunWriter) -> None:
        self._trainer, self._options, self._writer = trainer, options, writer
        self._saving: Future[None] | None = None
        stored = trainer.model.state_dict(keep_vars=True)
        self._buffer_names = [name for name, _ in trainer.model.named_buffers() if name in stored]
        self._adapter_facts: dict[str, Any] = {}
        if trainer.options.lora.lora_rank and (base := trainer.inputs.source.weights):
            config = adapter_config_of(trainer.model)
            self._adapter_facts = {"config": config, "base": fingerprint_of(base)}
        self.saved_step = 0
        self.saved_path: Path | None = None

    def _state(self, step: int) -> dict[str, Any]:
        trainer = self._trainer
        trained = {"model": trainer.model}
        if self._adapter_facts:
            buffers = {name: trainer.model.get_buffer(name) for name in self._buffer_names}
            weights = {"weights": trained_weights(trainer.model), "buffers": buffers}
            trained = {ADAPTER: weights | self._adapter_facts}
        return trained | {
            "optimizer": trainer.optimizer,
            "data": trainer.data,
            "step": step,
        }

    def resume(self) -> None:
        """Loads the newest checkpoint that is whole, if one was asked for."""

        def list_paths() -> bytes:
            paths = run_folder.starting_points(self._options.resume, self._options.out)
            return json.dumps(list(map(str, paths))).encode()

        paths = run_on_first(
            checkpoint_ranks("resume"), "the checkpoints to resume from", list_paths
        )
        problems = []
        self._expect_same_adapters(has_checkpoint=bool(json.loads(paths)))
        for path in json.loads(paths):
            try:
                loaded = sw.load(self._state(0), path)
            except sw.CheckpointError as error:
                problems.append(error)
                continue
            self.saved_step = loaded["step"]
            if self._adapter_facts and loaded[ADAPTER]["base"] != self._adapter_facts["base"]:
                raise UsageError(
                    f"the adapters of {path} were trained on other weights than those of "
                    f"{self._trainer.options.model}. Give the run's own --model."
                )
            self._count_steps(path)
            for problem in problems:
                self._trainer.notify(f"Skipping a checkpoint: {problem}")
            self.saved_path = Path(path)
            self._expect_untrained_tensors(self.saved_path)
            self._take_up_changes()
            return
        if problems:
            raise UsageError(f"{problems[0]}.")

    def _expect_same_adapters(self, has_checkpoint: bool) -> None:
        keys = {"lora-rank", "lora-alpha", "lora-targets", "quantize"}
        if has_checkpoint and (changed := keys & (self._options.changed or set())):
            raise UsageError(
                f"--{min(changed)} cannot change when a run resumes. To build on its result, "
                "export that as a whole model, and pass it as --model."
            )

    def _count_steps(self, path: str) -> None:
        trainer, epochs = self._trainer, self._trainer.options.epochs
        if epochs:
            trainer.steps = self.saved_step + trainer.data.steps_left()
        if self.saved_step > trainer.steps:
            end = f"--epochs {epochs:g}" if epochs else f"--steps {trainer.steps}"
            raise UsageError(f"{path} is at step {self.saved_step}, beyond {end}.")

    def _expect_untrained_tensors(self, path: Path) -> None:
        """Refuses a model without the tensors that the run keeps for its export."""

        def list_names() -> bytes:
            return json.dumps(list(resumed_run.stored_untrained(path))).encode()

        names = run_on_first(checkpoint_ranks("resume"), "the untrained tensors", list_names)
        if lost := set(json.loads(names)) - untrained_of(self._trainer.model).tensors.keys():
            raise UsageError(
                f"the run keeps {listed(sorted(lost), 3)} for its export, but --model does not "
                f"give them. Pass what `shardwright checkpoint export {path}` writes as --model."
            )

    def _take_up_changes(self) -> None:
        """Refuses data that has changed unasked, and lets a new seed replace the loaded state."""
        trainer, changed = self._trainer, self._options.changed
        is_cut_anew = (
            changed
            and {"seq-len", "long-documents"} & changed
            and not ("data" in changed or trainer.data.has_other_tokens)
        )
        is_asked_for = changed is None or self._options.new_data or is_cut_anew
        if trainer.data.has_other_samples and not is_asked_for:
            raise UsageError(
                f"the data does not give the samples that {self.saved_path} was trained on. Give "
                "the run's own files, read and tokenised as they were, or pass --new-data to go on "
                "with these from their beginning."
            )
        trainer.notify(f"Going on from {self.saved_path}.")
        if changed is None:
            trainer.notify("It holds no options, so any that its run had must be given again.")
        elif "seed" in changed:
            sw.manual_seed(trainer.options.seed)
        if changed and "model" in changed and not self._adapter_facts:
            trainer.notify("The weights are the checkpoint's, and not those of the new --model.")
        if trainer.data.has_other_source:
            trainer.notify(
                "The samples, their weights or the seed are not the checkpoint's, so the data "
                "begins anew."
                + " Release 0.1.0 read some chats and folders differently."
                * (changed is None)
            )

    def _has_finite_norm(self, order: float) -> bool:
        weights = [
            parameter.detach() for parameter in trained_weights(self._trainer.model).values()
        ]
        return math.isfinite(float(torch.nn.utils.get_total_norm(weights, order)))

    def expect_finite_weights(self, step: int) -> None:
        if not self._has_finite_norm(2):
            raise RunError(f"step {step} left weights that are not finite. Try a lower --lr.")

    def _begin_save(self, state: dict[str, Any], keep: int | None) -> None:
        tokenizer, options = self._trainer.inputs.source.tokenizer, self._writer.stored_options
        path = self._writer.checkpoint_path(state["step"])
        state |= {"tokenizer": tokenizer, "options": options}
        self._saving = sw.save(state, path, background=True, keep=keep)
        self._writer.upload(self._saving)
        self.saved_step, self.saved_path = state["step"], path

    def save(self, step: int) -> None:
        self.wait()
        self.expect_finite_weights(step)
        self._begin_save(
            self._state(step), None if self._writer.has_old_run else self._options.keep
        )
        if self._writer.has_old_run:
            self.wait()
            self._writer.replace_old_run(step)
            self.saved_path = self._writer.checkpoint_path(step)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()
        self._writer.wait()

    def after_step(self, step: int) -> None:
        options = self._options
        if options.save_every and (step % options.save_every == 0 or step == self._trainer.steps):
            self.save(step)
        elif options.check_every and step % options.check_every == 0:
            expect_equal_replicas(self._state(step))

    @contextmanager
    def saving_on_failure(self, step: int) -> Iterator[None]:
        """Saves the step before `step`, if that fails on all ranks before it changes the weights.

        The run may have diverged long before, so this checkpoint replaces no other, and no old run.
        """
        model = self._trainer.model
        state = self._state(step - 1) | {"data": self._trainer.data.state_dict()}
        random_states = [(source, source.get_state()) for source in generators().values()]
        buffers = {name: model.get_buffer(name).detach().clone() for name in self._buffer_names}
        try:
            yield
        except RunError as error:
            self.wait()
            if self.saved_step < step - 1 and self._has_finite_norm(math.inf):
                for generator, random_state in random_states:
                    generator.set_state(random_state)
                for name, values in buffers.items():
                    model.get_buffer(name).detach().copy_(values)
                self._begin_save(state, None)
                self.wait()
            if self.saved_path is None:
                raise
            raise RunError(f"{str(error).removesuffix('.')}. {self.how_to_go_on()}") from error

    def how_to_go_on(self) -> str:
        text = f"--resume goes on from {self.saved_path}"
        if self._writer.has_old_run:
            return f"{text}, with --out and --overwrite. The earlier run is still whole."
        return f"{text}."
