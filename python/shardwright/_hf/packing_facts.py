"""What a Hugging Face language model does with packed samples, decided with no tolerance.

A token depends on another if the autograd graph carries a gradient from its logits to the other's
embedding. Where a mask or the graph's shape rules that out, the gradient is exactly zero, however
the model rounds and whichever experts it picks. The model runs without its parallelism and on made-
up weights, so the answers depend neither on the layout, nor on the weights, nor on their type.
"""

import copy
import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwright._hf.interface import (
    attends_in_chunks,
    cache_arguments,
    hugging_face_model_behind,
    hugging_face_models_in,
    takes_positions,
)
from shardwright._hf.sequence_calls import DOCUMENTS
from shardwright._hf.sequence_kernels import adapt_sequence_kernels
from shardwright._model.isolation import isolated, remove_parallelism
from shardwright._model.made_up_weights import make_up_weights

# A row is two samples of this length. Its ids leave out the usual special tokens.
_LENGTH = 4
_FIRST_ID = 3
_REFUSALS = RuntimeError, ValueError, TypeError, AssertionError


@dataclass(frozen=True)
class PackingFacts:
    """What a model does with packed samples. Each fact is False unless it has been shown."""

    is_causal: bool
    counts_positions_from_zero: bool
    keeps_samples_apart: bool
    """Whether, in a row whose positions restart, a sample does not see those before it."""
    packs_with_document_numbers: bool = False
    """Whether it can be packed only if `seq_idx` also restarts its scans and convolutions."""

    @property
    def allow_packing(self) -> bool:
        return self.is_causal and self.counts_positions_from_zero and self.keeps_samples_apart


class _Probe:
    def __init__(
        self,
        model: nn.Module,
        embedding: nn.Module,
        device: torch.device,
        constants: Mapping[str, Any],
    ) -> None:
        self._model, self._embedding, self._constants = model, embedding, constants
        self.places = torch.arange(2 * _LENGTH, device=device)

    def _logits(self, ids: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
        batch = {"input_ids": ids[None]}
        if positions is not None:
            batch["position_ids"] = positions[None]
        logits: torch.Tensor = self._model(**batch, **self._constants).logits
        return logits[0]

    def _tokens_seen(self, positions: torch.Tensor | None, readers: slice) -> list[bool]:
        """Returns for each token whether the logits of `readers` depend on its embedding."""
        shifts = torch.zeros(len(self.places), device=self.places.device, requires_grad=True)

        def shift(_: nn.Module, arguments: Any, embedded: torch.Tensor) -> torch.Tensor:
            # It goes by the ids, because a model may transpose them first.
            own = shifts[(arguments[0] - _FIRST_ID).clamp(0, len(shifts) - 1)]
            return embedded + (own[..., None] * pattern(embedded.shape[-1:], own)).to(embedded)

        with self._embedding.register_forward_hook(shift), torch.enable_grad():
            logits = self._logits(self.places + _FIRST_ID, positions)[readers]
            if not logits.requires_grad:
                return [False] * len(shifts)
            (gradient,) = torch.autograd.grad(logits, shifts, pattern(logits.shape, logits))
        # NaN is not zero either.
        return (gradient != 0).tolist()

    def is_causal(self) -> bool:
        seen = self._tokens_seen(None, slice(_LENGTH - 1))
        return all(seen[: _LENGTH - 1]) and not any(seen[_LENGTH - 1 :])

    def counts_positions_from_zero(self) -> bool:
        """Returns whether it does, in which case giving it those positions changes no bit."""
        ids = self.places + _FIRST_ID
        return torch.equal(self._logits(ids, self.places), self._logits(ids, None))

    def _passes_ids_on(self, positions: torch.Tensor | None) -> bool:
        """Returns whether the first sample's ids reach the second past the embedding, as n-grams
        do. No gradient shows that. The embedding's input stays, so that experts round alike."""
        ids = self.places + _FIRST_ID
        others = ids + len(ids) * (self.places < _LENGTH)

        def restore(_: nn.Module, arguments: Any) -> Any:
            given = arguments[0]
            return given.where(given < len(ids) + _FIRST_ID, given - len(ids)), *arguments[1:]

        with self._embedding.register_forward_pre_hook(restore):
            first, second = (self._logits(row, positions)[_LENGTH:] for row in (ids, others))
        return not torch.equal(first, second)

    def keeps_samples_apart(self, with_positions: bool = True) -> bool:
        positions = self.places % _LENGTH if with_positions else None
        seen = self._tokens_seen(positions, slice(_LENGTH, None))
        return (
            all(seen[_LENGTH:]) and not any(seen[:_LENGTH]) and not self._passes_ids_on(positions)
        )

    def keeps_numbered_samples_apart(self, with_positions: bool) -> bool:
        numbers = {DOCUMENTS: (self.places // _LENGTH).int()[None]}
        probe = _Probe(
            self._model, self._embedding, self.places.device, {**self._constants, **numbers}
        )
        # A model may refuse the keyword.
        with suppress(*_REFUSALS):
            return probe.keeps_samples_apart(with_positions)
        return False


def pattern(shape: torch.Size, like: torch.Tensor) -> torch.Tensor:
    """Returns values without a symmetry, such as a constant's, that a norm would cancel."""
    values = torch.randn(shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return values.to(like.device, like.dtype)


def _repeat_features(count: int, hidden: torch.Tensor) -> torch.Tensor:
    return hidden[..., torch.arange(count, device=hidden.device) % hidden.shape[-1]]


def _use_eager_implementations(model: nn.Module) -> None:
    """Gives an `isolated` model the kernels that need no compiler and repeat their rounding."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for attributes in map(vars, model.modules()):
        for name, value in attributes.items():
            if isinstance(value, PreTrainedConfig):
                config = attributes[name] = copy.deepcopy(value, copies)
                # Both are given the same mask function.
                if config._attn_implementation == "flex_attention":
                    config._attn_implementation = "eager"
                config._experts_implementation = "eager"


@contextmanager
def on_made_up_weights(
    model: nn.Module, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    """Lets one rank evaluate any model alone and in little memory, and then restores it."""
    with isolated(model, device), torch.inference_mode(False), torch.no_grad():
        remove_parallelism(model)
        head = None
        if owners := hugging_face_models_in(model):
            _use_eager_implementations(model)
            head = owners[0].get_output_embeddings()
        head = head if type(head) is nn.Linear else None
        make_up_weights(model, head, device, dtype)
        if head is not None:
            # Its matrix is often the largest, and it treats each token on its own.
            vars(head)["forward"] = functools.partial(_repeat_features, head.out_features)
        for module in model.modules():
            module.training = False
        yield


def _probe(model: nn.Module, owner: Any, device: torch.device, dtype: torch.dtype) -> PackingFacts:
    with on_made_up_weights(model, device, dtype):
        probe = _Probe(model, owner.get_input_embeddings(), device, cache_arguments(owner))
        has_positions, may_restart = takes_positions(owner), not attends_in_chunks(owner)
        is_causal = probe.is_causal()
        counts_from_zero = has_positions and probe.counts_positions_from_zero()
        keeps_apart = has_positions and may_restart and probe.keeps_samples_apart()
        may_take_numbers = (
            is_causal and may_restart and not keeps_apart and counts_from_zero == has_positions
        )
        return PackingFacts(
            is_causal,
            counts_from_zero,
            keeps_apart,
            may_take_numbers
            and adapt_sequence_kernels(model)
            and probe.keeps_numbered_samples_apart(has_positions),
        )


_known: weakref.WeakKeyDictionary[nn.Module, dict[Any, PackingFacts]] = weakref.WeakKeyDictionary()


def packing_facts(model: nn.Module, device: torch.device) -> PackingFacts:
    """Returns what a Hugging Face language model, or a wrapper of one, does with packed samples.

    Masks depend on values, so a graph cannot show this, and few programs need it. It is therefore
    worked out on first use, once, and with no communication.
    """
    owner, known = hugging_face_model_behind(model), _known.setdefault(model, {})
    key = owner.config._attn_implementation
    if key not in known:
        try:
            known[key] = _probe(model, owner, device, torch.float32)
        except _REFUSALS:
            # Many kernels take only half precision.
            known[key] = _probe(model, owner, device, torch.bfloat16)
    return known[key]
