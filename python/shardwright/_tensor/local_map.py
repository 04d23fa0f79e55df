"""local_map, which runs a function of plain shards on distributed tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from shardwright import _C
from shardwright._compat import pytree
from shardwright._compat.autograd import nodes_before
from shardwright._tensor.layout import Layout, to_shaped
from shardwright._tensor.mesh import DeviceMesh, mesh_or_current
from shardwright._tensor.tensor import Placements, layout_of

_Placed: TypeAlias = Sequence[_C.Placement] | None
_ForEachInput: TypeAlias = Sequence[Placements | None] | None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        context.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0] * context.factor, None


def _for_each_input(given: _ForEachInput, count: int, name: str) -> Sequence[Placements | None]:
    if given is not None and len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, but the function got {count} inputs")
    return [None] * count if given is None else given


def _has_placements(tensor: torch.Tensor, placements: Placements) -> bool:
    mesh = _C.mesh_of(tensor)
    if isinstance(placements, Layout):
        return _C.lies_as(tensor, to_shaped(placements, mesh.grid, tensor.shape))
    return _C.lies_as(tensor, placements)


def _is_split_along(tensor: torch.Tensor, mesh: DeviceMesh, axes: Sequence[int]) -> bool:
    if not _C.is_distributed(tensor) or not _C.mesh_of(tensor).same_as(mesh._handle):
        return False
    dims = _C.layout_of(tensor).to_tuple()[0]
    return {part[0] for dim in dims for _, parts, _ in dim for part in parts} >= set(axes)


def _expect_no_other_weights(
    results: Sequence[Any], shards: Sequence[Any], mesh: DeviceMesh, split_axes: Sequence[int]
) -> None:
    """Raises if a gradient would leave the region without being summed over `split_axes`."""
    axes = [axis for axis in split_axes if mesh.size(axis) > 1]
    stops = [shard.grad_fn for shard in shards if isinstance(shard, torch.Tensor)]
    for node in nodes_before(results if axes else (), stops):
        leaf = getattr(node, "variable", None)
        if leaf is not None and not _is_split_along(leaf, mesh, axes):
            raise ValueError(
                f"the function of local_map uses a tensor of shape {tuple(leaf.shape)} that needs "
                "a gradient and is no positional argument, so each rank would get only its share "
                "of that. Pass it by position, or give in_grad_placements to sum nothing."
            )


@dataclass
class _Region:
    function: Callable[..., Any]
    outputs: Sequence[_Placed]
    in_placements: _ForEachInput
    in_grad_placements: _ForEachInput
    mesh: DeviceMesh | None
    redistribute_inputs: bool

    def run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        inputs, structure = pytree.tree_flatten(arguments)
        if any(map(_C.is_distributed, pytree.tree_leaves(keywords))):
            raise TypeError("local_map takes distributed tensors by position only")
        first = next(filter(_C.is_distributed, inputs), None)
        if first is None:
            return self.function(*arguments, **keywords)
        mesh = self.mesh or first.device_mesh
        wanted = _for_each_input(self.in_placements, len(inputs), "in_placements")
        gradients = _for_each_input(self.in_grad_placements, len(inputs), "in_grad_placements")
        # Along these axes ranks do different work, so each has only a share of a replica's
        # gradient.
        split_axes = sorted(
            {
                axis
                for placed in self.outputs
                for axis, placement in enumerate(placed or ())
                if not placement.is_replicate()
            }
        )
        if any(placed is not None and len(placed) != mesh.ndim for placed in self.outputs):
            raise ValueError(
                f"each entry of out_placements needs one placement for each axis of {mesh}"
            )
        shards = [
            self._local_input(value, mesh, placements, gradient, split_axes)
            for value, placements, gradient in zip(inputs, wanted, gradients, strict=True)
        ]
        results, result_structure = pytree.tree_flatten(
            self.function(*pytree.tree_unflatten(shards, structure), **keywords)
        )
        if len(results) != len(self.outputs):
            raise ValueError(
                f"out_placements has {len(self.outputs)} entries, but the function gave "
                f"{len(results)} outputs"
            )
        shared = split_axes if self.in_grad_placements is None else []
        if shared:
            _expect_no_other_weights(results, shards, mesh, shared)
        joined = [
            self._distributed_output(*pair, mesh, shared)
            for pair in zip(results, self.outputs, strict=True)
        ]
        return pytree.tree_unflatten(joined, result_structure)

    def _local_input(
        self,
        value: Any,
        mesh: DeviceMesh,
        placements: Placements | None,
        gradient: Placements | None,
        split_axes: list[int],
    ) -> Any:
        if not _C.is_distributed(value):
            trains = isinstance(value, torch.Tensor) and value.requires_grad
            return _C.local_for_work(value, mesh._handle, split_axes) if trains else value
        if placements is not None and not _has_placements(value, placements):
            if not self.redistribute_inputs:
                raise ValueError(
                    f"an input of local_map lies as {layout_of(value)}, not as {placements}; "
                    "redistribute it, or pass redistribute_inputs=True"
                )
            value = value.redistribute(None, placements)
        if gradient is not None:
            return value.to_local(grad_placements=gradient)
        if value.device_mesh != mesh and value.requires_grad:
            raise ValueError(
                f"an input of local_map is on {value.device_mesh}, not on {mesh}; give its "
                "in_grad_placements"
            )
        return _C.local_for_work(
            value, _C.mesh_of(value), split_axes if value.requires_grad else []
        )

    @staticmethod
    def _distributed_output(
        result: Any, placed: _Placed, mesh: DeviceMesh, split_axes: list[int]
    ) -> Any:
        if isinstance(result, torch.Tensor) != (placed is not None):
            raise ValueError(
                "out_placements needs placements for each tensor and None for anything else, but "
                f"has {placed} for a {type(result).__name__}"
            )
        if placed is None:
            return result
        if any(isinstance(placement, _C.RaggedShard) for placement in placed):
            raise ValueError(
                "flat shards do not tell their shape, so use DTensor.from_local(shape=) for them"
            )
        # Every rank repeats this output's backward pass, and the inputs' gradients are then summed.
        repeats = math.prod(mesh.size(axis) for axis in split_axes if placed[axis].is_replicate())
        if repeats > 1 and result.requires_grad:
            result = _ScaleGradient.apply(result, 1 / repeats)
        return _C.from_local(result, mesh._handle, placed, None, False, split_axes)


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: _Placed | Sequence[_Placed] = None,
    in_placements: _ForEachInput = None,
    in_grad_placements: _ForEachInput = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable[..., Any]:
    """Makes a function of plain shards take and give distributed tensors.

    Args:
        func: The function. Leave it out to use `local_map` as a decorator.
        out_placements: How each flattened output lies on the mesh.
        in_placements: How each flattened positional input must lie. By default it is taken as it
            comes.
        in_grad_placements: How the gradient of each input lies. By default, that of a replicated
            input is summed over the axes on which an output is split or pending.
        device_mesh: The mesh of the outputs. The default is that of the inputs.
        redistribute_inputs: Whether an input that lies otherwise is moved, or else is an error.

    Example: docs/operators.md#local-regions
    """
    is_single = not out_placements or isinstance(out_placements[0], _C.Placement)
    outputs: Any = [out_placements] if is_single else out_placements
    mesh = None if device_mesh is None else mesh_or_current(device_mesh)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        region = _Region(
            function, outputs, in_placements, in_grad_placements, mesh, redistribute_inputs
        )

        @functools.wraps(function)
        def run(*arguments: Any, **keywords: Any) -> Any:
            return region.run(arguments, keywords)

        return run

    return decorate if func is None else decorate(func)
