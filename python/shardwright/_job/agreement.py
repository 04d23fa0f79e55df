"""How ranks agree on the host: votes are joined up a tree, and the outcome comes back down."""

import hashlib
import json
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from shardwright import _C

Outcome = _C.Outcome
Result = TypeVar("Result")
Ranks = Sequence[int] | _C.Grid
"""A mesh's grid stands for its ranks, and saves converting a long list in each call."""


def _as_number(value: bytes | None) -> int | None:
    if value is None:
        return None
    return int.from_bytes(hashlib.blake2b(value, digest_size=8).digest(), "little", signed=True)


def make_vote(
    flags: Sequence[int] = (),
    sums: Sequence[int] = (),
    maxima: Sequence[int] = (),
    text: bytes = b"",
    failure: str | None = None,
    gathered: Sequence[bytes] = (),
    compared: Sequence[bytes | None] = (),
) -> _C.Vote:
    # A path in an error's text may hold bytes that are not UTF-8.
    reason = None if failure is None else failure.encode(errors="backslashreplace")
    return _C.Vote(flags, sums, maxima, text, reason, gathered, list(map(_as_number, compared)))


def agree(
    communicator: _C.Communicator,
    ranks: Ranks,
    use: str,
    *,
    flags: Sequence[int] = (),
    sums: Sequence[int] = (),
    maxima: Sequence[int] = (),
    text: bytes = b"",
    failure: str | None = None,
    gathered: Sequence[bytes] = (),
    compared: Sequence[bytes | None] = (),
) -> Outcome:
    """Joins the votes of `ranks`, which all call it with the same `use`.

    Flags are bytes, joined by bitwise or. Sums and maxima have 64 bits, and an entry that a rank
    leaves out counts as zero. The lowest rank's text and failure reach all; a failure is returned,
    not raised. `gathered` is joined end to end, so it alone grows with the job. For each of
    `compared`, the outcome's `differs` says whether two ranks gave different ones, other than None.

    Threads may agree at the same time if their uses differ. The first agreement among some ranks
    makes process groups, so it must come from the thread that trains.
    """
    vote = make_vote(flags, sums, maxima, text, failure, gathered, compared)
    return _C.agree(communicator, ranks, vote, use)


def gather_json(
    communicator: _C.Communicator, ranks: Ranks, use: str, values: Sequence[Any]
) -> list[Any]:
    """Returns all ranks' values, in the order of the ranks. It is for start-up and for errors."""
    own = [json.dumps(value).encode() for value in values]
    return [json.loads(entry) for entry in agree(communicator, ranks, use, gathered=own).gathered]


def pickled_error(error: Exception) -> bytes:
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return pickled


def from_first(
    communicator: _C.Communicator, ranks: Sequence[int], use: str, work: Callable[[], Result]
) -> Result:
    """Runs `work` on the lowest of `ranks`, and gives all of them its result or its exception."""
    if len(ranks) == 1 or communicator.is_rehearsal:
        return work()
    if communicator.rank == min(ranks):
        try:
            text = pickle.dumps(result := work())
        except Exception as error:
            agree(communicator, ranks, use, text=pickled_error(error), failure="")
            raise
        agree(communicator, ranks, use, text=text)
        return result
    outcome = agree(communicator, ranks, use)
    if outcome.failure is not None:
        raise pickle.loads(outcome.text)
    result = pickle.loads(outcome.text)
    return result


def expect_same(
    communicator: _C.Communicator, ranks: Ranks, use: str, own: str, complain: Callable[[str], str]
) -> None:
    """Raises a ValueError on every rank, unless all have the same text.

    Its message is `complain(first)` on the lowest rank whose text is not the first. A rank whose
    text is empty is not compared.
    """
    if not agree(communicator, ranks, use, compared=[own.encode() or None]).differs[0]:
        return
    first = agree(communicator, ranks, use, text=own.encode()).text.decode()
    complaint = complain(first) if own and own != first else None
    raise ValueError(agree(communicator, ranks, use, failure=complaint).failure)
