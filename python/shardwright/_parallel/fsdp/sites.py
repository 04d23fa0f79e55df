"""The hooks that tell the engine when a module needs its parameters."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.modules import forward_pre_hooks
from shardwright._compat.pytree import tree_map_only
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
        self.handle = _C.Site()
        self.handle.units = [unit.handle for unit in units]
        self.handle.reshards_after_forward = reshards_after_forward
        module.register_forward_pre_hook(self, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._leave, always_call=True)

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
    def _leave(self, module: nn.Module, arguments: Any, output: Any) -> Any:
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

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a sharded model cannot be copied or pickled; do that before sharding it, or take its "
            "state_dict()"
        )


def site_of(module: nn.Module) -> Site | None:
    return next((hook for hook in forward_pre_hooks(module) if isinstance(hook, Site)), None)


def sites_below(module: nn.Module) -> list[Site]:
    return [site for site in map(site_of, module.modules()) if site is not None]
