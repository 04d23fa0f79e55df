"""The lines that tell the user, before the first step, what will be learned."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright._data.cutting import Counts
from shardwright._data.readers.data_files import DataFiles

_MOST_FILES = 30
# Of a sample's runs of learned and other tokens, and of the characters at each end of one.
_MOST_RUNS, _MOST_CHARACTERS = 12, 150


def describe_lengths(counts: Counts, seq_len: int, policy: str) -> str:
    text = f"{counts.documents:,} documents of {counts.tokens:,} tokens"
    if counts.long:
        text += f"; {counts.long:,} longer than {seq_len:,} are {policy}"
    if counts.cut_off:
        text += f", which loses {counts.cut_off:,} tokens"
    if counts.cut_off and policy == "split":
        text += ", since a reply is never continued without its prompt"
    if counts.unused:
        text += f"; {counts.unused:,} tokens are left out with nothing to predict"
    if counts.split_chats:
        text += (
            f"; the parts of {counts.split_chats:,} chats keep the system text and the tools, but "
            "not the earlier exchanges"
        )
    return text + "."


def _listed(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_FILES:,} more" if len(names) > _MOST_FILES else ""
    return ", ".join(names[:_MOST_FILES]) + more


def describe_files(files: DataFiles) -> Iterator[str]:
    taken = _listed(list(map(str, files.taken))) or "none, so the text is Python's help topics"
    yield f"Files taken: {taken}"
    for reason in sorted(set(files.skipped.values())):
        names = [str(path) for path in files.skipped if files.skipped[path] == reason]
        yield f"Files skipped ({reason}): {_listed(names)}"


def describe_share(counts: Counts) -> str:
    share = counts.labels / counts.sample_tokens
    return (
        f"Learned: {counts.labels:,} of the {counts.sample_tokens:,} tokens in "
        f"{counts.samples:,} samples ({share:.1%})."
    )


def describe_notes(notes: Mapping[str, int]) -> Iterator[str]:
    for text, count in notes.items():
        yield f"Note: {text} ({'once' if count == 1 else f'{count:,} times'})."


def _on_one_line(text: str) -> str:
    if len(text) > 2 * _MOST_CHARACTERS + 20:
        text = f"{text[:_MOST_CHARACTERS]} ... {text[-_MOST_CHARACTERS:]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def describe_sample(tokenizer: Any, ids: Any, is_learned: Any) -> str:
    # Nothing predicts a sample's first token.
    pairs = zip(ids.tolist(), [False, *is_learned[1:].tolist()], strict=False)
    runs = []
    for is_marked, run in itertools.groupby(pairs, lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        runs.append(f"[[{_on_one_line(text)}]]" if is_marked else _on_one_line(text))
    more = " ..." if len(runs) > _MOST_RUNS else ""
    return f"A sample, with its learned tokens in [[ ]]: {''.join(runs[:_MOST_RUNS])}{more}"
