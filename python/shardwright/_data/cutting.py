"""Cutting documents into samples of up to a row's length, and counting what that loses."""

import enum
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from shardwright._data.readers.documents import Document
from shardwright._data.tokens import Tokens, count_labels

TOKEN = np.dtype("<u4")
# `labels` counts the tokens that are predicted. Starts count tokens in their file.
DOCUMENT = np.dtype([("start", "<i8"), ("length", "<i8"), ("labels", "<i8"), ("kind", "<i8")])
SAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("file", "<i4")])
# The tokens of the chats that long ones were split into. Among a corpus's files it is the last.
PARTS, _PARTS_NUMBER = "parts.bin", -1


@dataclass
class Counts:
    documents: int = 0
    tokens: int = 0
    long: int = 0
    """The documents that exceed a row."""
    split_chats: int = 0
    cut_off: int = 0
    """The tokens beyond the rows' ends."""
    unused: int = 0
    """The tokens of samples that have nothing to predict."""
    samples: int = 0
    sample_tokens: int = 0
    labels: int = 0
    reply_labels: int = 0
    """The labels of all chats and completions, of which the samples have `learned_reply_labels`."""
    learned_reply_labels: int = 0
    shown: int = 0
    """The index of the sample that the user is shown."""
    has_pictures: bool = False
    """Whether any sample has some. The one that is shown then does."""
    checksum: int = 0


class Kind(enum.IntEnum):
    TEXT = 0
    COMPLETION = 1
    CHAT = 2
    PICTURED = 3

    @classmethod
    def of(cls, document: Document) -> "Kind":
        if document.chat:
            return cls.PICTURED if document.chat.pictures else cls.CHAT
        has_prompt = (
            not document.tokens.is_learned[1:].all() if document.tokens else document.prompt
        )
        return cls.COMPLETION if has_prompt else cls.TEXT


class SampleWriter:
    """Writes the samples of documents. Only plain text is ever continued in another sample.

    `tokens_of` reads a sample. `parts_of` splits a chat, given its number among the chats and its
    length. `needed_by` says how many tokens the chat with pictures at a start must keep.
    """

    def __init__(
        self,
        samples: BinaryIO,
        parts: BinaryIO,
        most: int,
        splits: bool,
        tokens_of: Callable[[Any], Any],
        parts_of: Callable[[int, int], Iterator[Tokens]],
        needed_by: Callable[[int], int],
    ) -> None:
        self._needed_by = needed_by
        self._samples, self._parts, self._most, self._splits = samples, parts, most, splits
        self._tokens_of, self._parts_of = tokens_of, parts_of
        self._chat_count, self._shown_kind = 0, Kind.TEXT
        self.counts = Counts()

    def _count(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            setattr(self.counts, name, getattr(self.counts, name) + int(np.sum(amount)))

    def add(self, file: int, table: Any) -> None:
        is_long, is_chat = table["length"] > self._most, table["kind"] == Kind.CHAT
        is_split = is_long & is_chat & (table["labels"] > 0) & self._splits
        self._count(
            documents=len(table),
            tokens=table["length"],
            long=is_long,
            split_chats=is_split,
            reply_labels=table["labels"][table["kind"] != Kind.TEXT],
        )
        # From here on, the labels of a document with a prompt are those within its first row.
        for index in np.flatnonzero(is_long & ~is_split & (table["kind"] != Kind.TEXT)):
            row = {"start": table["start"][index], "length": self._most, "file": file}
            table["labels"][index] = count_labels(self._tokens_of(row))
            # The model needs all tokens of a picture.
            if table["kind"][index] == Kind.PICTURED and self._needed_by(row["start"]) > self._most:
                table["labels"][index] = 0
        self._write(file, table[~is_split])
        numbers = self._chat_count + is_chat.cumsum() - 1
        self._chat_count += int(is_chat.sum())
        parts = [
            self._write_part(tokens)
            for number, length in zip(numbers[is_split], table["length"][is_split], strict=True)
            for tokens in self._parts_of(int(number), int(length))
        ]
        self._write(_PARTS_NUMBER, np.array(parts, DOCUMENT))

    def _write_part(self, tokens: Tokens) -> tuple[int, int, int, int]:
        start, kept = self._parts.tell() // TOKEN.itemsize, tokens[: self._most]
        self._put(self._parts, kept.astype(TOKEN))
        return start, len(tokens), count_labels(kept), Kind.CHAT

    def _put(self, file: BinaryIO, array: Any) -> None:
        file.write(data := array.tobytes())
        self.counts.checksum = zlib.crc32(data, self.counts.checksum)

    def _write(self, file: int, table: Any) -> None:
        most, lengths, is_text = self._most, table["length"], table["kind"] == Kind.TEXT
        kept = np.where(is_text & self._splits, lengths, np.minimum(lengths, most))
        part_counts = -(-kept // most) * (table["labels"] > 0)
        owners = np.repeat(np.arange(len(table)), part_counts)
        offsets = most * (np.arange(len(owners)) - (part_counts.cumsum() - part_counts)[owners])
        samples = np.empty(len(owners), SAMPLE)
        samples["start"], samples["file"] = table["start"][owners] + offsets, file
        samples["length"] = np.minimum(kept[owners] - offsets, most)
        owners, samples = owners[samples["length"] > 1], samples[samples["length"] > 1]
        self._put(self._samples, samples)

        kinds = table["kind"][owners]
        labels = np.where(is_text[owners], samples["length"] - 1, table["labels"][owners])
        # A chat shows more of what can go wrong than a text does.
        if kinds.max(initial=0) > self._shown_kind:
            self._shown_kind = kinds.max()
            self.counts.shown = self.counts.samples + int(kinds.argmax())
            self.counts.has_pictures = bool(self._shown_kind == Kind.PICTURED)
        self._count(
            cut_off=lengths - kept,
            unused=kept.sum() - samples["length"].sum(),
            samples=len(samples),
            sample_tokens=samples["length"],
            labels=labels,
            learned_reply_labels=labels[kinds != Kind.TEXT],
        )
