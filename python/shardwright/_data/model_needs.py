"""What a model needs of its batches, if each sample is to give what it gives alone."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwright._hf import interface
from shardwright._hf.attention_kernels import localize_attention
from shardwright._hf.document_attention import attend_by_document
from shardwright._hf.packing_facts import packing_facts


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


def needs_of(model: nn.Module | None, device: torch.device, may_share: bool) -> ModelNeeds:
    """Returns its needs. Any model but Hugging Face's is trusted to honour its `position_ids`."""
    if model is None:
        return ModelNeeds()
    known = interface.hugging_face_model_behind(model)
    if known is not None and (not known.can_generate() or known.config.is_encoder_decoder):
        return ModelNeeds(False, False, predicts_next=False, constants={})
    called = model if known is None else known
    constants, takes_positions = (
        interface.cache_arguments(called),
        interface.takes_positions(called),
    )
    if not takes_positions or (known is not None and interface.attends_in_chunks(known)):
        return ModelNeeds(False, takes_positions, constants=constants)
    if not may_share:
        # Alone in its bin, a sample has the positions that a Hugging Face model would give it.
        return ModelNeeds(False, known is None, constants=constants)
    if known is not None and not packing_facts(model, device).allow_packing:
        return ModelNeeds(False, False, constants=constants)
    # Flash attention would otherwise keep samples apart only in a batch of one row.
    localize_attention(model)
    return ModelNeeds(joins_rows=attend_by_document(model), constants=constants)
