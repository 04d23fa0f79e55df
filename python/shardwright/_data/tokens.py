"""Documents as tokens, each marked as learned or not."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwright._data.chats.renderer import TEMPLATE_FAILURES
from shardwright._data.chats.template import ChatTemplate
from shardwright._data.chats.tracing import Span
from shardwright._data.pictured import Pictured, PictureEncoder
from shardwright._data.readers.documents import Document
from shardwright._data.readers.given_tokens import GivenTokens
from shardwright._data.workers import on_all_cores
from shardwright._job.errors import UsageError

Tokens: TypeAlias = NDArray[np.uint32]

# Set in a token that is read but not predicted, as a prompt's are.
NOT_LEARNED = 1 << 31
# A tokenizer takes a few hundred bytes for each token of the texts that it is given together.
_CHARACTERS_AT_ONCE = 1 << 17
# A picture takes about as long as so many characters.
_PICTURE_SIZE = 1 << 14
_LONGEST_PART = 1 << 15
# Records may each have fields of their own.
_MOST_NOTES = 200


@dataclass
class _Text:
    document: Document
    text: str
    is_start: bool
    """Whether the tokenizer should add what a text begins with. A chat's template has done so."""
    learned: list[Span] | None = None
    """Ranges of characters, in order and apart, or None for all."""


def _in_parts(documents: Iterable[Document]) -> Iterator[Document]:
    """Cuts long plain texts before a space, where tokens hardly ever run on."""
    for document in documents:
        text, begin = document.text, 0
        while len(text) - begin > _LONGEST_PART and not document.prompt:
            end = text.rfind(" ", begin + 1, begin + _LONGEST_PART)
            end = begin + (len(text[begin:end].rstrip()) if end > 0 else 0)
            end = end if end > begin else begin + _LONGEST_PART
            yield Document(document.place, text[begin:end], goes_on=True)
            begin = end
        yield replace(document, text=text[begin:]) if begin else document


def count_labels(tokens: Any) -> int:
    """Counts the tokens that a sample predicts, which its first never is."""
    return int((tokens[1:] < NOT_LEARNED).sum())


def _overlap(offsets: Any, spans: list[Span]) -> NDArray[np.bool_]:
    """Says for each token whether it has a character in one of the spans."""
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    never = np.iinfo(np.int64).max
    begins, ends = np.array([*spans, (never, never)], np.int64).T
    overlaps: NDArray[np.bool_] = begins[np.searchsorted(ends, starts, "right")] < stops
    return overlaps


def _with_marks(ids: Any, is_learned: Any) -> Tokens:
    return np.array(ids + NOT_LEARNED * ~is_learned, np.uint32)


class Encoder:
    """Turns documents into tokens, and notes what of their records is not used."""

    def __init__(
        self, tokenizer: Any, chat_date: str, vocabulary_size: int, pictures: PictureEncoder | None
    ) -> None:
        self._vocabulary_size, self._pictures = vocabulary_size, pictures
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, chat_date)
        self._notes = collections.Counter[str]()

    @functools.cached_property
    def _added(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer adds before a text, and after it."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        ids, mask = encoded["input_ids"], encoded["special_tokens_mask"]
        before, after = (len(list(itertools.takewhile(bool, side))) for side in (mask, mask[::-1]))
        return ids[:before], ids[max(len(ids) - after, before) :]

    def _note(self, text: str) -> None:
        self._notes[text] += 1

    def text_of(self, document: Document, is_start: bool, takes_notes: bool = True) -> _Text:
        for name in document.unused_fields:
            self._note(f"the field {name[:60]!r} is not used")
        if document.chat is None:
            text = document.prompt + document.text
            learned = [(len(document.prompt), len(text))] if document.prompt else None
            return _Text(document, text, is_start, learned)
        try:
            rendered = self._template.render(document.chat, self._note if takes_notes else None)
            if takes_notes and getattr(self._tokenizer, "sanitize_control_tokens", False):
                self._expect_no_control_tokens(document)
        except TEMPLATE_FAILURES as error:
            raise UsageError(f"{document.place}: the chat template fails: {error}") from error
        return _Text(document, rendered.text, not self._tokenizer.chat_template, rendered.learned)

    def _expect_no_control_tokens(self, document: Document) -> None:
        """Refuses a chat in which this tokenizer would spell out a control token, as plain text."""
        if document.chat is None or not self._tokenizer.chat_template:
            return
        chat = self._template.as_given(document.chat)
        apply = functools.partial(
            self._tokenizer.apply_chat_template, chat.messages, return_dict=False, **chat.variables
        )
        if apply() != apply(sanitize_control_tokens=False):
            raise UsageError(
                f"{document.place}: a message holds one of the template's control tokens, which "
                "this tokenizer treats apart. Remove it."
            )

    def encode(self, texts: list[_Text]) -> list[Tokens]:
        results = {}
        for is_start in {text.is_start for text in texts}:
            places = [place for place, text in enumerate(texts) if text.is_start == is_start]
            marked = [texts[place] for place in places if texts[place].learned is not None]
            if marked and not getattr(self._tokenizer, "is_fast", False):
                raise UsageError(
                    f"{marked[0].document.place}: this tokenizer cannot tell where a reply begins. "
                    "Use one that has a tokenizer.json, or plain text."
                )
            encoded = self._tokenizer(
                [texts[place].text for place in places],
                add_special_tokens=is_start,
                return_offsets_mapping=bool(marked),
                return_attention_mask=False,
                verbose=False,
            )
            for row, place in enumerate(places):
                tokens = np.array(encoded["input_ids"][row], np.uint32)
                if (learned := texts[place].learned) is not None:
                    tokens[~_overlap(encoded["offset_mapping"][row], learned)] |= NOT_LEARNED
                results[place] = self._with_one_of_each_end(texts[place], tokens)
        return [results[place] for place in range(len(texts))]

    def _marked(self, document: Document, given: GivenTokens) -> Tokens:
        if len(unknown := given.ids[(given.ids < 0) | (given.ids >= self._vocabulary_size)]):
            raise UsageError(
                f"{document.place}: this has the token {unknown[0]}, but the model has "
                f"{self._vocabulary_size}. Was it made with another tokenizer?"
            )
        return _with_marks(given.ids, given.is_learned)

    def _finished(self, text: _Text, tokens: Tokens) -> tuple[Tokens, Pictured | None]:
        document = text.document
        if document.tokens:
            return self._marked(document, document.tokens), None
        if not (document.chat and document.chat.pictures and self._pictures):
            if (
                self._pictures
                and document.chat
                and (tokens % NOT_LEARNED == self._pictures.placeholder).any()
            ):
                raise UsageError(f"{document.place}: the chat marks a picture, but has none.")
            return tokens, None
        ids, is_learned, pictured = self._pictures.expand(
            document.place,
            text.text,
            document.chat.pictures,
            tokens % NOT_LEARNED,
            tokens < NOT_LEARNED,
        )
        return _with_marks(ids, is_learned), pictured

    def encode_batch(
        self, batch: list[tuple[Document, bool]]
    ) -> tuple[list[tuple[Tokens, Pictured | None]], collections.Counter[str]]:
        """Each document comes with whether it begins a text. Also returns the batch's notes."""
        self._notes = collections.Counter()
        texts = [self.text_of(document, is_start) for document, is_start in batch]
        return list(map(self._finished, texts, self.encode(texts))), self._notes

    def _with_one_of_each_end(self, text: _Text, tokens: Tokens) -> Tokens:
        """Leaves one first and one last token, whether the text or the tokenizer has brought it."""
        before, after = self._added if text.is_start else ([], [])
        if before and (tokens[len(before) : 2 * len(before)] % NOT_LEARNED).tolist() == before:
            tokens = tokens[len(before) :]
        end, document = self._tokenizer.eos_token_id, text.document
        if end is None or document.chat:
            return tokens
        if after[-1:] == [end]:
            tokens = tokens[:-1]
        if document.goes_on:
            return tokens
        is_written = len(tokens) > 0 and tokens[-1] % NOT_LEARNED == end
        return np.append(tokens[:-1] if is_written else tokens, np.uint32(end))


def _batches(documents: Iterable[Document]) -> Iterator[list[tuple[Document, bool]]]:
    batch: list[tuple[Document, bool]] = []
    size, is_start = 0, True
    for document in _in_parts(documents):
        batch.append((document, is_start))
        pictures = len(document.chat.pictures) if document.chat else 0
        size += document.size() + 64 + _PICTURE_SIZE * pictures
        is_start = not document.goes_on
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch


def tokenise(
    encoder: Encoder, documents: Iterable[Document], notes: collections.Counter[str]
) -> Iterator[tuple[Document, Tokens, Pictured | None]]:
    """Yields documents with their tokens, and adds to `notes`. A long text comes in parts."""
    for batch, (results, own) in on_all_cores(encoder.encode_batch, _batches(documents)):
        for text, count in own.items():
            has_room = text in notes or len(notes) < _MOST_NOTES
            notes[text if has_room else "further fields are not used"] += count
        for (document, _), result in zip(batch, results, strict=True):
            yield document, *result
