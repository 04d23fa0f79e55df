"""Telling a micro-batch's tokens from its padding, which differs from one layout to another."""

from collections.abc import Sequence

import torch

from shardwright._job.agreement import agree
from shardwright._model.batch import Batch
from shardwright._parallel.bins import Bins
from shardwright._parallel.state import ParallelState
from shardwright._step.micro_batches import Share, uploaded
from shardwright._tensor.tensor import whole


def row_lengths(state: ParallelState, loaded: Bins | None, share: Share) -> Sequence[int] | None:
    """Returns the length of each row of a loader's batch that this replica may run.

    Every rank must call it.
    """
    if loaded is None or "input_ids" not in loaded:
        return None
    lengths = [0] * len(loaded["input_ids"])
    lengths[loaded.own_rows.start : loaded.own_rows.stop] = loaded.sizes()[0]
    if share.bins:
        return lengths
    job = state.job_mesh
    return agree(job.communicator, job.grid, "the lengths of rows", maxima=lengths).maxima


def real_tokens(batch: Batch, rows: range, lengths: Sequence[int] | None) -> torch.Tensor | None:
    """Returns a flag for each token that is no padding, or None if there is no padding."""
    mask, ids = batch.get("attention_mask"), batch.get("input_ids")
    if isinstance(mask, torch.Tensor) and mask.dim() == 2:
        return whole(mask) != 0
    # Bins that have been joined into one row have none.
    if lengths is None or ids is None or len(ids) != len(lengths[rows.start : rows.stop]):
        return None
    ends = torch.tensor(lengths[rows.start : rows.stop], device="cpu")
    return uploaded(torch.arange(ids.shape[1], device="cpu") < ends[:, None], ids.device)
