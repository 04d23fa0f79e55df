"""Telling a linear layer's product that its result will be reduce-scattered."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from shardwright import _C


def scattering(
    rows: Any,
    columns: int,
    mesh: _C.Mesh,
    target_for: Callable[[torch.Size], _C.ShapedLayout | None],
) -> AbstractContextManager[Any]:
    """Returns a context in which a large product is overlapped with its reduce-scatter.

    It must enclose both the layer's call on `rows` and the move of the result.
    """
    if not isinstance(rows, torch.Tensor) or rows.dim() < 2:
        return nullcontext()
    shape = torch.Size((*rows.shape[:-1], columns))
    is_large = shape.numel() * rows.element_size() >= _C.least_overlapped_bytes()
    target = target_for(shape) if is_large else None
    return nullcontext() if target is None else _C.ScatterWish(mesh, target, rows.element_size())


def scatter_while_multiplying(layer: nn.Linear, mesh: _C.Mesh, placement: _C.Shard) -> None:
    """Overlaps a layer's product with the reduce-scatter in its latest forward hook."""
    scopes = ExitStack()

    def target_for(shape: torch.Size) -> _C.ShapedLayout:
        return _C.resolve_layout([placement], mesh, shape)

    def enter(module: Any, inputs: tuple[Any, ...]) -> None:
        scopes.enter_context(
            scattering(inputs and inputs[0], module.out_features, mesh, target_for)
        )

    layer.register_forward_pre_hook(enter)
    layer.register_forward_hook(lambda *_: scopes.close(), always_call=True)
