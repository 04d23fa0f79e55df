"""The three kinds of source, as steps from some position of a pass onwards."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from shardwright import _C
from shardwright._data.locality import Places
from shardwright._data.overlap import OverlapCheck
from shardwright._data.samples import (
    IDS,
    SAMPLES,
    Sample,
    Sizes,
    as_sample,
    samples_in,
    sizes_of,
    with_a_row_each,
)

# Lengths are looked up this many at a time, until they fill a step.
_LOOKAHEAD = 256


@dataclass
class Listed:
    """A whole step, of which any rank can read any sample."""

    sizes: Sizes
    read: Callable[[int], Sample]
    checksum: int = 0
    """The checksum of its tokens, if every rank has read them all."""
    skipped_checksum: int = 0


@dataclass
class Held:
    """The samples that this replica has read for a step. Only its first rank has them."""

    samples: list[Sample] = field(default_factory=list)
    skipped_checksum: int = 0
    """The checksum of the samples that were passed over to reach the position."""
    goes_on: bool = False
    """Whether a loader gave this batch, however empty, and so had not ended."""


def checksum_of_samples(samples: Iterable[Sample]) -> int:
    """Sums the checksums of the samples' tokens, so that their order does not matter."""
    return sum(_C.checksum_of(sample[IDS]) for sample in samples)


def dealt_in_order(count: int, replicas: int) -> list[int]:
    return [index * replicas // count for index in range(count)]


def _as_column(values: Any) -> Any:
    """Makes lengths indexable by an array. Other types must be so already, as a memory map is."""
    return np.asarray(values) if isinstance(values, Sequence | torch.Tensor) else values


class Feed:
    """Turns a source into steps. It reads nothing until the background thread asks for one."""

    kind: str
    # Whether ranks read samples that others may have to run.
    moves_samples = False

    def __init__(self, source: Any, places: Places, budgets: Collection[str]) -> None:
        self.source, self.places, self.budgets = source, places, budgets

    def order(self) -> str:
        """Describes the order of the samples, in which alone a stored position has meaning."""
        return self.kind

    def begin_pass(self, epoch: int) -> None:
        parts = [
            getattr(self.source, name, None) for name in ("dataset", "sampler", "batch_sampler")
        ]
        for owner in (self.source, *parts, getattr(parts[-1], "sampler", None)):
            if owner is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def steps(self, epoch: int, position: int) -> Iterator[Listed | Held]:
        """Yields the steps from this position on, and empty ones once the pass has ended."""
        raise NotImplementedError

    def check_step(self, has_ended: bool) -> None:
        """Checks the step that was yielded last, on the thread that trains and on all ranks."""


class DatasetFeed(Feed):
    """A dataset with indices, which is the same on every rank. A position counts samples."""

    kind = "a dataset"

    def __init__(
        self,
        source: Any,
        places: Places,
        budgets: Collection[str],
        batch_size: int | None,
        batch_tokens: int | None,
        lengths: Any,
        seed: int | None,
        priced: Collection[str],
    ) -> None:
        super().__init__(source, places, budgets)
        self._count, self._seed = len(source), seed
        self.batch_size, self.batch_tokens = batch_size, batch_tokens
        self.moves_samples = lengths is None
        given = lengths if isinstance(lengths, Mapping) else {IDS: lengths}
        self._columns: dict[str, Any] = {}
        self._sized = list(dict.fromkeys([*budgets, *filter(given.__contains__, priced)]))
        for name in () if lengths is None else set(self._sized) - {SAMPLES}:
            if name not in given:
                raise ValueError(f"lengths must be a dict that has each sample's '{name}' too")
            self._columns[name] = _as_column(given[name])
            if len(given[name]) != self._count:
                raise ValueError(f"there are {self._count} samples, but {len(given[name])} lengths")

    def order(self) -> str:
        order = "in order" if self._seed is None else f"shuffled by seed {self._seed}"
        return f"{self.kind} of {self._count} samples {order}"

    def _indices(self, epoch: int, position: int, most: int) -> Any:
        positions = np.arange(position, min(position + most, self._count))
        if self._seed is None:
            return positions
        return _C.shuffled_indices(positions, self._count, self._seed, epoch)

    def _indices_of_step(self, epoch: int, position: int) -> Any:
        if self.batch_tokens is None:
            return self._indices(epoch, position, self.batch_size or 0)
        count, room = 0, self.batch_tokens
        while count < (self.batch_size or self._count):
            more = self._indices(epoch, position + count, _LOOKAHEAD)
            totals = np.cumsum(self._columns[IDS][more], dtype=np.int64)
            count += (fitting := int(np.searchsorted(totals, room, side="right")))
            if fitting < _LOOKAHEAD:
                break
            room -= int(totals[-1])
        return self._indices(epoch, position, min(max(count, 1), self.batch_size or self._count))

    def _read(self, index: int) -> Sample:
        given = self.source[index]
        try:
            return as_sample(given, self.budgets)
        except ValueError as error:
            raise ValueError(f"sample {index}: {error}") from error

    def _listed(self, indices: Any) -> Listed:
        sizes = {
            name: np.asarray(self._columns[name][indices], np.int64).tolist()
            if name != SAMPLES
            else [1] * len(indices)
            for name in self._sized
        }

        def read(place: int) -> Sample:
            sample = self._read(int(indices[place]))
            for name, (amount,) in sizes_of([sample], self._sized).items():
                if amount != sizes[name][place]:
                    raise ValueError(
                        f"sample {indices[place]} has {amount} of '{name}', but lengths says "
                        f"{sizes[name][place]}"
                    )
            return sample

        return Listed(sizes, read)

    def steps(self, epoch: int, position: int) -> Iterator[Listed | Held]:
        places = self.places
        self.begin_pass(epoch)
        while True:
            indices = self._indices_of_step(epoch, position)
            position += len(indices)
            if not self.moves_samples:
                yield self._listed(indices)
                continue
            homes = np.array(dealt_in_order(len(indices), len(places.replicas)))
            own = indices[homes == places.index].tolist() if places.is_reader else []
            yield Held([self._read(index) for index in own])


class StreamFeed(Feed):
    """Samples one by one, which every rank reads alike. A position counts samples."""

    kind = "a stream of samples"

    def __init__(
        self,
        source: Any,
        places: Places,
        budgets: Collection[str],
        batch_size: int,
        priced: Collection[str],
    ) -> None:
        super().__init__(source, places, budgets)
        self._batch_size, self._sized = batch_size, [*budgets, *priced]

    def steps(self, epoch: int, position: int) -> Iterator[Listed | Held]:
        self.begin_pass(epoch)
        rest = (as_sample(sample, self.budgets) for sample in self.source)
        skipped = checksum_of_samples(itertools.islice(rest, position))
        while True:
            samples = list(itertools.islice(rest, self._batch_size))
            sizes = sizes_of(samples, self._sized)
            yield Listed(sizes, samples.__getitem__, checksum_of_samples(samples), skipped)


@contextlib.contextmanager
def _forked_generator() -> Iterator[None]:
    """Keeps a replica's generators alike while a DataLoader draws its seeds on the reader alone.

    The thread that trains is waiting at that time.
    """
    seed = int(torch.randint(2**62, (), device="cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class LoaderFeed(Feed):
    """Each replica's own batches. A position counts steps."""

    kind = "a loader for each replica"
    moves_samples = True

    def __init__(self, source: Any, places: Places, budgets: Collection[str]) -> None:
        super().__init__(source, places, budgets)
        self._overlap = OverlapCheck(places)

    def _samples_in(self, batch: Any) -> list[Sample]:
        is_default = getattr(self.source, "collate_fn", None) is default_collate
        return samples_in(with_a_row_each(batch) if is_default else batch, self.budgets)

    def _batches(self) -> Iterator[list[Sample]]:
        self._overlap.note_source(self.source, self._samples_in)
        for samples in map(self._samples_in, self.source):
            self._overlap.note_samples(samples)
            yield samples

    def check_step(self, has_ended: bool) -> None:
        self._overlap.compare(has_ended)

    def steps(self, epoch: int, position: int) -> Iterator[Listed | Held]:
        self.begin_pass(epoch)
        self._overlap = OverlapCheck(self.places)
        with _forked_generator() if len(self.places.replicas[0]) > 1 else contextlib.nullcontext():
            batches = self._batches() if self.places.is_reader else iter(())
            skipped = sum(map(checksum_of_samples, itertools.islice(batches, position)))
            first = list(itertools.islice(batches, 1))
        for samples in itertools.chain(first, batches):
            yield Held(samples, skipped, goes_on=True)
        while True:
            yield Held([], skipped)


def feed_for(
    source: Any,
    places: Places,
    budgets: Collection[str],
    batch_size: int | None,
    batch_tokens: int | None,
    lengths: Any,
    seed: int | None,
    priced: Collection[str],
) -> Feed:
    """Chooses the feed for a kind of source. `seed` is None if samples keep their order.

    `priced` are the fields besides the tokens whose sizes count in a sample's cost.
    """
    if seed is not None and (type(seed) is not int or not 0 <= seed < 2**63):
        raise ValueError(f"seed is a whole number from 0 up to 2**63, not {seed!r}")
    if batch_tokens is not None and lengths is None:
        raise ValueError("batch_tokens needs the dataset's `lengths`")
    has_indices = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if (batch_size or batch_tokens) and has_indices and not isinstance(source, IterableDataset):
        return DatasetFeed(source, places, budgets, batch_size, batch_tokens, lengths, seed, priced)
    if lengths is not None or seed is not None:
        raise ValueError(
            "lengths and shuffle need a dataset with indices, and batch_size or batch_tokens"
        )
    if not isinstance(source, Iterable):
        raise TypeError(
            f"a {type(source).__name__} cannot be iterated; if it is a dataset, pass batch_size"
        )
    if batch_size:
        return StreamFeed(source, places, budgets, batch_size, priced)
    return LoaderFeed(source, places, budgets)
