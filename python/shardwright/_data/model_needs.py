"""What a model needs of its batches, if each sample is to give what it gives alone."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwright._data.attention import attend_by_document
from shardwright._data.probes import Probe
from shardwright._data.samples import POSITIONS


@dataclass(frozen=True)
class ModelNeeds:
    shares_bins: bool = True
    takes_positions: bool = True
    predicts_next: bool = True
    """Otherwise labels are not ours to make or change, and padding needs a mask."""
    joins_rows: bool = False
    """Whether several bins cost no more as one row."""
    # With a cache, Hugging Face's models ignore the restarts in their positions.
    constants: dict[str, Any] = field(default_factory=lambda: {"use_cache": False})


def _takes_any_keyword(module: nn.Module) -> bool:
    return inspect.getfullargspec(inspect.unwrap(module.forward)).varkw is not None


def _names(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(module.forward).parameters


def _hugging_face_model(model: nn.Module) -> Any:
    """An adapter library's wrapper passes any keyword on, so the model inside it counts."""
    modules = model.modules() if _takes_any_keyword(model) else [model]
    return next((module for module in modules if hasattr(type(module), "can_generate")), None)


def has_chunks(model: Any) -> bool:
    """Chunks of attention begin at fixed places in a row, too far apart for a probe to reach."""
    return bool(getattr(model.config.get_text_config(), "attention_chunk_size", None))


def needs_of(model: nn.Module | None, device: torch.device, may_share: bool) -> ModelNeeds:
    """Any model but Hugging Face's is trusted to honour the positions that it asks for."""
    if model is None:
        return ModelNeeds()
    known = _hugging_face_model(model)
    if known is not None and (not known.can_generate() or known.config.is_encoder_decoder):
        return ModelNeeds(False, False, predicts_next=False, constants={})
    called = model if known is None else known
    has_cache = _names(called, "use_cache") or _takes_any_keyword(called)
    constants = {"use_cache": False} if has_cache else {}
    takes_positions = _names(called, POSITIONS)
    if not takes_positions or (known is not None and has_chunks(known)):
        return ModelNeeds(False, takes_positions, constants=constants)
    if not may_share:
        # Alone in its bin, a sample has the positions that a Hugging Face model would give it.
        return ModelNeeds(False, known is None, constants=constants)
    # The probe must see the attention that training uses.
    joins_rows = attend_by_document(model)
    if known is not None:
        probe = Probe(model, device, constants)
        if not (probe.keeps_samples_apart() and probe.counts_positions_from_zero()):
            return ModelNeeds(False, False, constants=constants)
    return ModelNeeds(joins_rows=joins_rows, constants=constants)
