"""A model's code without its parallelism or its weights, which one rank can run alone."""

import copy
import functools
import math
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from shardwright._compat.dynamo import uncompiled
from shardwright._tensor.tensor import whole

_SCALE = 0.02
# Weights begin at different places in the pool, so that queries are not keys. The step keeps them
# aligned for any kernel.
_OFFSET_STEP, _OFFSET_COUNT = 64, 61
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def _is_ours(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__module__", "")).partition(".")[0] == "shardwright"


def _spread_features(count: int, hidden: torch.Tensor) -> torch.Tensor:
    return hidden[..., torch.arange(count, device=hidden.device) % hidden.shape[-1]]


class _Weights:
    """Made-up weights, which are all views of one pool the size of a layer's largest matrix."""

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
        return nn.Parameter(self._pool.as_strided(weight.shape, strides, offset), False)


class _Copier:
    def __init__(self, weights: _Weights, device: torch.device, dtype: torch.dtype) -> None:
        self._weights, self._device, self._dtype = weights, device, dtype
        self._copies: dict[int, Any] = {}

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and (isinstance(tensor, nn.Parameter) or tensor.is_meta):
            return self._weights.like(tensor)
        # Tables that a model keeps in fp32 whatever its type, such as rotary ones, stay so.
        is_cast = tensor.is_floating_point() and tensor.dtype != torch.float32
        return whole(tensor.detach()).to(self._device, self._dtype if is_cast else None, copy=True)

    def _config(self, config: Any) -> Any:
        """Takes the implementations that need no compiler, and that repeat their rounding."""
        own = copy.deepcopy(config, self._copies)
        # Both are given the same mask function.
        if own._attn_implementation == "flex_attention":
            own._attn_implementation = "eager"
        own._experts_implementation = "eager"
        return own

    def _value(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self.module(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.module(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(value.func, *map(self._value, value.args), **value.keywords)
        if hasattr(type(value), "_attn_implementation"):
            return self._config(value)
        return copy.copy(value) if type(value) in (dict, list, set, OrderedDict) else value

    def module(self, module: nn.Module) -> nn.Module:
        module = uncompiled(module)
        if id(module) not in self._copies:
            own = self._copies[id(module)] = object.__new__(type(module))
            for name, value in vars(module).items():
                while _is_ours(value) and hasattr(value, "__wrapped__"):
                    value = value.__wrapped__
                if name != "_compiled_call_impl" and not _is_ours(value):
                    vars(own)[name] = self._value(value)
            for name, convert in (
                ("_modules", self.module),
                ("_parameters", self._tensor),
                ("_buffers", self._tensor),
            ):
                table: dict[str, Any] = vars(module)[name]
                vars(own)[name] = {
                    key: None if value is None else convert(value) for key, value in table.items()
                }
            for name in _HOOKS:
                hooks = vars(module)[name].items()
                vars(own)[name] = OrderedDict(hook for hook in hooks if not _is_ours(hook[1]))
            own.training = False
        result: nn.Module = self._copies[id(module)]
        return result


def plain_copy(
    model: nn.Module, owner: Any, device: torch.device, dtype: torch.dtype
) -> tuple[nn.Module, Any]:
    """Returns copies of a model and of the Hugging Face language model in it, in evaluation mode.

    They have the model's modules, buffers and hooks, but none of Shardwright's wrappers, and small
    made-up weights. So they are the same under every layout and on every rank. The head, whose
    matrix is often the largest, only repeats each token's features.
    """
    head = owner.get_output_embeddings()
    head = head if type(head) is nn.Linear else None
    copier = _Copier(_Weights(model, head, device, dtype), device, dtype)
    own = copier.module(model)
    if head is not None:
        copier.module(head).forward = functools.partial(_spread_features, head.out_features)
    return own, copier.module(owner)
