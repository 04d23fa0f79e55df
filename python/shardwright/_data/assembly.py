"""Turns each replica's bins into the distributed tensors of one batch."""

from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright import _C
from shardwright._data.locality import Places
from shardwright._data.packing import Packed
from shardwright._data.samples import POSITIONS
from shardwright._model.batch import IGNORED_LABEL
from shardwright._tensor.layout import Factor, Layout
from shardwright._tensor.tensor import DTensor

_PADDING = {"labels": IGNORED_LABEL, "shift_labels": IGNORED_LABEL}


@dataclass
class BatchShape:
    """The shape that all replicas have agreed on for their parts of a batch."""

    bins: int
    width: int
    last_position: int
    token_fields: dict[str, str]
    """The dtype of each field that has an entry for each token."""
    other_fields: dict[int, dict[str, Any]] = field(default_factory=dict)
    """For each replica that has other fields, the dtype and the shape of each."""


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def token_fields_of(packed: Packed) -> dict[str, str]:
    return {name: _name_of(packed.by_token[name].dtype) for name in sorted(packed.by_token)}


def other_fields_of(packed: Packed) -> dict[str, Any]:
    return {name: [_name_of(data.dtype), *data.shape] for name, data in packed.others.items()}


def _rows_of(packed: Packed, shape: BatchShape) -> dict[str, torch.Tensor]:
    rows = {}
    for name, dtype in shape.token_fields.items():
        rows[name] = torch.full(
            (shape.bins, shape.width), _PADDING.get(name, 0), dtype=getattr(torch, dtype)
        )
        # Padding counts as further documents, which have no position that the model may lack.
        if name == POSITIONS:
            rows[name][:] = torch.arange(shape.width) % (1 + shape.last_position)
        bins = packed.by_token[name].split(packed.lengths) if packed.lengths else ()
        for row, tokens in zip(rows[name], bins, strict=False):
            row[: len(tokens)] = tokens
    return rows


def assemble(
    packed: Packed, shape: BatchShape, places: Places, is_plain: bool
) -> dict[str, torch.Tensor]:
    """Makes the batch's tensors, in which all replicas have as many rows, of the same width."""
    rows = _rows_of(packed, shape)
    mesh, axes, count = places.mesh, places.axes, len(places.replicas)
    if is_plain:
        return {name: data.to(mesh._handle.device) for name, data in (rows | packed.others).items()}
    by_row = [_C.Shard(0) if axis in axes else _C.Replicate() for axis in range(mesh.ndim)]
    tensors = {
        name: DTensor.from_local(own, mesh, by_row, shape=(shape.bins * count, shape.width))
        for name, own in rows.items()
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
