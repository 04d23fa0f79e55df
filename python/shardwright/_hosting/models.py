"""The models that a trainer holds. Each is split at its first call, which is then its example."""

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.modules import call_beneath, override, take_calls
from shardwright._compat.subclasses import is_held_in_cpp
from shardwright._hf.interface import hugging_face_models_in
from shardwright._hf.model_methods import allow_accelerate
from shardwright._hosting.calls import by_name, call_as_in_one_process, seeded_apart
from shardwright._hosting.deferred import OwnLossStep
from shardwright._hosting.examples import example_from_prompts
from shardwright._hosting.fused_calls import as_asked_for, with_shifted_labels
from shardwright._hosting.request import Request
from shardwright._hosting.splitting import split_frozen, split_trained, turn_checkpointing_off
from shardwright._model.batch import Batch
from shardwright._model.entries import map_nested_tensors
from shardwright._parallel.accumulation import drop_held_gradients, holding_gradients_back
from shardwright._parallel.state import find_state, state_in_step
from shardwright._step.call_facts import forget_facts


class WeightsInUseError(RuntimeError):
    """The first step has computed with weights before it called the model."""

    def __init__(self, example: Batch) -> None:
        super().__init__(
            "the model cannot be split while a graph refers to its weights. Call the model itself "
            "before anything else computes with them."
        )
        self.example = map_nested_tensors(example, torch.detach)


def _refuse_other_parallelism(model: nn.Module) -> None:
    for owner in hugging_face_models_in(model):
        if getattr(owner, "hf_device_map", None) or getattr(owner, "tp_size", None):
            name = "device_map" if getattr(owner, "hf_device_map", None) else "tp_plan"
            raise ValueError(
                f"remove {name} from from_pretrained, because Shardwright decides where the "
                "weights go, as `parallel` says."
            )
    state = find_state(model)
    if state.replicas.compute_plain if state else any(map(_C.is_distributed, model.parameters())):
        raise ValueError(
            "a trainer cannot take a model that has been split by hand, or that shares modules "
            "with a split one. Remove fully_shard and parallelize_module, and give the layout as "
            "`parallel`."
        )


class TrainersModels:
    """The model that trains, and the frozen ones beside it, such as a reference."""

    def __init__(self, trainer: Any, request: Request) -> None:
        self._trainer, self._request = trainer, request
        self._frozen: list[nn.Module] = []
        self._known: set[nn.Module] = set()
        self._after_split: list[Callable[[], None]] = []
        self._until_split = ExitStack()
        self._own_loss_step: OwnLossStep | None = None
        self._is_splitting = self._holds_gradients = False
        self._step, self._calls_in_step = 0, 0
        self._kept_for_step: list[object] = []

    @property
    def is_split(self) -> bool:
        return find_state(self._trainer.model) is not None

    def watch(self, model: nn.Module) -> None:
        _refuse_other_parallelism(model)
        take_calls(model, functools.partial(self._call, model))

    def prepare(self, model: nn.Module, usual: Callable[[], object]) -> None:
        """Takes a model that accelerate is asked to prepare, as `usual` would."""
        self.watch(model)
        if model is not self._trainer.model and model not in self._frozen:
            self._frozen.append(model)
        with allow_accelerate(model):
            usual()
        # An earlier trainer has split it, and this one may have given it another `forward`.
        if find_state(model) and model not in self._known:
            self._trainer.before_split(model)
            forget_facts(model)
        self._known.add(model)
        # Each call of `train` turns it on again.
        if (state := find_state(model)) and state.plan and state.plan.recomputed:
            turn_checkpointing_off(model)

    @contextmanager
    def splitting_before_generation(self) -> Iterator[None]:
        """A call that `generate` makes has a cache, and so cannot be the example."""
        model = self._trainer.model

        def generate(*arguments: Any, **keywords: Any) -> Any:
            self.split(model, example_from_prompts(model, arguments, keywords))
            return model.generate(*arguments, **keywords)

        with self._until_split:
            if not self.is_split and hasattr(model, "generate"):
                override(vars(model), "generate", generate, self._until_split)
            yield

    def when_split(self, work: Callable[[], None]) -> None:
        if self.is_split:
            work()
        else:
            self._after_split.append(work)

    @contextmanager
    def in_backward(self, ends_step: bool) -> Iterator[None]:
        model = self._trainer.model
        if (state := find_state(model)) is None:
            raise RuntimeError(
                "the loss has been computed without a call of the model itself, so there is "
                "nothing to plan from. Call model(...), and not its forward or its parts alone."
            )
        # A deferred pass is a step of its own, and reduces its gradients itself.
        may_defer = self._own_loss_step or state.pipeline or (state.plan and state.plan.micro_batch)
        holds = not (ends_step or may_defer or self._trainer.may_read_partial_gradients())
        with holding_gradients_back(model) if holds else nullcontext():
            yield
        self._holds_gradients = holds

    def forget_unfinished_step(self) -> None:
        if self._holds_gradients:
            drop_held_gradients(self._trainer.model)
            self._holds_gradients = False

    @contextmanager
    def in_one_pass(self) -> Iterator[OwnLossStep]:
        """For a training step that only scales the model's own loss."""
        self._own_loss_step = step = OwnLossStep()
        try:
            yield step
        finally:
            self._own_loss_step = None

    def _next_seed(self, model: nn.Module) -> int:
        """Depends only on where the training is, so that a resumed run draws the same."""
        if (step := self._trainer.state.global_step) != self._step:
            self._step, self._calls_in_step, self._kept_for_step = step, 0, []
        self._calls_in_step += model.training
        return zlib.crc32(repr((self._trainer.args.seed, step, self._calls_in_step)).encode())

    def _call(self, model: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(call_beneath, model)
        if self._is_splitting or state_in_step() is not None:
            return call(*arguments, **keywords)
        if not (find_state(model) or model in self._frozen or self._trainer.samples_at_work):
            return call(*arguments, **keywords)
        batch = by_name(model, arguments, keywords)
        if find_state(model) is None:
            self.split(model, batch)
        seeded = functools.partial(seeded_apart, self._trainer.args.device, self._next_seed(model))
        if self._own_loss_step and model is self._trainer.model:
            return self._own_loss_step.call(model, batch, seeded)
        given = with_shifted_labels(model, batch)
        output = call_as_in_one_process(model, call, given, seeded, self._kept_for_step)
        return as_asked_for(model, batch, output)

    def split(self, model: nn.Module, example: Batch) -> None:
        """Splits one of the models, and first the one that trains."""
        trainer = self._trainer
        if model is not trainer.model and not self.is_split:
            self.split(trainer.model, example)
        if any(map(is_held_in_cpp, model.parameters())):
            raise WeightsInUseError(example)
        self._until_split.close()
        trainer.accelerator.prepare_model(model)
        example = with_shifted_labels(model, example)
        self._is_splitting = True
        try:
            if model is trainer.model:
                split_trained(trainer, self._request, example, self._frozen)
            else:
                split_frozen(trainer, self._request, example, model)
        finally:
            self._is_splitting = False
        while self._after_split:
            self._after_split.pop(0)()
