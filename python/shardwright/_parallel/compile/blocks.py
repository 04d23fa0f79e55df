"""Compiling a block whose tensors are split, in two rounds.

The compiler first traces the block's Python as if its tensors were whole. Its guards decide when
that must be repeated, and what it cannot trace runs between the graphs. Each graph is then run on
the distributed tensors, and what this rank does there goes to the compiler that was asked for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from shardwright import _C
from shardwright._compat import dynamo
from shardwright._compat.modules import has_users_hooks
from shardwright._parallel.compile.pieces import GlobalGraph, Lockstep, running_with
from shardwright._tensor.nested import is_cache

# One rank alone may trace a block anew, and must then find what the others still have.
_graphs: dict[object, GlobalGraph] = {}


def _global_graph(traced: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    parts = [part for part in traced.modules() if isinstance(part, fx.GraphModule)]
    has_constants = next(traced.buffers(), None) is not None
    key = id(traced) if has_constants else tuple(part.code for part in parts)
    if key not in _graphs:
        _graphs[key] = GlobalGraph(dynamo.with_real_checkpoints(traced))
    return _graphs[key].run


@functools.cache
def _global_tracer() -> dynamo.Compiler:
    return dynamo.Compiler(_global_graph, dynamo.taking_distributed_tensors)


def hindrance(block: nn.Module, values: Sequence[Any]) -> str | None:
    """Returns why a split block cannot be compiled for these arguments, if it cannot."""
    if any(map(is_cache, values)):
        return "it is given a cache; pass use_cache=False"
    # The user's hooks must go on seeing distributed tensors.
    if has_users_hooks(list(block.modules())[1:]):
        return "one of its modules has a hook"
    if _C.is_checking() or torch.is_inference_mode_enabled():
        return "SHARDWRIGHT_CHECK or inference_mode is on"
    return None


def _settled(value: Any) -> Any:
    """Reduces a pending sum, as the block would, so that the first block is like the others."""
    if not _C.is_distributed(value):
        return value
    mesh, (dims, pending, ragged) = _C.mesh_of(value), _C.layout_of(value).to_tuple()
    if not pending:
        return value
    return _C.redistribute(value, mesh, _C.ShapedLayout(mesh.grid, (dims, [], ragged)))


def run_split_block(
    forward: Callable[..., Any], arguments: Any, keywords: Any, lockstep: Lockstep
) -> Any:
    """Runs a block's `forward` compiled. All ranks of `lockstep` call this."""
    with running_with(lockstep):
        return _global_tracer().run(forward, *map(_settled, arguments), **keywords)
