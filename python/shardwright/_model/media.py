"""The inputs that hold a batch's images or videos back to back, and the rows that they belong to.

A row has a placeholder token for each feature of its images, so their number says where its images
end. Here an *item* is one image or one video.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright._tensor.tensor import whole


@dataclass(frozen=True)
class Modality:
    """A batch's images, or its videos."""

    offsets: Mapping[str, Sequence[int]]
    """By entry, where each row begins in its first dimension, and where the last one ends."""
    placeholders: Sequence[int]
    """How many each row has."""
    length: int
    """The tokens of a row, up to the last placeholder of any."""


@dataclass(frozen=True)
class Media:
    """Says which part of each such input belongs to each row."""

    modalities: Sequence[Modality]

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for own in self.modalities for name in own.offsets)

    def kind_of(self, row: int) -> frozenset[str]:
        """Returns the inputs of which the row has a part."""
        having = (own for own in self.modalities if own.placeholders[row])
        return frozenset(name for own in having for name in own.offsets)

    def _size_of(self, row: int) -> int:
        return sum(own.placeholders[row] for own in self.modalities)

    def typical_rows(self, rows: Iterable[int]) -> list[int]:
        """Returns for each kind the first of these rows, and the first that has another size."""
        found: dict[frozenset[str], dict[int, int]] = {}
        for row in rows:
            if len(by_size := found.setdefault(self.kind_of(row), {})) < 2:
                by_size.setdefault(self._size_of(row), row)
        return sorted(row for by_size in found.values() for row in by_size.values())

    def smallest_rows(self) -> list[int]:
        rows = range(len(self.modalities[0].placeholders))
        return self.typical_rows(sorted(rows, key=self._size_of))

    @property
    def kinds(self) -> frozenset[frozenset[str]]:
        """Rows of one kind and of unequal size count as one more kind."""
        rows = self.smallest_rows()
        kinds = frozenset(map(self.kind_of, rows))
        return kinds | {frozenset({"unequal sizes"})} if len(rows) > len(kinds) else kinds

    def pixels_in(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Returns the inputs that hold the items themselves, and not their sizes or times."""
        entries = {name: batch[name] for name in sorted(self.names)}
        return {
            name: own for name, own in entries.items() if own.is_floating_point() and own.dim() > 1
        }

    def without(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in batch.items() if name not in self.names}

    def take(self, batch: Mapping[str, Any], rows: Sequence[int]) -> dict[str, Any]:
        """Keeps only these rows' items, and leaves the batch's other entries as they are.

        Where the rows have none, the pixels are left out, since no encoder takes an empty input.
        Their sizes stay as empty tensors, so that the model counts positions as in the whole batch.
        """
        taken = dict(batch)
        for own in self.modalities:
            has_items = any(own.placeholders[row] for row in rows)
            for name, offsets in own.offsets.items():
                tensor = batch[name]
                if not has_items and tensor.is_floating_point():
                    del taken[name]
                elif isinstance(rows, range):
                    taken[name] = tensor[offsets[rows.start] : offsets[rows.stop]]
                else:
                    taken[name] = torch.cat([tensor[offsets[at] : offsets[at + 1]] for at in rows])
        return taken


def _are_proportional(counts: Sequence[int], weights: Sequence[int]) -> bool:
    total, total_weight = sum(counts), sum(weights)
    pairs = zip(counts, weights, strict=True)
    return total_weight > 0 and all(
        count * total_weight == weight * total for count, weight in pairs
    )


def _has_a_stack_for_each_row(pixels: torch.Tensor, placeholders: Sequence[int]) -> bool:
    """Returns whether each row has one stack of images, padded with images of zeros."""
    if pixels.dim() != 5 or len(pixels) != len(placeholders):
        return False
    return _are_proportional(placeholders, whole(pixels.flatten(2).any(2).sum(1)).tolist())


def _likely_tokens(
    is_placeholder: torch.Tensor, volumes: Sequence[Sequence[int]], count: int
) -> Iterator[Sequence[int]]:
    """Yields what the items' numbers of tokens may be proportional to, the surest first."""
    edges = torch.nn.functional.pad(is_placeholder.int(), (1, 1)).diff().flatten().nonzero()
    if len(edges) == 2 * count:
        yield edges.view(-1, 2).diff().flatten().tolist()
    yield from volumes
    yield [1] * count


def _items_before_rows(placeholders: Sequence[int], weights: Sequence[int]) -> list[int] | None:
    """Deals the items out in order, or returns None if a row would end within one."""
    total, total_weight = sum(placeholders), sum(weights)
    if min(weights) < 1 or any(weight * total % total_weight for weight in weights):
        return None
    tokens = itertools.accumulate((weight * total // total_weight for weight in weights), initial=0)
    items = {before: item for item, before in enumerate(tokens)}
    starts = list(itertools.accumulate(placeholders, initial=0))
    return [items[start] for start in starts] if items.keys() >= set(starts) else None


def locate_items(
    entries: Mapping[str, torch.Tensor], is_placeholder: torch.Tensor
) -> Modality | None:
    """Finds each row's part of the entries, or returns None if their sizes do not show it.

    An entry has one row for each item, or one for each patch if another gives the items' grids.
    A wrong guess cannot give a wrong result, because some row then lacks features for its
    placeholders, and the model raises.
    """
    placeholders, count = is_placeholder.sum(1).tolist(), min(map(len, entries.values()))
    reals = [tensor for tensor in entries.values() if tensor.is_floating_point()]
    if not (count and reals and any(placeholders)):
        return None
    volumes = [
        whole(tensor).prod(1).tolist()
        for tensor in entries.values()
        if tensor.dim() == 2 and len(tensor) == count and not tensor.is_floating_point()
    ]
    items: list[int] | None = list(range(count + 1))
    if not _has_a_stack_for_each_row(max(reals, key=torch.numel), placeholders):
        guesses = _likely_tokens(is_placeholder, volumes, count)
        items = next(filter(None, (_items_before_rows(placeholders, own) for own in guesses)), None)
    offsets = {}
    for name, tensor in entries.items():
        sizes = next((own for own in ([1] * count, *volumes) if sum(own) == len(tensor)), None)
        if items is None or sizes is None:
            return None
        starts = list(itertools.accumulate(sizes, initial=0))
        offsets[name] = [starts[item] for item in items]
    return Modality(offsets, placeholders, int(is_placeholder.any(0).nonzero().max()) + 1)
