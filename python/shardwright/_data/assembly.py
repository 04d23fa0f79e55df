"""What ranks tell each other before a step, and the distributed tensors that follow from it."""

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
class Outline:
    """One rank's bins without their data, in what JSON can hold."""

    bins: int = 0
    width: int = 0
    last_position: int = 0
    checksum: int = 0
    by_token: dict[str, str] = field(default_factory=dict)
    """The dtype of each field."""
    others: dict[str, Any] = field(default_factory=dict)
    """The dtype and the shape of each field."""


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def outline_of_bins(packed: Packed) -> Outline:
    if not (lengths := packed.lengths):
        return Outline()
    return Outline(
        len(lengths),
        max(lengths),
        int(packed.by_token[POSITIONS].max()) if POSITIONS in packed.by_token else 0,
        packed.checksum(),
        {name: _name_of(one.dtype) for name, one in packed.by_token.items()},
        {name: [_name_of(one.dtype), *one.shape] for name, one in packed.others.items()},
    )


def _token_fields(outlines: list[Outline]) -> dict[str, str]:
    found = [outline.by_token for outline in outlines if outline.bins]
    for other in found:
        if other != found[0]:
            raise ValueError(f"some samples have {found[0]} for each token, and others {other}")
    return dict(sorted(found[0].items()))


def _rows_of(packed: Packed, outlines: list[Outline]) -> dict[str, torch.Tensor]:
    shape = max(one.bins for one in outlines), max(one.width for one in outlines)
    rows = {}
    for name, dtype in _token_fields(outlines).items():
        rows[name] = torch.full(shape, _PADDING.get(name, 0), dtype=getattr(torch, dtype))
        # Padding counts as further documents, which have no position that the model may lack.
        if name == POSITIONS:
            rows[name][:] = torch.arange(shape[1]) % (
                1 + max(one.last_position for one in outlines)
            )
        pieces = packed.by_token[name].split(packed.lengths) if packed.lengths else ()
        for row, piece in zip(rows[name], pieces, strict=False):
            row[: len(piece)] = piece
    return rows


def assemble(
    packed: Packed, outlines: list[Outline], places: Places, is_plain: bool
) -> dict[str, torch.Tensor]:
    """`outlines` has one for each replica. All get as many rows, of the same width."""
    rows = _rows_of(packed, outlines)
    mesh, axes = places.mesh, places.axes
    if is_plain:
        return {name: one.to(mesh._handle.device) for name, one in (rows | packed.others).items()}
    by_row = [_C.Shard(0) if axis in axes else _C.Replicate() for axis in range(mesh.ndim)]
    tensors = {
        name: DTensor.from_local(own, mesh, by_row, shape=(len(own) * len(outlines), own.shape[1]))
        for name, own in rows.items()
    }
    for name in sorted({name for outline in outlines for name in outline.others}):
        found = [outline.others.get(name) for outline in outlines]
        kinds = sorted({(one[0], *one[2:]) for one in found if one})
        if len(kinds) > 1:
            raise ValueError(f"samples' '{name}' cannot be joined: some are {kinds[0]}, some not")
        dtype, *inner = kinds[0]
        sizes = [one[1] if one else 0 for one in found]
        own = packed.others.get(name, torch.empty(0, *inner, dtype=getattr(torch, dtype)))
        layout = Layout(Factor(axes=axes, sizes=sizes) if axes else None, *[None] * len(inner))
        tensors[name] = DTensor.from_local(own, mesh, layout, shape=(sum(sizes), *inner))
    return tensors
