"""What samples show about their labels, and about the other fields that a loss reads.

A loss either shifts such a field by one token, and so drops a sample's first entry, or it does not.
In a shared row that entry would be read with the last token of the sample before, so the loader has
to know which it is. Where the samples do not show it, each gets a row, which is right either way.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from shardwright._data.model_needs import ModelNeeds
from shardwright._data.samples import IDS, LABELS, POSITIONS, SHIFTED_LABELS, Sample
from shardwright._model.batch import IGNORED_LABEL


@dataclass(frozen=True)
class Findings:
    """What the samples so far have shown. It holds for all later steps, on every replica."""

    are_shifted: bool = False
    """Whether labels hold each token's successor."""
    need_own_rows: bool = False
    have_untried_inputs: bool = False
    """Whether they give the model more than tokens, such as images."""
    padding: dict[str, int] = field(default_factory=dict)
    """The negative number by which a field marks entries that count for nothing."""

    def flags(self) -> tuple[bool, bool, bool]:
        return self.are_shifted, self.need_own_rows, self.have_untried_inputs

    def joined(self, other: "Findings") -> "Findings":
        return Findings(
            self.are_shifted or other.are_shifted,
            self.need_own_rows or other.need_own_rows,
            self.have_untried_inputs or other.have_untried_inputs,
            self.padding | other.padding,
        )

    def applied_to(self, needs: ModelNeeds) -> ModelNeeds:
        if self.have_untried_inputs:
            return needs.with_untried_inputs()
        return needs.with_a_row_each() if self.need_own_rows else needs


def _repeats(values: torch.Tensor, ids: torch.Tensor) -> bool:
    return bool(((values == ids) | (values < 0)).all())


def _holds_own_and_next(values: torch.Tensor, ids: torch.Tensor) -> tuple[bool, bool]:
    """Returns whether the live values are their own tokens, and whether they are the next ones."""
    return _repeats(values, ids), _repeats(values[:-1], ids[1:])


def _holds_targets(values: torch.Tensor, ids: torch.Tensor) -> bool:
    if values.is_floating_point() or not values.is_signed():
        return False
    is_own, is_next = _holds_own_and_next(values, ids)
    # A mask's zeros and ones may equal a few tokens by chance.
    are_tokens = is_own != is_next and len(values) > 1 and bool(values.max() > 1)
    return are_tokens or bool((values == IGNORED_LABEL).any())


def findings_in(
    samples: list[Sample], by_token: list[str], padding: Mapping[str, int], needs: ModelNeeds
) -> Findings:
    """Looks at one replica's samples. `padding` is what they had been padded with."""
    names = {name for sample in samples for name in sample}
    untried = (names & needs.inputs) - {LABELS, *by_token} if needs.makes_positions else ()
    read = set(by_token) - {IDS, LABELS, SHIFTED_LABELS, POSITIONS}
    read -= needs.inputs if needs.is_hugging_face else set()
    found = {
        name: IGNORED_LABEL
        for name in read
        if any(_holds_targets(sample[name], sample[IDS]) for sample in samples)
    } | {name: value for name, value in padding.items() if name in read}
    kinds = {
        _holds_own_and_next(sample[LABELS], sample[IDS])
        for sample in samples
        if LABELS in by_token and needs.predicts_next and sample[LABELS][0] != IGNORED_LABEL
    }
    are_shifted = (False, True) in kinds
    may_shift = not are_shifted and SHIFTED_LABELS not in by_token
    begins_live = any(sample[name][0] != found.get(name, 0) for name in read for sample in samples)
    need_own_rows = (False, False) in kinds or (may_shift and begins_live)
    return Findings(are_shifted, need_own_rows, bool(untried), found)


def labels_in_bins(
    samples: list[Sample], starts: torch.Tensor, findings: Findings, needs: ModelNeeds
) -> dict[str, torch.Tensor]:
    """Joins the samples' labels, in such a way that no token predicts the next sample's first."""
    are_given = LABELS in samples[0]
    labels = torch.cat([sample[LABELS if are_given else IDS] for sample in samples])
    if not are_given:
        return {LABELS: labels.index_fill_(0, starts, IGNORED_LABEL)}
    is_own_module = bool(needs.inputs) and not needs.is_hugging_face
    if findings.need_own_rows or (is_own_module and not needs.shares_bins):
        return {LABELS: labels}
    if not findings.are_shifted:
        return {LABELS: labels.index_fill_(0, starts, IGNORED_LABEL)}
    for start, sample in zip(starts, samples, strict=True):
        if not _repeats(sample[LABELS][:-1], sample[IDS][1:]):
            labels[start] = IGNORED_LABEL
    if not (needs.is_hugging_face and needs.shares_bins) or SHIFTED_LABELS in samples[0]:
        return {LABELS: labels}
    # The model's own loss shifts them again, and would do so across the samples' ends.
    again = labels.index_fill(0, starts, IGNORED_LABEL).roll(-1)
    return {LABELS: labels, SHIFTED_LABELS: again}
