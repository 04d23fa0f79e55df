"""One run of the executor: what it is told, and what it calls back."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.experts import marking_real_tokens, meeting_before_exchanges
from shardwright._hf.masks import reading_masks_from
from shardwright._model.batch import IGNORED_LABEL, Batch, Samples, model_arguments
from shardwright._model.isolation import restoring_generators
from shardwright._model.row_facts import RowFacts
from shardwright._parallel.bins import Bins
from shardwright._parallel.drift import with_drift_check
from shardwright._parallel.randomness import MicroBatchSeed
from shardwright._parallel.state import ParallelState, Replicas
from shardwright._step.checked_batch import CheckedBatch
from shardwright._step.foreign_leaves import ForeignLeaves
from shardwright._step.micro_batches import MicroBatches, Share, own_share, slices_of
from shardwright._step.output_losses import hides_labels
from shardwright._step.padding import real_tokens, row_lengths

# The step's loss is the sum of each loss times its weight, over the sum of the divisors. A mean has
# one number for both.
Weight: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
# The tensors and the note for the next stage, or the loss and its weight.
_Forward = tuple[list[torch.Tensor], bytes, Weight | None]


@dataclass(frozen=True)
class Call:
    """What the user has asked of forward_backward, and what all attempts at it share."""

    model: nn.Module
    state: ParallelState
    checked: CheckedBatch
    loss_fn: Callable[..., Any] | None
    facts: RowFacts
    seed: int
    """This rank's term of the step's seed."""
    has_backward: bool
    loaded: Bins | None
    """The batch as it was given, if a loader has made it."""


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch that has come to the stage with the loss."""

    run_model: Callable[..., Any]
    inputs: Batch
    """What the model is given of `batch`."""
    batch: dict[str, Any]
    rows: range
    """Its positions in the whole batch."""
    is_filler: bool
    received: list[torch.Tensor]
    """What earlier stages have sent."""


@functools.lru_cache(maxsize=32)
def _single_stage_order(count: int, has_backward: bool) -> _C.RankOrder:
    schedule = _C.single_stage_schedule(count)
    costs = [_C.StageCost(1, 1, 1, 0, 1, 1)]
    return _C.RankOrder(schedule if has_backward else schedule.without_backward(), costs, 0)


def _path_key(
    state: ParallelState, samples: Samples, share: Share, slices: list[slice]
) -> int | None:
    """Returns a number that replicas must share to gather by a program, or None if they never may.

    A replica that leaves the program needs the others to get to the end of the step without it.
    Where they wait for its messages or its experts, they must all have the same shapes instead.
    """
    if state.info is None or state.info.path_depends_on_data or samples.media:
        return None
    if state.pipeline is None and not state.replicas.share_experts:
        return 0
    rows = tuple(len(share.rows[own]) for own in slices)
    return hash((rows, share.bins.sizes() if share.bins else ())) % 2**61


def _method_key(replicas: Replicas, samples: Samples, size: int | None, method: int) -> int:
    """Returns a number for what each rank has decided alone, and all must have decided alike."""
    cuts = () if replicas.have_own_batches else (size, sorted(samples.names), not samples.media)
    return zlib.crc32(repr((int(method), replicas.share_rows, cuts)).encode())


class Step:
    """Opens a step on all ranks, which agree on its seed and its micro-batches."""

    def __init__(
        self,
        call: Call,
        batch: Batch,
        samples: Samples,
        size: int | None,
        method: int,
        may_be_repeated: bool,
    ) -> None:
        """With `may_be_repeated` the model gets copies, since it may write to its arguments."""
        self._call, self._batch, state = call, batch, call.state
        share = own_share(state, batch, samples)
        slices = slices_of(state, share, size)
        self._opening = opening = call.checked.open(
            call.seed,
            len(slices),
            share.total_rows * state.replicas.have_own_batches,
            share.total_labels * state.replicas.have_own_batches,
            _path_key(state, samples, share, slices),
            _method_key(state.replicas, samples, size, method),
        )
        if state.replicas.have_own_batches:
            rows = range(opening.rows_before, opening.rows_before + len(share.rows))
            share = replace(share, rows=rows, total_rows=opening.rows, total_labels=opening.labels)
        self.share, self.seed = share, opening.seed
        self._micro_batches = MicroBatches(
            state, share, slices, opening.micro_batch_count, call.checked.host_copies
        )
        self._lengths = (
            row_lengths(state, call.loaded, share) if state.has_selection_biases else None
        )
        self._copies_arguments = may_be_repeated
        self._foreign_leaves = ForeignLeaves(state)

    def likely_label_count(self) -> torch.Tensor:
        """Guesses the count of a causal language model. A wrong guess changes only the rounding."""
        labels = self._batch.get("labels")
        if (
            isinstance(labels, torch.Tensor)
            and not (_C.is_distributed(labels) or self._call.state.replicas.have_own_batches)
            and labels.dtype == torch.long
            and labels.dim() == 2
        ):
            return (labels[:, 1:] != IGNORED_LABEL).sum()
        return torch.tensor(self.share.total_labels, device="cpu")

    def run(
        self,
        loss_of: Callable[[MicroBatch], tuple[torch.Tensor, Weight]],
        likely_divisor: torch.Tensor,
        has_backward: bool,
    ) -> torch.Tensor:
        """Runs this rank's program, and returns the whole batch's loss.

        Backward passes divide by `likely_divisor` until the true sum is known.
        """
        call, state, count = self._call, self._call.state, self._opening.micro_batch_count
        pipeline, replicas = state.pipeline, state.replicas
        if pipeline:
            order = pipeline.order_for(count, has_backward)
        else:
            order = _single_stage_order(count, has_backward)
        rows = zip(self._micro_batches.rows, self._micro_batches.is_filler, strict=True)
        state.expert_loads = {}
        callbacks = pipeline.parameters.callbacks(state.gradient_sync) if pipeline else {}
        pass_count = sum(map(bool, self._micro_batches.rows))
        seeds_python = call.facts.draws_in_python or call.loss_fn is not None
        with restoring_generators(replicas.mesh.device, seeds_python):
            result = state.executor.run(
                order,
                functools.partial(self._forward, loss_of),
                replicas.lockstep_ranks,
                self._opening,
                [(own.start, own.start + len(own), is_filler) for own, is_filler in rows],
                owner=state,
                sync=state.gradient_sync,
                replicas_run_apart=replicas.run_apart,
                loss=(likely_divisor, replicas.gradient_factor, *state.loss_group),
                **with_drift_check(callbacks, call.model, state, pass_count),
            )
        self._foreign_leaves.withhold_gradients()
        state.expert_loads = result.expert_loads
        if pipeline:
            pipeline.last_step = order, state.executor.measured()
        return result.loss

    def _wait_for_encoders(self) -> Callable[[], None] | None:
        """A replica without images must serve the encoder's gathers before it waits for tokens."""
        state = self._call.state
        may_be_ahead = self._call.facts.media_inputs and state.replicas.share_experts
        if may_be_ahead and isinstance(state.gradient_sync, _C.ShardingEngine):
            return state.gradient_sync.wait_for_replicas
        return None

    def _forward(
        self,
        loss_of: Callable[[MicroBatch], tuple[torch.Tensor, Weight]],
        action: _C.Action,
        tensors: list[torch.Tensor],
        note: bytes,
    ) -> _Forward:
        """Runs one micro-batch through one stage. Without a pipeline that is the whole model."""
        call, index = self._call, action.micro_batch
        pipeline, rows = call.state.pipeline, self._micro_batches.rows[index]
        seed = MicroBatchSeed(call.state.replicas.mesh.device, self.seed, rows.start, call.facts)
        seed.begin()
        batch = self._micro_batches.arguments(index, self._copies_arguments)
        inputs = model_arguments(call.model, batch, hides_labels(call.loss_fn))

        def run_to_loss(model: Callable[..., Any]) -> _Forward:
            is_filler = self._micro_batches.is_filler[index]
            loss, weight = loss_of(MicroBatch(model, inputs, batch, rows, is_filler, tensors))
            return [loss], b"", torch.zeros((), device="cpu") if is_filler else weight

        is_real = (
            real_tokens(batch, rows, self._lengths) if call.state.has_selection_biases else None
        )
        with (
            reading_masks_from(self._micro_batches.host_copies),
            marking_real_tokens(is_real),
            meeting_before_exchanges(self._wait_for_encoders()),
        ):
            if pipeline is None:
                forward = run_to_loss(call.model)
            else:
                with pipeline.stage_pass(call.model, action.stage, (tensors, note), seed) as stage:
                    if stage.is_last:
                        forward = run_to_loss(stage.model)
                    else:
                        forward = *stage.run_up_to_next_stage((), inputs), None
        # A pipeline walks each stage's graph only once.
        is_first = pipeline and index == 0 and pipeline.has_stage(action.stage)
        if is_first if pipeline else len(rows) < self.share.total_rows:
            self._foreign_leaves.find(forward[0])
        return forward
