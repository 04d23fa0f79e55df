"""Running a block on plain tensors: to spare dispatch where nothing is split, and to compile it."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.autograd import base_of
from shardwright._compat.modules import has_users_hooks
from shardwright._hf.experts import find_experts
from shardwright._model.blocks import find_blocks
from shardwright._model.boundaries import with_tensors_replaced
from shardwright._model.slots import ParameterSlots, dressed_as, pass_assignment_on, place_in_memory
from shardwright._parallel.compile.blocks import BlockPrograms
from shardwright._parallel.state import ParallelState, Replicas, state_in_step
from shardwright._tensor.nested import tensors_in


def _tensors_in_tuples(values: tuple[Any, ...]) -> Iterator[torch.Tensor]:
    for value in values:
        if type(value) is tuple:
            yield from _tensors_in_tuples(value)
        elif value is not None and isinstance(value, torch.Tensor):
            yield value


def _within_tuples(value: Any, changes: Mapping[int, torch.Tensor]) -> Any:
    """Replaces the tensors in nested tuples. Lists and dicts stay, since a block may fill them."""
    if type(value) is tuple:
        return tuple([_within_tuples(item, changes) for item in value])
    return changes.get(id(value), value)


def _may_be_aliased(given: Sequence[torch.Tensor], values: tuple[Any, ...]) -> bool:
    """Returns whether no two arguments share a history, of which aliases would know nothing."""
    distinct = {
        id(tensor): tensor for tensor in given if tensor.requires_grad and _C.is_distributed(tensor)
    }
    if not distinct:
        return True
    distinct |= {id(tensor): tensor for tensor in tensors_in(values) if tensor.requires_grad}
    bases = {id(base_of(tensor)) for tensor in distinct.values()}
    seen = sum(tensor.requires_grad for tensor in given)
    return len(bases) == len(distinct) and seen == sum(
        tensor.requires_grad for tensor in tensors_in(values)
    )


class _LocalBlock:
    """Replaces a block's `forward`, and runs it on plain aliases. What it returns stays plain."""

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
        is_compiled, step = dynamo.is_asked_for(), state_in_step()
        if self._may_be_plain(step, is_compiled):
            slots = ParameterSlots(self._modules)
            weights, values = slots.tensors(), (*arguments, *keywords.values())
            given = list(_tensors_in_tuples(values))
            aliases = _C.plain_aliases([*weights, *given], self._replicas.mesh)
            if aliases is not None and _may_be_aliased(given, values):
                return self._run_plain(slots, weights, given, aliases, arguments, keywords)
        if not is_compiled:
            return self.__wrapped__(*arguments, **keywords)
        if self._is_traceable:
            mesh = self._replicas.mesh
            together = mesh.sub_mesh([1]) if step and step.replicas.run_apart else mesh
            return self._programs.run(self._block, self.__wrapped__, arguments, keywords, together)
        dynamo.warn_of_eager_run(
            "a split block", "it has experts or kernels of its own, or attends across ranks"
        )
        return self.__wrapped__(*arguments, **keywords)

    def _run_plain(
        self,
        slots: ParameterSlots,
        weights: list[torch.Tensor],
        inputs: list[torch.Tensor],
        aliases: list[torch.Tensor],
        arguments: Any,
        keywords: dict[str, Any],
    ) -> Any:
        pairs = zip([*weights, *inputs], aliases, strict=True)
        plain = {id(tensor): alias for tensor, alias in pairs if alias is not tensor}
        given = [(tensor, plain[id(tensor)]) for tensor in inputs if id(tensor) in plain]
        if given:
            arguments = _within_tuples(arguments, plain)
            keywords = {name: _within_tuples(value, plain) for name, value in keywords.items()}
        swapped = [
            (weight, dressed_as(weight, alias), place_in_memory(alias))
            for weight in weights
            if (alias := plain.get(id(weight))) is not None
        ]
        slots.substitute(plain)
        try:
            output = dynamo.compiled(self.__wrapped__, *arguments, **keywords)
        finally:
            slots.restore(plain)
            for weight, alias, place in swapped:
                pass_assignment_on(weight, alias, place)
        for original, alias in given:
            _C.take_over_writes(original, alias)
        if given:
            output = _with_originals(output, given)
        # With no weight after it, the loss would not tell what it divides by.
        if swapped and self._is_last and self._needs_dispatch:
            mesh = self._replicas.mesh
            wrapped = {
                id(tensor): _C.replicated_alias(tensor, mesh) for tensor in tensors_in(output)
            }
            return with_tensors_replaced(output, wrapped)
        return output


def _with_originals(output: Any, given: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """Puts the originals back where a block returns an argument, which the caller may write to."""
    originals = {id(alias): original for original, alias in given}
    changes = {}
    for tensor in tensors_in(output):
        if id(tensor) in originals:
            changes[id(tensor)] = originals[id(tensor)]
        elif id(base_of(tensor)) in originals:
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            changes[id(tensor)] = originals[id(base_of(tensor))].as_strided(*geometry)
    return with_tensors_replaced(output, changes)


def localize_blocks(
    model: nn.Module,
    replicas: Replicas,
    needs_dispatch: bool,
    has_kernels: bool,
    entered: Collection[str],
) -> None:
    """Lets the model's blocks run on plain tensors.

    `entered` names the modules that gather weights, begin stages or are run again. Those must find
    the same parameters in both passes, so a block around one stays as it is.
    """
    blocks = list(find_blocks(model))
    for path, block in blocks:
        if not any(other.startswith(f"{path}.") for other in entered):
            inner = dynamo.uncompiled(block)
            inner.forward = _LocalBlock(
                inner, replicas, needs_dispatch, has_kernels, block is blocks[-1][1]
            )
