"""Refuses options that name a field which no sample has."""

import difflib
from collections.abc import Collection, Mapping

from shardwright._data.samples import SAMPLES

# A field such as an image may be rare, but not rarer than this unless the model names it too.
_MOST_SAMPLES_WITHOUT = 10_000
_MISSPELT = 0.8


class NamedFields:
    """Waits for the fields that options name. It sees only agreed steps, so ranks raise alike."""

    def __init__(self, options: Mapping[str, Collection[str]], inputs: Collection[str]) -> None:
        self._awaited = {name: option for option, names in options.items() for name in names}
        self._awaited.pop(SAMPLES, None)
        self._inputs = inputs
        self._seen: set[str] = set()
        self._sample_count = 0

    def note(self, fields: Collection[str], sample_count: int, ends_whole_pass: bool) -> None:
        self._seen.update(fields)
        self._sample_count += sample_count
        for name in sorted(self._awaited.keys() - self._seen) if self._seen else ():
            option = self._awaited[name]
            meant = [*sorted(self._seen - self._awaited.keys()), SAMPLES, "max_tokens"]
            close = difflib.get_close_matches(name, meant, 1, _MISSPELT)
            is_overdue = bool(close) or self._sample_count > _MOST_SAMPLES_WITHOUT
            if ends_whole_pass or (is_overdue and name not in self._inputs):
                raise ValueError(
                    f"{option} names '{name}', but none of {self._sample_count} samples has such a "
                    f"field; their batches have {', '.join(sorted(self._seen))}. "
                    + (f"Did you mean '{close[0]}'? " if close else "Correct the name. ")
                    + "If the field is rare, give the other samples an empty tensor for it."
                )
