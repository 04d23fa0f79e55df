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
from shardwright._model.blocks import find_blocks
from shardwright._model.boundaries import with_tensors_replaced
from shardwright._model.slots import ParameterSlots, dressed_as, pass_assignment_on, place_in_memory
from shardwright._parallel.activations import checkpointed, needs_cache
from shardwright._parallel.compile.blocks import hindrance, run_split_block
from shardwright._parallel.compile.pieces import Lockstep
from shardwright._parallel.state import ParallelState, Replicas, state_in_step
from shardwright._tensor.nested import is_cache, tensors_in, without_cache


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


def _checkpoints_itself(block: nn.Module) -> bool:
    """Older releases of transformers checkpoint around a block's `forward`, and not within it."""
    is_on = vars(block).get("gradient_checkpointing") is True and block.training
    return is_on and torch.is_grad_enabled() and type(block).__call__ is nn.Module.__call__


class _LocalBlock:
    """Replaces a block's `forward`, and runs it on plain aliases. What it returns stays plain."""

    def __init__(
        self,
        block: nn.Module,
        replicas: Replicas,
        needs_dispatch: bool,
        has_kernels: bool,
        is_last: bool,
        compiler: dynamo.Compiler | None,
    ) -> None:
        self.__wrapped__ = block.forward
        self._block, self._replicas = block, replicas
        self._needs_dispatch, self._is_last = needs_dispatch, is_last
        self._modules = list(block.modules())
        self._has_kernels, self._compiler = has_kernels, compiler
        self._is_alone = len(replicas.mesh.grid.ranks) == replicas.count

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LocalBlock":
        memo[id(self._replicas)] = self._replicas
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
        if (self._compiler or dynamo.is_asked_for()) and _checkpoints_itself(self._block):
            return checkpointed(self._run_without_own_checkpoint, arguments, keywords)
        if self._compiler is None or dynamo.is_asked_for():
            return self._run(arguments, keywords)
        # A cache goes by each block's number, so no two blocks would be alike. A step needs none.
        values = [*arguments, *keywords.values()]
        if any(map(is_cache, values)) and (
            state_in_step() is None or needs_cache(self._block, values)
        ):
            return self._run(arguments, keywords)
        keywords = {name: without_cache(value) for name, value in keywords.items()}
        return self._compiler.ask_for(self._run, tuple(map(without_cache, arguments)), keywords)

    def _run_without_own_checkpoint(self, *arguments: Any, **keywords: Any) -> Any:
        """Within a graph, its checkpoint would keep a split block from being compiled."""
        vars(self._block)["gradient_checkpointing"] = False
        try:
            return self(*arguments, **keywords)
        finally:
            vars(self._block)["gradient_checkpointing"] = True

    def _run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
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
        return self._run_split(arguments, keywords, step)

    def _run_split(self, arguments: Any, keywords: Any, step: ParallelState | None) -> Any:
        values, replicas = [*arguments, *keywords.values()], self._replicas
        if not any(map(_C.is_distributed, tensors_in([values, *self._block.parameters()]))):
            return dynamo.compiled(self.__wrapped__, *arguments, **keywords)
        # Such kernels read tensors' memory, which no recording would show.
        why = "it has kernels of its own" if self._has_kernels else hindrance(self._block, values)
        if why:
            dynamo.warn_of_eager_run("a split block", why)
            return self.__wrapped__(*arguments, **keywords)
        is_apart = step is not None and step.replicas.run_apart
        ranks = replicas.own_ranks if is_apart else tuple(replicas.mesh.grid.ranks)
        lockstep = Lockstep(replicas.mesh, ranks)
        return run_split_block(self.__wrapped__, arguments, keywords, lockstep)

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
    compiler: dynamo.Compiler | None,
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
                inner, replicas, needs_dispatch, has_kernels, block is blocks[-1][1], compiler
            )
