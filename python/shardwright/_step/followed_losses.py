"""Losses that are written for the whole batch, and run in micro-batches: in one pass or in two."""

import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright import _C
from shardwright._compat.autograd import leaves_since, next_node_number
from shardwright._model.batch import Batch, Samples
from shardwright._model.calls import tensor_attributes
from shardwright._model.entries import find_entries, map_nested_tensors
from shardwright._model.loss_probe import joint_facts
from shardwright._model.loss_state import LossState
from shardwright._model.loss_tracking import NotFollowedError
from shardwright._model.row_facts import BodyCall
from shardwright._model.tracked_loss import (
    DeclaredDivisorError,
    Rows,
    TrackedLoss,
    expect_one_number,
    newly_stored,
    row_dims_of,
)
from shardwright._parallel.randomness import loss_randomness
from shardwright._step.direct_losses import (
    around_loss_fn,
    expect_gradient,
    weight_of_term,
    with_backward_pass,
)
from shardwright._step.foreign_leaves import refuse_parameter
from shardwright._step.methods import AnotherMethodError, Method
from shardwright._step.micro_batches import uploaded
from shardwright._step.other_models import calling_with_all_ranks
from shardwright._step.step import Call, MicroBatch, Step, Weight
from shardwright._step.two_passes import CachedGradients, Piece, pieces_of_outputs, pieces_on
from shardwright._tensor.methods import reading_whole_values
from shardwright._tensor.nested import from_outline, outline_of, tensors_in

# Up to this size, and up to twice that of the ids, a value of the batch is also computed whole.
_LEAST_WHOLE_LIMIT = 1 << 16
_STORED_ACTIVATIONS = "it may read activations that the model does not return"


@dataclass
class Follower:
    """Follows the loss through the micro-batches of one attempt."""

    call: Call
    batch: Batch
    samples: Samples
    body: Sequence[BodyCall]
    averages_numbers: bool
    is_new: bool
    """Whether no step has followed it to its end yet."""
    _digest: int | None = None

    @functools.cached_property
    def loss_state(self) -> LossState:
        return LossState(self.call.model, self.call.loss_fn)

    @functools.cached_property
    def _whole_limit(self) -> int:
        sizes = [own.numel() for own in tensors_in(dict(self.batch)) if not own.is_floating_point()]
        return max(_LEAST_WHOLE_LIMIT, 2 * max(sizes, default=0))

    @functools.cached_property
    def _wholes(self) -> dict[str, Any]:
        """Returns those of the batch's entries that this rank has whole, and that are small."""
        replicas = self.call.state.replicas
        if replicas.have_own_batches and replicas.count > 1:
            return {}
        upload = functools.partial(uploaded, device=replicas.mesh.device)
        return {
            name: map_nested_tensors(entry, upload)
            for name, entry in find_entries(self.batch, lambda name, _: name in self.samples.names)
            if not torch.is_tensor(entry)
            or not (_C.is_distributed(entry) or entry.numel() > self._whole_limit)
        }

    def _rows(self, step: Step, micro_batch: MicroBatch, counts: Sequence[int] | None) -> Rows:
        """One pass needs to know only which rows are this micro-batch's."""
        rows, total, names = micro_batch.rows, step.share.total_rows, self.samples.names
        if step.share.bins:
            # Bins may have been joined into one row, and not all fields have an entry for each.
            rows = rows[: len(micro_batch.batch["input_ids"])]
            entries = find_entries(micro_batch.batch, lambda name, _: name in names)
            own = [name for name, entry in entries if len(entry) == len(rows)]
            return Rows([rows.start, len(rows), total - rows.stop], 1, own, {})
        if counts is None or micro_batch.is_filler:
            counts, place = [rows.start, len(rows), total - rows.stop], 1
        else:
            place = self._places(tuple(counts))[rows.start]
        return Rows(counts, place, names, self._wholes, self._whole_limit)

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def _places(counts: tuple[int, ...]) -> dict[int, int]:
        starts = torch.tensor([0, *counts], device="cpu").cumsum(0).tolist()
        return {start: place for place, start in enumerate(starts)}

    def follow(
        self, step: Step, micro_batch: MicroBatch, counts: Sequence[int] | None = None
    ) -> tuple[_C.TrackedLoss, list[torch.Tensor]]:
        """Returns what the loss comes to, and the body's outputs.

        Given the rows of all micro-batches, it ends on the tape.
        """
        call, rows = self.call, self._rows(step, micro_batch, counts)
        hidden = list(micro_batch.received)
        if step.share.bins:
            hidden += [own for own in tensors_in(micro_batch.batch) if own.dim() > 0]
        # The loss sees the shapes of the whole batch's images, and needs all rows to read them.
        media = {name: self.batch[name] for name in call.facts.media_inputs}
        hidden += media.values()
        loss = TrackedLoss(rows, call.state.replicas.mesh, self.averages_numbers, hidden)

        def loss_fn(output: Any, batch: dict[str, Any]) -> Any:
            assert call.loss_fn is not None
            with around_loss_fn(call, step, False, loss):
                return call.loss_fn(output, batch)

        try:
            result = loss.run(
                call.model,
                micro_batch.run_model,
                self.body,
                micro_batch.inputs,
                micro_batch.batch | media,
                call.loss_fn and loss_fn,
                self.loss_state,
                needs_tape=counts is not None,
                is_new=self.is_new,
            )
        except DeclaredDivisorError:
            raise AnotherMethodError(Method.DECLARED) from None
        except NotFollowedError as error:
            method = Method.WHOLE if error.needs_whole_pass else Method.OPAQUE
            # A collective of the user's own takes no distributed tensor, which one program has.
            method = Method.ON_ALL_RANKS if loss.tracker.has_met_collective() else method
            size = sum(own.numel() * own.element_size() for own in loss.outputs)
            raise AnotherMethodError(method, error.reason, size // len(micro_batch.rows)) from None
        tensors = [own.piece for own in result.tape.inputs()] if result.tape else [result.term]
        if any(map(_C.is_shape_only, tensors)):
            raise AnotherMethodError(
                Method.OPAQUE, "it reads a tensor that this rank does not have"
            )
        # A loader's micro-batches differ in length, and a filler has other rows.
        if not (step.share.bins or micro_batch.is_filler):
            self._expect_same_constants(loss.tracker.constants_digest())
        return result, loss.outputs

    def _expect_same_constants(self, digest: int) -> None:
        if self._digest not in (None, digest):
            raise RuntimeError(
                "the loss computes with other numbers each time that it is called, as it does "
                "with an iterator or a generator of its own, and a step calls it for each "
                "micro-batch. Work those numbers out before the step, or put them into the batch."
            )
        self._digest = digest

    def term(self, step: Step, micro_batch: MicroBatch) -> tuple[torch.Tensor, Weight]:
        """Returns the micro-batch's term of a loss that is a sum."""
        result, outputs = self.follow(step, micro_batch)
        if result.tape:
            facts = joint_facts(result.tape.inputs(), step.share.total_rows)
            raise AnotherMethodError(Method.JOINT, facts.reason, facts.bytes_per_row)
        # Without its padding, a loader's batch has the same mean only over its labels.
        if step.share.bins and not result.divides_by_labels:
            raise AnotherMethodError(Method.JOINT)
        term = expect_gradient(self.call, micro_batch, result.term)
        term = with_backward_pass(self.call, term, outputs)
        if result.divisor is not None:
            return term, (torch.ones((), device="cpu"), result.divisor)
        return term, weight_of_term(step, micro_batch.rows, step.share.total_labels)


class TwoPasses:
    """The loss's part in both passes, and between them."""

    def __init__(self, follower: Follower) -> None:
        self._follower, self._call = follower, follower.call
        self.cache = CachedGradients(follower.call.state)
        self.cheaper_method: Method | None = None
        """One that would have done, as all ranks know after `solve`."""

    def _pieces(self, step: Step, micro_batch: MicroBatch) -> tuple[list[Piece], Any, Any]:
        """Returns the pieces, what else must be alike in all micro-batches, and the outputs."""
        raise NotImplementedError

    def solve(self, step: Step, leaves: list[torch.Tensor], note: Any) -> torch.Tensor | None:
        """Returns the loss, if this rank can compute it, and caches its gradients."""
        raise NotImplementedError

    def first(self, step: Step, micro_batch: MicroBatch) -> tuple[torch.Tensor, Weight]:
        pieces, note, _ = self._pieces(step, micro_batch)
        if not micro_batch.is_filler:
            self.cache.keep(pieces, note, 0 in micro_batch.rows)
        return torch.zeros((), device="cpu"), torch.ones((), device="cpu")

    def second(self, step: Step, micro_batch: MicroBatch) -> tuple[torch.Tensor, Weight]:
        pieces, _, outputs = self._pieces(step, micro_batch)
        zero = torch.zeros((), device=self._call.state.replicas.mesh.device)
        loss = zero if micro_batch.is_filler else self.cache.surrogate(pieces)
        weight = weight_of_term(step, micro_batch.rows, step.share.total_labels)
        return with_backward_pass(self._call, loss, outputs), weight

    def add_parameter_gradients(self) -> None:
        """Adds the gradients of the weights that the loss has read between the passes."""


class JointPasses(TwoPasses):
    """Keeps only the inputs of the tape, which come after all that treats rows apart."""

    def __init__(self, follower: Follower, counts: Sequence[int]) -> None:
        super().__init__(follower)
        self._counts = counts
        self._tape: _C.LossTape | None = None

    def _pieces(self, step: Step, micro_batch: MicroBatch) -> tuple[list[Piece], Any, Any]:
        result, outputs = self._follower.follow(step, micro_batch, self._counts)
        assert result.tape is not None
        pieces = pieces_on(result.tape)
        result.tape.drop_pieces()
        if not micro_batch.is_filler:
            self._tape = self._tape or result.tape
        return pieces, (result.tape.call_count(), [piece.dim for piece in pieces]), outputs

    def solve(self, step: Step, leaves: list[torch.Tensor], note: Any) -> torch.Tensor | None:
        # A tape without a call has only added up its one input.
        self.cheaper_method = Method.TRACKED if note == (0, [None]) else None
        if self._tape is None:
            return None
        loss = self._tape.run(leaves)
        if self._call.has_backward:
            self.cache.solve(loss, leaves, keeps_graph=False)
        return loss


class OpaquePasses(TwoPasses):
    """Keeps the model's outputs, on which every rank calls `loss_fn` as one process would."""

    _rest: tuple[torch.Tensor, list[torch.Tensor]] | None = None
    _is_first = True

    def _pieces(self, step: Step, micro_batch: MicroBatch) -> tuple[list[Piece], Any, Any]:
        call, rows = self._call, micro_batch.rows
        before = tensor_attributes(call.model)
        output = micro_batch.run_model(**micro_batch.inputs)
        kept = [change.now for change in self._follower.loss_state.changes()]
        if self._is_first and (
            any(own.requires_grad for own in newly_stored(call.model, before))
            or any(True for _ in tensors_in(kept))
        ):
            raise AnotherMethodError(Method.WHOLE, _STORED_ACTIVATIONS)
        places = {id(tensor): place for place, tensor in enumerate(tensors_in(output))}
        try:
            dims = row_dims_of(output, self._follower.body[0].row_dims, len(rows))
            outline = outline_of(output, lambda tensor: places[id(tensor)])
        except (NotFollowedError, KeyError, AttributeError, TypeError, pickle.PicklingError):
            raise AnotherMethodError(Method.WHOLE, "the model's output cannot be sent") from None
        return pieces_of_outputs(output, dims, rows, step.share.total_rows), outline, output

    def solve(self, step: Step, leaves: list[torch.Tensor], note: Any) -> torch.Tensor | None:
        call, first_node = self._call, next_node_number()
        device = call.state.replicas.mesh.device
        # The loss may write to both, and the second pass needs the batch as it was.
        outputs = [leaf.clone() for leaf in leaves]
        batch = map_nested_tensors(self._follower.batch, lambda own: uploaded(own, device).clone())
        assert call.loss_fn is not None
        with (
            calling_with_all_ranks(call.model),
            loss_randomness(device, step.seed),
            reading_whole_values(call.state.replicas.splits_each_row),
        ):
            loss = call.loss_fn(from_outline(note, outputs.__getitem__), dict(batch))
        self._is_first = False
        self.cheaper_method = Method.DECLARED if isinstance(loss, tuple) else None
        loss = expect_one_number(loss[0] if isinstance(loss, tuple) else loss)
        if not call.has_backward:
            return loss
        if (reached := leaves_since(loss, first_node)) is None:
            raise AnotherMethodError(Method.WHOLE, _STORED_ACTIVATIONS)
        known = set(map(id, call.model.parameters()))
        others = [leaf for leaf in reached if all(leaf is not own for own in leaves)]
        for leaf in others:
            if id(leaf) not in known:
                refuse_parameter(leaf)
        self.cache.solve(loss, leaves, keeps_graph=bool(others))
        self._rest = (loss, others) if others else None
        return loss

    def add_parameter_gradients(self) -> None:
        if self._rest:
            loss, weights = self._rest
            (loss * self._call.state.replicas.gradient_factor).backward(inputs=weights)
