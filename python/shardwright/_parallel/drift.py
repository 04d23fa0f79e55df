"""Making sure that replicas which run apart end a step with the same parameters and buffers."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.modules import buffer_table, is_stored_buffer
from shardwright._job.agreement import agree
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._parallel.state import ParallelState

_USE = "what the replicas have written"


def _local(tensor: torch.Tensor) -> torch.Tensor:
    detached = tensor.detach()
    return _C.local_of(detached, False, None) if _C.is_distributed(tensor) else detached


class _DriftCheck:
    """Watches one step. Only if a replica writes something do they compare any values."""

    def __init__(self, model: nn.Module, state: ParallelState, pass_count: int) -> None:
        self._model, self._state, self._pass_count = model, state, pass_count
        modules = list(modules_in(model))
        self._parameters = ParameterSlots(modules).tensors()
        self._buffers = [
            (module, name, buffer)
            for module in modules
            for name, buffer in buffer_table(module).items()
            if is_stored_buffer(module, name)
        ]
        buffers = [buffer for _, _, buffer in self._buffers if buffer is not None]
        self._watches = _C.WriteWatches(self._parameters + buffers)
        self._written: set[int] = set()

    def has_written(self) -> bool:
        with self._watches as watches:
            written = watches.written()
        if any(written):
            pairs = zip(self._parameters, written, strict=False)
            self._written = {id(parameter) for parameter, is_written in pairs if is_written}
            return True
        return any(getattr(module, name, None) is not old for module, name, old in self._buffers)

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Returns all stored buffers, since a kernel such as batch norm's counts no write."""
        stored = {id(getattr(module, name, None)) for module, name, _ in self._buffers}
        named = [*self._model.named_parameters(), *self._model.named_buffers()]
        return {name: tensor for name, tensor in named if id(tensor) in self._written | stored}

    @torch.no_grad()
    def compare(self) -> None:
        """Raises on all ranks if the replicas differ, unless some have only run less often."""
        state, mesh = self._state, self._state.replicas.data_mesh
        own = {
            name: [list(tensor.shape), _C.fingerprint(_local(tensor))]
            for name, tensor in self._tensors().items()
        }
        most = agree(mesh.communicator, mesh.grid, _USE, maxima=[self._pass_count]).maxima[0]
        is_short = self._pass_count < most
        text = b"" if is_short else json.dumps([state.replicas.index, own]).encode()
        source, first = json.loads(agree(mesh.communicator, mesh.grid, _USE, text=text).text)
        named = dict([*self._model.named_parameters(), *self._model.named_buffers()])
        # The capture has seen the model write, and has found that no row affects what it writes.
        info = state.info
        is_vouched_for = bool(
            info and info.updates_buffers and not (info.mixes_samples or info.rows.mixes_samples)
        )
        differing = [
            name
            for name in own | first
            if own.get(name) != first.get(name)
            and not (
                is_short
                and is_vouched_for
                and name in named
                and list(named[name].shape) == first.get(name, [None])[0]
            )
        ]
        job, complaint = state.job_mesh, self._complaint(differing[0]) if differing else None
        outcome = agree(job.communicator, job.grid, _USE, flags=[own != first], failure=complaint)
        if outcome.failure is not None:
            raise RuntimeError(outcome.failure)
        for name in first if outcome.flags[0] else ():
            local = _local(named[name])
            shared = _C.distribute(local, mesh, [_C.Replicate()] * len(mesh.grid.shape), source)
            local.copy_(_C.local_of(shared, False, None))

    def _complaint(self, name: str) -> str:
        remedy = (
            "Use parallelize in place of fully_shard, or give each rank its own batch and call "
            "backward."
            if self._state.plan is None
            else "Pass mixes_samples=True to parallelize, so that they run as one program."
        )
        return (
            f"the model writes to {name} while it runs, and replicas with different samples have "
            f"written different values. {remedy}"
        )


def with_drift_check(
    callbacks: dict[str, Any], model: nn.Module, state: ParallelState, pass_count: int
) -> dict[str, Any]:
    """Adds the check to the executor's callbacks, with one more flag in the closing agreement.

    `pass_count` is the number of micro-batches in which this replica has any rows.
    """
    replicas = state.replicas
    if not replicas.run_apart or replicas.have_own_batches or replicas.count == 1:
        return callbacks
    check = _DriftCheck(model, state, pass_count)

    def closing_flags(factor: torch.Tensor) -> list[int]:
        has_written = check.has_written()
        return [has_written, *(callbacks["closing_flags"](factor) if callbacks else ())]

    def finish(flags: Sequence[int]) -> None:
        if flags[0]:
            check.compare()
        if callbacks:
            callbacks["sum_tied_gradients"](flags[1:])

    return callbacks | {
        "closing_flags": closing_flags,
        "closing_flag_count": 1 + callbacks.get("closing_flag_count", 0),
        "sum_tied_gradients": finish,
    }
