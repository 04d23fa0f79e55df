"""What changes in `transformers.Trainer`. All of its private methods that we rely on are here."""

import copy
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardwright._checkpoint.optimizer_file import load_optimizer_file, save_optimizer_file
from shardwright._hf.interface import hugging_face_model_behind
from shardwright._hosting.accelerator import HostedAccelerator
from shardwright._hosting.arguments import for_whole_job
from shardwright._hosting.model_files import load_weights, weights_for_first_rank
from shardwright._hosting.models import TrainersModels, WeightsInUseError
from shardwright._hosting.ranks import (
    first_ranks_path,
    is_first_rank,
    on_any_rank,
    rank_count,
    wait_for_all_ranks,
)
from shardwright._hosting.request import Request
from shardwright._hosting.script_state import is_scripts
from shardwright._model.isolation import (
    generator_states,
    python_generator_states,
    set_generator_states,
    set_python_generator_states,
)
from shardwright._tensor.tensor import whole

if TYPE_CHECKING:
    # Its private methods differ between releases.
    Trainer: Any
    TrainingArguments: Any
else:
    from transformers import Trainer, TrainingArguments

_OPTIMIZER_FILE, _SCHEDULER_FILE = "optimizer.pt", "scheduler.pt"
# The trainer acts on its `control` right after these.
_DECIDING_EVENTS = frozenset({"on_step_end", "on_substep_end", "on_epoch_end", "on_evaluate"})


def _agreed(control: Any) -> Any:
    """A callback may decide by the clock, or only on the first rank. Then all ranks follow it."""
    names = [name for name in sorted(vars(type(control))) if name.startswith("should_")]
    flags = on_any_rank("the trainer's next action", [getattr(control, name) for name in names])
    vars(control).update(zip(names, flags, strict=True))
    return control


def _call_event(usual: Any, event: str, *arguments: Any, **keywords: Any) -> Any:
    control = usual(event, *arguments, **keywords)
    return _agreed(control) if event in _DECIDING_EVENTS else control


class Outermost:
    """Comes before the script's class, and so sees its arguments and its whole step."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        def for_job(value: Any) -> Any:
            if not isinstance(value, TrainingArguments):
                return value
            self._given_arguments = for_whole_job(value, rank_count(), self._request.global_batch)
            return self._given_arguments

        keywords = {name: for_job(value) for name, value in keywords.items()}
        super().__init__(*map(for_job, arguments), **keywords)

    def training_step(self, model: nn.Module, inputs: Any, *others: Any, **keywords: Any) -> Any:
        step = functools.partial(super().training_step, model)  # type: ignore[misc]
        with self.at_work(self.args.train_batch_size):
            if not self._models.is_split:
                torch_states, others_states = (
                    generator_states(self.args.device),
                    python_generator_states(),
                )
                try:
                    return whole(step(copy.copy(inputs), *others, **keywords))
                except WeightsInUseError as error:
                    example = error.example
                # The graph has gone with the error, and the step starts again.
                self._models.split(self.model, example)
                set_generator_states(torch_states)
                set_python_generator_states(others_states)
            return whole(step(inputs, *others, **keywords))

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        with self.at_work(self.args.eval_batch_size):
            return super().prediction_step(*arguments, **keywords)  # type: ignore[misc]


class HostedTrainer(Trainer):  # type: ignore[misc]
    """Comes just before `Trainer`, so that a subclass's calls of `super()` arrive here."""

    _request: Request
    _given_arguments: Any = None
    samples_at_work = 0
    """The size of the batch for which the trainer is calling the model. No other call splits it."""

    def __init__(
        self, model: Any = None, args: Any = None, *arguments: Any, **keywords: Any
    ) -> None:
        args = args or TrainingArguments(output_dir="tmp_trainer")
        self._models = TrainersModels(self, self._request)
        args = self.job_arguments(args)
        args.output_dir = type(args.output_dir)(first_ranks_path(args.output_dir))
        super().__init__(model, args, *arguments, **keywords)
        self._models.watch(self.model)
        handler = self.callback_handler
        handler.call_event = functools.partial(_call_event, handler.call_event)

    def job_arguments(self, args: Any) -> Any:
        """A subclass may have copied those that it was given, with either kind of size."""
        given, name = self._given_arguments, "per_device_train_batch_size"
        if given is None:
            return for_whole_job(args, rank_count(), self._request.global_batch)
        if getattr(args, name) == vars(given)[name]:
            return for_whole_job(args, given.device_count, given.global_batch_size)
        return for_whole_job(args, 1, None)

    # What a kind of trainer may add.

    def plan_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Returns the options with which the model that trains is split."""
        return options

    def before_split(self, model: nn.Module) -> None:
        """Gets each model just before it is split."""

    # Ranks

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = HostedAccelerator
        self.accelerator.trainers_models = self._models

    def is_world_process_zero(self) -> bool:
        return is_first_rank()

    is_local_process_zero = is_world_process_zero

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards go there."""

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        super()._maybe_log_save_evaluate(*arguments, **keywords)
        _agreed(self.control)

    def hyperparameter_search(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(
            "each rank would choose trials of its own. Start a job for each trial instead."
        )

    # Steps

    @contextmanager
    def at_work(self, samples: int) -> Iterator[None]:
        before, self.samples_at_work = self.samples_at_work, samples
        try:
            with nullcontext() if before else self._models.splitting_before_generation():
                yield
        finally:
            self.samples_at_work = before

    def has_own(self, name: str) -> bool:
        """Returns whether the script has overridden this method."""
        owners = self, *type(self).__mro__
        return any(is_scripts(vars(owner)[name]) for owner in owners if name in vars(owner))

    def only_scales_own_loss(self) -> bool:
        """Returns whether training reads nothing of the model's output but its loss."""
        owner = hugging_face_model_behind(self.model)
        return (
            getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss
            and self.label_smoother is None
            and self.compute_loss_func is None
            and owner is not None
            and bool(owner.config.return_dict)
        )

    def may_read_partial_gradients(self) -> bool:
        """Returns whether any of the script's code runs between the batches of one step."""
        events = [callback.on_substep_end for callback in self.callback_handler.callbacks]
        return self.has_own("training_step") or any(map(is_scripts, events))

    def training_step(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        step = functools.partial(super().training_step, *arguments, **keywords)
        if not self.only_scales_own_loss():
            return whole(step())
        with self._models.in_one_pass() as own:
            factor: torch.Tensor = step()
        assert own.loss is not None
        return factor * own.loss

    # Files

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = first_ranks_path(self.args.output_dir if output_dir is None else output_dir)
        with weights_for_first_rank(self.model, folder):
            super().save_model(folder, _internal_call=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        super()._save_checkpoint(*arguments, **keywords)
        wait_for_all_ranks("the end of a checkpoint")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_optimizer_file(self.optimizer, os.path.join(output_dir, _OPTIMIZER_FILE))
        if is_first_rank():
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, _SCHEDULER_FILE))

    def _save_rng_state(self, output_dir: str) -> None:
        if is_first_rank():
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        usual = functools.partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        load_weights(model or self.model, resume_from_checkpoint, usual)

    def _load_best_model(self) -> None:
        load_weights(self.model, self.state.best_model_checkpoint, super()._load_best_model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        paths = [os.path.join(checkpoint or "", own) for own in (_OPTIMIZER_FILE, _SCHEDULER_FILE)]
        if checkpoint is None or not all(map(os.path.isfile, paths)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        self._models.when_split(functools.partial(load_optimizer_file, self.optimizer, paths[0]))
        self.lr_scheduler.load_state_dict(torch.load(paths[1], weights_only=True))

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            output = super().train(*arguments, **keywords)
        finally:
            self._models.forget_unfinished_step()
        # The first rank may still be removing checkpoints.
        wait_for_all_ranks("the end of training")
        return output
