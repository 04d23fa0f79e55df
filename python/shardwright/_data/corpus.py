"""The data files as samples of up to a row's length, which stay on disk."""

import collections
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from shardwright._data.readers.data_files import find_files, is_megatron
from shardwright._data.readers.documents import Document, Fields, documents_in, help_topics
from shardwright._data.readers.megatron import MegatronIndex
from shardwright._data.readers.text_files import reading
from shardwright._data.token_cache import cached, default_cache
from shardwright._data.tokens import NOT_LEARNED, tokenise
from shardwright._hf.model_files import tokenizer_files
from shardwright._job.errors import UsageError
from shardwright._model.batch import IGNORED_LABEL

# It is entered if files have to be tokenised, and gives a function to call with each token count.
TokenProgress: TypeAlias = Callable[[], AbstractContextManager[Callable[[int], object]]]

_TOKEN = np.dtype("<u4")
# `labels` counts the tokens that are predicted. Starts count tokens in their file.
_DOCUMENT = np.dtype([("start", "<i8"), ("length", "<i8"), ("labels", "<i8")])
_SAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("file", "<i4")])
_DOCUMENTS_AT_ONCE = 1 << 10
# Megatron's files are too large to read through, and another tokenizer shows early.
_TOKENS_CHECKED_AHEAD = 1 << 20


def _identity_of(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), path.name, status.st_size, status.st_mtime_ns]


def _read_runs(path: Path, dtype: np.dtype[Any], starts: Iterable[int], count: int) -> Any:
    """Reads `count` entries at each start. Unlike a memory map, it keeps no pages resident."""
    size = dtype.itemsize
    with path.open("rb", buffering=0) as file:
        runs = [os.pread(file.fileno(), count * size, int(start) * size) for start in starts]
    if any(len(run) < count * size for run in runs):
        raise ValueError(f"{path} has become shorter")
    return np.frombuffer(b"".join(runs), dtype)


class _Lengths:
    def __init__(self, samples_path: Path, count: int) -> None:
        self._path, self._count = samples_path, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: Any) -> Any:
        return _read_runs(self._path, _SAMPLE, indices, 1)["length"]


@dataclass(frozen=True)
class CorpusOptions:
    fields: Fields = field(default_factory=Fields)
    long_documents: Literal["split", "cut"] = "split"
    max_record: int = 10_000_000
    """The most characters that a record may have."""
    data_cache: Path | None = None


class Corpus:
    """A dataset of the documents, split or cut to `seq_len`. Making one fills the cache."""

    def __init__(
        self,
        given: Sequence[Path] | None,
        options: CorpusOptions,
        tokenizer: Any,
        vocabulary_size: int,
        seq_len: int,
        progress: TokenProgress = lambda: nullcontext(lambda count: None),
    ) -> None:
        self._given, self._seq_len, self._policy = given or [], seq_len, options.long_documents
        self._options, self._vocabulary_size = options, vocabulary_size
        files = find_files(self._given)
        self._text_files = [path for path in files if not is_megatron(path)]
        self._indexes = [MegatronIndex(path) for path in files if is_megatron(path)]
        for index in self._indexes:
            with reading(index.tokens_path):
                first = np.fromfile(index.tokens_path, index.dtype, _TOKENS_CHECKED_AHEAD)
            if problem := self._unknown_token_message(first.astype(np.int64), index.tokens_path):
                raise UsageError(problem)
        cache = options.data_cache or default_cache()

        checksums = {name: zlib.crc32(data) for name, data in tokenizer_files(tokenizer).items()}
        texts = (
            list(map(_identity_of, self._text_files)) if given else list(map(repr, help_topics()))
        )
        inputs: list[Any] = [texts, repr(options.fields), checksums, version("transformers")]
        self._folder, facts = cached(
            cache, "tokens", inputs, lambda folder: self._write_tokens(folder, tokenizer, progress)
        )
        self._files = [(self._folder / "tokens.bin", _TOKEN)]
        self._files += [(index.tokens_path, index.dtype) for index in self._indexes]
        megatron = [
            _identity_of(path)
            for index in self._indexes
            for path in (index.path, index.tokens_path)
        ]
        inputs = [self._folder.name, facts, megatron, seq_len, self._policy]
        folder, self._counts = cached(cache, "samples", inputs, self._write_samples)
        if not self._counts["samples"]:
            raise UsageError(
                f"there is nothing to predict in {', '.join(map(str, self._given))}: no document "
                f"has two tokens, or a reply, within --seq-len {seq_len}."
            )
        self._samples_path = folder / "samples.bin"
        self.lengths = _Lengths(self._samples_path, len(self))
        # It goes by the content, so files may be moved between a save and a resume.
        self.fingerprint = f"{len(self)}:{facts['checksum']:08x}:{self._counts['checksum']:08x}"

    def _documents(self) -> Iterator[Document]:
        if not self._given:
            yield from help_topics()
        for path in self._text_files:
            document = None
            for document in documents_in(path, self._options.fields, self._options.max_record):
                yield document
            # A folder may well have an empty file.
            if document is None and path in self._given:
                raise UsageError(f"{path} holds no text.")

    def _write_tokens(
        self, folder: Path, tokenizer: Any, progress: TokenProgress
    ) -> dict[str, Any]:
        start = length = labels = checksum = 0
        with (
            (folder / "tokens.bin").open("wb") as tokens_file,
            (folder / "documents.bin").open("wb") as documents_file,
            progress() as advance,
        ):
            for tokens, ends in tokenise(tokenizer, self._documents()):
                tokens_file.write(data := tokens.astype(_TOKEN).tobytes())
                checksum = zlib.crc32(data, checksum)
                labels += int((tokens[length == 0 :] < NOT_LEARNED).sum())
                length += len(tokens)
                advance(len(tokens))
                if ends:
                    documents_file.write(struct.pack("<3q", start, length, labels))
                    start, length, labels = start + length, 0, 0
        return {"checksum": checksum}

    def _tables(self) -> Iterator[tuple[int, Any, Any, Any]]:
        """Yields documents in batches: their file's number, starts, lengths and label counts."""
        with (self._folder / "documents.bin").open("rb") as file:
            while len(table := np.fromfile(file, _DOCUMENT, _DOCUMENTS_AT_ONCE)):
                yield 0, table["start"], table["length"], table["labels"]
        for number, index in enumerate(self._indexes, 1):
            for starts, lengths in index.documents():
                yield number, starts, lengths, lengths - 1

    def _write_samples(self, folder: Path) -> dict[str, Any]:
        counts, most = collections.Counter[str](samples=0, checksum=0), self._seq_len
        with (folder / "samples.bin").open("wb") as file:
            for number, starts, lengths, labels in self._tables():
                kept = lengths if self._policy == "split" else np.minimum(lengths, most)
                part_counts = -(-kept // most) * (labels > 0)
                owners = np.repeat(np.arange(len(part_counts)), part_counts)
                offsets = most * (
                    np.arange(len(owners)) - (part_counts.cumsum() - part_counts)[owners]
                )
                samples = np.empty(len(owners), _SAMPLE)
                samples["start"], samples["file"] = starts[owners] + offsets, number
                samples["length"] = np.minimum(kept[owners] - offsets, most)
                has_labels = samples["length"] > 1
                # A part of a long chat may be all prompt.
                for index in np.flatnonzero(((lengths > most) & (labels < lengths - 1))[owners]):
                    has_labels[index] = (self._tokens_of(samples[index])[1:] < NOT_LEARNED).any()
                file.write(data := samples[has_labels].tobytes())
                counts["checksum"] = zlib.crc32(data, counts["checksum"])
                counts.update(
                    documents=len(lengths),
                    tokens=int(lengths.sum()),
                    long=int((lengths > most).sum()),
                    cut_off=int((lengths - kept).sum()),
                    unused=int(kept.sum() - samples["length"][has_labels].sum()),
                    samples=int(has_labels.sum()),
                )
        return dict(counts)

    def describe(self) -> str:
        counts = self._counts
        text = f"{counts['documents']:,} documents of {counts['tokens']:,} tokens"
        if counts["long"]:
            text += f"; {counts['long']:,} longer than {self._seq_len:,} are {self._policy}"
        if counts["cut_off"]:
            text += f", which loses {counts['cut_off']:,} tokens"
        if counts["unused"]:
            text += f"; {counts['unused']:,} tokens are left out with nothing to predict"
        return text

    def _tokens_of(self, sample: Any) -> Any:
        path, dtype = self._files[sample["file"]]
        return _read_runs(path, dtype, [sample["start"]], int(sample["length"])).astype(np.int64)

    def _unknown_token_message(self, ids: Any, path: Path) -> str | None:
        if not len(unknown := ids[(ids < 0) | (ids >= self._vocabulary_size)]):
            return None
        return (
            f"{path} has the token {unknown[0]}, but the model has {self._vocabulary_size}. Was it "
            "made with another tokenizer?"
        )

    def __len__(self) -> int:
        return int(self._counts["samples"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        (sample,) = _read_runs(self._samples_path, _SAMPLE, [range(len(self))[index]], 1)
        tokens = self._tokens_of(sample)
        ids = tokens if sample["file"] else tokens % NOT_LEARNED
        if problem := self._unknown_token_message(ids, self._files[sample["file"]][0]):
            raise ValueError(problem)
        return {"input_ids": ids, "labels": np.where(tokens == ids, ids, IGNORED_LABEL)}
