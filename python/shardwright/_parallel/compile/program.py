"""A function of distributed tensors as a rank's own program on plain ones, to be compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointFunction

from shardwright import _C
from shardwright._compat.autograd import base_of, function_of, nodes_before, version_of
from shardwright._compat.pytree import TreeSpec, tree_flatten, tree_unflatten
from shardwright._model.isolation import have_advanced, restoring_generators
from shardwright._parallel.compile.runners import Recording, runner_for
from shardwright._parallel.compile.tracer import Pass, Tracer, ValueWatch

# None for a plain tensor.
_Place = tuple[_C.Mesh, _C.ShapedLayout, torch.Size] | None


def _place_of(tensor: torch.Tensor) -> _Place:
    return (
        (_C.mesh_of(tensor), _C.layout_of(tensor), tensor.shape)
        if _C.is_distributed(tensor)
        else None
    )


def _shard_of(tensor: torch.Tensor, gradient: _C.ShapedLayout | None = None) -> torch.Tensor:
    return _C.local_of(tensor, False, gradient) if _C.is_distributed(tensor) else tensor


def _own_shard_of(tensor: torch.Tensor, gradient: _C.ShapedLayout | None) -> torch.Tensor:
    """Returns a new object even for a plain tensor, since the compiler's marks stay on it."""
    if _C.is_distributed(tensor):
        return _shard_of(tensor, gradient)
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()


def _placed(shard: torch.Tensor, place: _Place) -> torch.Tensor:
    if place is None:
        return shard
    return _C.from_local(shard, *place, True, ())


@dataclass(frozen=True)
class Program:
    runner: Callable[..., Sequence[torch.Tensor]]
    # For each input, the strides that it was traced with, and whether it must begin its storage.
    geometries: Sequence[tuple[tuple[int, ...], bool]]
    # How each input's gradient lies, where it is left pending.
    gradient_layouts: Sequence[_C.ShapedLayout | None]
    outline: TreeSpec
    # The result's leaves, with None for each tensor, and those tensors' positions and places.
    leaves: Sequence[Any]
    places: dict[int, _Place]

    def run(self, tensors: Sequence[torch.Tensor], compile: Callable[..., Any]) -> Any:
        leaves = list(self.leaves)
        inputs = [
            given
            if given.stride() == strides and not (is_addressed and given.storage_offset())
            else given.clone()
            for given, (strides, is_addressed) in zip(
                map(_own_shard_of, tensors, self.gradient_layouts), self.geometries, strict=True
            )
        ]
        # The casts are part of the program.
        with torch.autocast(tensors[0].device.type, enabled=False):
            shards = self.runner(compile, *inputs)
        for (position, place), shard in zip(self.places.items(), shards, strict=True):
            leaves[position] = _placed(shard, place)
        return tree_unflatten(leaves, self.outline)


def _end(tracer: Tracer, own: Pass, results: Sequence[fx.Node | None]) -> None:
    if not own.needs_last_step(results):
        tracer.give_up("it sends data that this rank does not use")
    own.graph.output(tuple(results))


def _has_reentrant_checkpoint(results: Sequence[torch.Tensor]) -> bool:
    """Looks for a checkpoint that nests backward passes, which `autograd.grad` forbids."""
    return any(function_of(node) is CheckpointFunction for node in nodes_before(results))


def _overlap(results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> bool:
    """Returns whether a write to one could reach another. A view's shard may be a gathered copy."""
    bases = [base_of(result) for result in results]
    if {id(base) for base in bases} & {id(base_of(tensor)) for tensor in inputs}:
        return True
    for base in {id(base): base for base in bases}.values():
        views = [view for view, own in zip(results, bases, strict=True) if own is base]
        if len(views) > 1:
            is_seen = torch.zeros(base.numel(), dtype=torch.bool, device="cpu")
            for view in views:
                is_seen.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
            if is_seen.sum() < sum(view.numel() for view in views):
                return True
    return False


def _gradients(
    results: Sequence[torch.Tensor],
    given: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    shards: Sequence[torch.Tensor],
) -> list[tuple[torch.Tensor | None, _C.ShapedLayout | None]]:
    """Returns each shard's gradient, and its layout if a sum is left pending.

    Such a sum is then added to others, or joins a bucket, as it would in an eager run.
    """
    sources = [
        tensor if _C.is_distributed(tensor) and not _C.layout_of(tensor).to_tuple()[1] else shard
        for tensor, shard in zip(inputs, shards, strict=True)
    ]
    wanted = [source for source in sources if source.requires_grad]
    found = iter(torch.autograd.grad(results, wanted, given, allow_unused=True))

    def of(source: torch.Tensor) -> tuple[torch.Tensor | None, _C.ShapedLayout | None]:
        gradient = next(found) if source.requires_grad else None
        if gradient is None or not _C.is_distributed(source):
            return gradient, None
        layout = _C.layout_of(source)
        if _C.is_distributed(gradient):
            dims, _, ragged = (own := _C.layout_of(gradient)).to_tuple()
            if (dims, [], ragged) == layout.to_tuple():
                return _shard_of(gradient), own
        return _shard_of(_C.redistribute(gradient, _C.mesh_of(source), layout)), None

    return list(map(of, sources))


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
    backward, layouts = None, list[_C.ShapedLayout | None]([None] * len(shards))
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
            with tracer, torch.autocast(shards[0].device.type, enabled=False):
                gradients = _gradients(differentiable, given, inputs, shards)
            layouts = [layout for _, layout in gradients]
            _end(
                tracer,
                backward,
                [None if own is None else tracer.node_of(own) for own, _ in gradients],
            )
        _end(tracer, tracer.forward, result_nodes + tracer.saved)
        has_missed_calls, has_drawn = recording.has_missed_calls(), have_advanced(states)
    others = [None if position in found else leaf for position, leaf in enumerate(leaves)]
    problems = [
        (has_drawn, "it draws random numbers"),
        (has_missed_calls, "it has an operator that talks to other ranks by itself"),
        (any(map(version_of, shards)), "it writes to its inputs or buffers"),
        (any(shard.numel() == 0 for shard in shards), "a rank holds nothing of one of its tensors"),
        (not all(map(_is_constant, others)), "it returns objects other than tensors"),
        (_overlap(list(found.values()), inputs), "its results share memory with other tensors"),
        (tracer.problem is not None, tracer.problem),
    ]
    if problem := next((text for holds, text in problems if holds), None):
        return problem
    recorded = Recording(
        [own.graph for own in (tracer.forward, backward) if own],
        tuple(result.requires_grad for result in results),
        [shard.shape for shard in shards],
    )
    geometries = [
        (shard.stride(), shard.untyped_storage().data_ptr() in tracer.addressed) for shard in shards
    ]
    return Program(
        runner_for(recorded),
        geometries,
        layouts,
        outline,
        others,
        {position: _place_of(tensor) for position, tensor in found.items()},
    )


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | torch.dtype | torch.device)
