"""A step's batch, from the caller's hands to the agreement in which the ranks compare theirs."""

import math
from types import TracebackType
from typing import Any

import torch

from shardwright import _C
from shardwright._compat.pytree import tree_map_only
from shardwright._hf.host_copies import HostCopies
from shardwright._model.batch import (
    Batch,
    Samples,
    expect_rows,
    find_samples,
    find_samples_in_order,
)
from shardwright._model.entries import find_entries, is_list, map_entries
from shardwright._parallel.bins import Bins
from shardwright._parallel.same_batch import digest_of, refuse_different_batches
from shardwright._parallel.state import ParallelState
from shardwright._tensor.tensor import whole


class CheckedBatch:
    """Takes a batch in and opens its step, so that all ranks run it or all raise.

    It is a context around the whole step. A rank that raises before the step is open tells the
    others in the opening agreement, where they wait for it.
    """

    samples: Samples

    def __init__(self, state: ParallelState) -> None:
        self._state, self._has_opened = state, False
        self._rank_count = math.prod(state.job_mesh.grid.shape)
        self._digest: _C.BatchDigest | None = None
        self._compared: tuple[Batch, dict[str, Any]] = {}, {}
        self.host_copies = HostCopies()

    def __enter__(self) -> "CheckedBatch":
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: TracebackType | None) -> None:
        state = self._state
        if isinstance(error, _C.BatchesDifferError):
            try:
                refuse_different_batches(state.job_mesh, *self._compared)
            except ValueError as explained:
                raise explained from None
        is_refusal = isinstance(error, Exception) and not self._has_opened
        if is_refusal and not state.job_mesh.communicator.has_failed():
            text = f"{type(error).__name__}: {error}"
            state.executor.open(0, refusal=text.encode(errors="backslashreplace"))

    def accept(self, batch: Batch, micro_batch: int | None) -> Batch:
        """Returns the batch that the step runs, and starts to digest it."""
        state, info = self._state, self._state.info
        if micro_batch is not None and (type(micro_batch) is not int or micro_batch < 1):
            raise ValueError(f"micro_batch is a positive number of samples, not {micro_batch!r}")
        batch = state.dataset.whole_batch(batch) if state.dataset else batch
        if info is None:
            self.samples = samples = find_samples_in_order(batch, state.argument_order)
        else:
            self.samples = samples = find_samples(batch, info.per_sample_inputs, info.shared_inputs)
        expect_rows(samples)
        samples.expect_unambiguous()
        self._start_digest(batch, micro_batch)

        entries = find_entries(batch, lambda name, _: name in samples.names)
        if others := {name: entry for name, entry in entries if not torch.is_tensor(entry)}:
            # A loader's bins do not know these, and a replica cannot gather an item alone.
            lists = [name for name, entry in others.items() if is_list(entry)]
            batch = map_entries(
                dict(batch), lists, lambda _, items: tree_map_only(torch.Tensor, whole, items)
            )
        if isinstance(batch, Bins):
            return batch
        # The digest arrives with this read, if the step has it.
        return {**batch, **self.host_copies.read_masks(batch, state.replicas.mesh.device)}

    def _start_digest(self, batch: Batch, micro_batch: int | None) -> None:
        state = self._state
        if self._rank_count == 1:
            return
        options: dict[str, Any] = {"torch.is_grad_enabled()": torch.is_grad_enabled()}
        if state.replicas.have_own_batches:
            self._compared = {}, options
        else:
            self._compared = batch, options | {"micro_batch": micro_batch}
        self._digest = digest_of(state.job_mesh, *self._compared)

    def _must_compare_first(self) -> bool:
        """Returns whether different values could lead the ranks into different collectives.

        They could if several ranks compute on the same rows, and the host reads the data. A first
        step may wait anyway, and is where a script that passes each rank's own batch is caught.
        """
        state, replicas = self._state, self._state.replicas
        if replicas.run_apart and replicas.count == self._rank_count:
            return False
        reads_data = state.info is None or state.info.path_depends_on_data
        return reads_data or not state.executor.measured()

    def open(
        self, seed: int, count: int, rows: int, labels: int, path_key: int | None, method_key: int
    ) -> _C.Opening:
        """Opens the step as `Executor.open` does. Only the first opening compares the batches."""
        state, digest = self._state, None if self._has_opened else self._digest
        if digest and not digest.is_ready() and self._must_compare_first():
            digest.wait()
        self._has_opened = True
        return state.executor.open(
            seed, count, rows, labels, path_key, state.gradient_sync, digest, None, method_key
        )
