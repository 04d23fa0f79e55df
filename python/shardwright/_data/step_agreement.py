"""Preparing a step, and agreeing over the whole mesh on whether it is run.

A step needs every rank, whatever groups they balance in, so all must end or fail together. Their
agreement has the same size on any number of ranks, unless the batch's layout lists the replicas.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from shardwright._data.assembly import BatchShape, other_fields_of, token_fields_of
from shardwright._data.dealing import Dealer, Dealt, Reading
from shardwright._data.feeds import Held, Listed
from shardwright._data.locality import Places
from shardwright._data.packing import Packed
from shardwright._data.samples import IDS, POSITIONS, Sample
from shardwright._data.targets import Findings
from shardwright._job.agreement import agree, expect_same, gather_json

_USE = "the next step's data"
_CHECKSUMS = 2**32


@dataclass
class Prepared:
    """This rank's part of a step, or the error that reading it raised."""

    packed: Packed = field(default_factory=Packed)
    reading: Reading = field(default_factory=Reading)
    samples: list[Sample] = field(default_factory=list)
    cost_after: float = 0
    checksum: int = 0
    """Of the packed bins, which the ranks of a replica must have alike."""
    error: Exception | None = None


@dataclass
class AgreedStep:
    """What holds for a step over all replicas."""

    shape: BatchShape
    findings: Findings
    goes_on: bool
    samples: int
    tokens: int
    squared_lengths: int
    read_checksum: int
    skipped_checksum: int
    moved_bytes: int
    largest_cost_before: float
    largest_cost_after: float

    @property
    def has_ended(self) -> bool:
        return not (self.goes_on or self.samples)


class LoadingError(RuntimeError):
    """A step could not be read. Every rank raises it, with the same text."""


def prepare(
    dealer: Dealer, steps: Iterator[Listed | Held], pack: Callable[[list[Sample]], Packed]
) -> Prepared:
    try:
        dealt = dealer.deal(steps)
    except dist.DistError:
        raise
    except Exception as error:
        return Prepared(error=error)
    return pack_step(dealer, dealt, pack)


def pack_step(dealer: Dealer, dealt: Dealt, pack: Callable[[list[Sample]], Packed]) -> Prepared:
    try:
        packed = pack(dealt.samples)
    except Exception as error:
        return Prepared(error=error)
    cost = sum(dealer.costs_of(dealt.samples))
    checksum = packed.checksum() if packed.lengths else 0
    return Prepared(packed, dealt.reading, dealt.samples, cost, checksum)


def _hash_of(value: Any) -> int:
    """Gives 48 bits, so that a replica's size times them still fits a sum."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little")


def _as_bits(cost: float) -> int:
    """Floats that are not negative have the same order as their bits."""
    return int(struct.unpack("q", struct.pack("d", cost))[0])


def _as_cost(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def step_vote(prepared: Prepared, replica: int, replica_size: int, is_reader: bool) -> Any:
    """Gives one rank's arguments for `agree`."""
    if (error := prepared.error) is not None:
        return {"failure": f"{type(error).__name__}: {error}"[:2000]}
    packed, reading = prepared.packed, prepared.reading
    lengths = [len(sample[IDS]) for sample in prepared.samples]
    totals = [
        len(lengths),
        sum(lengths),
        sum(length * length for length in lengths),
        reading.read_checksum % _CHECKSUMS,
        reading.skipped_checksum % _CHECKSUMS,
    ]
    fields = json.dumps(token_fields_of(packed)) if packed.lengths else ""
    positions = packed.by_token.get(POSITIONS) if packed.lengths else None
    # An uneven layout, as of images, lists how much each replica has.
    is_listed = is_reader and (packed.has_a_row_each or bool(packed.others))
    entries = [[replica, len(packed.lengths), other_fields_of(packed)]] * is_listed
    return {
        "flags": [reading.goes_on, packed.has_a_row_each, *packed.findings.flags()],
        "sums": [
            # These cancel if the ranks of each replica have the same bins.
            _hash_of((replica, prepared.checksum)) * (replica_size - 1 if is_reader else -1),
            reading.received_bytes,
            *(total * is_reader for total in totals),
        ],
        "maxima": [
            len(packed.lengths),
            max(packed.lengths, default=0),
            0 if positions is None else int(positions.max()),
            _as_bits(reading.cost_before),
            _as_bits(prepared.cost_after),
            *(-packed.findings.padding.get(name, 0) for name in sorted(packed.by_token)),
        ],
        "compared": [b"%d" % reading.step_checksum, fields.encode() or None],
        "text": fields.encode(),
        "gathered": [json.dumps(entry).encode() for entry in entries],
    }


def _refuse_unequal_replica(places: Places, checksum: int) -> None:
    checksums = gather_json(*places.voters, _USE, [[places.mesh.get_rank(), checksum]])
    by_rank = dict(checksums)
    unequal = next(ranks for ranks in places.replicas if len({by_rank[rank] for rank in ranks}) > 1)
    raise LoadingError(
        f"ranks {unequal} form one replica, but the source gave them different data. Make it "
        "deterministic, or leave out `lengths`, so that one of them reads for all."
    )


def agree_on_step(places: Places, prepared: Prepared) -> AgreedStep:
    """Joins all ranks' parts of a step, or raises on every rank. The training thread calls it."""
    vote = step_vote(prepared, places.index, len(places.replicas[0]), places.is_reader)
    outcome = agree(*places.voters, _USE, **vote)
    if outcome.failure is not None:
        where = f" on rank {outcome.failed_rank}" * (places.mesh.size() > 1)
        raise LoadingError(f"reading a step failed{where}: {outcome.failure}") from prepared.error
    goes_on, has_a_row_each, are_shifted, need_own_rows, untried = map(bool, outcome.flags)
    replica_difference, moved_bytes, samples, tokens, squares, read, skipped = outcome.sums
    bins, width, last_position, cost_before, cost_after, *marks = outcome.maxima
    samples_differ, fields_differ = outcome.differs
    if samples_differ:
        raise LoadingError(
            "ranks have read different samples for one step. With batch_size, the source must be "
            "the same on every rank; without it, each replica gives batches of its own."
        )
    if replica_difference:
        _refuse_unequal_replica(places, prepared.checksum)
    if fields_differ:
        own = vote["text"].decode()
        expect_same(
            *places.voters,
            _USE,
            own,
            lambda first: f"some samples have {first} for each token, and others {own}",
        )
    token_fields, rows = json.loads(outcome.text or "{}"), [0 if has_a_row_each else bins]
    shape = BatchShape(bins, width, last_position, token_fields, rows * len(places.replicas))
    for replica, count, other_fields in map(json.loads, outcome.gathered):
        shape.rows[replica] = max(shape.rows[replica], count)
        shape.other_fields[replica] = other_fields
    padding = {name: -mark for name, mark in zip(token_fields, marks, strict=False) if mark}
    findings = Findings(are_shifted, need_own_rows, untried, padding)
    costs = _as_cost(cost_before), _as_cost(cost_after)
    return AgreedStep(
        shape, findings, goes_on, samples, tokens, squares, read, skipped, moved_bytes, *costs
    )
