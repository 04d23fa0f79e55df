"""Keeping fewer activations on the device: recomputation, and offload to the host."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.autograd import base_of
from shardwright._parallel.randomness import repeating_python_draws
from shardwright._parallel.state import state_in_step
from shardwright._tensor.nested import is_cache, without_cache


def _costly_operators() -> list[Any]:
    names = ["mm", "addmm", "bmm", "baddbmm", "convolution", "_grouped_mm"]
    names += ["_flash_attention_forward", "_efficient_attention_forward"]
    names += [
        f"_scaled_dot_product_{kind}"
        for kind in (
            "flash_attention",
            "flash_attention_for_cpu",
            "efficient_attention",
            "cudnn_attention",
        )
    ]
    # It exists once a model uses FP8.
    own = getattr(torch.ops.shardwright, "float8_mm", None)
    operators = [getattr(torch.ops.aten, name) for name in names]
    return [operator.default for operator in (*operators, own) if operator is not None]


def needs_cache(module: nn.Module, values: Sequence[Any]) -> bool:
    """Returns whether a cache holds earlier tokens, or the caller generates and wants it filled."""
    is_generating = not module.training and state_in_step() is None
    return any(is_generating or value.get_seq_length() > 0 for value in values if is_cache(value))


# Selective checkpointing must be told whether what it keeps may be offloaded, in newer torch.
_RESPECTING_HOOKS: dict[str, Any] = {
    name: True
    for name in inspect.signature(checkpoint.checkpoint).parameters
    if name == "respect_saved_tensors_hooks"
}


class _Recomputed:
    """Wraps a module's `forward` in activation checkpointing."""

    def __init__(self, module: nn.Module, is_selective: bool, draws_in_python: bool) -> None:
        self.__wrapped__ = module.forward
        self.module, self.is_selective = module, is_selective
        self.draws_in_python = draws_in_python

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled() or needs_cache(
            self.module, [*arguments, *keywords.values()]
        ):
            return self.__wrapped__(*arguments, **keywords)
        return checkpointed(
            self.__wrapped__, arguments, keywords, self.is_selective, self.draws_in_python
        )


def checkpointed(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    is_selective: bool = False,
    draws_in_python: bool = True,
) -> Any:
    """Calls the function, and has the backward pass call it again."""
    keywords = {name: without_cache(value) for name, value in keywords.items()}
    contexts: Any = checkpoint.noop_context_fn
    if is_selective:
        contexts = functools.partial(
            checkpoint.create_selective_checkpoint_contexts, _costly_operators()
        )
    forward = dynamo.as_asked_now(functools.partial(function, **keywords))
    return checkpoint.checkpoint(
        repeating_python_draws(forward) if draws_in_python else forward,
        *map(without_cache, arguments),
        use_reentrant=False,
        context_fn=contexts,
        **(_RESPECTING_HOOKS if is_selective else {}),
    )


def recompute_in_backward(
    modules: Sequence[nn.Module], is_selective: bool, draws_in_python: bool
) -> None:
    for module in modules:
        module.forward = _Recomputed(module, is_selective, draws_in_python)


def _stays(tensor: torch.Tensor) -> bool:
    # A weight is on the device anyway, or is gathered again.
    is_weight = isinstance(base_of(tensor), nn.Parameter)
    # A broadcast tensor would be written out in full.
    has_no_memory = _C.is_shape_only(tensor) or _C.is_deferred(tensor)
    return is_weight or tensor.is_cpu or 0 in tensor.stride() or has_no_memory


def offload_saved_tensors(model: nn.Module) -> None:
    offload = _C.ActivationOffload()
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach() if _stays(tensor) else offload.save(tensor),
        lambda saved: saved if isinstance(saved, torch.Tensor) else offload.load(saved),
    )

    def leave(*_: object) -> None:
        hooks.__exit__()
        offload.finish_saving()

    # First, so that no hook that raises can come between a call's start and this.
    model.register_forward_pre_hook(lambda *_: hooks.__enter__(), prepend=True)
    model.register_forward_hook(leave, always_call=True)
