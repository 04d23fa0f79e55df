"""Turns each replica's bins into the distributed tensors of one batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright import _C
from shardwright._data.locality import Places
from shardwright._data.model_needs import ModelNeeds
from shardwright._data.packing import Packed
from shardwright._data.samples import IDS, LABELS, MASK, POSITIONS, SHIFTED_LABELS
from shardwright._model.batch import IGNORED_LABEL
from shardwright._parallel.bins import Bins
from shardwright._tensor.layout import Factor, Layout
from shardwright._tensor.tensor import DTensor


@dataclass
class BatchShape:
    """The shape that all replicas have agreed on for their parts of a batch."""

    bins: int
    """The most that a replica has."""
    width: int
    last_position: int
    token_fields: dict[str, str]
    """The dtype of each field that has an entry for each token."""
    rows: list[int]
    """Each replica's. Where a row is a sample, none is added, because a loss would count it."""
    other_fields: dict[int, dict[str, Any]] = field(default_factory=dict)
    """For each replica that has other fields, the dtype and the shape of each."""


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def token_fields_of(packed: Packed) -> dict[str, str]:
    return {name: _name_of(packed.by_token[name].dtype) for name in sorted(packed.by_token)}


def other_fields_of(packed: Packed) -> dict[str, Any]:
    return {name: [_name_of(data.dtype), *data.shape] for name, data in packed.others.items()}


@dataclass(frozen=True)
class _Padding:
    values: Mapping[str, float]
    """By field. Any other is padded with zeros."""
    is_left: bool


def _rows_of(
    packed: Packed, shape: BatchShape, padding: _Padding, count: int
) -> dict[str, torch.Tensor]:
    rows, width = {}, shape.width
    for name, dtype in shape.token_fields.items():
        rows[name] = torch.full(
            (count, width), padding.values.get(name, 0), dtype=getattr(torch, dtype)
        )
        # Padding counts as further documents, which have no position that the model may lack.
        if name == POSITIONS and not padding.is_left:
            ends = torch.tensor(packed.lengths + [0] * (count - len(packed.lengths))).long()
            rows[name][:] = (torch.arange(width) - ends[:, None]) % (1 + shape.last_position)
        bins = packed.by_token[name].split(packed.lengths) if packed.lengths else ()
        for row, tokens in zip(rows[name], bins, strict=False):
            row.narrow(0, (width - len(tokens)) * padding.is_left, len(tokens)).copy_(tokens)
    return rows


def _spare_row(
    shape: BatchShape, padding: _Padding, device: torch.device
) -> dict[str, torch.Tensor]:
    """Makes a row that the model can run, for a replica that has no bin but serves experts."""
    row = _rows_of(Packed(), shape, padding, 1)
    if MASK in row:
        row[MASK].fill_(1)
    for fields in shape.other_fields.values():
        if LABELS in fields:
            dtype, _, *inner = fields[LABELS]
            row[LABELS] = torch.zeros(1, *inner, dtype=getattr(torch, dtype))
            break
    return {name: data.to(device) for name, data in row.items()}


def _tensors_of(
    packed: Packed, shape: BatchShape, padding: _Padding, places: Places, is_plain: bool
) -> dict[str, torch.Tensor]:
    """Makes the batch's tensors, whose rows have the same width on all replicas."""
    rows = _rows_of(packed, shape, padding, shape.rows[places.index])
    mesh, axes, count = places.mesh, places.axes, len(places.replicas)
    if is_plain:
        return {name: data.to(mesh._handle.device) for name, data in (rows | packed.others).items()}
    by_row: Any = [_C.Shard(0) if axis in axes else _C.Replicate() for axis in range(mesh.ndim)]
    if min(shape.rows) < shape.bins:
        by_row = Layout(Factor(axes=axes, sizes=shape.rows), None)
    whole_shape = sum(shape.rows), shape.width
    tensors = {
        name: DTensor.from_local(own, mesh, by_row, shape=whole_shape) for name, own in rows.items()
    }
    for name in sorted({name for fields in shape.other_fields.values() for name in fields}):
        found = [shape.other_fields.get(replica, {}).get(name) for replica in range(count)]
        kinds = sorted({(entry[0], *entry[2:]) for entry in found if entry})
        if len(kinds) > 1:
            raise ValueError(f"samples' '{name}' cannot be joined: some are {kinds[0]}, some not")
        dtype, *inner = kinds[0]
        sizes = [entry[1] if entry else 0 for entry in found]
        own = packed.others.get(name, torch.empty(0, *inner, dtype=getattr(torch, dtype)))
        layout = Layout(Factor(axes=axes, sizes=sizes) if axes else None, *[None] * len(inner))
        tensors[name] = DTensor.from_local(own, mesh, layout, shape=(sum(sizes), *inner))
    return tensors


def assemble(
    packed: Packed,
    shape: BatchShape,
    values: Mapping[str, float],
    needs: ModelNeeds,
    places: Places,
    is_plain: bool,
) -> Bins:
    """Makes the batch. `values` replace those with which its fields are usually padded."""
    usual = {IDS: needs.pad_token, LABELS: IGNORED_LABEL, SHIFTED_LABELS: IGNORED_LABEL}
    padding = _Padding({**usual, **values}, needs.pads_left)
    return Bins(
        _tensors_of(packed, shape, padding, places, is_plain) | needs.constants,
        packed.lengths,
        packed.ends,
        set(shape.token_fields),
        places.counterparts,
        sum(shape.rows[: places.index]),
        needs.joins_rows,
        most_rows=shape.bins,
        pads_left=needs.pads_left,
        spare={} if packed.lengths else _spare_row(shape, padding, places.mesh._handle.device),
    )
