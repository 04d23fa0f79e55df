"""How a parallelized model treats the rows of a call, which may differ from its example."""

import weakref
from collections.abc import Hashable

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.capture import row_facts_for
from shardwright._model.batch import Batch, with_samples_first
from shardwright._model.entries import map_nested_tensors
from shardwright._model.media import Media
from shardwright._model.row_facts import RowFacts, call_signature, switches_of
from shardwright._parallel.state import ParallelState
from shardwright._tensor.tensor import whole

_known: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, RowFacts | None]]
_known = weakref.WeakKeyDictionary()


def _filled_out(tensor: torch.Tensor) -> torch.Tensor:
    """Repeats this rank's shard to the whole shape, so that a rank can capture alone."""
    if not _C.is_distributed(tensor):
        return tensor
    local = _C.local_of(tensor.detach(), False, None)
    if local.numel() == 0 or local.is_meta or local.dim() != tensor.dim():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    repeats = [-(-size // own) for size, own in zip(tensor.shape, local.shape, strict=True)]
    return local.repeat(repeats)[tuple(map(slice, tensor.shape))].contiguous()


def facts_of_call(
    model: nn.Module, state: ParallelState, arguments: Batch, media: Media | None = None
) -> RowFacts | None:
    """Returns the example's facts for a call like it, and otherwise captures the model, once.

    A call is of another kind if its arguments are, or if a module's mode or a flag has changed.
    With `media` it also is if other combinations of images and videos occur in its rows, and all
    ranks must call this together.
    """
    info = state.info
    example = info.rows if info and info.signature is not None else None
    if model not in _known:
        _known[model] = (
            {(info.signature, state.example_switches, info.rows.media_kinds): example}
            if info
            else {}
        )
    kinds = media.kinds if media else frozenset()
    known, key = _known[model], (call_signature(arguments), switches_of(model), kinds)
    if key not in known:
        device_type = state.replicas.mesh.device.type
        # Ranks may list the entries in different orders, and the first stands for the rows.
        shown = with_samples_first(model, dict(sorted(arguments.items())))
        shown = dict(sorted(shown.items(), key=lambda item: item[0] != state.main_input))
        # Images fit only their own rows.
        shown = map_nested_tensors(shown, whole if media else _filled_out)
        known[key] = row_facts_for(model, shown, device_type)
    return known[key] or example


def forget_facts(model: nn.Module) -> None:
    """Has the model captured again, because it has changed in some other way."""
    _known[model] = {}
