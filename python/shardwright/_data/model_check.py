"""Checks a model against the batches of a loader that was not given it."""

import inspect
import weakref
from collections.abc import Collection

import torch
from torch import nn

from shardwright._data.row_facts import RowProbe, ask
from shardwright._data.samples import LABELS
from shardwright._hf import interface
from shardwright._hf.packing_facts import packing_facts


def _fits(model: nn.Module, device: torch.device, shares_bins: bool, has_images: bool) -> bool:
    known = interface.hugging_face_model_behind(model)
    if known is None:
        constants = interface.cache_arguments(model)
        question = RowProbe.keeps_samples_apart
        return not shares_bins or ask(model, device, constants, 0, question) is not False
    if has_images or not interface.predicts_next_tokens(known):
        return False
    facts = packing_facts(model, device)
    if shares_bins:
        return facts.allow_packing
    is_placed = facts.counts_positions_from_zero or not interface.takes_positions(known)
    return facts.is_causal and is_placed


class ModelCheck:
    """Such batches suit a causal language model that keeps samples apart by their positions."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._passed: weakref.WeakKeyDictionary[nn.Module, set[tuple[bool, frozenset[str]]]]
        self._passed = weakref.WeakKeyDictionary()

    def expect_fit(self, shares_bins: bool, others: Collection[str], model: nn.Module) -> None:
        """Raises unless the model suits a batch. `others` are its fields that are not by token."""
        passed, kind = self._passed.setdefault(model, set()), (shares_bins, frozenset(others))
        if kind in passed:
            return
        known = interface.hugging_face_model_behind(model)
        called = model if known is None else known
        has_images = bool(
            inspect.signature(called.forward).parameters.keys() & {*others} - {LABELS}
        )
        if not _fits(model, self._device, shares_bins, has_images):
            raise ValueError(
                "this batch comes from a BalancedLoader without a model, whose packing, padding or "
                f"positions would change what a {type(called).__name__} computes for each sample. "
                "Give the loader the model, as BalancedLoader(source, model, ...)."
            )
        passed.add(kind)
