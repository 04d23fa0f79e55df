"""Hugging Face's layers of experts, run as one operator that can be split."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._hf.parameter_adapters import ADAPTERS, active_adapters, run_parameter_adapters
from shardwright._model.row_runs import unwatched

_real_tokens: ContextVar[torch.Tensor | None] = ContextVar("shardwright_real_tokens", default=None)
_meeting: ContextVar[Callable[[], None] | None] = ContextVar("shardwright_meeting", default=None)


def _matrix_names(module: Any) -> list[str]:
    return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]


def _weight_names(module: Any) -> list[str]:
    matrices = _matrix_names(module)
    return matrices + [f"{name}_bias" for name in matrices if module.has_bias]


def _is_layer_of_experts(module: Any) -> bool:
    """Returns whether it follows `use_experts_implementation`, with only its two products."""
    flags = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
    return (
        all(isinstance(vars(module).get(flag), bool) for flag in flags)
        and not any(
            vars(module).get(flag) for flag in ("has_post_expert_norm", "_is_expert_parallel")
        )
        and set(dict(module.named_parameters())) == set(_weight_names(module))
        and next(module.buffers(), None) is None
    )


def find_experts(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if _is_layer_of_experts(module)}


def whole_layers_among(model: nn.Module, names: Collection[str]) -> tuple[str, ...]:
    """Returns the parameters of the layers of experts that have all of theirs among the names."""
    name_of = {id(parameter): name for name, parameter in model.named_parameters()}
    layers = [
        [name_of[id(weight)] for weight in layer.parameters()]
        for layer in find_experts(model).values()
    ]
    return tuple(
        dict.fromkeys(name for layer in layers if set(layer) <= set(names) for name in layer)
    )


def _gate_of(module: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    gate: Callable[..., torch.Tensor] = module._apply_gate if module.has_gate else module.act_fn
    return gate


def _features_of(module: Any) -> tuple[int, int]:
    """Returns how the gate's features are laid out: the blocks and the run of the experts' rule.

    The gate is the model's own code, so it is tried on a part of the features before any are split.
    """
    blocks, run = (1, 1) if not module.has_gate else (2, 1) if module.is_concatenated else (1, 2)
    count = module.down_proj.shape[1 if module.is_transposed else 2]
    values = torch.arange(blocks * count * run, device="cpu").sin().view(1, blocks, count, run)
    try:
        part = _gate_of(module)(values[:, :, count // 2 :].flatten(1).clone())
        expected = _gate_of(module)(values.flatten(1))[:, count // 2 :]
        if part.shape == expected.shape and torch.allclose(part, expected, 1e-2, 1e-3):
            return blocks, run
    except (RuntimeError, ValueError, IndexError):
        pass
    return blocks * run, 0


@contextmanager
def marking_real_tokens(is_real: torch.Tensor | None) -> Iterator[None]:
    """Tells the layers which of a micro-batch's tokens are no padding, for their loads."""
    token = _real_tokens.set(None if is_real is None else is_real.flatten())
    try:
        yield
    finally:
        _real_tokens.reset(token)


@contextmanager
def meeting_before_exchanges(meet: Callable[[], None] | None) -> Iterator[None]:
    """Has each layer call `meet` before it waits for the tokens of other ranks."""
    token = _meeting.set(meet)
    try:
        yield
    finally:
        _meeting.reset(token)


class _Routed:
    """Replaces an expert layer's `forward`, and routes its tokens to the experts' ranks."""

    def __init__(self, module: Any, path: str) -> None:
        self.__wrapped__ = module.forward
        self._module, self._path, self._features = module, path, _features_of(module)

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        module = self._module
        adapters = active_adapters(keywords.pop(ADAPTERS, ()))
        if keywords:
            arguments = inspect.signature(self.__wrapped__).bind(*arguments, **keywords).args
        operands = [*arguments[:3], *(getattr(module, name) for name in _weight_names(module))]
        operands += [weight for adapter in adapters for weight in adapter.factors]
        products = _matrix_names(module)
        is_real = _real_tokens.get()
        if meet := _meeting.get():
            meet()
        with unwatched():
            return _C.run_experts(
                self._path,
                id(module),
                module.is_transposed,
                self._features,
                _gate_of(module),
                [(products.index(adapter.target), adapter.scale) for adapter in adapters],
                operands,
                is_real if is_real is not None and is_real.shape == operands[0].shape[:1] else None,
            )


def route_experts(model: nn.Module) -> None:
    layers = find_experts(model)
    for path, module in layers.items():
        module.forward = _Routed(module, path)
    run_parameter_adapters(model, {module: _matrix_names(module) for module in layers.values()})
