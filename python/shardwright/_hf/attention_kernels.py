"""Hugging Face's attention implementations other than "sdpa" and "eager", on local heads and rows.

These are `flex_attention`, the flash kernels, and whatever else is registered with
`AttentionInterface`. A capture records each call as one node, and does not run it.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.autograd import version_of
from shardwright._hf import block_masks
from shardwright._hf.interface import hugging_face_models_in
from shardwright._model.kernels import mesh_among
from shardwright._model.recording import current_recording
from shardwright._model.row_runs import unwatched
from shardwright._model.signatures import Term, signature_of

dynamo.trace_when_called(__file__)

# The planner prices a node of this name as attention.
_NODE_NAME = "shardwright::attention_kernel"
# The positions of the arguments after the module.
_QUERY, _KEY, _VALUE, _MASK, _DROPOUT = range(5)
_restarting: Any = WeakIdKeyDictionary()


def _has_restarts(positions: torch.Tensor) -> bool:
    """Returns whether positions restart within a row. Only the first layer waits for that."""
    if _restarting.get(positions, (None,))[0] != (version := version_of(positions)):
        _restarting[positions] = version, bool((positions.diff() != 1).any())
    return bool(_restarting[positions][1])


def _flash_attention(
    usual: Callable[..., Any], module: nn.Module, /, *given: Any, **others: Any
) -> Any:
    """Runs packed rows one by one, because Hugging Face finds documents only in a single row.

    The result would otherwise depend on how many rows a replica has.
    """
    query, key, value, mask, *further = given
    positions: Any = others.get("position_ids")
    may_be_packed = (
        mask is None
        and others.get("cu_seq_lens_q") is None
        and positions is not None
        and positions.dim() == 2
    )
    if len(query) == 1 or not may_be_packed or not _has_restarts(positions):
        return usual(module, *given, **others)
    positions = positions.expand(len(query), -1)
    results = [
        usual(module, *row[:3], None, *further, **others | {"position_ids": row[3]})[0]
        for row in zip(*(tensor.split(1) for tensor in (query, key, value, positions)), strict=True)
    ]
    return torch.cat(results), None


def _has_dropout(values: Mapping[Any, Any]) -> bool:
    return bool(values.get("dropout", values.get(_DROPOUT)))


def _needs_all_heads(tensors: Mapping[Any, torch.Tensor], values: Mapping[Any, Any]) -> bool:
    known = (_QUERY, _KEY, _VALUE, _MASK, "s_aux", "position_bias")
    has_unknown_weights = any(
        name not in known and tensor.dim() > (0 if tensor.is_floating_point() else 2)
        for name, tensor in tensors.items()
    )
    mask = values[_MASK]
    has_other_mask = not (
        mask is None or torch.is_tensor(mask) or block_masks.is_for_all_heads(mask)
    )
    # A kernel's dropout goes by an element's place in the tensors that it is given.
    return has_unknown_weights or has_other_mask or _has_dropout(values)


def _signature(tensors: Mapping[Any, torch.Tensor], values: Mapping[Any, Any]) -> _C.Signature:
    """Returns how a call may be split. Both mappings go by the arguments' positions or names."""
    (rows, heads, length, _), key_heads = tensors[_QUERY].shape, tensors[_KEY].shape[1]
    splittable = {"rows": rows, "key heads": key_heads, "group": heads // key_heads}
    is_whole = _needs_all_heads(tensors, values)
    # These lengths count through all rows.
    keeps_rows = is_whole or "cu_seq_lens_q" in tensors or tensors[_KEY].shape[0] != rows
    row_dim: list[str | int] = [rows if keeps_rows else "rows"]
    key_dim: list[str | int] = [key_heads if is_whole else "key heads"]
    head_dim: list[str | int] = [heads] if is_whole else ["key heads", "group"]

    def term_of(name: Any, tensor: torch.Tensor) -> Term:
        term: list[list[str | int]] = [[extent] for extent in tensor.shape]
        if name == "s_aux" and tensor.shape == (heads,):
            term[0] = head_dim
        if tensor.dim() > 1 and len(tensor) == rows:
            term[0] = row_dim
        if name in (_KEY, _VALUE):
            term[1] = key_dim
        elif tensor.dim() == 4 and tensor.shape[1] == heads:
            term[1] = head_dim
        return term

    result: Term = [row_dim, [length], head_dim, [tensors[_VALUE].shape[3]]]
    return signature_of(splittable, [term_of(*entry) for entry in tensors.items()], [result])


def _attend_on_shards(
    usual: Callable[..., Any], module: nn.Module, values: Mapping[Any, Any], mesh: _C.Mesh
) -> torch.Tensor:
    query = values[_QUERY]
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        # A loader's batch lies on a mesh of its own.
        if _C.is_distributed(tensor) and not _C.mesh_of(tensor).same_as(mesh):
            tensors[name] = _C.local_of(tensor, True, None)
    # Its shard says which rows this rank has got.
    tensors["row numbers"] = torch.arange(len(query), device=query.device)[:, None]
    recording, key_heads = current_recording(), values[_KEY].shape[1]
    # Under cp, the kernel gets all tokens of some heads.
    deals_out_heads = (
        (recording.splits_tokens if recording else _C.has_split_tokens(query, 2))
        and len(values[_KEY]) == len(query)
        and not _needs_all_heads(tensors, values)
    )
    if deals_out_heads:
        headed = [_C.HeadedTensor(tensors[name], 2, 1) for name in (_QUERY, _KEY, _VALUE)]
        tensors.update(enumerate(_C.deal_out_heads(headed, key_heads)))
    signature, operands = _signature(tensors, values), list(tensors.values())

    def attend(shards: list[torch.Tensor], shapes: list[list[int]]) -> list[torch.Tensor]:
        if 0 in (shape := shapes[0]):
            # A rank without heads or rows must still reach the collectives of the backward pass.
            zero = sum(shard.sum() for shard in shards if shard.requires_grad)
            return [(shards[0].new_zeros(shape) + zero).to(query.dtype)]
        local = {**values, **dict(zip(tensors, shards, strict=True))}
        rows = local.pop("row numbers")[:, 0]
        if len(rows) < len(query):
            local = {name: block_masks.for_rows(value, rows) for name, value in local.items()}
        arguments = [local.pop(name) for name in values if isinstance(name, int)]
        return [usual(module, *arguments, **local)[0]]

    if any(map(_C.is_shape_only, operands)):
        rows, heads, length, _ = query.shape
        like = torch.empty(rows, length, heads, values[_VALUE].shape[3], device="meta")
        result = _C.make_shape_only(mesh, like.shape, like.stride(), query.dtype)
    else:
        (result,) = _C.run_foreign_kernel(_NODE_NAME, signature, operands, mesh, attend)
    if recording:
        recording.draws_random_numbers |= _has_dropout(values)
        is_causal = bool(values.get("is_causal", getattr(module, "is_causal", False)))
        recording.capture.add_kernel(_NODE_NAME, signature, operands, [result], is_causal)
    return _C.collect_heads(_C.HeadedTensor(result, 1, 2), key_heads) if deals_out_heads else result


class _LocalAttention:
    """Wraps an implementation in `AttentionInterface`, and gives it this rank's shards."""

    def __init__(self, usual: Callable[..., Any]) -> None:
        self._usual = usual

    def __call__(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        *further: Any,
        **keywords: Any,
    ) -> Any:
        arguments = query, key, value, attention_mask, *further
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and dynamo.takes_distributed_tensors:
            return dynamo.eagerly(self, module, *arguments, **keywords)
        if is_compiling or (mesh := mesh_among([*arguments, *keywords.values()])) is None:
            return self._usual(module, *arguments, **keywords)
        values: dict[Any, Any] = dict(enumerate(arguments))
        # The second result is the weights or their log-sum-exp, which no model computes with.
        with unwatched():
            return _attend_on_shards(self._usual, module, values | keywords, mesh), None


def attention_kernels_of(model: nn.Module) -> set[str]:
    """Returns the implementations that the model uses, other than "sdpa" and "eager"."""
    names = {owner.config._attn_implementation for owner in hugging_face_models_in(model)}
    return names - {None, "sdpa", "eager"}


def localize_attention(model: nn.Module) -> None:
    """Lets the model's attention implementations take distributed tensors from now on."""
    for name in attention_kernels_of(model):
        from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

        usual, make_mask = AttentionInterface().get(name), AttentionMaskInterface().get(name)
        if usual is None or isinstance(usual, _LocalAttention):
            continue
        if make_mask is masking_utils.flash_attention_mask:
            usual = functools.partial(_flash_attention, usual)
        elif make_mask is masking_utils.flex_attention_mask:
            AttentionMaskInterface.register(name, functools.partial(_make_block_mask, make_mask))
        AttentionInterface.register(name, _LocalAttention(usual))


def _make_block_mask(usual: Callable[..., Any], /, **given: Any) -> Any:
    if torch.compiler.is_compiling():
        return usual(**given)
    if (recording := current_recording()) is None or recording.has_weights:
        return usual(**block_masks.with_plain_tensors(given))
    # Making a real one would start the compiler.
    like = torch.empty(given["batch_size"], 1, 1, 1, device="meta")
    return _C.make_shape_only(recording.mesh, like.shape, like.stride(), torch.bool)
