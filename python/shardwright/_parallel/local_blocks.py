"""Running a block on plain tensors: to spare dispatch where nothing is split, and to compile it."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._hf.experts import find_experts
from shardwright._model.blocks import find_blocks
from shardwright._model.boundaries import with_tensors_replaced
from shardwright._parallel.compile.blocks import BlockPrograms, Slots, has_users_hooks
from shardwright._parallel.plain_weights import place_in_memory
from shardwright._parallel.state import ParallelState, Replicas
from shardwright._tensor.nested import tensors_in


def _collect(tensors: list[torch.Tensor], values: tuple[Any, ...]) -> None:
    for value in values:
        if type(value) is tuple:
            _collect(tensors, value)
        elif value is not None and isinstance(value, torch.Tensor):
            tensors.append(value)


def _within_tuples(value: Any, changes: Mapping[int, torch.Tensor]) -> Any:
    """Lists and dicts stay as they are, since a block may fill them."""
    if type(value) is tuple:
        return tuple([_within_tuples(one, changes) for one in value])
    return changes.get(id(value), value)


def _may_be_aliased(given: Sequence[torch.Tensor], values: tuple[Any, ...]) -> bool:
    """Aliases know nothing of each other's history, nor of that of tensors in lists and dicts."""
    distinct = {id(one): one for one in given if one.requires_grad and _C.is_distributed(one)}
    if not distinct:
        return True
    distinct |= {id(one): one for one in tensors_in(values) if one.requires_grad}
    bases = {id(one if one._base is None else one._base) for one in distinct.values()}
    seen = sum(one.requires_grad for one in given)
    return len(bases) == len(distinct) and seen == sum(
        one.requires_grad for one in tensors_in(values)
    )


class _LocalBlock:
    """Stands in for a block's `forward`. What it returns stays plain."""

    def __init__(
        self,
        block: nn.Module,
        replicas: Replicas,
        needs_dispatch: bool,
        has_kernels: bool,
        is_last: bool,
    ) -> None:
        self.__wrapped__ = block.forward
        self._block, self._replicas = block, replicas
        self._needs_dispatch, self._is_last = needs_dispatch, is_last
        self._modules = list(block.modules())
        self._slots: Slots = [
            (one._parameters, name) for one in self._modules for name in one._parameters
        ]
        self._programs = BlockPrograms()
        self._is_alone = len(replicas.mesh.grid.ranks) == replicas.count
        # Their kernels read tensors' memory, which no trace would show.
        self._is_traceable = not (
            has_kernels or replicas.mesh.context_size > 1 or find_experts(block)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LocalBlock":
        memo[id(self._replicas)], memo[id(self._programs)] = self._replicas, BlockPrograms()
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _may_be_plain(self, step: ParallelState | None, is_compiled: bool) -> bool:
        if step is None or not self._is_alone or _C.is_checking():
            return False
        # Without gradients, a stage knows what to send only by its being distributed.
        if step.pipeline and not torch.is_grad_enabled():
            return False
        return is_compiled or not (self._needs_dispatch or has_users_hooks(self._modules))

    @dynamo.untraced
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_compiled, step = dynamo.is_asked_for(), ParallelState.in_step
        if self._may_be_plain(step, is_compiled):
            slots = [slot for slot in self._slots if slot[0].get(slot[1]) is not None]
            tensors, values = [own[name] for own, name in slots], (*arguments, *keywords.values())
            _collect(tensors, values)
            aliases = _C.plain_aliases(tensors, self._replicas.mesh)
            if aliases is not None and _may_be_aliased(tensors[len(slots) :], values):
                return self._run_plain(slots, tensors, aliases, arguments, keywords)
        if not is_compiled:
            return self.__wrapped__(*arguments, **keywords)
        if self._is_traceable:
            mesh = self._replicas.mesh
            together = mesh.sub_mesh([1]) if step and self._replicas.run_apart else mesh
            return self._programs.run(self._block, self.__wrapped__, arguments, keywords, together)
        dynamo.warn_of_eager_run(
            "a split block", "it has experts or kernels of its own, or attends across ranks"
        )
        return self.__wrapped__(*arguments, **keywords)

    def _run_plain(
        self,
        slots: Slots,
        tensors: list[torch.Tensor],
        aliases: list[torch.Tensor],
        arguments: Any,
        keywords: dict[str, Any],
    ) -> Any:
        mesh, count = self._replicas.mesh, len(slots)
        plain = {id(one): alias for one, alias in zip(tensors, aliases, strict=True)}
        given = [(one, plain[id(one)]) for one in tensors[count:] if plain[id(one)] is not one]
        if given:
            arguments = _within_tuples(arguments, plain)
            keywords = {name: _within_tuples(one, plain) for name, one in keywords.items()}
        swapped = []
        try:
            for (own, name), parameter in zip(slots, tensors, strict=False):
                if (alias := plain[id(parameter)]) is not parameter:
                    alias.__class__ = type(parameter)
                    vars(alias).update(vars(parameter))
                    swapped.append((own, name, parameter, alias, place_in_memory(alias)))
                    own[name] = alias
            output = dynamo.compiled(self.__wrapped__, *arguments, **keywords)
        finally:
            for own, name, parameter, alias, place in swapped:
                if own.get(name) is alias:
                    own[name] = parameter
                if place_in_memory(alias) != place:
                    parameter.data = _C.replicated_alias(alias.detach(), mesh)
        for original, alias in given:
            _C.take_over_writes(original, alias)
        if given:
            output = _with_originals(output, given)
        # With no weight after it, the loss would not tell what it divides by.
        if swapped and self._is_last and self._needs_dispatch:
            return with_tensors_replaced(
                output, {id(one): _C.replicated_alias(one, mesh) for one in tensors_in(output)}
            )
        return output


def _with_originals(output: Any, given: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """Where a block returns an argument or a view of one, the caller may go on to write to it."""
    originals = {id(alias): original for original, alias in given}
    changes = {}
    for one in tensors_in(output):
        if id(one) in originals:
            changes[id(one)] = originals[id(one)]
        elif id(one._base) in originals:
            geometry = one.shape, one.stride(), one.storage_offset()
            changes[id(one)] = originals[id(one._base)].as_strided(*geometry)
    return with_tensors_replaced(output, changes)


def localize_blocks(
    model: nn.Module,
    replicas: Replicas,
    needs_dispatch: bool,
    has_kernels: bool,
    entered: Collection[str],
) -> None:
    """`entered` names the modules that gather weights, begin stages or are run again. Those must
    find the same parameters in both passes, so a block around one stays as it is."""
    blocks = list(find_blocks(model))
    for path, block in blocks:
        if not any(other.startswith(f"{path}.") for other in entered):
            inner = dynamo.uncompiled(block)
            inner.forward = _LocalBlock(
                inner, replicas, needs_dispatch, has_kernels, block is blocks[-1][1]
            )
