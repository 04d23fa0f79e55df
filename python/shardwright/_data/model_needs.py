"""What a model needs of its batches, if each sample is to give what it gives alone."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from shardwright._data.samples import POSITIONS
from shardwright._hf.attention_kernels import localize_attention
from shardwright._hf.document_attention import attend_by_document
from shardwright._hf.packing_probes import PackingFacts, probe_packing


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


def _has_chunks(model: Any) -> bool:
    """Chunks of attention begin at fixed places in a row, too far apart for a probe to reach."""
    return bool(getattr(model.config.get_text_config(), "attention_chunk_size", None))


def _constants_for(module: nn.Module) -> dict[str, Any]:
    has_cache = _names(module, "use_cache") or _takes_any_keyword(module)
    return {"use_cache": False} if has_cache else {}


def packing_facts(model: nn.Module, device: torch.device) -> PackingFacts:
    """Returns what a Hugging Face language model, or a wrapper of one, does with packed samples."""
    known = _hugging_face_model(model)
    facts = probe_packing(model, known, device, _constants_for(known), _names(known, POSITIONS))
    return replace(facts, keeps_samples_apart=False) if _has_chunks(known) else facts


def needs_of(model: nn.Module | None, device: torch.device, may_share: bool) -> ModelNeeds:
    """Any model but Hugging Face's is trusted to honour the positions that it asks for."""
    if model is None:
        return ModelNeeds()
    known = _hugging_face_model(model)
    if known is not None and (not known.can_generate() or known.config.is_encoder_decoder):
        return ModelNeeds(False, False, predicts_next=False, constants={})
    called = model if known is None else known
    constants, takes_positions = _constants_for(called), _names(called, POSITIONS)
    if not takes_positions or (known is not None and _has_chunks(known)):
        return ModelNeeds(False, takes_positions, constants=constants)
    if not may_share:
        # Alone in its bin, a sample has the positions that a Hugging Face model would give it.
        return ModelNeeds(False, known is None, constants=constants)
    if known is not None and not packing_facts(model, device).allow_packing:
        return ModelNeeds(False, False, constants=constants)
    # Flash attention would otherwise keep samples apart only in a batch of one row.
    localize_attention(model)
    return ModelNeeds(joins_rows=attend_by_document(model), constants=constants)
