"""The programs of a block whose tensors are split, one for each kind of call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.modules import has_users_hooks
from shardwright._compat.pytree import tree_flatten, tree_unflatten
from shardwright._job.agreement import agree
from shardwright._model.isolation import restoring_attributes
from shardwright._model.slots import ParameterSlots
from shardwright._parallel.compile.outside_values import outside_values
from shardwright._parallel.compile.program import Program, is_constant, trace
from shardwright._tensor.nested import is_cache

# As many as torch.compile itself makes of a function.
_MOST_PROGRAMS = 8


def _describe(value: Any) -> Any:
    """Describes a value by facts that all ranks share, since they must trace at the same time."""
    if not isinstance(value, torch.Tensor):
        return type(value), value
    layout = _C.layout_of(value).to_tuple() if _C.is_distributed(value) else None
    return value.shape, value.stride(), value.dtype, value.requires_grad, repr(layout)


# What nn.Module keeps in a module's attributes.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_modules"}


def _attributes_of(modules: Sequence[nn.Module]) -> list[dict[str, Any]]:
    configs = {
        id(own): own for module in modules if (own := vars(module).get("config")) is not None
    }
    return [getattr(holder, "__dict__", {}) for holder in (*modules, *configs.values())]


class _Same:
    """Compares equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def _frozen(value: Any, depth: int = 3) -> Any:
    """Returns something hashable that changes when the value does, as far as that can be seen."""
    if isinstance(value, dict) and depth:
        return tuple(
            (key, _frozen(item, depth - 1))
            for key, item in value.items()
            if key not in _BOOKKEEPING
        )
    if isinstance(value, list | tuple | set) and depth:
        return tuple(_frozen(item, depth - 1) for item in value)
    is_compared = is_constant(value) or (callable(value) and isinstance(value, Hashable))
    return value if is_compared else _Same(value)


def _hindrance(modules: Sequence[nn.Module], leaves: Sequence[Any]) -> str | None:
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor) and not is_constant(leaf):
            return f"it is given a {type(leaf).__name__}" + "; pass use_cache=False" * is_cache(
                leaf
            )
    # The user's hooks must go on seeing distributed tensors.
    if has_users_hooks(modules[1:]):
        return "one of its modules has a hook"
    if vars(modules[0]).get("gradient_checkpointing") is True and modules[0].training:
        return "it checkpoints itself; use parallelize's recompute"
    if _C.is_checking() or torch.is_inference_mode_enabled():
        return "SHARDWRIGHT_CHECK or inference_mode is on"
    return None


class _Call:
    """One call of a block, as a function of its arguments' tensors, parameters and buffers."""

    def __init__(self, block: nn.Module, arguments: Any, keywords: Any) -> None:
        self.modules = list(block.modules())
        self.leaves, self._outline = tree_flatten((arguments, keywords))
        self._slots = ParameterSlots(self.modules, with_buffers=True)
        self._given = [
            position for position, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)
        ]
        self._state = self._slots.tensors()
        self.tensors = [self.leaves[position] for position in self._given] + self._state

    def _settings(self) -> Any:
        """Returns the values that the modules' code may branch on, in a hashable form."""
        return tuple(map(_frozen, [*_attributes_of(self.modules), *outside_values(self.modules)]))

    def key(self) -> Any:
        device = self.tensors[0].device.type
        casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        described = tuple(map(_describe, [*self.leaves, *self._state]))
        return torch.is_grad_enabled(), casts, self._outline, described, self._settings()

    def traced(self, forward: Callable[..., Any]) -> Program | str:
        settings = self._settings()

        # The tracing tensors stay until the end, since the backward pass may run a part again.
        def call_on(traced: Sequence[torch.Tensor]) -> Any:
            state = zip(map(id, self._state), traced[len(self._given) :], strict=True)
            self._slots.substitute(dict(state))
            changes = dict(zip(self._given, traced, strict=False))
            leaves = [changes.get(position, leaf) for position, leaf in enumerate(self.leaves)]
            arguments, keywords = tree_unflatten(leaves, self._outline)
            return forward(*arguments, **keywords)

        # What a checkpoint or an offload saves must not depend on whether this call traces.
        unseen = torch.autograd.graph.saved_tensors_hooks(
            torch.Tensor.detach, lambda tensor: tensor
        )
        with unseen, restoring_attributes(_attributes_of(self.modules)):
            program = trace(call_on, self.tensors)
            return program if self._settings() == settings else "it stores values in attributes"


class BlockPrograms:
    def __init__(self) -> None:
        self._programs: dict[Any, Program | str] = {}

    def _program_for(
        self, call: _Call, forward: Callable[..., Any], in_step: _C.Mesh
    ) -> Program | str:
        key = in_step, call.key()
        if key not in self._programs and len(self._programs) < _MOST_PROGRAMS:
            program = call.traced(forward)
            voters = in_step.communicator, in_step.grid, "the programs of a block"
            (has_failed,) = agree(*voters, flags=[isinstance(program, str)]).flags
            is_void = has_failed and isinstance(program, Program)
            self._programs[key] = "another rank cannot trace it" if is_void else program
        return self._programs.get(key, f"it has had over {_MOST_PROGRAMS} kinds of calls")

    def run(
        self,
        block: nn.Module,
        forward: Callable[..., Any],
        arguments: Any,
        keywords: Any,
        in_step: _C.Mesh,
    ) -> Any:
        """Runs the block's program, or else its `forward`. All ranks of `in_step` call this."""
        call = _Call(block, arguments, keywords)
        program = _hindrance(call.modules, call.leaves) or self._program_for(call, forward, in_step)
        if isinstance(program, Program):
            return program(call.tensors)
        dynamo.warn_of_eager_run("a split block", program)
        return forward(*arguments, **keywords)
