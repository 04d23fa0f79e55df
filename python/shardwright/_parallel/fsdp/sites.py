"""The hooks that tell the engine when a module needs its parameters."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.modules import forward_pre_hooks
from shardwright._compat.pytree import tree_map_only
from shardwright._model.distributed_modules import note_distributed
from shardwright._parallel.copies import twin_of
from shardwright._parallel.fsdp.units import ShardGroup, Unit
from shardwright._plan.policies import MixedPrecisionPolicy
from shardwright._tensor.nested import tensors_in


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor,
        values,
    )


class Site:
    """Gathers a module's units while it runs. It is its forward pre-hook, and keeps them alive."""

    def __init__(
        self,
        module: nn.Module,
        engine: _C.ShardingEngine,
        group: ShardGroup,
        units: Sequence[Unit],
        precision: MixedPrecisionPolicy,
        reshards_after_forward: bool | None,
    ) -> None:
        self.engine, self.group, self.units, self.precision = engine, group, units, precision
        dynamo.keep_package_from_tracing()
        dynamo.keep_draws_from_fusing()
        self.reduces_shards, self._is_unsharded = True, False
        self.is_finalized_manually = False
        self._make_handle(reshards_after_forward)
        note_distributed(module)
        module.register_forward_pre_hook(self, prepend=True, with_kwargs=True)
        module.register_forward_hook(self.leave, always_call=True)

    def _make_handle(self, reshards_after_forward: bool | None) -> None:
        self.handle = _C.Site()
        self.handle.units = [unit.handle for unit in self.units]
        self.handle.reshards_after_forward = reshards_after_forward

    @dynamo.untraced
    def __call__(self, module: nn.Module, arguments: Any, keywords: Any) -> Any:
        self.engine.enter(self.handle)
        dtype = self.precision.param_dtype
        return (
            _cast((arguments, keywords), dtype)
            if dtype and self.precision.cast_forward_inputs
            else None
        )

    @dynamo.untraced
    def leave(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        is_weight, tensors = self.handle.holds_memory_of, list(tensors_in(output))
        try:
            # A view of a gathered weight would outlive its memory.
            if any(map(is_weight, tensors)):
                output = tree_map_only(
                    torch.Tensor,
                    lambda tensor: tensor.clone() if is_weight(tensor) else tensor,
                    output,
                )
                if any(map(is_weight, tensors := list(tensors_in(output)))):
                    raise RuntimeError(
                        "a sharded module returns a view of its weight in a "
                        f"{type(output).__name__}; return a clone"
                    )
        finally:
            self.engine.leave(self.handle, tensors)
        return _cast(output, self.precision.output_dtype) if self.precision.output_dtype else output

    def hold(self, holds: bool) -> None:
        """Keeps the gathered parameters in the module outside its calls, or stops doing so."""
        self._is_unsharded = holds
        self.engine.hold(self.handle, holds)

    @property
    def is_held(self) -> bool:
        return self._is_unsharded

    @property
    def has_replicas(self) -> bool:
        shape = self.group.mesh.grid.shape
        return math.prod(shape[axis] for axis in self.group.data_axes) > self.group.shard_size

    def stop_holding(self, *_: object) -> None:
        """Reshards, as before a state dict is taken or loaded, since only the shards will last."""
        if self._is_unsharded:
            self.hold(False)

    def set_reductions(self, over_shards: bool, over_replicas: bool) -> None:
        """Holds the gradients back unless each reduction that they need is wanted."""
        self.reduces_shards = over_shards
        for unit in self.units:
            unit.handle.synchronises = over_shards and (over_replicas or not self.has_replicas)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Site":
        if self._is_unsharded:
            raise RuntimeError("an unsharded module cannot be copied; call reshard() first")
        twin = twin_of(self, memo, "engine", "units")
        twin._make_handle(self.handle.reshards_after_forward)
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded model cannot be pickled; save its state_dict() instead")


def site_of(module: nn.Module) -> Site | None:
    return next((hook for hook in forward_pre_hooks(module) if isinstance(hook, Site)), None)


def sites_below(module: nn.Module) -> list[Site]:
    return [site for site in map(site_of, module.modules()) if site is not None]
