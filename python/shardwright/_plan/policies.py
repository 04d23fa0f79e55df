"""How sharded parameters are computed with, and where they are kept. The names are PyTorch's."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """Says in which dtypes sharded parameters are gathered, computed with and reduced.

    The shards and the optimizer keep the parameters' own dtype.

    Args:
        param_dtype: The dtype in which parameters are gathered and computed with.
        reduce_dtype: The dtype in which gradients are summed. Under `parallelize`, the default is
            fp32.
        output_dtype: The dtype to which a module's floating-point outputs are cast.
        cast_forward_inputs: Whether a module's floating-point inputs are cast to `param_dtype`.
        param_dtype_override_fn: Returns another `param_dtype` for a parameter, or None to keep it.

    Example: docs/guides/migrating.md#the-one-habit-to-change
    """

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
    """Keeps everything on the mesh's device. It is the base class of `CPUOffloadPolicy`.

    Example:
        sw.fully_shard(torch.nn.Linear(4, 4), mesh=mesh["dp"], offload_policy=sw.OffloadPolicy())
    """


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Keeps the shards, their gradients and the optimizer's state in host memory.

    Args:
        pin_memory: Whether that memory is pinned, so that copies can overlap the computation.

    Example:
        model = sw.parallelize(model, batch, "fsdp=4", offload_policy=sw.CPUOffloadPolicy())
    """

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
