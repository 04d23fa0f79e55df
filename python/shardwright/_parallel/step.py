"""forward_backward: one batch, as micro-batches on replicas, with the gradients of one process."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._mesh import DeviceMesh
from shardwright._parallel.batch import Batch, count_rows, map_samples, map_tensors
from shardwright._parallel.loss import LossFunction, is_already_normalized, weighted_loss
from shardwright._parallel.state import BY_SAMPLE, ParallelState, Replicas, is_left_out, state_of
from shardwright._tensor import whole


@dataclass
class _MicroBatch:
    arguments: dict[str, Any]
    rows: range
    """Its samples' positions in the whole batch."""


@dataclass
class _Share:
    """The samples that this replica runs."""

    arguments: dict[str, Any]
    rows: range
    """Their positions in the whole batch."""
    total_rows: int
    total_labels: int
    """The whole batch's labels, live or not, or its rows if it has none."""


def _own_share(replicas: Replicas, batch: Batch) -> _Share:
    rows = count_rows(batch)
    labels = batch["labels"].numel() if isinstance(batch.get("labels"), torch.Tensor) else rows
    if replicas.have_own_batches:
        sizes = replicas.data_mesh.all_gather(torch.tensor([rows, labels])).cpu()
        first = int(sizes[: replicas.index, 0].sum())
        return _Share(dict(batch), range(first, first + rows), *sizes.sum(0).tolist())
    if not replicas.run_apart:
        return _Share(map_tensors(batch, whole), range(rows), rows, labels)
    size = -(-rows // replicas.count)
    own = range(rows)[replicas.index * size :][:size]

    def take(tensor: torch.Tensor) -> torch.Tensor:
        if _C.is_distributed(tensor) and not replicas.compute_plain:
            return _C.local_of(_C.redistribute(tensor, replicas.mesh, BY_SAMPLE), False, None)
        return whole(tensor)[own.start : own.stop]

    return _Share(map_samples(batch, rows, take), own, rows, labels)


def _micro_batches(
    state: ParallelState, share: _Share, shared: Batch, size: int | None
) -> Iterator[_MicroBatch]:
    together = 1 if state.replicas.run_apart else state.replicas.count
    step = size * together if size else share.total_rows
    device = state.replicas.mesh.device
    for start in range(0, len(share.rows), step):
        piece = slice(start, start + step)
        arguments = map_samples(share.arguments, len(share.rows), lambda tensor: tensor[piece])  # noqa: B023
        arguments = map_tensors({**arguments, **shared}, lambda tensor: tensor.to(device))
        if together > 1 and state.main_input in arguments:
            arguments[state.main_input] = state.split(arguments[state.main_input])
        yield _MicroBatch(arguments, share.rows[piece])


def _with_countable_labels(replicas: Replicas, arguments: dict[str, Any]) -> dict[str, Any]:
    """Only a loss with a distributed operand tells what it divides by, so plain labels are
    wrapped."""
    labels = arguments.get("labels")
    if (
        not replicas.compute_plain
        or not isinstance(labels, torch.Tensor)
        or labels.is_floating_point()
    ):
        return arguments
    if replicas.mesh is not replicas.data_mesh and not replicas.have_own_batches:
        # Under tensor parallel the logits are distributed, and on another mesh.
        return arguments
    alone = DeviceMesh(labels.device.type, [replicas.mesh.rank])
    return {
        **arguments,
        "labels": _C.from_local(labels, alone._handle, [_C.Replicate()], None, True, ()),
    }


@contextmanager
def _randomness(state: ParallelState, seed: int, rows: range) -> Iterator[None]:
    """Also seeds plain random operators, so that the ranks of a replica take the same branches."""
    mesh = state.replicas.mesh
    generators = [torch.default_generator]
    if mesh.device.type != "cpu":
        generators.append(
            torch.get_device_module(mesh.device).default_generators[mesh.device.index]
        )
    saved = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed + rows.start)
        with _C.MicroBatchRandomness(mesh, seed, rows.start, rows.stop):
            yield
    finally:
        for generator, generator_state in zip(generators, saved, strict=True):
            generator.set_state(generator_state)


class _Step:
    """The total weight is known only after the last forward pass, so earlier backward passes use an
    estimate of it that all replicas share, and their gradients are corrected once."""

    def __init__(
        self, model: nn.Module, state: ParallelState, loss_fn: LossFunction | None
    ) -> None:
        self.model, self.state, self.loss_fn = model, state, loss_fn
        self.weight = 0.0
        self.weighted_loss = 0.0
        self.estimate = 0.0
        self.has_total = False
        self.losses_add_up = False

    def run(self, batch: Batch, micro_batch: int | None) -> float:
        self.losses_add_up = is_already_normalized(batch, self.loss_fn)
        replicas = self.state.replicas
        seed = int(replicas.mesh.broadcast(torch.randint(2**62, (), device="cpu")))
        shared = {name: batch[name] for name in batch if name in self.state.shared_inputs}
        share = _own_share(replicas, {name: batch[name] for name in batch if name not in shared})
        micro_batches = list(_micro_batches(self.state, share, shared, micro_batch))
        rows = share.total_rows
        self.estimate = 1 if self.losses_add_up else max(share.total_labels, 1)
        try:
            for micro in micro_batches:
                with _randomness(self.state, seed, micro.rows):
                    self._run_one(micro, micro is micro_batches[-1], rows)
        except Exception:
            if not self.has_total:
                self._share_totals(failed=True)
            raise
        if not micro_batches:
            self._share_totals()
        self.state.reducer.finish_step()
        return self.weighted_loss / self.weight if self.weight else float("nan")

    def _run_one(self, micro: _MicroBatch, is_last: bool, rows: int) -> None:
        is_part = len(micro.rows) < rows
        loss, weight = weighted_loss(
            self.model,
            _with_countable_labels(self.state.replicas, micro.arguments),
            len(micro.rows),
            self.loss_fn,
            is_part,
        )
        if is_part and loss.requires_grad:
            self._check_leaves(loss)
        # Without live labels the mean is NaN, and counts for nothing.
        value = float(loss.detach())
        self.weighted_loss += value * weight if weight else 0.0
        self.weight += weight
        if is_last:
            self._share_totals()
        factor = self.state.replicas.gradient_factor
        divisor = self.weight if is_last else self.estimate
        if loss.requires_grad or (weight and torch.is_grad_enabled()):
            loss.backward(torch.full_like(loss, factor * weight / divisor if weight else 0.0))

    def _check_leaves(self, loss: torch.Tensor) -> None:
        for leaf in self.state.reducer.foreign_leaves(loss):
            if is_left_out(leaf):
                raise ValueError(
                    "forward_backward cannot weigh the gradient of a layerwise_parallel parameter; "
                    "call backward yourself"
                )
            message = (
                f"the loss trains a tensor of shape {tuple(leaf.shape)} outside the model, whose "
                "gradient micro-batches and replicas would get wrong. Make it a parameter of the "
                "model, or detach it."
            )
            if isinstance(leaf, nn.Parameter):
                raise ValueError(message)
            # Other leaves may be temporaries, whose gradients nobody reads.
            if not _C.is_distributed(leaf):
                warnings.warn(message, stacklevel=2)

    def _share_totals(self, failed: bool = False) -> None:
        self.has_total = True
        if isinstance(self.state.reducer, _C.ShardingEngine):
            self.state.reducer.wait_for_replicas()
        if self.state.replicas.run_apart:
            own = torch.tensor([self.weight, self.weighted_loss, failed], dtype=torch.float64)
            totals = self.state.replicas.data_mesh.all_gather(own).cpu()
            self.weight, self.weighted_loss, failures = totals.sum(0).tolist()
            if failures and not failed:
                replicas = totals[:, 2].nonzero().flatten().tolist()
                raise RuntimeError(f"the step failed on data-parallel replicas {replicas}")
        if self.losses_add_up:
            self.weight = 1.0
        self.state.reducer.before_last_backward(self.estimate / self.weight if self.weight else 1.0)


def _expect_same_batch(state: ParallelState, batch: Batch) -> None:
    def check(tensor: torch.Tensor) -> torch.Tensor:
        if not _C.is_distributed(tensor):
            _C.expect_replicated(tensor, state.replicas.mesh, "forward_backward")
        return tensor

    map_tensors(batch, check)


def forward_backward(
    model: nn.Module,
    batch: Batch,
    loss_fn: LossFunction | None = None,
    micro_batch: int | None = None,
) -> torch.Tensor:
    """Adds the whole batch's gradients to `.grad`, and returns its loss on every rank.

    The loss is the output's `.loss`, or `loss_fn(output, micro_batch)`, in which case `labels` is
    kept from the model. Either must be a mean. `micro_batch` is the number of samples that a
    replica runs at a time. Micro-batches and replicas are weighted by the labels that their loss
    counts, or else by their rows. `loss_fn` may instead return (loss, what it divided by).
    """
    state = state_of(model)
    if micro_batch is not None and (type(micro_batch) is not int or micro_batch < 1):
        raise ValueError(f"micro_batch is a positive number of samples, not {micro_batch!r}")
    if ParallelState.in_step is not None:
        raise RuntimeError("forward_backward cannot run inside another forward_backward")
    count_rows(batch)
    if _C.is_checking() and not state.replicas.have_own_batches:
        _expect_same_batch(state, batch)
    state.watch(model)
    state.reducer.begin_step(state.replicas.run_apart)
    ParallelState.in_step = state
    try:
        loss = _Step(model, state, loss_fn).run(batch, micro_batch)
    except BaseException as error:
        if isinstance(state.reducer, _C.ShardingEngine):
            state.reducer.abandon_step(
                isinstance(error, Exception) and not isinstance(error, torch.distributed.DistError)
            )
        else:
            state.reducer.abandon_step()
        raise
    finally:
        ParallelState.in_step = None
    dtype = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    return torch.tensor(loss, dtype=dtype, device=state.replicas.mesh.device)
