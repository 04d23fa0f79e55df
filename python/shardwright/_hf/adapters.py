"""Refusing new parameters in a model that has been parallelized."""

import functools
import weakref

import torch
from torch import nn

from shardwright._compat.dynamo import trace_when_called
from shardwright._compat.modules import has_child

trace_when_called(__file__)

_parallelized: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _refuse_replacement(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    # Slicing a list of modules comes here too, in any model's forward pass.
    if torch.compiler.is_compiling():
        return
    if parent not in _parallelized or module is None or not has_child(parent, name):
        return
    known = set(map(id, parent.parameters()))
    if any(weight.requires_grad and id(weight) not in known for weight in module.parameters()):
        raise RuntimeError(
            f"'{name}' cannot be replaced by a module with new parameters, because its model is "
            "parallelized. Add adapters and heads before parallelize, or in from_pretrained's "
            "`prepare`. If a trainer has split the model, save it, and load it again."
        )


@functools.cache
def _watch_replacements() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_replacement)


def refuse_adapters(model: nn.Module) -> None:
    """Makes it an error to replace one of the model's modules by one with new parameters.

    Adapter libraries bypass the model's hooks, so nothing later would notice their weights.
    """
    _watch_replacements()
    _parallelized.update(model.modules())


def is_left_out_of_adapter(model: nn.Module, name: str) -> bool:
    """Returns whether the model is saved as a `peft` adapter that lacks the named tensor."""
    return bool(getattr(model, "peft_config", None)) and ".modules_to_save." not in name
