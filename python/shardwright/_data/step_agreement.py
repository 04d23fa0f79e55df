"""Preparing a step, and agreeing over the whole mesh on whether it is run.

A step needs every rank, whatever groups they balance in, so all must end or fail together.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field

import torch.distributed as dist

from shardwright._data.assembly import Outline, outline_of_bins
from shardwright._data.dealing import Dealer, Reading
from shardwright._data.feeds import Held, Listed
from shardwright._data.locality import Places
from shardwright._data.packing import Packed
from shardwright._data.samples import IDS, Sample


@dataclass
class Note(Reading):
    """What a rank tells all others."""

    problem: str | None = None
    samples: int = 0
    cost_after: float = 0
    outline: Outline = field(default_factory=Outline)


@dataclass
class Prepared:
    note: Note
    packed: Packed
    cause: Exception | None = None


class LoadingError(RuntimeError):
    """A step could not be read. Every rank raises it, with the same text."""


def prepare(
    dealer: Dealer, steps: Iterator[Listed | Held], pack: Callable[[list[Sample]], Packed]
) -> Prepared:
    try:
        dealt = dealer.deal(steps)
        packed = pack(dealt.samples)
    except dist.DistError:
        raise
    except Exception as error:
        return Prepared(Note(problem=f"{type(error).__name__}: {error}"[:2000]), Packed(), error)
    note = Note(
        **asdict(dealt.reading),
        samples=len(dealt.samples),
        cost_after=sum(dealer.cost.of(len(sample[IDS])) for sample in dealt.samples),
        outline=outline_of_bins(packed),
    )
    return Prepared(note, packed)


def call_roll(places: Places, prepared: Prepared) -> tuple[list[Note], int]:
    """The note of each replica, and the bytes that all ranks have received."""
    notes = {
        rank: Note(**{**one, "outline": Outline(**one["outline"])})
        for rank, one in places.gather(asdict(prepared.note), "the next step's data").items()
    }
    for rank, note in notes.items():
        if note.problem is not None:
            where = f" on rank {rank}" * (len(notes) > 1)
            raise LoadingError(f"reading a step failed{where}: {note.problem}") from prepared.cause
    if len({note.step_checksum for note in notes.values()}) > 1:
        raise LoadingError(
            "ranks have read different samples for one step. With batch_size, the source must be "
            "the same on every rank; without it, each replica gives batches of its own."
        )
    for ranks in places.replicas:
        if len({notes[rank].outline.checksum for rank in ranks}) > 1:
            raise LoadingError(
                f"ranks {ranks} form one replica, but the source gave them different data. Make it "
                "deterministic, or leave out `lengths`, so that one of them reads for all."
            )
    moved = sum(note.received_bytes for note in notes.values())
    return [notes[ranks[0]] for ranks in places.replicas], moved
