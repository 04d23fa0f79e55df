"""Calls of a model that keep no graph, and whose backward pass is a step of forward_backward.

That is how a pipeline, or micro-batches, serve a loss that the trainer computes outside the model.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright._compat.autograd import version_of
from shardwright._hosting.script_state import refusing_counters, scripts_hooks
from shardwright._model.batch import Batch, count_rows
from shardwright._model.calls import tensor_attributes
from shardwright._model.entries import map_nested_tensors
from shardwright._model.isolation import SavedState
from shardwright._model.row_facts import switches_of
from shardwright._model.tracked_loss import newly_stored
from shardwright._parallel.state import state_of
from shardwright._step.call_facts import facts_of_call
from shardwright._step.forward_backward import forward_backward
from shardwright._step.output_losses import KeptOutput, OutputGradients
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole

Gradients: TypeAlias = Sequence[torch.Tensor | None]
# Gives the generators the states with which a call has begun.
Seeded: TypeAlias = Callable[[], AbstractContextManager[object]]

_WITHOUT_GRAPH = (
    "under pp or micro_batch only the model's outputs get gradients, and not what {}. Return it "
    "from the model, or use another layout."
)

# Autograd may run a node on a thread of its own, from which a step cannot run.
_waiting: list[list[Callable[[], None]]] = []


@contextmanager
def running_deferred_passes() -> Iterator[None]:
    """Runs the steps that a backward pass within it has asked for."""
    passes: list[Callable[[], None]] = []
    _waiting.append(passes)
    try:
        yield
    finally:
        _waiting.pop()
    with torch.enable_grad():
        for run in passes:
            run()


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, run: Callable[[Gradients], None], values: list[torch.Tensor], _: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        context.run = run
        context.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        if not _waiting or torch.is_grad_enabled():
            raise RuntimeError(
                "under pp or micro_batch, a call of the model keeps no graph, and its gradients "
                "come only from the trainer's accelerator.backward(loss). Use that, or another "
                "layout."
            )
        _waiting[-1].append(functools.partial(context.run, gradients))
        return None, None, None


def _leading_to(run: Callable[[Gradients], None], values: list[torch.Tensor]) -> Any:
    return _Deferred.apply(run, values, torch.zeros((), requires_grad=True))


def is_cut_up(model: nn.Module, batch: Batch) -> bool:
    state = state_of(model)
    size = state.plan.micro_batch if state.plan else None
    return bool(state.pipeline or (size and size * state.replicas.count < count_rows(batch)))


class OwnLossStep:
    """Serves a trainer that only scales the model's own loss, in one pass.

    The trainer computes with 1 in the place of the loss, and so tells its factor.
    """

    def __init__(self) -> None:
        self.loss: torch.Tensor | None = None

    def call(self, model: nn.Module, batch: Batch, seeded: Seeded) -> dict[str, torch.Tensor]:
        state = state_of(model)

        def run(gradients: Gradients) -> None:
            factor = state.replicas.gradient_factor * float(gradients[0])  # type: ignore[arg-type]
            with (
                seeded(),
                state.using(replace(state.replicas, gradient_factor=factor)),
                refusing_counters(model) if is_cut_up(model, batch) else nullcontext(),
            ):
                self.loss = forward_backward(model, batch)

        return {"loss": _leading_to(run, [torch.ones((), device=state.job_mesh.device)])[0]}


def _condition_of(model: nn.Module) -> Hashable:
    """Returns what must not change between two runs, if they are to compute the same."""
    weights = tuple((version_of(weight), weight.requires_grad) for weight in model.parameters())
    return switches_of(model), weights


@torch.no_grad()
def call_in_micro_batches(model: nn.Module, call: Callable[..., Any], batch: Batch) -> Any:
    """Returns the whole output on every rank. Stages overlap unless something in it joins rows."""
    state = state_of(model)
    if state.pipeline:
        facts = facts_of_call(model, state, batch)
        has_rows = facts and facts.body and not facts.body[0].path and not facts.media_inputs
        if not (facts and has_rows) or facts.mixes_samples:
            return map_nested_tensors(call(**batch), whole)
    forward_backward(model, batch, kept := KeptOutput(state.pipeline is not None))
    return map_nested_tensors(kept.output, whole)


def call_twice(model: nn.Module, call: Callable[..., Any], batch: Batch, seeded: Seeded) -> Any:
    """Returns the model's output. Its gradient then makes the model run again, with a graph."""
    state = state_of(model)
    if any(tensor.requires_grad for tensor in tensors_in(batch)):
        raise ValueError(
            "under pp or micro_batch, the arguments of the model cannot require a gradient. "
            "Compute them within the model, or use another layout."
        )
    if scripts_hooks(model):
        raise ValueError(_WITHOUT_GRAPH.format("a hook of the model sees"))
    saved = SavedState(model, False) if state.info and state.info.updates_buffers else None
    batch = map_nested_tensors(batch, torch.clone)
    with seeded(), refusing_counters(model):
        output = call_in_micro_batches(model, call, map_nested_tensors(batch, torch.clone))
    tensors, condition = list(tensors_in(output)), _condition_of(model)
    real = {id(tensor): place for place, tensor in enumerate(tensors) if tensor.is_floating_point()}

    def run(gradients: Gradients) -> None:
        if _condition_of(model) != condition:
            raise RuntimeError(
                "under pp or micro_batch, the backward pass runs the model again, but its weights, "
                "its mode or its adapters have changed since the call. Use another layout."
            )
        if saved:
            saved.restore()
        by_place = dict(zip(real.values(), gradients, strict=True))
        before = tensor_attributes(model)
        with seeded():
            forward_backward(model, batch, OutputGradients(by_place))
        if any(tensor.requires_grad for tensor in newly_stored(model, before)):
            raise ValueError(_WITHOUT_GRAPH.format("a module stores in an attribute"))

    results = _leading_to(run, [tensors[place].clone() for place in real.values()])
    changes = dict(zip(real, results, strict=True))
    return map_nested_tensors(output, lambda tensor: changes.get(id(tensor), tensor))
