"""A linear layer's three products in FP8, through torchao, which only this file imports.

Each operand gets one scale, from its largest value on this rank. The scale is a power of two, so
all but the smallest values are rounded as they would be under any other scale. Results thus
hardly depend on the layout or the micro-batches, and no scale needs communication.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torchao.float8 import GemmInputRole, LinearMMConfig, ScaledMMConfig
from torchao.float8.config import e4m3_dtype, e5m2_dtype
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

from shardwright._compat import dynamo
from shardwright._tensor.rules import register_rule

dynamo.trace_when_called(__file__)

WEIGHT_DTYPE: torch.dtype = e4m3_dtype
# What the two operands are, by what their product is.
_ROLES = {
    "output": (GemmInputRole.INPUT, GemmInputRole.WEIGHT),
    "input gradient": (GemmInputRole.GRAD_OUTPUT, GemmInputRole.WEIGHT),
    "weight gradient": (GemmInputRole.GRAD_OUTPUT, GemmInputRole.INPUT),
}
# The kernels take only multiples of this, for both sizes of the second operand.
_TILE = 16


def _is_emulated(device: torch.device) -> bool:
    return device.type != "cuda"


def _local_product(left: torch.Tensor, right: torch.Tensor, kind: str) -> torch.Tensor:
    if left.numel() == 0 or right.numel() == 0:
        return left @ right
    inner, columns = right.shape
    if inner % _TILE:
        left = F.pad(left, (0, -inner % _TILE))
    if inner % _TILE or columns % _TILE:
        right = F.pad(right, (0, -columns % _TILE, 0, -inner % _TILE))
    config = ScaledMMConfig(emulate=_is_emulated(left.device), use_fast_accum=kind == "output")
    rounded = [
        hp_tensor_to_float8_dynamic(
            operand,
            e5m2_dtype if role is GemmInputRole.GRAD_OUTPUT else e4m3_dtype,
            LinearMMConfig(config, config, config),
            gemm_input_role=role,
            round_scales_to_power_of_2=True,
        )
        for operand, role in zip((left, right), _ROLES[kind], strict=True)
    ]
    return torch.mm(rounded[0], rounded[1])[:, :columns].contiguous()


# As one operator, it is split as `mm` is, and torchao sees only plain shards.
_operator = torch.library.custom_op("shardwright::float8_mm", _local_product, mutates_args=())
_operator.register_fake(lambda left, right, kind: left.new_empty(left.size(0), right.size(1)))
register_rule(_operator, "mk,kn->mn")


def _product(left: torch.Tensor, right: torch.Tensor, kind: str) -> torch.Tensor:
    # The compiler fuses the casts only if it sees them.
    is_seen = torch.compiler.is_compiling() and not dynamo.takes_distributed_tensors
    return (_local_product if is_seen else _operator)(left, right, kind)


class _Float8Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(rows, weight)
        return _product(rows, weight.t(), "output")

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        rows, weight = context.saved_tensors
        return (
            _product(gradient, weight, "input gradient") if context.needs_input_grad[0] else None,
            _product(gradient.t(), rows, "weight gradient")
            if context.needs_input_grad[1]
            else None,
        )


class Float8Forward:
    """Replaces the `forward` of an nn.Linear."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        self._layer = layer

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        rows, weight, bias = input.reshape(-1, input.size(-1)), self._layer.weight, self._layer.bias
        if torch.is_autocast_enabled(device_type := rows.device.type):
            dtype = torch.get_autocast_dtype(device_type)
            rows, weight = rows.to(dtype), weight.to(dtype)
        product: torch.Tensor = _Float8Product.apply(rows, weight)
        output = product.view(*input.shape[:-1], weight.size(0))
        return output if bias is None else output + bias.to(output.dtype)
