"""Frozen linear layers in bitsandbytes' NF4, for QLoRA.

bitsandbytes' own layers hide their scales from PyTorch. Here codes and scales are parameters with a
dimension for the blocks, so every layout can shard them, and tp splits them between blocks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwright._compat import dynamo
from shardwright._model.recording import current_recording
from shardwright._tensor.rules import register_rule

dynamo.trace_when_called(__file__)

# So many neighbours in a row share a scale.
BLOCK = 64


@torch.library.custom_op("shardwright::dequantize_nf4", mutates_args=())
def _dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    import bitsandbytes  # noqa: F401

    packed, largest = codes.reshape(-1, 1).contiguous(), scales.contiguous().view(torch.float32)
    values: torch.Tensor = torch.ops.bitsandbytes.dequantize_4bit(
        packed, largest.flatten(), BLOCK, "nf4", (scales.numel(), BLOCK), dtype
    )
    return values.view(*scales.shape, BLOCK)


@_dequantize.register_fake
def _(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return codes.new_empty(*scales.shape, BLOCK, dtype=dtype)


register_rule(_dequantize, "ab?,ab->ab?")


def quantize(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes and the scales. Those are fp32's bits, which no precision policy casts."""
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(matrix.float().contiguous(), blocksize=BLOCK, quant_type="nf4")
    rows = len(matrix)
    return codes.view(rows, -1, BLOCK // 2), state.absmax.view(torch.int32).view(rows, -1)


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    matrix: torch.Tensor = _dequantize(codes, scales, dtype).flatten(1)
    return matrix


class _Product(torch.autograd.Function):
    """Keeps the codes for the backward pass, where autograd would keep the whole matrix."""

    @staticmethod
    def forward(context: Any, rows: Any, codes: Any, scales: Any, bias: Any) -> torch.Tensor:
        context.save_for_backward(codes, scales)
        return F.linear(rows, dequantize(codes, scales, rows.dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        codes, scales = context.saved_tensors
        return gradient @ dequantize(codes, scales, gradient.dtype), None, None, None


class QuantizedLinear(nn.Module):
    """Takes the place of a frozen linear layer. Its codes and scales begin on meta."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.is_transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = self.as_linear(layer.weight).shape
        shape = self.out_features, self.in_features // BLOCK
        codes = torch.empty(*shape, BLOCK // 2, dtype=torch.uint8, device="meta")
        self.codes = nn.Parameter(codes, requires_grad=False)
        scales = torch.empty(shape, dtype=torch.int32, device="meta")
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.bias = layer.bias

    def as_linear(self, weight: torch.Tensor) -> torch.Tensor:
        """Turns the replaced layer's weight as nn.Linear has it, or back."""
        return weight.t() if self.is_transposed else weight

    @property
    def weight(self) -> torch.Tensor:
        return self.as_linear(dequantize(self.codes, self.scales, torch.float32))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled(kind := input.device.type):
            input = input.to(torch.get_autocast_dtype(kind))
        # A capture must see that the gradient passes through the product.
        if not torch.compiler.is_compiling() and current_recording() is not None:
            return F.linear(input, dequantize(self.codes, self.scales, input.dtype), self.bias)
        product: torch.Tensor = _Product.apply(input, self.codes, self.scales, self.bias)
        return product


def quantizable_layers(model: Any) -> dict[str, Any]:
    """Returns the frozen linear layers, but for the head, whose rows are whole blocks."""
    head = model.get_output_embeddings()
    spared = {id(weight) for weight in head.parameters()} if head is not None else set()
    return {
        path: layer
        for path, layer in model.named_modules()
        # A subclass may do more than the product.
        if type(layer) in (nn.Linear, Conv1D)
        and not (layer.weight.requires_grad or id(layer.weight) in spared)
        and layer.weight.shape[type(layer) is nn.Linear] % BLOCK == 0
    }
