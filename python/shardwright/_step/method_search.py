"""Carries out one call of forward_backward, with the cheapest method that gives its gradient."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from shardwright._hf.experts import find_experts
from shardwright._model.batch import Batch
from shardwright._model.entries import find_entries
from shardwright._model.loss_facts import LossFacts, LossKind
from shardwright._model.media import Media
from shardwright._model.row_facts import BodyCall, OwnLoss, RowFacts
from shardwright._model.tracked_loss import LEADING_ROWS, returns_pair
from shardwright._parallel.bins import Bins
from shardwright._step.attempt import Attempt, DroppedAttemptError
from shardwright._step.followed_losses import Follower
from shardwright._step.methods import LossHistory, Method, Request
from shardwright._step.micro_batches import is_whole_here, joined_batch, micro_batch_count
from shardwright._step.step import Call


class MethodSearch:
    def __init__(
        self,
        call: Call,
        batch: Batch,
        media: Media | None,
        given_size: int | None,
        history: LossHistory,
        find_facts: Callable[[bool], RowFacts | None],
        ready: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """`find_facts` says how the model treats rows, and is told whether that has changed."""
        self._call, self._batch, self._samples = call, batch, call.checked.samples
        self._media, self._given_size, self._history = media, given_size, history
        self._find_facts, self._ready = find_facts, ready
        self._replicas, self._is_joined = call.state.replicas, False
        self._accumulates = bool(given_size or (call.state.plan and call.state.plan.accumulates))
        self._is_from_loader = isinstance(batch, Bins)
        self._tried: dict[Method, Request] = {}
        self._learn(find_facts(False))

    def _learn(self, facts: RowFacts | None) -> None:
        state, loss_fn = self._call.state, self._call.loss_fn
        declared = state.declared_mixing
        known = facts or RowFacts(state.plan.mixes_samples if state.plan else None)
        media = self._media if self._media and self._media.kinds == known.media_kinds else None
        if known.media_inputs and media is None:
            known = RowFacts("images whose rows cannot be told")
        self._call = replace(self._call, facts=known)
        names = self._samples.names - known.shared_inputs - known.media_inputs
        self._samples = replace(self._samples, names=names, media=media)
        # With parallelism by hand, a user who deals the samples out has chosen what each rank sees,
        # and as in PyTorch each may branch on its own.
        is_users_choice = state.replicas.compute_plain and (
            state.replicas.have_own_batches or self._is_from_loader or known.only_reads_values
        )
        is_mixing = bool(known.mixes_samples) and not is_users_choice
        self._mixes = is_mixing if declared is None else declared
        # Under accumulation, experts' auxiliary loss is that of each micro-batch, as is usual.
        self._has_auxiliary_loss = (
            loss_fn is None
            and known.own_loss is OwnLoss.OTHER
            and (self._accumulates or declared is False)
            and bool(find_experts(self._call.model))
        )
        # What has been overruled as mixing also hides the rest of the facts.
        is_unsure = facts is None or (
            bool(known.mixes_samples) and not self._mixes and not known.body
        )
        trusts_shapes = loss_fn is not None and is_unsure
        self._body: Sequence[BodyCall] = known.body or (LEADING_ROWS if trusts_shapes else ())
        may_be_class_loss = is_unsure or known.own_loss is not OwnLoss.OTHER
        is_direct = loss_fn is None and (may_be_class_loss or self._has_auxiliary_loss)
        self._usual = Method.OWN_CLASS_LOSS if is_direct else Method.TRACKED
        if loss_fn is not None and self._history.last is None and returns_pair(loss_fn):
            self._usual = Method.DECLARED

    def run(self) -> torch.Tensor:
        request = self._history.first_request(self._usual)
        # How the model is called, or cut into micro-batches, may have changed since the last step.
        if self._has_auxiliary_loss or request.method is Method.OWN_CLASS_LOSS:
            request = Request(self._usual)
        while True:
            request = self._feasible(request)
            try:
                return self._attempt(request)
            except DroppedAttemptError as dropped:
                wanted = dropped.request
            self._tried[request.method] = request
            request = self._after(request.method, wanted)

    def _after(self, method: Method, wanted: Request) -> Request:
        """Returns what to try next, if `method` has ended with a request for another."""
        history = self._history
        if method is Method.OWN_CLASS_LOSS:
            self._learn(self._find_facts(True))
        if method is Method.TRACKED and wanted.method >= Method.OPAQUE:
            history.was_refused = True
        if method is Method.DECLARED:
            history.may_declare = False
        if method is Method.TRACKED and wanted.method > method and not self._is_whole_here():
            history.needs_whole_batch = True
            del self._tried[method]
            return Request(method)
        return wanted

    def _feasible(self, request: Request) -> Request:
        """Returns the request, or a costlier one if the model or an attempt has ruled it out."""
        call, method = self._call, request.method
        has_outputs = call.loss_fn is not None and bool(self._body) and not self._body[0].path
        if method is Method.ON_ALL_RANKS and call.state.pipeline is None and not has_outputs:
            method = Method.WHOLE
        if method in (Method.TRACKED, Method.JOINT) and not self._body:
            request = Request(method := Method.WHOLE, "the model computes it along with its layers")
        if method is Method.OPAQUE and (not has_outputs or call.facts.stores_rows):
            method = Method.WHOLE
        if method in self._tried and method is not Method.ON_ALL_RANKS:
            method = Method.WHOLE
        if method is Method.WHOLE and call.loss_fn is None and call.state.declared_mixing is False:
            method = Method.DECLARED
        if method in self._tried or (method is Method.ON_ALL_RANKS and not has_outputs):
            reasons = dict.fromkeys(own.reason for own in [*self._tried.values(), request])
            raise ValueError(
                "the loss can run neither in the pipeline's last stage nor on the model's outputs "
                f"alone, since {', and '.join(filter(None, reasons))}. Call any other model before "
                "the step, and put its results into the batch."
            )
        return request._replace(method=method)

    def _is_whole_here(self) -> bool:
        return self._is_joined or is_whole_here(self._replicas, self._batch)

    def _size(self, is_one_pass: bool) -> int | None:
        """Returns the rows of a replica's micro-batch. The plan's may not change the result."""
        state = self._call.state
        has_effects = self._mixes or (state.info is not None and state.info.updates_buffers)
        if is_one_pass or (has_effects and not self._accumulates):
            return self._samples.rows
        return self._given_size or (state.plan.micro_batch if state.plan else None)

    def _has_one_micro_batch(self) -> bool:
        state = self._call.state
        return micro_batch_count(state, self._replicas, self._samples.rows, self._size(False)) == 1

    def _needs_whole_batch(self, method: Method) -> bool:
        if method is not Method.TRACKED:
            return method >= Method.JOINT
        if self._history.needs_whole_batch:
            return True
        if self._replicas.count == 1:
            return self._has_one_micro_batch()
        entries = find_entries(self._batch, lambda name, _: name in self._samples.names)
        return self._replicas.have_own_batches and not all(
            torch.is_tensor(own) for _, own in entries
        )

    def _may_miss_experts(self) -> bool:
        """Returns whether a replica without images would end its backward pass before the others
        have sent its experts all their gradients."""
        facts = self._call.facts
        if not self._replicas.share_experts or frozenset() not in facts.media_kinds:
            return False
        # Within a step, the weights of other stages look frozen.
        pipeline = self._call.state.pipeline
        weights = (
            pipeline.parameters.by_name if pipeline else dict(self._call.model.named_parameters())
        )
        trained = {name for name, own in weights.items() if own.requires_grad}
        trains_encoder = not trained.isdisjoint(facts.encoder_weights)
        return trains_encoder and trained.isdisjoint(facts.weights_before_experts)

    def _attempt(self, request: Request) -> torch.Tensor:
        state, history, method = self._call.state, self._history, request.method
        if self._needs_whole_batch(method) and not self._is_whole_here():
            self._batch, self._samples = joined_batch(self._replicas, self._batch, self._samples)
            self._replicas, self._is_joined = replace(self._replicas, have_own_batches=False), True
        is_one_pass = method is Method.WHOLE or (
            method in (Method.JOINT, Method.OPAQUE)
            and not self._replicas.compute_plain
            and self._has_one_micro_batch()
        )
        is_auxiliary = self._has_auxiliary_loss and method is Method.OWN_CLASS_LOSS
        replicas, size = self._replicas, self._size(is_one_pass)
        is_one_program = is_one_pass or self._mixes or self._may_miss_experts()
        if is_one_program or (is_auxiliary and state.declared_mixing is None):
            replicas = state.sharing_rows(replicas)
        is_whole = (
            replicas.share_rows
            and method is not Method.ON_ALL_RANKS
            and micro_batch_count(state, replicas, self._samples.rows, size) == 1
        )
        is_new = history.last is None or history.last.method is not method or history.was_refused
        follower = Follower(self._call, self._batch, self._samples, self._body, self._mixes, is_new)
        attempt = Attempt(follower, method, size, self._ready)
        with state.using(replicas):
            if is_whole:
                loss = attempt.run_whole()
            elif method < Method.JOINT:
                loss = attempt.run_once(is_auxiliary)
            else:
                loss = attempt.run_twice()
        if is_whole and method < Method.JOINT:
            # Nothing has followed it.
            if self._call.loss_fn not in (None, state.loss_fn) and history.last is None:
                state.report_loss(LossFacts(LossKind.UNKNOWN))
        else:
            cheaper = attempt.cheaper_method
            is_open = cheaper is Method.TRACKED or (cheaper is not None and history.may_declare)
            history.note_success(Request(cheaper) if cheaper is not None and is_open else request)
            state.report_loss(request.as_facts())
        return loss
