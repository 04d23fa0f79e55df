"""Cutting a batch into a replica's share, and that share into micro-batches."""

import functools
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from shardwright import _C
from shardwright._hf.host_copies import HostCopies
from shardwright._model.batch import Batch, Samples, find_samples, map_samples, map_tensors
from shardwright._model.entries import map_nested_tensors
from shardwright._model.media import Media
from shardwright._parallel.bins import Bins
from shardwright._parallel.dataset import DatasetStrategy
from shardwright._parallel.state import ParallelState, Replicas
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole


@dataclass
class Share:
    """The samples that this replica runs."""

    arguments: dict[str, Any]
    rows: range
    """Their positions in the whole batch."""
    total_rows: int
    total_labels: int
    """The whole batch's labels, live or not, or its rows if it has none."""
    bins: Bins | None = None
    """A loader's batch cuts its own micro-batches."""
    spare: dict[str, Any] | None = None
    """A row for fillers, if some replica has none of its own."""
    names: frozenset[str] = frozenset()
    """The entries of `arguments` that have the samples."""
    media: Media | None = None
    """Its entries of `arguments` are still the whole batch's."""


def _own_rows(replicas: Replicas, batch: Batch, samples: Samples) -> Share:
    rows, names, media = samples.rows, samples.names, samples.media
    labels = batch["labels"].numel() if isinstance(batch.get("labels"), torch.Tensor) else rows
    if replicas.have_own_batches:
        return Share(dict(batch), range(rows), rows, labels, names=names, media=media)
    if not replicas.run_apart or replicas.repeat_batch:
        return Share(map_tensors(batch, whole), range(rows), rows, labels, names=names, media=media)
    size = -(-rows // replicas.count)
    own = range(rows)[replicas.index * size :][:size]

    def take(tensor: torch.Tensor) -> torch.Tensor:
        if _C.is_distributed(tensor) and not replicas.compute_plain:
            return _C.local_of(replicas.deal_out(tensor), False, None)
        return whole(tensor)[own.start : own.stop]

    # What has no rows may be another model's output too, which a replica cannot gather alone.
    arguments = map_tensors(map_samples(batch, rows, take, names), whole)
    share = Share(arguments, own, rows, labels, names=names, media=media)
    if replicas.share_experts and (replicas.count - 1) * size >= rows:
        spare = map_samples(batch, rows, lambda tensor: whole(tensor)[:1], names)
        spare = map_tensors(spare, whole)
        share.spare = media.take(spare, range(1)) if media else spare
    return share


def bins_for(replicas: Replicas, batch: Batch) -> Bins | None:
    """Returns the batch if a loader has already given these replicas their own samples."""
    is_apart = not replicas.share_rows or replicas.count == 1
    is_dealt = isinstance(batch, Bins) and is_apart and batch.is_dealt_over(replicas.data_mesh)
    return cast(Bins, batch) if is_dealt else None


def own_share(state: ParallelState, batch: Batch, samples: Samples) -> Share:
    """Takes this replica's samples. If ranks have batches of their own, it counts only this one."""
    if bins := bins_for(state.replicas, batch):
        return Share({}, bins.own_rows, len(bins["input_ids"]), bins["input_ids"].numel(), bins)
    return _own_rows(state.replicas, batch, samples)


def is_whole_here(replicas: Replicas, batch: Batch) -> bool:
    """Returns whether this rank has all of the batch, as plain tensors."""
    is_own = replicas.have_own_batches and replicas.count > 1
    return not (is_own or isinstance(batch, Bins) or any(map(_C.is_distributed, tensors_in(batch))))


def joined_batch(replicas: Replicas, batch: Batch, samples: Samples) -> tuple[Batch, Samples]:
    """Gives every rank all rows of a batch that is distributed, or of which each has its own."""
    if replicas.have_own_batches and not isinstance(batch, Bins):
        parts = DatasetStrategy(
            replicas.mesh.device.type, replicas.count, None, samples.names, frozenset()
        )
        try:
            batch = parts.whole_batch(batch)
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                f"the loss needs the ranks' batches as one, but they do not fit ({error}). "
                "Pad them alike, or return (loss, divisor) from loss_fn."
            ) from error
        media = samples.media
        samples = find_samples(batch, samples.names, media.names if media else ())
        samples = replace(samples, media=media)
    return map_nested_tensors(dict(batch), whole), samples


def _share_size(replicas: Replicas, rows: int) -> int:
    return rows if replicas.share_rows else -(-rows // replicas.count)


def _micro_batch_rows(
    state: ParallelState, replicas: Replicas, own_rows: int, rows: int, size: int | None
) -> list[int]:
    share = Share({}, range(own_rows), rows, rows)
    counts = (len(share.rows[own]) for own in slices_of(state, share, size, replicas))
    return list(filter(None, counts))


def micro_batch_count(state: ParallelState, replicas: Replicas, rows: int, size: int | None) -> int:
    """Returns the most micro-batches that a replica has."""
    if size is None and state.pipeline is None:
        return 1
    return len(_micro_batch_rows(state, replicas, _share_size(replicas, rows), rows, size))


def all_micro_batch_rows(state: ParallelState, rows: int, size: int | None) -> list[int]:
    """Returns the rows of each micro-batch of each replica, in the order of the batch."""
    each = _share_size(state.replicas, rows)
    full = _micro_batch_rows(state, state.replicas, each, rows, size)
    return full * (rows // each) + _micro_batch_rows(state, state.replicas, rows % each, rows, size)


def slices_of(
    state: ParallelState, share: Share, size: int | None, replicas: Replicas | None = None
) -> list[slice]:
    """Cuts a share into micro-batches of `size` samples for each replica."""
    replicas, pipeline = replicas or state.replicas, state.pipeline
    most_rows = share.bins.most_rows if share.bins else -(-share.total_rows // replicas.count)
    fixed = pipeline.fixed_micro_batch_count if pipeline else None
    if fixed and size is None:
        rows = len(share.rows)
        return [slice(rows * index // fixed, rows * (index + 1) // fixed) for index in range(fixed)]
    if pipeline and size is None:
        size = _C.usual_micro_batch(most_rows, len(pipeline.ranks))
    if fixed and size and -(-most_rows // size) > fixed:
        raise ValueError(
            f"micro-batches of {size} make {-(-most_rows // size)} of a replica's {most_rows} "
            f"rows, but the schedule has {fixed}"
        )
    together = replicas.count if replicas.share_rows else 1
    step = size * together if size else share.total_rows
    end = most_rows if replicas.share_experts else len(share.rows)
    slices = [slice(start, start + step) for start in range(0, end, step)]
    return slices + [slice(0, 0)] * ((fixed or 0) - len(slices))


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor to the device without waiting for the work that is queued there."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    # Pinned memory would be read later, when the caller may have written to it again.
    return (tensor.clone() if tensor.is_pinned() else tensor).to(device, non_blocking=True)


class MicroBatches:
    """A replica's micro-batches, padded with empty ones to the count that all replicas run.

    Where replicas share experts, an empty one becomes a filler: it runs a row that counts for
    nothing, so that this replica's experts serve the others.
    """

    def __init__(
        self,
        state: ParallelState,
        share: Share,
        slices: list[slice],
        count: int,
        host_copies: HostCopies,
    ) -> None:
        self._state, self._share = state, share
        self._slices = slices + [slice(0, 0)] * (count - len(slices))
        self.host_copies = host_copies
        own_rows = [cast(range, share.rows[rows]) for rows in self._slices]
        self.is_filler = [not rows and state.replicas.share_experts for rows in own_rows]
        self.rows = [
            range(1) if is_filler else rows
            for rows, is_filler in zip(own_rows, self.is_filler, strict=True)
        ]

    def arguments(self, index: int, as_copies: bool) -> dict[str, Any]:
        """Returns the model's arguments on this rank's device. All stages get the same ones.

        Copies protect the batch from a model that writes to it, in a pass that may be repeated.
        """
        arguments = self._all_arguments[index]

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            is_kept = tensor.requires_grad or self.host_copies.find(tensor) is not None
            return tensor if is_kept else tensor.clone()

        return map_tensors(arguments, copy) if as_copies else arguments

    @functools.cached_property
    def _all_arguments(self) -> list[dict[str, Any]]:
        state, device = self._state, self._state.replicas.mesh.device
        filler = slice(0, 1) if self._share.rows else None
        batches = [
            self._cut(filler if is_filler else own) if rows else {}
            for own, rows, is_filler in zip(self._slices, self.rows, self.is_filler, strict=True)
        ]
        self.host_copies.move_masks(batches, device)
        for batch in batches:
            if not self._share.bins:
                batch.update(map_tensors(batch, lambda tensor: uploaded(tensor, device)))
            if (main := state.main_input) in batch:
                batch[main] = state.split(batch[main], by_row=not state.replicas.run_apart)
        return batches

    def _cut(self, rows: slice | None) -> dict[str, Any]:
        """Returns some of the share's rows, or with None a spare one."""
        share = self._share
        if share.bins:
            return share.bins.cut(rows) if rows else share.bins.padding()
        if rows is None:
            return dict(share.spare or {})
        cut = map_samples(share.arguments, len(share.rows), lambda own: own[rows], share.names)
        return share.media.take(cut, share.rows[rows]) if share.media else cut
