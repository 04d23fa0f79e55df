"""Records that hold tokens already, perhaps with labels or masks that say which are learned."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardwright._data.chats.chat import parsed
from shardwright._data.samples import IDS, LABELS, MASK, POSITIONS
from shardwright._job.errors import UsageError
from shardwright._model.batch import IGNORED_LABEL

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_LENGTHS = "seq_lengths"
TOKEN_FIELDS = (LABELS, MASK, POSITIONS, _LENGTHS, *_LOSS_MASKS)


class GivenTokens(NamedTuple):
    ids: Any
    is_learned: Any


def _vector(place: str, name: str, value: Any, length: int | None = None) -> Any:
    value = parsed(place, name, value)
    try:
        vector = np.array(value, None if value else np.int64)
    except (ValueError, TypeError):
        vector = np.array(None)
    if vector.ndim != 1 or vector.dtype.kind not in "ib":
        raise UsageError(f"{place}: '{name}' is not a list of whole numbers.")
    if length not in (None, len(vector)):
        raise UsageError(f"{place}: there are {length} tokens, but {len(vector)} of '{name}'.")
    return vector


def given_tokens(
    place: str, name: str, value: Any, take: Callable[[str], Any]
) -> GivenTokens | None:
    """`take` gives another field of the record, or None. It returns None for a row of padding."""
    ids = _vector(place, name, value or [])
    given = {key: own for key in TOKEN_FIELDS if (own := take(key)) is not None}
    count = len(_vector(place, _LENGTHS, given.pop(_LENGTHS, [0])))
    fields = {key: _vector(place, key, own, len(ids)) for key, own in given.items()}
    mask = fields.get(MASK, np.ones(len(ids), np.int64))
    is_live, labels = mask != 0, fields.get(LABELS, ids)
    has_restarts = POSITIONS in fields and (np.diff(fields[POSITIONS][is_live]) != 1).any()
    if count > 1 or has_restarts or (mask > 1).any():
        raise UsageError(
            f"{place}: this row is packed from several documents, which would see each other. Give "
            "each a record of its own."
        )
    is_learned = labels != IGNORED_LABEL
    if (labels != ids)[is_learned & is_live].any():
        raise UsageError(
            f"{place}: each of '{LABELS}' must be its own entry of '{IDS}', or {IGNORED_LABEL}. "
            "The model shifts them itself."
        )
    for key in fields.keys() & _LOSS_MASKS:
        is_learned &= fields[key] != 0
    return GivenTokens(ids[is_live], is_learned[is_live]) if is_live.any() else None
