"""Refusing distributed tensors in `flex_attention`'s checks, private in torch 2.11 to 2.16."""

import functools
from typing import Any

import torch

from shardwright import _C
from shardwright._compat.dynamo import trace_when_called

trace_when_called(__file__)


@functools.cache
def refuse_distributed_operands() -> None:
    """Makes it name the remedy, where it would fail deep inside the compiler.

    A capture that meets this error looks for the module that has made the call, as for any kernel.
    """
    from torch.nn.attention import flex_attention

    validate: Any = flex_attention._validate_device

    def validate_plain(*operands: torch.Tensor) -> None:
        validate(*operands)
        if not torch.compiler.is_compiling() and any(map(_C.is_distributed, operands)):
            raise RuntimeError(
                "flex_attention cannot take distributed tensors. Call it in a module within a "
                "block, and let parallelize's example batch reach it, so that the module is given "
                "plain tensors. Or wrap it in shardwright.local_map."
            )

    flex_attention._validate_device = validate_plain  # type: ignore[assignment]
