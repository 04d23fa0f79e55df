"""The `BlockMask`s of `flex_attention`, whose compiled functions take only plain tensors."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from shardwright import _C
from shardwright._compat.dynamo import trace_when_called
from shardwright._tensor.tensor import whole

trace_when_called(__file__)


def _is_block_mask(value: Any) -> bool:
    # Importing it would load the compiler, which takes seconds.
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return module is not None and isinstance(value, module.BlockMask)


def is_for_all_heads(mask: Any) -> bool:
    """Returns whether it is a block mask that does not depend on the head."""
    return _is_block_mask(mask) and mask.kv_num_blocks.shape[1] == 1


def with_plain_tensors(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of Hugging Face's mask maker without distributed tensors.

    A mask function that holds some, such as split positions, is replaced by a table of its values.
    """
    if given.get("attention_mask") is not None:
        given = given | {"attention_mask": whole(given["attention_mask"])}
    allows: Callable[..., torch.Tensor] | None = given.get("mask_function")
    device = given.get("device", "cpu")
    first = torch.zeros(1, dtype=torch.long, device=device)
    if allows is None or not _C.is_distributed(allows(first, first, first, first)):
        return given
    queries, keys = (
        given[f"{side}_length"] + int(given.get(f"{side}_offset", 0)) for side in ("q", "kv")
    )
    shape = given["batch_size"], 1, queries, keys
    indices = [
        torch.arange(extent, device=device).view(-1, *[1] * (3 - dim))
        for dim, extent in enumerate(shape)
    ]
    table = whole(allows(*indices)).expand(shape)[:, 0]
    return given | {"mask_function": lambda row, head, query, key: table[row, query, key]}


def for_rows(mask: Any, rows: torch.Tensor) -> Any:
    """Returns the block mask of the given rows. Any other value stays as it is."""
    if not _is_block_mask(mask):
        return mask
    tables = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    own = [table if table is None or len(table) == 1 else table[rows] for table in tables]
    allows = mask.mask_mod
    return mask.from_kv_blocks(
        *own,
        mask.BLOCK_SIZE,
        lambda row, head, query, key: allows(rows[row], head, query, key),
        mask.seq_lengths,
    )
