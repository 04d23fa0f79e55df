"""How a parallelized model treats the rows of a call, which may differ from its example."""

import weakref
from collections.abc import Hashable
from typing import cast

from torch import nn

from shardwright._hf.capture import row_facts_for
from shardwright._model.batch import Batch
from shardwright._model.entries import map_nested_tensors
from shardwright._model.row_facts import RowFacts, call_signature
from shardwright._model.slots import modules_in
from shardwright._parallel.state import ParallelState
from shardwright._tensor.tensor import whole

_known: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, RowFacts | None]]
_known = weakref.WeakKeyDictionary()


def facts_of_call(
    model: nn.Module, state: ParallelState, arguments: Batch, is_exact: bool = False
) -> RowFacts | None:
    """Returns the example's facts for a call like it, and otherwise captures the model, once.

    The example was captured in training mode. `is_exact` asks about the modes that it has now.
    """
    signature, known = call_signature(arguments), _known.setdefault(model, {})
    # A pipeline has captured each kind of call already, to see what crosses its cuts.
    info = state.pipeline.info if state.pipeline else state.info
    example = info.rows if info and info.signature is not None else None
    is_like_example = info is not None and signature == info.signature and None not in known
    if is_like_example and not is_exact and not cast(RowFacts, example).mixes_samples:
        return example
    key = signature, tuple(module.training for module in modules_in(model))
    if key not in known:
        device_type = state.replicas.mesh.device.type
        known[key] = row_facts_for(model, map_nested_tensors(arguments, whole), device_type)
    return known[key] or example


def forget_facts(model: nn.Module) -> None:
    """Has the model captured again, because it has been changed."""
    _known[model] = {None: None}
