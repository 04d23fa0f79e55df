"""Packing a replica's samples into bins, which the loader does in the background."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from shardwright import _C
from shardwright._data.model_needs import ModelNeeds
from shardwright._data.samples import IDS, MASK, POSITIONS, SAMPLES, Sample, is_by_token, sizes_of
from shardwright._model.batch import IGNORED_LABEL


@dataclass
class Packed:
    """A replica's bins. Each field holds all of them, back to back."""

    by_token: dict[str, torch.Tensor] = field(default_factory=dict)
    others: dict[str, torch.Tensor] = field(default_factory=dict)
    ends: dict[str, list[int]] = field(default_factory=lambda: {IDS: []})
    """Where each bin ends: in the tokens, and in each of the other fields."""

    @property
    def lengths(self) -> list[int]:
        return [end - begin for begin, end in itertools.pairwise([0, *self.ends[IDS]])]

    def checksum(self) -> int:
        return sum(map(_C.checksum_of, [*self.by_token.values(), *self.others.values()]))


def _join_tokens(samples: list[Sample], name: str) -> torch.Tensor:
    if not all(name in sample and sample[name].dim() == 1 for sample in samples):
        raise ValueError(f"some samples have '{name}' for each token, and others do not")
    return torch.cat([sample[name] for sample in samples])


def pack(samples: list[Sample], budgets: Mapping[str, int], needs: ModelNeeds) -> Packed:
    samples = [sample for sample in samples if len(sample[IDS])]
    if not samples:
        return Packed()
    budgets = budgets if needs.shares_bins else {**budgets, SAMPLES: 1}
    sizes = sizes_of(samples, budgets)
    bins = _C.pack_into_bins([_C.BinBudget(name, budgets[name], sizes[name]) for name in budgets])
    samples = [samples[index] for indices in bins for index in indices]
    last_of_bins = [end - 1 for end in itertools.accumulate(map(len, bins))]
    fields = {name: tensor for sample in samples for name, tensor in sample.items()}
    packed = Packed()
    for name, tensor in fields.items():
        if is_by_token(name, tensor, budgets):
            packed.by_token[name] = _join_tokens(samples, name)
        else:
            having = [torch.atleast_1d(sample[name]) for sample in samples if name in sample]
            packed.others[name] = torch.cat(having)
    for name, amounts in sizes_of(samples, [IDS, *packed.others]).items():
        ends = list(itertools.accumulate(amounts))
        packed.ends[name] = [ends[index] for index in last_of_bins]

    lengths = torch.tensor([len(sample[IDS]) for sample in samples])
    starts, tokens = lengths.cumsum(0) - lengths, packed.by_token
    if POSITIONS in tokens and budgets.get(SAMPLES) != 1 and tokens[POSITIONS][starts].any():
        raise ValueError(
            f"a sample's '{POSITIONS}' must begin at 0, or it may run on from its neighbour in a "
            f"bin. Leave them out, or pass budgets={{'{SAMPLES}': 1}}."
        )
    if needs.takes_positions and POSITIONS not in tokens:
        # Positions that restart are how Hugging Face models tell documents apart.
        tokens[POSITIONS] = torch.arange(len(tokens[IDS])) - starts.repeat_interleave(lengths)
    if not needs.predicts_next:
        tokens[MASK] = torch.ones_like(tokens[IDS])
        return packed
    if "labels" not in fields:
        tokens["labels"] = tokens[IDS].clone()
    if "labels" in tokens:
        # The model shifts labels by one, and nothing may predict a sample's first token.
        tokens["labels"][starts] = IGNORED_LABEL
    return packed
