"""The programs of a block whose tensors are split, one for each kind of call."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from shardwright import _C
from shardwright._compile import dynamo
from shardwright._compile.program import Program, is_constant, trace
from shardwright._nested import is_cache

# Each a module's own dict of parameters or of buffers, and a name in it.
Slots: TypeAlias = Sequence[tuple[dict[str, Any], str]]

# As many as torch.compile itself makes of a function.
_MOST_PROGRAMS = 8


@contextmanager
def _filled(slots: Slots, values: Sequence[torch.Tensor]) -> Iterator[None]:
    before = [own[name] for own, name in slots]
    try:
        for (own, name), value in zip(slots, values, strict=True):
            own[name] = value
        yield
    finally:
        for (own, name), value in zip(slots, before, strict=True):
            own[name] = value


def has_hooks(modules: Sequence[nn.Module]) -> bool:
    return any(
        one._forward_hooks
        or one._forward_pre_hooks
        or one._backward_hooks
        or one._backward_pre_hooks
        for one in modules
    )


def _describe(value: Any) -> Any:
    """In facts that all ranks share, since they must trace at the same time."""
    if not isinstance(value, torch.Tensor):
        return type(value), value
    layout = _C.layout_of(value).to_tuple() if _C.is_distributed(value) else None
    return value.shape, value.stride(), value.dtype, value.requires_grad, repr(layout)


def _settings_of(modules: Sequence[nn.Module]) -> tuple[Any, ...]:
    """What a module's code may branch on."""
    configs = {id(own): own for one in modules if (own := vars(one).get("config")) is not None}
    return tuple(
        value
        for holder in (*modules, *configs.values())
        for value in getattr(holder, "__dict__", {}).values()
        if is_constant(value)
    )


class BlockPrograms:
    def __init__(self, block: nn.Module) -> None:
        self._modules = list(block.modules())
        self._programs: dict[Any, Program | str] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "BlockPrograms":
        twin = memo[id(self)] = object.__new__(BlockPrograms)
        twin._modules, twin._programs = copy.deepcopy(self._modules, memo), {}
        return twin

    def run(
        self, forward: Callable[..., Any], arguments: Any, keywords: Any, in_step: _C.Mesh
    ) -> Any:
        """`in_step` has the ranks that make this call together."""
        leaves, outline = tree_flatten((arguments, keywords))
        slots = [
            (own, name)
            for module in self._modules
            for own in (module._parameters, module._buffers)
            for name in own
            if own[name] is not None
        ]
        given = [at for at, one in enumerate(leaves) if isinstance(one, torch.Tensor)]
        tensors = [leaves[at] for at in given] + [own[name] for own, name in slots]

        def call_on(stand_ins: Sequence[torch.Tensor]) -> Any:
            changes = dict(zip(given, stand_ins, strict=False))
            own = tree_unflatten([changes.get(at, one) for at, one in enumerate(leaves)], outline)
            with _filled(slots, stand_ins[len(given) :]):
                return forward(*own[0], **own[1])

        program: Program | str | None = self._hindrance(leaves)
        if program is None:
            device = tensors[0].device.type
            modes = torch.is_grad_enabled(), torch.is_autocast_enabled(device)
            key = (
                (*modes, torch.get_autocast_dtype(device), in_step, outline),
                tuple(map(_describe, [*leaves, *tensors[len(given) :]])),
                _settings_of(self._modules),
            )
            if key not in self._programs and len(self._programs) < _MOST_PROGRAMS:
                self._programs[key] = self._agreed_program(call_on, tensors, in_step)
            program = self._programs.get(key, f"it has had over {_MOST_PROGRAMS} kinds of calls")
        if isinstance(program, Program):
            return program(tensors)
        dynamo.warn_of_eager_run("a split block", program)
        return forward(*arguments, **keywords)

    def _hindrance(self, leaves: Sequence[Any]) -> str | None:
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor) and not is_constant(leaf):
                return f"it is given a {type(leaf).__name__}" + "; pass use_cache=False" * is_cache(
                    leaf
                )
        if has_hooks(self._modules[1:]):
            return "one of its modules has a hook"
        if _C.is_checking() or torch.is_inference_mode_enabled():
            return "SHARDWRIGHT_CHECK or inference_mode is on"
        return None

    @staticmethod
    def _agreed_program(
        call_on: Callable[..., Any], tensors: Sequence[torch.Tensor], in_step: _C.Mesh
    ) -> Program | str:
        # What a checkpoint or an offload saves must not depend on whether this call traces.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda one: one):
            program = trace(call_on, tensors)
        (has_failed,) = in_step.unite([isinstance(program, str)], "the programs of a block")
        return (
            "another rank cannot trace it"
            if has_failed and isinstance(program, Program)
            else program
        )
