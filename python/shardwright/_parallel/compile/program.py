"""A function of distributed tensors as a rank's own program on plain ones, to be compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.utils.checkpoint import CheckpointFunction

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.autograd import base_of, function_of, version_of
from shardwright._compat.pytree import TreeSpec, tree_flatten, tree_unflatten
from shardwright._model.isolation import have_advanced, restoring_generators
from shardwright._parallel.compile.tracer import Pass, Tracer, ValueWatch

# None for a plain tensor.
_Place = tuple[_C.Mesh, _C.ShapedLayout, torch.Size] | None


def _place_of(tensor: torch.Tensor) -> _Place:
    return (
        (_C.mesh_of(tensor), _C.layout_of(tensor), tensor.shape)
        if _C.is_distributed(tensor)
        else None
    )


def _shard_of(tensor: torch.Tensor) -> torch.Tensor:
    return _C.local_of(tensor, False, None) if _C.is_distributed(tensor) else tensor


def _placed(shard: torch.Tensor, place: _Place) -> torch.Tensor:
    if place is None:
        return shard
    return _C.from_local(shard, *place, True, ())


@dataclass(frozen=True)
class Program:
    run: Callable[..., Sequence[torch.Tensor]]
    # For each input, the strides that it was traced with, and whether it must begin its storage.
    geometries: Sequence[tuple[tuple[int, ...], bool]]
    outline: TreeSpec
    # The result's leaves, with None for each tensor, and those tensors' positions and places.
    leaves: Sequence[Any]
    places: dict[int, _Place]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        leaves = list(self.leaves)
        inputs = [
            given
            if given.stride() == strides and not (is_addressed and given.storage_offset())
            else given.clone()
            for given, (strides, is_addressed) in zip(
                map(_shard_of, tensors), self.geometries, strict=True
            )
        ]
        # The casts are part of the program.
        with torch.autocast(tensors[0].device.type, enabled=False):
            shards = dynamo.compiled(self.run, *inputs)
        for (position, place), shard in zip(self.places.items(), shards, strict=True):
            leaves[position] = _placed(shard, place)
        return tree_unflatten(leaves, self.outline)


# Blocks that do the same share one, which is then compiled once.
_runners: dict[object, Callable[..., Sequence[torch.Tensor]]] = {}

# The compiler skips the files of this package, so what it is to trace must not come from one.
_RUNNER = """
class Block(torch.autograd.Function):
    @staticmethod
    def forward(context, *inputs):
        results = forward(None, *inputs)
        context.save_for_backward(*results[len(has_gradient):])
        constants = [result for result, has in zip(results, has_gradient) if not has]
        context.mark_non_differentiable(*constants)
        return results[:len(has_gradient)]

    @staticmethod
    def backward(context, *gradients):
        given = [gradient.contiguous() for gradient, has in zip(gradients, has_gradient) if has]
        return backward(None, *given, *context.saved_tensors)

def run(*inputs):
    return Block.apply(*inputs) if backward else forward(None, *inputs)
"""


def _runner_for(
    forward: Pass, backward: Pass | None, has_gradient: tuple[bool, ...]
) -> Callable[..., Sequence[torch.Tensor]]:
    modules = [own and fx.GraphModule(nn.Module(), own.graph) for own in (forward, backward)]
    key = (*(own and own.code for own in modules), has_gradient)
    if key not in _runners:
        first, second = (own and type(own).forward for own in modules)
        names = {"torch": torch, "forward": first, "backward": second, "has_gradient": has_gradient}
        exec(compile(_RUNNER, "<a rank's program>", "exec"), names)
        _runners[key] = names["run"]  # type: ignore[assignment]
    return _runners[key]


def _end(tracer: Tracer, own: Pass, results: Sequence[fx.Node | None]) -> None:
    if not own.needs_last_step(results):
        tracer.give_up("it sends data that this rank does not use")
    own.graph.output(tuple(results))


def _has_reentrant_checkpoint(results: Sequence[torch.Tensor]) -> bool:
    """Looks for a checkpoint that nests backward passes, which `autograd.grad` forbids."""
    waiting, seen = [result.grad_fn for result in results], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return any(function_of(node) is CheckpointFunction for node in seen)


def _share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Returns whether two tensors have one base. A view's shard may be a gathered copy."""
    return len({id(base_of(tensor)) for tensor in tensors}) < len(tensors)


def trace(
    function: Callable[[Sequence[torch.Tensor]], Any], tensors: Sequence[torch.Tensor]
) -> Program | str:
    """Runs both passes once, on copies. Returns the program, or why there can be none."""
    shards = [
        _shard_of(tensor.detach())
        .clone()
        .requires_grad_(tensor.requires_grad and torch.is_grad_enabled())
        for tensor in tensors
    ]
    tracer = Tracer(shards)
    backward = None
    with restoring_generators(shards[0].device, False) as states, _C.MoveRecording() as recording:
        with tracer, ValueWatch(tracer):
            inputs = list(map(_placed, shards, map(_place_of, tensors)))
            leaves, outline = tree_flatten(function(inputs))
            found = {
                position: leaf
                for position, leaf in enumerate(leaves)
                if isinstance(leaf, torch.Tensor)
            }
            results = list(map(_shard_of, found.values()))
        result_nodes = list(map(tracer.node_of, results))
        differentiable = [result for result in results if result.requires_grad]
        if _has_reentrant_checkpoint(differentiable):
            tracer.give_up("it holds a reentrant checkpoint")
        elif differentiable:
            given = [result.new_zeros(result.shape) for result in differentiable]
            backward = tracer.begin_backward(given)
            wanted = [shard for shard in shards if shard.requires_grad]
            with tracer, torch.autocast(shards[0].device.type, enabled=False):
                gradients = iter(
                    torch.autograd.grad(differentiable, wanted, given, allow_unused=True)
                )
            by_input = [next(gradients) if shard.requires_grad else None for shard in shards]
            _end(
                tracer,
                backward,
                [None if gradient is None else tracer.node_of(gradient) for gradient in by_input],
            )
        _end(tracer, tracer.forward, result_nodes + tracer.saved)
        has_missed_calls, has_drawn = recording.has_missed_calls(), have_advanced(states)
    others = [None if position in found else leaf for position, leaf in enumerate(leaves)]
    problems = [
        (has_drawn, "it draws random numbers"),
        (has_missed_calls, "it has an operator that talks to other ranks by itself"),
        (any(map(version_of, shards)), "it writes to its inputs or buffers"),
        (any(shard.numel() == 0 for shard in shards), "a rank holds nothing of one of its tensors"),
        (not all(map(is_constant, others)), "it returns objects other than tensors"),
        (_share_memory([*found.values(), *inputs]), "its results share memory with other tensors"),
        (tracer.problem is not None, tracer.problem),
    ]
    if problem := next((text for holds, text in problems if holds), None):
        return problem
    run = _runner_for(tracer.forward, backward, tuple(result.requires_grad for result in results))
    geometries = [
        (shard.stride(), shard.untyped_storage().data_ptr() in tracer.addressed) for shard in shards
    ]
    return Program(
        run,
        geometries,
        outline,
        others,
        {position: _place_of(tensor) for position, tensor in found.items()},
    )


def is_constant(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | torch.dtype | torch.device)
