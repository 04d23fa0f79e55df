"""One attempt at a step, by one method: its passes, and undoing them if the method does not do."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from shardwright import _C
from shardwright._job.agreement import agree
from shardwright._model.isolation import SavedState
from shardwright._model.loss_state import LossState
from shardwright._model.row_facts import OwnLoss
from shardwright._step.direct_losses import declared_loss, number, own_class_loss, whole_loss
from shardwright._step.followed_losses import Follower, JointPasses, OpaquePasses, TwoPasses
from shardwright._step.methods import AnotherMethodError, Method, Request, agree_on_request
from shardwright._step.micro_batches import all_micro_batch_rows
from shardwright._step.step import Call, MicroBatch, Step, Weight

_LossOfMicroBatch = Callable[[Step, MicroBatch], tuple[torch.Tensor, Weight]]


class DroppedAttemptError(Exception):
    """All ranks have agreed to try another method. No gradient has been added."""

    def __init__(self, request: Request) -> None:
        self.request = request


@dataclass
class Attempt:
    follower: Follower
    method: Method
    size: int | None
    """The rows of a replica's micro-batch."""
    ready: Callable[[], AbstractContextManager[object]]
    """Prepares the model for one run of the executor."""
    cheaper_method: Method | None = None
    """One that two passes have shown to be enough."""

    @property
    def _call(self) -> Call:
        return self.follower.call

    def run_whole(self) -> torch.Tensor:
        """Runs the whole batch as one micro-batch, in which any loss is that of one process."""
        call = self._call
        # Only a pipeline's last stage can find that this is not enough.
        may_be_dropped = call.state.pipeline is not None and call.loss_fn is not None
        with self._undoing(may_be_dropped):
            loss_of = functools.partial(whole_loss, call)
            return self._run(loss_of, lambda _: number(1), copies=may_be_dropped)[1]

    def run_once(self, has_auxiliary_loss: bool) -> torch.Tensor:
        call, method, is_new = self._call, self.method, self.follower.is_new
        loss_of: _LossOfMicroBatch = self.follower.term
        if method is Method.OWN_CLASS_LOSS:
            loss_of = functools.partial(own_class_loss, call, has_auxiliary_loss)
        elif method is Method.DECLARED:
            loss_of = functools.partial(declared_loss, call)
        adds_up = method is Method.TRACKED or call.facts.own_loss is OwnLoss.CLASS_SUM
        with self._undoing(True, is_followed=method is Method.TRACKED):
            return self._run(
                loss_of,
                _size_of_labels if adds_up else Step.likely_label_count,
                copies=is_new,
                agrees_in_lockstep=is_new and method is not Method.OWN_CLASS_LOSS,
            )[1]

    def run_twice(self) -> torch.Tensor:
        call, follower = self._call, self.follower
        passes: TwoPasses = OpaquePasses(follower)
        if self.method is Method.JOINT:
            counts = all_micro_batch_rows(call.state, follower.samples.rows, self.size)
            passes = JointPasses(follower, counts)
        with self._undoing(True, is_followed=True, twice=True) as undo:
            step, _ = self._run(
                passes.first, _size_of_labels, copies=True, agrees_in_lockstep=True, is_first=True
            )
            if call.has_backward:
                undo()
            loss = self._solve(passes, step)
            if call.has_backward:
                self._run(passes.second, _size_of_labels, copies=False)
                passes.add_parameter_gradients()
        return loss

    def _solve(self, passes: TwoPasses, step: Step) -> torch.Tensor:
        leaves, note = passes.cache.join()
        differs = Request(Method.WHOLE, "it takes different paths in its micro-batches")
        self._drop_if_asked(None if passes.cache.is_alike else differs)
        job, loss, request, error = self._call.state.job_mesh, None, None, None
        try:
            loss = passes.solve(step, leaves, note)
        except AnotherMethodError as asked:
            request = asked.request
        except Exception as raised:
            if job.communicator.has_failed():
                raise
            error = raised
        self._drop_if_asked(request)
        text = None if error is None else f"{type(error).__name__}: {error}"
        outcome = agree(job.communicator, job.grid, "the loss's outcome", failure=text)
        if error is not None:
            raise error
        if outcome.failure is not None:
            raise RuntimeError(
                f"the step failed on rank {outcome.failed_rank}, where the loss raised: "
                f"{outcome.failure}"
            )
        self.cheaper_method = passes.cheaper_method
        return passes.cache.shared(loss)

    @contextmanager
    def _undoing(
        self, may_be_dropped: bool, is_followed: bool = False, twice: bool = False
    ) -> Iterator[Callable[[], None]]:
        """Undoes what a dropped attempt has done to buffers and to the loss's own state."""
        call, info = self._call, self._call.state.info
        saved: list[SavedState | LossState] = []
        if may_be_dropped and (info.updates_buffers if info else self.follower.is_new):
            is_sharded = isinstance(call.state.gradient_sync, _C.ShardingEngine)
            saves_weights = info is not None and not is_sharded and (self.follower.is_new or twice)
            saved.append(SavedState(call.model, saves_weights))
        if may_be_dropped and (call.loss_fn is not None or is_followed):
            saved.append(self.follower.loss_state)

        def undo() -> None:
            for state in saved:
                state.restore()

        try:
            yield undo
        except DroppedAttemptError:
            undo()
            raise

    def _run(
        self,
        loss_of: _LossOfMicroBatch,
        likely_divisor: Callable[[Step], torch.Tensor],
        copies: bool,
        agrees_in_lockstep: bool = False,
        is_first: bool = False,
    ) -> tuple[Step, torch.Tensor]:
        """Runs the executor once. The first of two passes has no backward pass."""
        call, state, follower = self._call, self._call.state, self.follower
        lockstep = state.replicas.lockstep_ranks if agrees_in_lockstep else ()
        request: Request | None = None

        def noting_requests(micro_batch: MicroBatch) -> tuple[torch.Tensor, Weight]:
            nonlocal request
            try:
                result = loss_of(step, micro_batch)
            except AnotherMethodError as asked:
                request = asked.request
            # Only some of them may have asked, as when rank 0 alone logs the loss.
            if len(lockstep) > 1:
                request = agree_on_request(state.job_mesh, lockstep, request, "the loss")
            if request:
                raise AnotherMethodError(*request)
            return result

        with self.ready():
            step = Step(call, follower.batch, follower.samples, self.size, self.method, copies)
            try:
                has_backward = call.has_backward and not is_first
                return step, step.run(noting_requests, likely_divisor(step), has_backward)
            except Exception:
                if state.executor.has_failed_together():
                    self._drop_if_asked(request)
                raise

    def _drop_if_asked(self, own: Request | None) -> None:
        job = self._call.state.job_mesh
        if request := agree_on_request(job, job.grid.ranks, own):
            raise DroppedAttemptError(request) from None


def _size_of_labels(step: Step) -> torch.Tensor:
    return number(step.share.total_labels)
