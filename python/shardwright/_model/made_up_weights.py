"""Small weights that are the same on every rank and under every layout, in little memory."""

import math

import torch
from torch import nn

from shardwright import _C
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._tensor.tensor import whole

_SCALE = 0.02
# Weights begin at different places in the pool, so that queries are not keys. The step keeps them
# aligned for any kernel.
_OFFSET_STEP, _OFFSET_COUNT = 64, 61


class _WeightPool:
    """Makes weights that are all views of one tensor, the size of a layer's largest matrix."""

    def __init__(
        self, model: nn.Module, head: nn.Module | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        tables = {
            id(weight)
            for module in model.modules()
            if module is head or isinstance(module, nn.Embedding)
            for weight in module.parameters(recurse=False)
        }
        size = max(
            len(weight) + math.prod(weight.shape[1:])
            if weight.dim() > 2 or id(weight) in tables
            else weight.numel()
            for weight in model.parameters()
        )
        generator = torch.Generator("cpu").manual_seed(0)
        values = _SCALE * torch.randn(1_000_003, generator=generator, device="cpu")
        repeats = (size + _OFFSET_STEP * _OFFSET_COUNT) // len(values) + 1
        self._pool = values.to(device, dtype).repeat(repeats)
        self._count = 0

    def like(self, weight: torch.Tensor) -> torch.Tensor:
        strides = list(torch.empty(weight.shape, device="meta").stride())
        if weight.numel() > len(self._pool) - _OFFSET_STEP * _OFFSET_COUNT:
            # A table's rows, or a layer's experts, overlap.
            strides[0] = 1
        self._count += 1
        offset = self._count % _OFFSET_COUNT * _OFFSET_STEP
        # Each counts its own writes, of which a parametrization makes some that change nothing.
        return nn.Parameter(self._pool.as_strided(weight.shape, strides, offset).data, False)


def make_up_weights(
    model: nn.Module, head: nn.Module | None, device: torch.device, dtype: torch.dtype
) -> None:
    """Gives an `isolated` model made-up weights, and plain copies of its buffers.

    The matrix of `head` gets no memory of its own, so the caller should not multiply by it.
    """
    pool = _WeightPool(model, head, device, dtype)

    def substitute_for(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and (isinstance(tensor, nn.Parameter) or tensor.is_meta):
            return pool.like(tensor)
        if tensor.is_meta:
            return torch.zeros_like(tensor, device=device)
        # Tables that a model keeps in fp32 whatever its type, such as rotary ones, stay so.
        is_cast = tensor.is_floating_point() and tensor.dtype != torch.float32
        return whole(tensor.detach()).to(device, dtype if is_cast else None, copy=True)

    slots = ParameterSlots(modules_in(model), with_buffers=True)
    slots.substitute({id(tensor): substitute_for(tensor) for tensor in slots.tensors()})


def make_plain_state(model: nn.Module, device: torch.device, with_values: bool) -> None:
    """Gives an `isolated` model plain parameters and buffers, with no communication.

    Parameters, and buffers that this rank does not hold whole, are on meta or else made up.
    """
    generator = torch.Generator("cpu").manual_seed(0)

    def made_up(like: torch.Tensor) -> torch.Tensor:
        if not with_values:
            return torch.empty(like.shape, dtype=like.dtype, device="meta")
        values = _SCALE * torch.randn(like.shape, generator=generator, device="cpu")
        return values.to(device, like.dtype)

    def substitute_for(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):
            parameter = nn.Parameter(made_up(tensor), tensor.requires_grad)
            vars(parameter).update(vars(tensor))
            return parameter
        if not _C.is_distributed(tensor):
            return tensor
        is_whole = _C.lies_as(tensor, [_C.Replicate()] * len(_C.mesh_of(tensor).grid.shape))
        if is_whole and not _C.is_shape_only(tensor):
            return _C.local_of(tensor.detach(), False, None)
        return made_up(tensor)

    slots = ParameterSlots(modules_in(model), with_buffers=True)
    slots.substitute({id(tensor): substitute_for(tensor) for tensor in slots.tensors()})
