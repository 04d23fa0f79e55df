"""Deals a step's samples to the replicas that will run them. It runs in the background."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardwright import _C
from shardwright._data.balance import Cost
from shardwright._data.feeds import Held, Listed, checksum_of_samples, dealt_in_order
from shardwright._data.locality import Channels, Places
from shardwright._data.samples import IDS, Sample, Sizes, sizes_of


@dataclass
class Reading:
    """How a replica came by its samples."""

    cost_before: float = 0
    received_bytes: int = 0
    step_checksum: int = 0
    """Of a listed step, which every rank must see alike."""
    skipped_checksum: int = 0
    read_checksum: int = 0
    goes_on: bool = False


@dataclass
class Dealt:
    samples: list[Sample]
    reading: Reading


@dataclass
class Dealer:
    places: Places
    group: list[int]
    """The replicas that balance together."""
    channels: Channels | None
    """None if no sample ever changes ranks."""
    cost: Cost
    tolerance: float
    min_gain: float
    media_costs: Mapping[str, float]
    """What each entry of these fields adds to a sample's cost."""

    def _costs_by_size(self, sizes: Sizes) -> list[float]:
        costs = list(map(self.cost.of, sizes[IDS]))
        for name in sorted(self.media_costs.keys() & sizes.keys()):
            pairs = zip(costs, sizes[name], strict=True)
            costs = [cost + amount * self.media_costs[name] for cost, amount in pairs]
        return costs

    def costs_of(self, samples: list[Sample]) -> list[float]:
        return self._costs_by_size(sizes_of(samples, [IDS, *self.media_costs]))

    def deal(self, steps: Iterator[Listed | Held]) -> Dealt:
        try:
            step = next(steps)
        except Exception:
            # The group waits for this rank's lengths, and must learn that none will come.
            if self.channels:
                self.channels.share_sizes([], failure="")
            raise
        return self._deal_listed(step) if isinstance(step, Listed) else self._deal_held(step)

    def _replicas_for(
        self, costs: list[float], homes: list[int], sizes: list[int], tolerance: float
    ) -> list[int]:
        members = {replica: member for member, replica in enumerate(self.group)}
        found = _C.balance_samples(
            costs,
            len(self.group),
            [members[home] for home in homes],
            sizes,
            tolerance,
            self.min_gain,
        )
        return [self.group[member] for member in found]

    def _deal_listed(self, step: Listed) -> Dealt:
        own, lengths, group = self.places.index, step.sizes[IDS], set(self.group)
        homes = dealt_in_order(len(lengths), len(self.places.replicas))
        ours = [place for place, home in enumerate(homes) if home in group]
        costs = self._costs_by_size(step.sizes)
        our_homes, our_lengths = ([column[place] for place in ours] for column in (homes, lengths))
        # No bytes move, so there is nothing to trade time for.
        targets = self._replicas_for([costs[place] for place in ours], our_homes, our_lengths, 0)
        cost_before = sum(costs[place] for place in ours if homes[place] == own)
        seen = json.dumps([step.sizes, step.checksum, step.skipped_checksum])
        reading = Reading(cost_before, step_checksum=zlib.crc32(seen.encode()))
        # The replicas' checksums are added up, so one of them speaks for the whole step.
        if own == 0:
            reading.read_checksum, reading.skipped_checksum = step.checksum, step.skipped_checksum
        return Dealt(
            [
                step.read(place)
                for place, target in zip(ours, targets, strict=True)
                if target == own
            ],
            reading,
        )

    def _deal_held(self, step: Held) -> Dealt:
        costs = self.costs_of(step.samples)
        reading = Reading(
            sum(costs),
            skipped_checksum=step.skipped_checksum,
            read_checksum=checksum_of_samples(step.samples),
            goes_on=step.goes_on,
        )
        dealt = Dealt(step.samples, reading)
        if self.channels:
            sizes = list(zip(costs, map(_C.encoded_size, step.samples), strict=True))
            entry = json.dumps([self.places.index, sizes]).encode()
            outcome = self.channels.share_sizes([entry] * self.places.is_reader)
            if outcome.failure is None:
                self._move(dealt, dict(map(json.loads, outcome.gathered)))
        return dealt

    def _move(self, dealt: Dealt, sizes_by_replica: dict[int, Any]) -> None:
        assert self.channels is not None
        places, rank = self.places, self.places.mesh.get_rank()
        listed = [(home, *sizes) for home in self.group for sizes in sizes_by_replica[home]]
        homes, costs, sizes = ([entry[column] for entry in listed] for column in range(3))
        targets = self._replicas_for(costs, homes, sizes, self.tolerance)
        held = iter(dealt.samples)
        outgoing: dict[int, list[Sample]] = {}
        incoming: dict[int, int] = {}
        for home, target, size in zip(homes, targets, sizes, strict=True):
            reader = places.replicas[home][0]
            if reader == rank:
                sample = next(held)
                for peer in places.replicas[target]:
                    outgoing.setdefault(peer, []).append(sample)
            elif target == places.index:
                incoming[reader] = incoming.get(reader, 0) + size
        kept = outgoing.pop(rank, [])
        device = self.channels.device
        # On the default stream, the transfer would queue behind the step that is running.
        with contextlib.nullcontext() if device.type == "cpu" else torch.Stream(device):
            by_reader = self.channels.exchange.deliver(outgoing, incoming) | {rank: kept}
        dealt.samples = [sample for reader in sorted(by_reader) for sample in by_reader[reader]]
        dealt.reading.received_bytes = sum(incoming.values())
