"""forward_backward: one batch, as micro-batches on replicas, with the gradients of one process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from shardwright._hf.media import find_media
from shardwright._model.batch import Batch, map_tensors, model_arguments
from shardwright._model.row_facts import RowFacts, call_signature
from shardwright._model.tracked_loss import LossFunction
from shardwright._parallel.bins import Bins
from shardwright._parallel.expert_loads import keep_loads
from shardwright._parallel.fsdp.controls import expect_averaged_gradients
from shardwright._parallel.randomness import draw_seed
from shardwright._parallel.state import ParallelState, state_in_step, state_of
from shardwright._plan.dry_run import find_dry_state
from shardwright._step.call_facts import facts_of_call, forget_facts
from shardwright._step.checked_batch import CheckedBatch
from shardwright._step.method_search import MethodSearch
from shardwright._step.methods import history_of
from shardwright._step.micro_batches import bins_for
from shardwright._step.output_losses import hides_labels
from shardwright._step.step import Call
from shardwright._tensor.tensor import whole


@contextmanager
def _ready_for_step(model: nn.Module, state: ParallelState) -> Iterator[None]:
    """Does what a step needs whatever its batch is, so that a rank that refuses one does it too."""
    if state.pipeline is None:
        state.watch(state.parameters_of(model))
        yield
        return
    with state.pipeline.running(model) as parameters:
        state.watch(parameters)
        yield


def _run(
    model: nn.Module,
    state: ParallelState,
    batch: Batch,
    loss_fn: LossFunction | None,
    micro_batch: int | None,
) -> torch.Tensor:
    loaded = batch if isinstance(batch, Bins) else None
    first_run = ExitStack()
    waiting = [first_run]
    with first_run:
        first_run.enter_context(_ready_for_step(model, state))
        with CheckedBatch(state) as checked:
            batch = checked.accept(batch, micro_batch)
            arguments = model_arguments(model, batch, hides_labels(loss_fn))
            if state.pipeline:
                state.pipeline.check_arguments(arguments)
                batch = bins_for(state.replicas, batch) or map_tensors(batch, whole)

            # Ranks with batches of their own would not all find the same.
            is_shared = not state.replicas.have_own_batches or state.replicas.count == 1
            media = find_media(model, arguments) if is_shared else None

            def find_facts(has_changed: bool) -> RowFacts | None:
                if has_changed:
                    forget_facts(model)
                return facts_of_call(model, state, arguments, media)

            has_backward, seed = torch.is_grad_enabled(), draw_seed(state.job_mesh)
            return MethodSearch(
                Call(model, state, checked, loss_fn, RowFacts(), seed, has_backward, loaded),
                batch,
                media,
                micro_batch,
                history_of(model, loss_fn, (call_signature(arguments), has_backward)),
                find_facts,
                lambda: waiting.pop() if waiting else _ready_for_step(model, state),
            ).run()


def forward_backward(
    model: nn.Module,
    batch: Batch,
    loss_fn: LossFunction | None = None,
    micro_batch: int | None = None,
) -> torch.Tensor:
    """Adds the whole batch's gradients to `.grad`, and returns its loss on every rank.

    It takes the place of the forward pass and `loss.backward()`. Under `torch.no_grad()` it only
    evaluates. If it fails on one replica, all ranks raise, and `.grad` is unchanged.

    Args:
        model: A model that has been through `parallelize` or `fully_shard`.
        batch: A dict of the model's keyword arguments. It is the whole batch, and the same on every
            rank.
        loss_fn: A function of the model's output and the batch, written for the whole batch as in
            one process. The default is the one that `parallelize` was given, or else the output's
            `.loss`. With a `loss_fn`, the model is not given `labels`, nor any entry that its
            `forward` does not take.
        micro_batch: The number of rows that a replica runs at a time, for gradient accumulation.
            The default is the plan's. It changes the result only for a model that mixes samples, as
            batch norm does.

    Example: docs/guides/own-loop.md#accumulate-gradients
    """
    if dry := find_dry_state(model):
        return dry.step()
    state = state_of(model)
    if state_in_step() is not None:
        raise RuntimeError("forward_backward cannot run inside another forward_backward")
    if isinstance(batch, Bins) and batch.expect_fit:
        batch.expect_fit(model)
    if state.replicas.compute_plain:
        expect_averaged_gradients(model)
    # Tensors that are made under inference_mode do not count their writes, as a step needs.
    has_backward = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_backward):
        loss = _run(model, state, batch, state.loss_fn if loss_fn is None else loss_fn, micro_batch)
    if has_backward and state.has_selection_biases:
        keep_loads(state)
    return loss.to(torch.promote_types(next(model.parameters()).dtype, torch.float32))
