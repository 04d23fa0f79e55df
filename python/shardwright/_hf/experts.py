"""Hugging Face's layers of experts, run as one operator that can be split."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._model.row_runs import unwatched


def _weight_names(module: Any) -> list[str]:
    matrices = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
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


class _Routed:
    """Replaces an expert layer's `forward`, and routes its tokens to the experts' ranks."""

    def __init__(self, module: Any, path: str) -> None:
        self.__wrapped__ = module.forward
        self._module, self._path, self._features = module, path, _features_of(module)

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        module = self._module
        if keywords:
            arguments = inspect.signature(self.__wrapped__).bind(*arguments, **keywords).args
        operands = [*arguments[:3], *(getattr(module, name) for name in _weight_names(module))]
        gate = _gate_of(module)
        with unwatched():
            return _C.run_experts(
                self._path, id(module), module.is_transposed, self._features, gate, operands
            )


def route_experts(model: nn.Module) -> None:
    for path, module in find_experts(model).items():
        module.forward = _Routed(module, path)
