"""The data files as samples of up to a row's length, which stay on disk."""

import collections
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from shardwright._data import summary
from shardwright._data.chats.chat import REPLYING_ROLE, Chat
from shardwright._data.chats.dates import today, writes_date
from shardwright._data.chats.splitting import split_chat
from shardwright._data.cutting import DOCUMENT, PARTS, SAMPLE, TOKEN, Counts, Kind, SampleWriter
from shardwright._data.pictured import RECORDS, TABLE, PicturedChats, PictureEncoder, write_pictured
from shardwright._data.readers.data_files import find_files, is_megatron
from shardwright._data.readers.documents import Document, Fields, documents_in, help_topics
from shardwright._data.readers.megatron import MegatronIndex
from shardwright._data.readers.remote import local_data
from shardwright._data.readers.text_files import reading
from shardwright._data.token_cache import cached, default_cache
from shardwright._data.tokens import NOT_LEARNED, Encoder, Tokens, tokenise
from shardwright._hf.model_files import tokenizer_files
from shardwright._job.errors import UsageError
from shardwright._job.paths import Address
from shardwright._model.batch import IGNORED_LABEL

# It is entered if files have to be tokenised, and gives a function to call with each token count.
TokenProgress: TypeAlias = Callable[[], AbstractContextManager[Callable[[int], object]]]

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
        return _read_runs(self._path, SAMPLE, indices, 1)["length"]

    def mapped(self) -> Any:
        """Returns them all, for a caller that goes through them once."""
        return np.memmap(self._path, SAMPLE, "r")["length"]


@dataclass(frozen=True)
class CorpusOptions:
    fields: Fields = field(default_factory=Fields)
    long_documents: Literal["split", "cut"] = "split"
    max_record: int = 10_000_000
    """The most characters that a record may have."""
    data_cache: Path | None = None
    chat_template: Path | None = None
    chat_date: str = field(default_factory=today)


class Corpus:
    """A dataset of the documents, split or cut to `seq_len`. Making one fills the cache."""

    def __init__(
        self,
        given: Sequence[Path | Address] | None,
        options: CorpusOptions,
        tokenizer: Any,
        vocabulary_size: int,
        seq_len: int,
        progress: TokenProgress = lambda: nullcontext(lambda count: None),
        pictures: PictureEncoder | None = None,
        is_held_out: bool = False,
    ) -> None:
        cache = options.data_cache or default_cache()
        self._given = [path for own in given or () for path in local_data(own, cache, is_held_out)]
        self._seq_len, self._policy = seq_len, options.long_documents
        fields = replace(options.fields, takes_pictures=pictures is not None)
        self._options, self._vocabulary_size = replace(options, fields=fields), vocabulary_size
        self._encoder = Encoder(tokenizer, options.chat_date, vocabulary_size, pictures)
        self._tokenizer = tokenizer
        self._found = find_files(self._given, options.max_record, is_held_out)
        self._has_no_files = not given
        files = self._found.taken
        self._text_files = [path for path in files if not is_megatron(path)]
        self._indexes = [MegatronIndex(path) for path in files if is_megatron(path)]
        for index in self._indexes:
            with reading(index.tokens_path):
                first = np.fromfile(index.tokens_path, index.dtype, _TOKENS_CHECKED_AHEAD)
            if problem := self._unknown_token_message(first.astype(np.int64), index.tokens_path):
                raise UsageError(problem)

        checksums = {name: zlib.crc32(data) for name, data in tokenizer_files(tokenizer).items()}
        texts = (
            list(map(_identity_of, self._text_files)) if given else list(map(repr, help_topics()))
        )
        inputs: list[Any] = [texts, repr(fields), checksums, version("transformers")]
        inputs += [vocabulary_size, pictures and pictures.identity]
        template = tokenizer.chat_template or ""
        if any(map(writes_date, template.values() if isinstance(template, dict) else [template])):
            inputs.append(options.chat_date)
        self._folder, facts = cached(
            cache, "tokens", inputs, lambda folder: self._write_tokens(folder, progress)
        )
        self._notes: dict[str, int] = facts["notes"]
        self.token_fields: list[str] = facts["token_fields"]
        self.pictured = PicturedChats(self._folder, pictures)
        self._files = [(self._folder / "tokens.bin", TOKEN)]
        self._files += [(index.tokens_path, index.dtype) for index in self._indexes]
        megatron = [
            _identity_of(path)
            for index in self._indexes
            for path in (index.path, index.tokens_path)
        ]
        inputs = [self._folder.name, facts, megatron, seq_len, self._policy]
        folder, counts = cached(cache, "samples", inputs, self._write_samples)
        self._counts = Counts(**counts)
        if not self._counts.samples:
            raise UsageError(
                f"there is nothing to predict in {', '.join(map(str, given or ()))}: no document "
                f"has two tokens, or a reply, within --seq-len {seq_len}."
            )
        if self._counts.reply_labels and not self._counts.learned_reply_labels:
            raise UsageError(
                f"no token of '{REPLYING_ROLE}' would be learned, nor of any completion: each "
                f"prompt fills --seq-len {seq_len}. Raise it."
            )
        if len(self.pictured) and not self._counts.has_pictures:
            raise UsageError(
                f"no chat with pictures has a reply within --seq-len {seq_len}, after all the "
                "tokens of its pictures. Raise it."
            )
        self._files.append((folder / PARTS, TOKEN))
        self._samples_path = folder / "samples.bin"
        self.lengths = _Lengths(self._samples_path, len(self))
        # It goes by the content, so files may be moved between a save and a resume.
        self.fingerprint = f"{len(self)}:{facts['checksum']:08x}:{self._counts.checksum:08x}"

    @property
    def token_count(self) -> int:
        return self._counts.sample_tokens

    def has_tokens_of(self, fingerprint: str) -> bool:
        """Says whether another corpus had the same tokenised text, however it cut that."""
        return fingerprint.split(":")[1:2] == self.fingerprint.split(":")[1:2]

    def _documents(self, notes: collections.Counter[str]) -> Iterator[Document]:
        if self._has_no_files:
            yield from help_topics()
        named = set(self._given)
        for path in self._text_files:
            has_text = False
            for document in documents_in(path, self._options.fields, self._options.max_record):
                if name := document.null_field:
                    notes[f"a record whose {name[:60]!r} holds nothing is left out"] += 1
                else:
                    has_text = True
                    yield replace(document, file=path)
            # A folder may well have an empty file.
            if not has_text and path in named:
                raise UsageError(f"{path} holds no text.")

    def _write_tokens(self, folder: Path, progress: TokenProgress) -> dict[str, Any]:
        start = length = labels = checksum = 0
        notes, token_fields = collections.Counter[str](), set[str]()
        chat_labels = collections.Counter[Path | None]()
        with (
            (folder / "tokens.bin").open("wb") as tokens_file,
            (folder / "documents.bin").open("wb") as documents_file,
            (folder / TABLE).open("wb") as pictured_table,
            (folder / RECORDS).open("wb") as pictured_records,
            progress() as advance,
        ):
            for document, tokens, pictured in tokenise(
                self._encoder, self._documents(notes), notes
            ):
                if pictured:
                    write_pictured(pictured_table, pictured_records, start, pictured)
                    token_fields.update(pictured.token_fields)
                    checksum ^= pictured.checksum
                tokens_file.write(data := tokens.astype(TOKEN).tobytes())
                checksum = zlib.crc32(data, checksum)
                labels += int((tokens[length == 0 :] < NOT_LEARNED).sum())
                length += len(tokens)
                advance(len(tokens))
                if not document.goes_on:
                    kind = Kind.of(document)
                    documents_file.write(struct.pack("<4q", start, length, labels, kind))
                    if document.chat:
                        chat_labels[document.file] += labels
                    start, length, labels = start + length, 0, 0
        if silent := next((path for path, count in chat_labels.items() if not count), None):
            raise UsageError(
                f"there is nothing to predict in the chats of {silent}: no message of "
                f"'{REPLYING_ROLE}' yields a token. A reply must follow a prompt, have no 'weight' "
                "of 0, and lie within the template's {% generation %} marks if it has any."
            )
        return {"checksum": checksum, "notes": dict(notes), "token_fields": sorted(token_fields)}

    def _tables(self) -> Iterator[tuple[int, Any]]:
        """Yields documents in batches, each with the number of the file that has their tokens."""
        with (self._folder / "documents.bin").open("rb") as file:
            while len(table := np.fromfile(file, DOCUMENT, _DOCUMENTS_AT_ONCE)):
                yield 0, table
        for number, index in enumerate(self._indexes, 1):
            for starts, lengths in index.documents():
                table = np.full(len(starts), Kind.TEXT, DOCUMENT)
                table["start"], table["length"], table["labels"] = starts, lengths, lengths - 1
                yield number, table

    def _write_samples(self, folder: Path) -> dict[str, Any]:
        encoder, documents = self._encoder, self._documents(collections.Counter())
        # The files are read again only as far as they have a long chat.
        chats = enumerate(
            (entry.place, entry.chat)
            for entry in documents
            if entry.chat and not entry.chat.pictures
        )

        def parts_of(number: int, length: int) -> Iterator[Tokens]:
            place, whole = next(entry for index, entry in chats if index == number)

            def encode(chat: Chat) -> Tokens:
                text = encoder.text_of(Document(place, chat=chat), True, takes_notes=False)
                return encoder.encode([text])[0]

            return split_chat(whole, length, self._seq_len, encode)

        with (folder / "samples.bin").open("wb") as samples, (folder / PARTS).open("wb") as parts:
            splits = self._policy == "split"
            readers = (
                self._tokens_of,
                parts_of,
                lambda start: self.pictured.entry_at(start)["needed"],
            )
            writer = SampleWriter(samples, parts, self._seq_len, splits, *readers)
            for number, table in self._tables():
                writer.add(number, table)
        return asdict(writer.counts)

    def describe(self) -> str:
        """Says what is learned, from which files, and what is not. It has several lines."""
        _, ids, is_learned = self._sample_at(self._counts.shown)
        # A token that the model lacks is reported when a step meets it.
        is_known = (ids >= 0) & (ids < self._vocabulary_size)
        lines = [
            summary.describe_lengths(self._counts, self._seq_len, self._policy),
            *summary.describe_files(self._found),
            summary.describe_share(self._counts),
            *summary.describe_notes(self._notes),
            summary.describe_sample(self._tokenizer, ids[is_known], is_learned[is_known]),
        ]
        return "\n  ".join(lines)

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
        return self._counts.samples

    def _sample_at(self, index: int) -> tuple[Any, Any, Any]:
        """Returns a sample's entry, its ids, and whether each is learned."""
        (sample,) = _read_runs(self._samples_path, SAMPLE, [range(len(self))[index]], 1)
        tokens = self._tokens_of(sample)
        ids = tokens if sample["file"] > 0 else tokens % NOT_LEARNED
        return sample, ids, tokens == ids

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample, ids, is_learned = self._sample_at(index)
        if problem := self._unknown_token_message(ids, self._files[sample["file"]][0]):
            raise ValueError(problem)
        inputs = {"input_ids": ids, "labels": np.where(is_learned, ids, IGNORED_LABEL)}
        inputs |= {name: np.zeros_like(ids) for name in self.token_fields}
        if sample["file"] == 0:
            inputs |= self.pictured.inputs_at(sample["start"], len(ids))
        return inputs

    def first_with_pictures(self) -> dict[str, Any]:
        return self[self._counts.shown]
