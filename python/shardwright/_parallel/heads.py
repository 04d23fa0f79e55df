"""Heads whose logits are computed only if something other than a loss reads them."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._job.job import place_in_job
from shardwright._model.blocks import find_blocks
from shardwright._parallel.compile import tiles
from shardwright._parallel.state import state_in_step
from shardwright._tensor.mesh import DeviceMesh


def find_heads(model: nn.Module, loss_chunk: int | None) -> list[nn.Linear]:
    """Returns the wide linear layers that are in no block."""
    within = {module for _, block in find_blocks(model) for module in block.modules()}
    heads = [
        layer
        for layer in model.modules()
        # A subclass or a replaced `forward` may do more than the product.
        if type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and layer not in within
        and (loss_chunk or layer.out_features >= _C.FEWEST_FUSED_CLASSES)
    ]
    if loss_chunk and not heads:
        raise ValueError("loss_chunk needs a model whose head is an nn.Linear outside its blocks")
    return heads


class DeferringForward:
    """Replaces the `forward` of a head."""

    def __init__(
        self, layer: nn.Linear, loss_chunk: int | None, compiler: dynamo.Compiler | None
    ) -> None:
        self._layer, self._loss_chunk, self._compiler = layer, loss_chunk, compiler

    def _mesh_for(self, weight: torch.Tensor) -> _C.Mesh:
        if _C.is_distributed(weight):
            return _C.mesh_of(weight)
        step = state_in_step()
        if step is not None and not step.replicas.counts_labels_alone:
            return step.replicas.mesh
        return DeviceMesh(weight.device.type, [place_in_job()[0]])._handle

    def _gains(self, rows: int, weight: torch.Tensor) -> bool:
        classes, features = weight.shape
        # Outside a step the weight must be copied, since an optimizer may change it.
        return rows * classes >= _C.FEWEST_FUSED_LOGITS and (
            state_in_step() is not None or (rows >= features and _C.is_distributed(weight))
        )

    @dynamo.untraced
    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        is_ordinary = type(input) is torch.Tensor and type(weight) in (torch.Tensor, nn.Parameter)
        if not is_ordinary or not (
            self._loss_chunk or self._gains(math.prod(input.shape[:-1]), weight)
        ):
            return F.linear(input, weight, bias)
        compile = functools.partial(tiles.run_compiled, self._compiler) if self._compiler else None
        mesh = self._mesh_for(weight)
        return _C.deferred_linear(input, weight, bias, mesh, self._loss_chunk or 0, compile)
