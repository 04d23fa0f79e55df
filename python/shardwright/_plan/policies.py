"""How sharded parameters are computed with, and where they are kept. The names are PyTorch's."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """Parameters are gathered and computed with as `param_dtype`, while their shards and the
    optimizer keep their own. Gradients are summed as `reduce_dtype`."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True
    _: KW_ONLY
    param_dtype_override_fn: Callable[[nn.Parameter], torch.dtype | None] | None = None

    def __post_init__(self) -> None:
        for name in ("param_dtype", "reduce_dtype", "output_dtype"):
            dtype = getattr(self, name)
            if dtype is not None and not (
                isinstance(dtype, torch.dtype) and dtype.is_floating_point
            ):
                raise TypeError(f"{name} is a floating-point torch.dtype or None, not {dtype!r}")


@dataclass(frozen=True)
class OffloadPolicy:
    """Everything stays on the mesh's device."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Shards, their gradients and the optimizer's state stay in host memory."""

    pin_memory: bool = True


@dataclass(frozen=True)
class ShardingPolicy:
    """All that is decided for the parameters of one module."""

    precision: MixedPrecisionPolicy
    offload: OffloadPolicy
    zero_stage: int = 3
    sums_in_fp32: bool = False
    """Whether gradients are summed in fp32, unless `precision` names a `reduce_dtype`."""
    divisor: float = 1
    """What the ranks' summed gradients are divided by after a plain backward()."""

    def __post_init__(self) -> None:
        for name, kind in [("precision", MixedPrecisionPolicy), ("offload", OffloadPolicy)]:
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(
                    f"expected a shardwright.{kind.__name__}, not "
                    f"{type(value).__module__}.{type(value).__name__}"
                )
        if type(self.zero_stage) is not int or self.zero_stage not in (1, 2, 3):
            raise ValueError(f"zero_stage is 1, 2 or 3, not {self.zero_stage!r}")

    def compute_dtype(self, parameter: nn.Parameter) -> torch.dtype:
        override = self.precision.param_dtype_override_fn
        return (override and override(parameter)) or self.precision.param_dtype or parameter.dtype

    def reduce_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        at_least = torch.float32 if self.sums_in_fp32 else compute_dtype
        return self.precision.reduce_dtype or torch.promote_types(compute_dtype, at_least)
