"""Refuses sources that give several replicas the same samples, or give none of them some.

A DistributedSampler says which samples it takes. Any other source is judged by what it gives, and
only on evidence that data with ordinary duplicates does not show.
"""

import collections
import hashlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from shardwright import _C
from shardwright._data.locality import Places
from shardwright._data.samples import Sample
from shardwright._job.agreement import gather_json
from shardwright._job.job import place_in_job
from shardwright._model.isolation import restoring_generators

# Two replicas have one source if they give this many different samples in the same order.
_SAME_IN_ORDER = 8
# Two datasets are one if they agree at this many indices.
_COMPARED_INDICES = 16
# A replica remembers its smallest digests, which are a fair draw, and the same on every replica.
_KEPT_DIGESTS = 32
_FEWEST_SHARED = 4
_FEW_REPEATS = 1 / 8


def _digest_of(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little")


def _digest_of_sample(sample: Sample) -> int:
    return _digest_of(
        sorted((name, data.numel(), _C.checksum_of(data)) for name, data in sample.items())
    )


def _sampler_of(source: Any) -> Any:
    if not isinstance(source, DataLoader):
        return None
    batches = source.batch_sampler
    if batches is None:
        return source.sampler
    return batches.sampler if type(batches) is BatchSampler else None


def _spread_batches(source: DataLoader[Any]) -> Iterable[Any]:
    """Returns a few batches from all over the source's dataset, and leaves its sampler alone."""
    size, count = getattr(source.batch_sampler, "batch_size", None), len(source.dataset)  # type: ignore[arg-type]
    wanted = min(count, _COMPARED_INDICES + -_COMPARED_INDICES % (size or 1))
    return DataLoader(
        source.dataset,
        size,
        sampler=[index * count // wanted for index in range(wanted)],
        # Files that a dataset opens on first use must not be open when its workers are forked.
        num_workers=min(source.num_workers, 1),
        collate_fn=source.collate_fn,
        worker_init_fn=source.worker_init_fn,
        multiprocessing_context=source.multiprocessing_context,
    )


def _first_alike(values: dict[int, Any]) -> tuple[int, int] | None:
    """Returns the first two replicas that have the same value, unless that is None."""
    first: dict[Any, int] = {}
    for replica, value in values.items():
        if value is not None and first.setdefault(value, replica) != replica:
            return first[value], replica
    return None


def _first_overlapping(kept: dict[int, dict[int, int]]) -> tuple[int, int] | None:
    """Returns two replicas that share most of their samples, though neither repeats its own."""
    holders: dict[int, list[int]] = collections.defaultdict(list)
    for replica, counts in kept.items():
        if sum(count > 1 for count in counts.values()) > _FEW_REPEATS * len(counts):
            continue
        shared = collections.Counter(itertools.chain(*(holders[digest] for digest in counts)))
        for other, count in shared.most_common(1):
            if count >= max(_FEWEST_SHARED, min(len(counts), len(kept[other])) / 2):
                return other, replica
        for digest in counts:
            holders[digest].append(replica)
    return None


class OverlapCheck:
    """Follows what this replica's source gives in one pass, and compares it with the others'."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._is_active = places.mesh.size() > 1
        self._sampler: list[Any] | None = None
        self._dataset: int | None = None
        self._order = 0
        self._kept: dict[int, int] = {}
        self._may_be_alike = True

    def note_source(self, source: Any, samples_in: Callable[[Any], list[Sample]]) -> None:
        sampler = _sampler_of(source)
        if isinstance(sampler, DistributedSampler):
            shuffle = sampler.seed if sampler.shuffle else None
            self._sampler = [sampler.num_replicas, sampler.rank, len(sampler), shuffle]
        takes_all = type(sampler) is SequentialSampler or (
            type(sampler) is RandomSampler and not sampler.replacement
        )
        is_plain = takes_all and type(source).__iter__ is DataLoader.__iter__
        if is_plain and len(self._places.replicas) > 1 and len(sampler) >= len(source.dataset):
            with restoring_generators(torch.device("cpu"), with_python=True):
                samples = itertools.chain(*map(samples_in, _spread_batches(source)))
                digests = list(map(_digest_of_sample, samples))
            if len(set(digests)) > 1:
                self._dataset = _digest_of([len(source.dataset), digests])

    def note_samples(self, samples: list[Sample]) -> None:
        for digest in map(_digest_of_sample, samples if self._is_active else ()):
            self._order = _digest_of((self._order, digest))
            self._kept[digest] = self._kept.get(digest, 0) + 1
            if len(self._kept) > _KEPT_DIGESTS:
                del self._kept[max(self._kept)]

    def _refuse(self, problem: str) -> ValueError:
        return ValueError(
            f"{problem}. Pass the whole dataset or stream with batch_size, and the loader deals it "
            f"out. Or give the DataLoader a DistributedSampler with num_replicas="
            f"{len(self._places.replicas)}, one seed, and as its rank the replica's number, which "
            f"is {self._places.index} here."
        )

    def _are_parts(self, samplers: list[Any]) -> bool:
        """Returns whether the replicas' DistributedSamplers are the parts of one."""
        count, size = len(samplers), self._places.mesh.size()
        if None in samplers:
            return False
        parts, ranks, lengths, shuffles = map(set, zip(*samplers, strict=True))
        if min(parts) > count and size == place_in_job()[1]:
            raise self._refuse(
                f"the DistributedSampler makes {min(parts)} parts, but the {size} ranks form "
                f"{count} replicas, so some samples would never be read"
            )
        if parts != {count} or len(ranks) < count or len(lengths) > 1:
            return False
        if len(shuffles) > 1:
            raise self._refuse(
                "the replicas' DistributedSamplers shuffle differently, so their parts overlap"
            )
        return True

    def compare(self, has_ended: bool) -> None:
        """Raises on every rank if replicas overlap. Once their orders have differed, which is
        usually in the first step, it communicates only at the pass's end."""
        if not self._is_active or not (self._may_be_alike or has_ended):
            return
        places = self._places
        entry = {
            "sampler": self._sampler,
            "dataset": self._dataset,
            "order": self._order or None,
            "count": len(self._kept),
            "kept": list(self._kept.items()) * has_ended,
        }
        own = [[places.index, entry]] * places.is_reader
        entries = dict(sorted(gather_json(*places.voters, "what the replicas have read", own)))
        if self._are_parts([entry["sampler"] for entry in entries.values()]):
            self._is_active = False
            return

        def first_alike(key: str, fewest: int = 0) -> tuple[int, int] | None:
            return _first_alike(
                {index: entry[key] for index, entry in entries.items() if entry["count"] >= fewest}
            )

        self._may_be_alike = first_alike("order") is not None
        pair = (
            first_alike("dataset")
            or first_alike("order", 2 if has_ended else _SAME_IN_ORDER)
            or _first_overlapping({index: dict(entry["kept"]) for index, entry in entries.items()})
        )
        if pair:
            raise self._refuse(
                f"the sources of replicas {pair[0]} and {pair[1]} give the same samples, so those "
                "would be trained on more than once"
            )
