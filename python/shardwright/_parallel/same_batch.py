"""Comparing the batches that ranks have passed, and saying how they differ."""

import enum
import json
import numbers
import os
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from shardwright import _C
from shardwright._job.agreement import expect_same
from shardwright._model.batch import Batch
from shardwright._model.entries import SCALARS, parts_of
from shardwright._parallel.bins import Bins

_USE = "the batch"
# Their text is their value. That of other objects may hold an address, or a rank's device.
_SPELLED_OUT = numbers.Number, str, bytes, enum.Enum, np.generic, os.PathLike, range, torch.dtype
_REMEDY = """\
Every rank passes the same whole batch, and Shardwright deals out its rows. So leave out any \
DistributedSampler, and seed the ranks alike. To pass only each rank's own rows, do one of these:
- Make each tensor a distributed one:
    mesh = sw.init_device_mesh("{device}", ({count},))
    batch = {{key: sw.DTensor.from_local(own, mesh, [sw.Shard(0)]) for key, own in batch.items()}}
- Set full_batch or dataset_strategy before parallelize, whose example is then a rank's own too:
    sw.set_auto_parallel_context(full_batch=False)
- Take the batches from sw.BalancedLoader."""


def _outline_of_tensor(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> str:
    if tensor.is_nested:
        return _outline(tensor.unbind(), tensors)
    if tensor.layout != torch.strided and not tensor.is_mkldnn:
        listed = tensor.detach().to_sparse_coo().coalesce()
        tensors += listed.indices(), listed.values()
    else:
        tensors.append(tensor)
    kind = "distributed " * _C.is_distributed(tensor)
    return f"a {kind}{tensor.dtype} tensor of shape {tuple(tensor.shape)}"


def _outline(value: Any, tensors: list[torch.Tensor]) -> str:
    """Describes a value alike on all ranks that have it, and lists the tensors that it holds."""
    if isinstance(value, torch.Tensor):
        return _outline_of_tensor(value, tensors)
    if value is None or isinstance(value, _SPELLED_OUT):
        return repr(value)
    if isinstance(value, np.ndarray):
        text = f"an array of {value.dtype} with shape {value.shape}"
        # These hold pointers or padding.
        if value.dtype.kind in "OVT" or value.dtype.char in "gG":
            return f"{text}: {_outline(value.tolist(), tensors)}"
        tensors.append(torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8)))
        return text
    if isinstance(value, list | tuple):
        if SCALARS.issuperset(map(type, value)):
            return repr(list(value))
        return f"[{', '.join(_outline(item, tensors) for item in value)}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(_outline(item, []) for item in value))}}}"
    parts = [(_outline(key, []), part) for key, part in parts_of(value).items()]
    parts.sort(key=lambda part: part[0])
    listed = ", ".join(f"{key}: {_outline(part, tensors)}" for key, part in parts)
    return f"{{{listed}}}" if isinstance(value, Mapping) else f"{type(value).__name__}({listed})"


def _is_comparable(tensor: torch.Tensor, batch: Batch) -> bool:
    """A loader has compared its own shards, and a model's replicas may round an output apart."""
    return not _C.is_distributed(tensor) or not (isinstance(batch, Bins) or tensor.grad_fn)


def digest_of(job: _C.Mesh, batch: Batch, options: Mapping[str, Any]) -> _C.BatchDigest:
    """Starts to digest a batch. `options` are what else all ranks must have alike."""
    tensors: list[torch.Tensor] = []
    outline = f"{options} {_outline(batch, tensors)}".encode(errors="backslashreplace")
    return _C.BatchDigest(job, outline, [part for part in tensors if _is_comparable(part, batch)])


def _shortened(text: str, other: str) -> str:
    """Cuts a long text down to where it first differs from the other."""
    pairs = enumerate(zip(text, other, strict=False))
    start = max(next((at for at, (own, theirs) in pairs if own != theirs), 0) - 80, 0)
    return "..." * (start > 0) + text[start : start + 160] + "..." * (len(text) > start + 160)


def refuse_different_batches(job: _C.Mesh, batch: Batch, options: Mapping[str, Any]) -> NoReturn:
    """Raises on every rank, with the first entry that differs. All call it, if digests differ."""
    ranks = job.grid.ranks
    remedy = _REMEDY.format(device=job.device.type, count=job.communicator.rank_count)
    own = {name: repr(value) for name, value in options.items()}
    entries = {f"the batch's {name!r}": value for name, value in batch.items()}
    own |= {name: _outline(value, []) for name, value in entries.items()}

    def complain(text: str) -> str:
        first = json.loads(text)
        name = next(name for name in own | first if own.get(name) != first.get(name))
        here, there = own.get(name, "missing"), first.get(name, "missing")
        return (
            f"ranks must make the same call, but {name} is {_shortened(there, here)} on rank "
            f"{min(ranks)}, and {_shortened(here, there)} on rank {job.rank}."
        ) + f"\n{remedy}" * (name not in options)

    expect_same(job.communicator, ranks, _USE, json.dumps(own, sort_keys=True), complain)
    differing = (
        name
        for name in sorted(entries)
        if digest_of(job, {name: entries[name]}, {}).differs_between_ranks(_USE)
    )
    raise ValueError(
        f"ranks have passed different values for {next(differing, 'the batch')}, where they must "
        f"be equal: in a plain tensor, or in the replicas of a distributed one.\n{remedy}"
    )


def expect_same_arguments(job: _C.Mesh, arguments: Batch) -> None:
    """Raises on every rank, unless all call a model with the same arguments."""
    options = {"torch.is_grad_enabled()": torch.is_grad_enabled()}
    if job.communicator.rank_count > 1 and digest_of(job, arguments, options).differs_between_ranks(
        "the arguments of a model's call"
    ):
        refuse_different_batches(job, arguments, options)
