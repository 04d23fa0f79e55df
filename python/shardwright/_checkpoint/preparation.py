"""Calling from_pretrained's `prepare` on a model whose stored weights are not read yet."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright._hf.stored_weights import StoredWeights
from shardwright._model.initialize import initialize, unset_like
from shardwright._tensor.parameters import replace_parameter

Prepare: TypeAlias = Callable[[Any], nn.Module | None]


def _not_read_yet(deed: str) -> ValueError:
    return ValueError(
        f"prepare {deed}, but stored weights are not read yet. Load the model with transformers, "
        "change it, and call parallelize."
    )


def _initialize_new(model: nn.Module, weights: StoredWeights) -> None:
    """Gives values to the parameters that the class adds, since peft copies a new head."""
    new = {name: weight for name, weight in model.named_parameters() if name in weights.new}
    for name, parameter in new.items():
        replace_parameter(name, parameter, lambda old: unset_like(old, torch.device("cpu")))
    if new:
        initialize(model, new)


def _stands_for(parameter: torch.Tensor, placeholder: torch.Tensor) -> bool:
    """Returns whether a parameter is still its placeholder, or only a cast or a move of it."""
    is_converted = (parameter.dtype, parameter.device) != (placeholder.dtype, placeholder.device)
    return parameter.shape == placeholder.shape and (
        bool(parameter.isnan().all())
        if is_converted
        else parameter.data_ptr() == placeholder.data_ptr()
    )


def prepared(model: nn.Module, weights: StoredWeights, prepare: Prepare) -> nn.Module:
    """Calls `prepare` with the stored parameters on the host, as one NaN each. New modules follow
    the old ones' device, and on meta would lose their initial values."""
    _initialize_new(model, weights)
    stored = {name: weight for name, weight in model.named_parameters() if weight.is_meta}
    placeholders, numbers = {}, {}
    for name, parameter in stored.items():
        number = numbers[name] = torch.full((), torch.nan, dtype=parameter.dtype, device="cpu")
        placeholders[id(parameter)] = number.expand(parameter.shape)
        replace_parameter(name, parameter, lambda old, own=number: own.expand(old.shape))  # type: ignore[misc]
    buffers = [
        (module, key, buffer)
        for module in model.modules()
        for key, buffer in module.named_buffers(recurse=False)
    ]

    model = prepare(model) or model

    if written := [name for name, number in numbers.items() if not number.isnan()]:
        raise _not_read_yet(f"wrote into {written[0]}")
    for module, key, buffer in buffers:
        now = getattr(module, key, None)
        if now is not None and now is not buffer and torch.equal(now, buffer.to(now)):
            weights.follow(buffer, now)
    for name, parameter in model.named_parameters():
        placeholder = placeholders.get(id(parameter))
        if placeholder is not None and _stands_for(parameter, placeholder):
            replace_parameter(
                name, parameter, lambda old: torch.empty(old.shape, dtype=old.dtype, device="meta")
            )
        elif not parameter.is_meta and parameter.isnan().any():
            raise _not_read_yet(f"made {name} from a stored weight")
        elif placeholder is not None:
            weights.leave_as_it_is(parameter)
    return model
