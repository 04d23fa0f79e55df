"""Running a block on plain tensors: to spare dispatch where nothing is split, and to compile it."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardwright import _C
from shardwright._compile import dynamo
from shardwright._compile.blocks import BlockPrograms, Slots, has_hooks
from shardwright._parallel.blocks import find_blocks
from shardwright._parallel.experts import find_experts
from shardwright._parallel.state import ParallelState, Replicas


def _collect(tensors: list[torch.Tensor], values: tuple[Any, ...]) -> None:
    for value in values:
        if type(value) is tuple:
            _collect(tensors, value)
        elif value is not None and isinstance(value, torch.Tensor):
            tensors.append(value)


def _within_tuples(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Lists and dicts stay as they are, since a block may fill them."""
    if isinstance(value, torch.Tensor):
        return change(value)
    return tuple([_within_tuples(one, change) for one in value]) if type(value) is tuple else value


class _LocalBlock:
    """Stands in for a block's `forward`."""

    def __init__(self, block: nn.Module, replicas: Replicas, needs_dispatch: bool) -> None:
        self.__wrapped__ = block.forward
        self._replicas, self._needs_dispatch = replicas, needs_dispatch
        self._modules = list(block.modules())
        self._slots: Slots = [
            (one._parameters, name) for one in self._modules for name in one._parameters
        ]
        self._programs = BlockPrograms(block)
        self._is_alone = len(replicas.mesh.grid.ranks) == replicas.count
        # Their kernels read tensors' memory, which no trace would show.
        self._is_traceable = replicas.mesh.context_size == 1 and not find_experts(block)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LocalBlock":
        memo[id(self._replicas)] = self._replicas
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _may_skip_dispatch(self) -> bool:
        # Hooks go on seeing distributed tensors.
        return not (self._needs_dispatch or has_hooks(self._modules[1:]))

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_compiled, is_in_step = dynamo.is_asked_for(), ParallelState.in_step
        if (
            is_in_step
            and self._is_alone
            and (is_compiled or self._may_skip_dispatch())
            and not _C.is_checking()
        ):
            slots = [slot for slot in self._slots if slot[0].get(slot[1]) is not None]
            tensors = [own[name] for own, name in slots]
            _collect(tensors, (*arguments, *keywords.values()))
            if (aliases := _C.plain_aliases(tensors, self._replicas.mesh)) is not None:
                return self._run_plain(slots, tensors, aliases, arguments, keywords)
        if not is_compiled:
            return self.__wrapped__(*arguments, **keywords)
        if self._is_traceable:
            mesh = self._replicas.mesh
            together = mesh.sub_mesh([1]) if is_in_step and self._replicas.run_apart else mesh
            return self._programs.run(self.__wrapped__, arguments, keywords, together)
        dynamo.warn_of_eager_run("a split block", "it has experts, or attends across ranks")
        return self.__wrapped__(*arguments, **keywords)

    def _run_plain(
        self,
        slots: Slots,
        tensors: list[torch.Tensor],
        aliases: list[torch.Tensor],
        arguments: Any,
        keywords: dict[str, Any],
    ) -> Any:
        pairs = {id(one): (one, alias) for one, alias in zip(tensors, aliases, strict=True)}
        originals = {id(alias): one for one, alias in pairs.values() if alias is not one}
        if not originals:
            return dynamo.compiled(self.__wrapped__, *arguments, **keywords)

        def plain(tensor: torch.Tensor) -> torch.Tensor:
            return pairs[id(tensor)][1]

        def distributed(tensor: torch.Tensor) -> torch.Tensor:
            original = originals.get(id(tensor))
            return (
                _C.replicated_alias(tensor, self._replicas.mesh) if original is None else original
            )

        try:
            for (own, name), parameter in zip(slots, tensors, strict=False):
                alias = own[name] = plain(parameter)
                alias.__class__ = type(parameter)
                vars(alias).update(vars(parameter))
            arguments = _within_tuples(arguments, plain)
            keywords = {
                name: one if one is None else _within_tuples(one, plain)
                for name, one in keywords.items()
            }
            output = dynamo.compiled(self.__wrapped__, *arguments, **keywords)
        finally:
            for (own, name), parameter in zip(slots, tensors, strict=False):
                own[name] = parameter
        for tensor in tensors[len(slots) :]:
            if plain(tensor).requires_grad:
                _C.take_over_writes(tensor, plain(tensor))
        if isinstance(output, torch.Tensor):
            return distributed(output)
        return tree_map_only(torch.Tensor, distributed, output)


def localize_blocks(
    model: nn.Module, replicas: Replicas, plain: Collection[str], entered: Collection[str]
) -> None:
    """`entered` names the modules that gather weights, begin stages or are run again. Those must
    find the same parameters in both passes, so a block around one stays as it is."""
    for path, block in find_blocks(model):
        if not any(other.startswith(f"{path}.") for other in entered):
            inner = dynamo.uncompiled(block)
            inner.forward = _LocalBlock(inner, replicas, path not in plain)
