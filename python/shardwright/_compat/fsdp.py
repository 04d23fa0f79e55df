"""What `register_fsdp_forward_method` asks of an FSDPModule, privately in torch 2.11 to 2.16."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import nn


class ForwardHooks(Protocol):
    def __call__(self, module: nn.Module, arguments: Any, keywords: Any) -> Any: ...

    def leave(self, module: nn.Module, arguments: Any, output: Any) -> Any: ...


class _ForwardState:
    def __init__(self, hooks: ForwardHooks) -> None:
        self._hooks, self._post_forward = hooks, hooks.leave

    def _pre_forward(self, module: nn.Module, arguments: Any, keywords: Any) -> Any:
        return self._hooks(module, arguments, keywords) or (arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{name} belongs to PyTorch's own runtime, and Shardwright has sharded this module. "
            "Remove the call that needs it, or shard the model with "
            "torch.distributed.fsdp.fully_shard."
        )


def forward_state_methods(hooks_of: Callable[[nn.Module], ForwardHooks]) -> dict[str, Any]:
    """Returns the methods that make a registered method run between a module's forward hooks."""
    return {"_get_fsdp_state": lambda module: _ForwardState(hooks_of(module))}
