"""Hugging Face keeps all of a layer's experts in one tensor, but stores a tensor for each."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from shardwright._parallel.experts import find_experts


class Pieces(NamedTuple):
    """The stored tensors that, laid end to end, are one tensor of the model."""

    names: list[str]
    shape: tuple[int, ...]


def _pieces_of(model: Any, name: str, shape: torch.Size) -> Pieces | None:
    """Converts a small tensor whose values tell where they came from."""
    from transformers.core_model_loading import revert_weight_conversion

    small = torch.arange(shape[0] * 12, device="cpu").view(shape[0], 4, 3)
    stored = sorted(
        revert_weight_conversion(model, {name: small}).items(), key=lambda one: int(one[1].min())
    )
    if len(stored) == 1:
        return Pieces([stored[0][0]], tuple(shape)) if stored[0][1] is small else None
    blocks = len(stored) // shape[0]
    values = [one for _, one in stored]
    if blocks not in (1, 2) or not torch.equal(torch.stack(values), small.view(-1, 4 // blocks, 3)):
        return None
    return Pieces([key for key, _ in stored], (shape[1] // blocks, shape[2]))


def stored_pieces(model: Any) -> dict[str, Pieces]:
    """By name in its state dict. It is empty for a model without experts, and for one whose files
    differ in any other way than by names and by cutting experts apart."""
    layers = find_experts(model)
    if not layers:
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    # It would otherwise go by the files that it was loaded from.
    model = copy.copy(model)
    model._weight_conversions = None
    like = {
        name: torch.empty(one.shape, device="meta")
        for name, one in model.state_dict(keep_vars=True).items()
    }
    fused = [name for name in like if name.rpartition(".")[0] in layers and like[name].dim() == 3]
    try:
        found = {name: _pieces_of(model, name, like.pop(name).shape) for name in fused}
        renamed = {id(one): key for key, one in revert_weight_conversion(model, like).items()}
        found |= {name: Pieces([renamed[id(one)]], tuple(one.shape)) for name, one in like.items()}
    except (RuntimeError, ValueError, LookupError):
        return {}
    pieces = {name: one for name, one in found.items() if one}
    return pieces if len(pieces) == len(found) else {}


def as_stored(
    pieces: Mapping[str, Pieces], like: Mapping[str, torch.Tensor], values: Iterable[torch.Tensor]
) -> tuple[dict[str, torch.Tensor], Iterator[torch.Tensor]]:
    """`values` are in the order of `like`, and are taken only when they are needed."""
    own = [pieces.get(name, Pieces([name], tuple(one.shape))) for name, one in like.items()]
    shapes = {
        name: torch.empty(each.shape, dtype=one.dtype, device="meta")
        for each, one in zip(own, like.values(), strict=True)
        for name in each.names
    }
    cut = (
        piece
        for each, value in zip(own, values, strict=True)
        for piece in value.reshape(len(each.names), *each.shape)
    )
    return shapes, cut
