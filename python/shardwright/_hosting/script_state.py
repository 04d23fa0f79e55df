"""The script's own code and state within a model, which must not notice an extra pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardwright._compat.modules import hook_tables
from shardwright._model.loss_state import LossState
from shardwright._model.slots import modules_in

_LIBRARIES = ("shardwright", "torch", "transformers", "trl", "peft", "accelerate")


def is_scripts(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] not in _LIBRARIES


def scripts_hooks(model: nn.Module) -> list[Any]:
    tables = (table for module in modules_in(model) for table in hook_tables(module))
    return [hook for table in tables for hook in table.values() if is_scripts(hook)]


@contextmanager
def unnoticed_by_hooks(model: nn.Module) -> Iterator[None]:
    """Undoes what hooks do to the script's variables, such as a list of activations."""
    states = [LossState(nn.Module(), hook) for hook in scripts_hooks(model)]
    try:
        yield
    finally:
        for state in states:
            state.restore()


def _numbers_in(model: nn.Module) -> dict[str, float]:
    return {
        f"{type(module).__name__}.{name} of module {position}": value
        for position, module in enumerate(modules_in(model))
        if is_scripts(type(module).forward)
        for name, value in vars(module).items()
        if type(value) in (int, float)
    }


@contextmanager
def refusing_counters(model: nn.Module) -> Iterator[None]:
    """Raises if a module of the script's counts its calls, of which there are now more."""
    before = _numbers_in(model)
    yield
    for name, value in _numbers_in(model).items():
        if before.get(name, value) != value:
            raise RuntimeError(
                f"under pp or micro_batch the model runs several times for a batch, and changes "
                f"{name} each time. Update it in a callback, or use another layout."
            )
