"""The models that a trainer holds. Each is split at its first call, which is then its example."""

import functools
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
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
from shardwright._hosting.fused_calls import as_asked_for, with_shifted_labels
from shardwright._hosting.planning import (
    autocast_policy,
    example_from_prompts,
    turn_checkpointing_off,
    with_longest_rows,
)
from shardwright._hosting.ranks import is_first_rank
from shardwright._hosting.request import Request
from shardwright._model import initialize
from shardwright._model.batch import Batch
from shardwright._model.blocks import find_blocks
from shardwright._model.entries import map_nested_tensors
from shardwright._model.isolation import restoring_generators
from shardwright._parallel.accumulation import drop_held_gradients, holding_gradients_back
from shardwright._parallel.generation import generate_plain_tensors
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._parallel.queries import plan_of
from shardwright._parallel.state import find_state, state_in_step, state_of
from shardwright._plan import modes
from shardwright._plan.options import Options
from shardwright._plan.plan import Plan

# These say how to hold weights and how to attend, and so apply to a frozen model too.
_FOR_FROZEN_MODELS = ("device_type", "mp_policy", "offload_policy", "cluster", "cp_method")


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
            "a trainer cannot take a model that has been split by hand. Remove fully_shard and "
            "parallelize_module, and give the layout as `parallel`."
        )


class TrainersModels:
    """The model that trains, and the frozen ones beside it, such as a reference."""

    def __init__(self, trainer: Any, request: Request) -> None:
        self._trainer, self._request = trainer, request
        self._frozen: list[nn.Module] = []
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
        if not (find_state(model) or model in self._frozen or self._trainer.is_at_work):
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
        """Splits one of the models. A frozen one gets the degrees of the one that trains."""
        trained = self._trainer.model
        if any(map(is_held_in_cpp, model.parameters())):
            raise WeightsInUseError(example)
        self._until_split.close()
        self._trainer.accelerator.prepare_model(model)
        if model is trained:
            self._parallelize(
                model, self._longest(example), self._request.parallel, self._options()
            )
            if is_first_rank():
                print(f"shardwright: {plan_of(model).parallel}", file=sys.stderr, flush=True)
            while self._after_split:
                self._after_split.pop(0)()
            return
        if not self.is_split:
            self.split(trained, example)
        given = self._request.options
        options = {name: given[name] for name in _FOR_FROZEN_MODELS if name in given}
        degrees = dict(plan_of(trained).degrees)
        # Another architecture may have no experts.
        if type(model) is not type(next(iter(hugging_face_models_in(trained)), trained)):
            degrees["ep"] = 1
        turn_checkpointing_off(model)
        parallel = ",".join(f"{name}={degree}" for name, degree in degrees.items())
        self._parallelize(model, example, parallel, options | {"needs_whole_batch": True})

    def _searches(self) -> bool:
        parallel, limit = self._request.parallel, self._request.options.get("memory_limit")
        return limit is not None or (isinstance(parallel, str) and modes.is_automatic(parallel))

    def _longest(self, example: Batch) -> Batch:
        if not self._searches():
            return example
        trainer, config = self._trainer, getattr(self._trainer.model, "config", None)
        limits = (
            getattr(trainer.args, "max_length", None),
            getattr(config, "max_position_embeddings", None),
        )
        return with_longest_rows(example, trainer.train_dataset, *limits)

    def _options(self) -> dict[str, Any]:
        trainer, options = self._trainer, dict(self._request.options)
        model, args = trainer.model, trainer.args
        if any(True for _ in find_blocks(model)):
            is_asked = getattr(args, "activation_checkpointing", args.gradient_checkpointing)
            if (turn_checkpointing_off(model) or is_asked) and options.get("recompute") is None:
                options["recompute"] = "full"
        weights = (weight for frozen in self._frozen for weight in frozen.parameters())
        options["frozen_bytes"] = sum(weight.numel() * weight.element_size() for weight in weights)
        options["needs_whole_batch"] = not trainer.only_scales_own_loss()
        result: dict[str, Any] = trainer.plan_options(options)
        return result

    def _parallelize(
        self, model: nn.Module, example: Batch, parallel: str | Plan, options: dict[str, Any]
    ) -> None:
        args = self._trainer.args
        options["device_type"] = options.get("device_type") or args.device.type
        text = parallel.parallel if isinstance(parallel, Plan) else parallel
        may_shard = modes.is_automatic(text) or modes.names(text, "fsdp")
        accelerator, needs_autocast = self._trainer.accelerator, False
        if may_shard and options.get("mp_policy") is None:
            options["mp_policy"] = autocast_policy(model, accelerator.mixed_precision)
            needs_autocast = options["mp_policy"] is not None
        self._trainer.before_split(model)
        self._is_splitting = True
        try:
            with (
                restoring_generators(args.device, True),
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(args.device.type, enabled=False),
            ):
                parallelize_and_fill(
                    model,
                    with_shifted_labels(model, example),
                    parallel,
                    Options(**options),
                    initialize.initialize,
                )
        finally:
            self._is_splitting = False
        generate_plain_tensors(model, accelerator.autocast if needs_autocast else nullcontext)
        # A trainer accumulates by itself, and so a micro-batch must not change the result.
        state = state_of(model)
        state.plan = state.plan and replace(state.plan, accumulates=False)
