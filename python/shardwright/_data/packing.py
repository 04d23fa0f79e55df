"""Packing a replica's samples into bins, which the loader does in the background."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from shardwright import _C
from shardwright._data.model_needs import ModelNeeds
from shardwright._data.samples import (
    IDS,
    LABELS,
    MASK,
    PADDING_OF,
    POSITIONS,
    SAMPLES,
    Sample,
    is_by_token,
    sizes_of,
)
from shardwright._data.targets import Findings, findings_in, labels_in_bins
from shardwright._hf.sequence_calls import DOCUMENTS


@dataclass
class Packed:
    """A replica's bins. Each field holds all of them, back to back."""

    by_token: dict[str, torch.Tensor] = field(default_factory=dict)
    others: dict[str, torch.Tensor] = field(default_factory=dict)
    ends: dict[str, list[int]] = field(default_factory=lambda: {IDS: []})
    """Where each bin ends: in the tokens, and in each of the other fields."""
    has_a_row_each: bool = False
    """Whether each sample has a bin of its own."""
    findings: Findings = field(default_factory=Findings)

    @property
    def lengths(self) -> list[int]:
        return [end - begin for begin, end in itertools.pairwise([0, *self.ends[IDS]])]

    def checksum(self) -> int:
        return sum(map(_C.checksum_of, [*self.by_token.values(), *self.others.values()]))


def _join_tokens(samples: list[Sample], name: str) -> torch.Tensor:
    if not all(name in sample and sample[name].dim() == 1 for sample in samples):
        raise ValueError(f"some samples have '{name}' for each token, and others do not")
    return torch.cat([sample[name] for sample in samples])


def _without_padding_marks(samples: list[Sample]) -> tuple[list[Sample], dict[str, int]]:
    marks = {name: mark for sample in samples for name, mark in sample.items()}
    marks = {name: mark for name, mark in marks.items() if name.startswith(PADDING_OF)}
    rest = [{name: sample[name] for name in sample if name not in marks} for sample in samples]
    return rest, {name.removeprefix(PADDING_OF): int(mark) for name, mark in marks.items()}


def pack(
    samples: list[Sample], budgets: Mapping[str, int], needs: ModelNeeds, known: Findings
) -> Packed:
    """Packs by what is `known` of the samples. If these show more, they must be packed again."""
    samples, padding = _without_padding_marks([sample for sample in samples if len(sample[IDS])])
    if not samples:
        return Packed()
    needs = known.applied_to(needs)
    budgets = budgets if needs.shares_bins else {**budgets, SAMPLES: 1}
    sizes = sizes_of(samples, budgets)
    bins = _C.pack_into_bins([_C.BinBudget(name, budgets[name], sizes[name]) for name in budgets])
    samples = [samples[index] for indices in bins for index in indices]
    last_of_bins = [end - 1 for end in itertools.accumulate(map(len, bins))]
    fields = {name: tensor for sample in samples for name, tensor in sample.items()}
    packed = Packed(has_a_row_each=not needs.shares_bins)
    for name, tensor in fields.items():
        if is_by_token(name, tensor, budgets):
            packed.by_token[name] = _join_tokens(samples, name)
        else:
            having = [torch.atleast_1d(sample[name]) for sample in samples if name in sample]
            packed.others[name] = torch.cat(having)
    for name, amounts in sizes_of(samples, [IDS, *packed.others]).items():
        ends = list(itertools.accumulate(amounts))
        packed.ends[name] = [ends[index] for index in last_of_bins]
    packed.findings = findings_in(samples, list(packed.by_token), padding, needs)

    lengths = torch.tensor([len(sample[IDS]) for sample in samples])
    starts, tokens = lengths.cumsum(0) - lengths, packed.by_token
    if POSITIONS in tokens and needs.shares_bins and tokens[POSITIONS][starts].any():
        raise ValueError(
            f"a sample's '{POSITIONS}' must begin at 0, or it may run on from its neighbour in a "
            f"bin. Leave them out, or pass budgets={{'{SAMPLES}': 1}}."
        )
    if needs.takes_positions and POSITIONS not in tokens:
        # Positions that restart are how Hugging Face models tell documents apart.
        tokens[POSITIONS] = torch.arange(len(tokens[IDS])) - starts.repeat_interleave(lengths)
    if needs.takes_document_numbers and needs.shares_bins:
        tokens[DOCUMENTS] = torch.arange(len(samples), dtype=torch.int32).repeat_interleave(lengths)
    if needs.takes_mask:
        tokens[MASK] = torch.ones_like(tokens[IDS])
    if needs.predicts_next and LABELS not in packed.others:
        tokens |= labels_in_bins(samples, starts, known, needs)
    return packed
