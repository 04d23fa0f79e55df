"""What a model needs of its batches, if each sample is to give what it gives alone."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright._data.row_facts import RowProbe, ask
from shardwright._data.samples import MASK, POSITIONS
from shardwright._hf import interface
from shardwright._hf.attention_kernels import localize_attention
from shardwright._hf.document_attention import attend_by_document
from shardwright._hf.packing_facts import packing_facts
from shardwright._hf.sequence_kernels import adapt_sequence_kernels

_Ask: TypeAlias = Callable[[Callable[[RowProbe], bool]], bool | None]


@dataclass(frozen=True)
class ModelNeeds:
    shares_bins: bool = True
    takes_positions: bool = True
    takes_mask: bool = False
    takes_document_numbers: bool = False
    """Whether samples that share a bin need `seq_idx`, for the model's scans and convolutions."""
    predicts_next: bool = True
    """Otherwise labels are not ours to make or change."""
    joins_rows: bool = False
    """Whether several bins cost no more as one row."""
    pad_token: int = 0
    pads_left: bool = False
    sees_padding: bool = False
    """Whether padding changes a sample's result on either side."""
    is_hugging_face: bool = False
    inputs: frozenset[str] = frozenset()
    """The arguments that its `forward` names."""
    makes_positions: bool = False
    """Whether it can do without `position_ids`."""
    # With a cache, Hugging Face's models ignore the restarts in their positions.
    constants: dict[str, Any] = field(default_factory=lambda: {"use_cache": False})

    def with_a_row_each(self) -> "ModelNeeds":
        return replace(self, shares_bins=False, joins_rows=False)

    def with_untried_inputs(self) -> "ModelNeeds":
        """Returns the needs for samples with inputs such as images, which no probe has run.

        The model may give their tokens positions of its own, or let them see later ones.
        """
        return replace(
            self.with_a_row_each(),
            takes_positions=self.takes_positions and self.pads_left,
            takes_mask=MASK in self.inputs,
        )


def _pad_token_of(model: nn.Module) -> int:
    """Returns the token that the model declares as padding, or else 0."""
    if owners := interface.hugging_face_models_in(model):
        config = owners[0].config.get_text_config()
        token, count = getattr(config, "pad_token_id", None), getattr(config, "vocab_size", None)
        return token if isinstance(token, int) and 0 <= token < (count or token + 1) else 0
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return next((table.padding_idx or 0 for table in tables), 0)


def _padded(needs: ModelNeeds, answer: _Ask) -> ModelNeeds:
    """Gives each sample a row, with the first kind of padding that the model does not see."""
    masked = replace(needs.with_a_row_each(), takes_mask=MASK in needs.inputs)
    # On the left, padding would otherwise count in the positions.
    positions = needs.takes_positions or (needs.is_hugging_face and POSITIONS in needs.inputs)
    choices = [masked, replace(masked, pads_left=True, takes_positions=positions)]
    if needs.is_hugging_face and needs.predicts_next:
        # A causal model is faster without a mask.
        choices.insert(0, needs.with_a_row_each())
    for choice in choices:
        fields = [MASK] * choice.takes_mask + [POSITIONS] * choice.takes_positions
        is_ignored = answer(
            functools.partial(RowProbe.ignores_padding, fields=fields, on_left=choice.pads_left)
        )
        if is_ignored is None:
            return replace(masked, sees_padding=choice.pads_left)
        if is_ignored:
            return choice
    return replace(masked, sees_padding=True)


def needs_of(model: nn.Module | None, device: torch.device, may_share: bool) -> ModelNeeds:
    """Returns a model's needs. Samples share bins only if running it shows that they may."""
    if model is None:
        return ModelNeeds(shares_bins=may_share)
    known = interface.hugging_face_model_behind(model)
    called = model if known is None else known
    parameters = inspect.signature(called.forward).parameters
    positions = parameters.get(POSITIONS)
    predicts_next = known is None or interface.predicts_next_tokens(known)
    needs = ModelNeeds(
        takes_positions=False,
        predicts_next=predicts_next,
        pad_token=_pad_token_of(model),
        is_hugging_face=known is not None,
        inputs=frozenset(parameters),
        makes_positions=positions is None or positions.default is not positions.empty,
        constants=interface.cache_arguments(called) if predicts_next else {},
    )
    answer = functools.partial(ask, model, device, needs.constants, needs.pad_token)
    is_numbered = (
        known is not None
        and may_share
        and predicts_next
        and adapt_sequence_kernels(model)
        and packing_facts(model, device).packs_with_document_numbers
    )
    if (positions is None and not is_numbered) or not predicts_next:
        return _padded(needs, answer)
    if known is None:
        is_other = needs.makes_positions and answer(RowProbe.counts_positions_from_zero) is False
        needs = replace(needs, takes_positions=not is_other)
        shares = may_share and not is_other and answer(RowProbe.keeps_samples_apart)
    else:
        # Alone in its bin, a sample has the positions that a Hugging Face model would give it.
        shares = is_numbered or (may_share and packing_facts(model, device).allow_packing)
    if not shares:
        return _padded(needs, answer)
    # Flash attention would otherwise keep samples apart only in a batch of one row.
    localize_attention(model)
    return replace(
        needs,
        takes_positions=positions is not None,
        takes_document_numbers=is_numbered,
        joins_rows=attend_by_document(model),
    )
