"""The tables inside an `nn.Module`, which are private in torch 2.11 to 2.16."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

# The entries of `vars(module)` that hold its parameters and buffers.
TENSOR_TABLES = ("_parameters", "_buffers")
# Those that hold its hooks for the backward pass.
BACKWARD_HOOK_TABLES = ("_backward_hooks", "_backward_pre_hooks")
# The base of the batch norms and instance norms, which keep running statistics.
NormBase = nn.modules.batchnorm._NormBase


def stored_buffers(module: nn.Module) -> list[torch.Tensor]:
    """Returns the buffers that go into the module's `state_dict`."""
    return [
        buffer
        for inner in module.modules()
        for name, buffer in inner.named_buffers(recurse=False)
        if is_stored_buffer(inner, name)
    ]


def stored_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the module's own parameters and buffers that go into its `state_dict`."""
    return {
        name: tensor
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and is_stored_buffer(module, name)
    }


def load_pre_hooks(module: nn.Module) -> list[Any]:
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


def prepend_load_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    handle = module.register_load_state_dict_pre_hook(hook)
    module._load_state_dict_pre_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def is_assigning(metadata: dict[str, Any]) -> bool:
    """Returns whether a load's pre-hook that has got this metadata runs under `assign=True`."""
    return bool(metadata.get("assign_to_params_buffers"))


def buffer_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def is_stored_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def has_child(module: nn.Module, name: str) -> bool:
    return name in module._modules


def forward_pre_hooks(module: nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_users_hooks(modules: Iterable[nn.Module]) -> bool:
    """Returns whether any of the modules has a hook that is not Shardwright's own."""
    for module in modules:
        if module._backward_hooks or module._backward_pre_hooks:
            return True
        if module._forward_hooks or module._forward_pre_hooks:
            hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            if not all(map(_is_our_hook, hooks)):
                return True
    return False


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Returns the module's own dicts of hooks, for both passes."""
    return [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ]


def call_with_hooks(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a module as `nn.Module` does, even after `replace_call`."""
    return nn.Module._call_impl(module, *arguments, **keywords)


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """Has `call` run in place of the module's hooks and its `forward`."""
    module._call_impl = call  # type: ignore[method-assign]


def override(attributes: dict[str, Any], name: str, value: Any, undoing: ExitStack) -> None:
    """Sets an attribute until `undoing` closes."""
    if name in attributes:
        undoing.callback(attributes.__setitem__, name, attributes[name])
    else:
        undoing.callback(attributes.pop, name, None)
    attributes[name] = value


def intercept_call(module: nn.Module, call: Callable[..., Any], undoing: ExitStack) -> None:
    """Has `call` take the module's calls until `undoing` closes. It gets the usual one first."""
    # `nn.Module` prefers this attribute to its hooks and its `forward`.
    usual = module._compiled_call_impl or module._call_impl
    override(vars(module), "_compiled_call_impl", partial(call, usual), undoing)


def take_calls(module: nn.Module, call: Callable[..., Any]) -> None:
    """Has `call` take the module's calls from now on, but not those of a copy."""
    module._compiled_call_impl = call


def call_beneath(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a module as if `take_calls` had not been used."""
    return module._call_impl(*arguments, **keywords)


def has_users_forward_hooks(module: nn.Module) -> bool:
    return not all(map(_is_our_hook, module._forward_hooks.values()))


def _is_our_hook(hook: Any) -> bool:
    return bool(getattr(hook, "__module__", "").startswith("shardwright."))
