"""Documents as tokens, each marked as learned or not."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from shardwright._data.readers.documents import REPLYING_ROLE, Document
from shardwright._job.errors import UsageError

# Set in a token that is read but not predicted, as a prompt's are.
NOT_LEARNED = 1 << 31
# A tokenizer takes a few hundred bytes for each token of the texts that it is given together.
_CHARACTERS_AT_ONCE = 1 << 17
_LONGEST_PART = 1 << 15
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}\n{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt else '' }}"
)


@dataclass
class _Text:
    document: Document
    text: str
    is_start: bool
    """Whether the tokenizer should add what a text begins with. A chat's template has done so."""
    learned: list[tuple[int, int]] | None = None
    """Ranges of characters, or None for all."""


def _render_chat(tokenizer: Any, document: Document) -> _Text:
    """Renders a chat, and marks each reply from the end of its prompt to its closing token."""
    messages = list(document.messages)

    def render(count: int, prompts: bool = False) -> str:
        text: str = tokenizer.apply_chat_template(
            messages[:count],
            chat_template=None if tokenizer.chat_template else _PLAIN_CHAT,
            add_generation_prompt=prompts,
            tokenize=False,
        )
        return text

    text, replies = render(len(messages)), [(0, 0)]
    for index, message in enumerate(messages):
        # Nothing asks for a reply that opens the chat.
        if message["role"] != REPLYING_ROLE or index < max(document.prompt_messages, 1):
            continue
        asked = os.path.commonprefix([render(index, True), text])  # noqa: RUF071
        begin = max(len(asked), replies[-1][1])
        end = len(through := render(index + 1).rstrip())
        if not text.startswith(through):
            # Some templates rewrite earlier replies, as by leaving out their reasoning.
            content = message["content"].rpartition("</think>")[2].strip()
            if (begin := text.find(content, begin)) < 0:
                raise ValueError(f"it changes message {index + 1}, which then cannot be found")
            end = begin + len(content)
            rest = text[end:].lstrip()
            marks = [token for token in tokenizer.added_tokens_encoder if rest.startswith(token)]
            end = len(text) - len(rest) + max(map(len, marks)) if marks else end
        replies.append((begin, end))
    return _Text(document, text, not tokenizer.chat_template, replies[1:])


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


def _text_of(tokenizer: Any, document: Document, is_start: bool) -> _Text:
    if document.messages:
        try:
            return _render_chat(tokenizer, document)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise UsageError(f"{document.place}: the chat template fails: {error}") from error
    text = document.prompt + document.text
    learned = [(len(document.prompt), len(text))] if document.prompt else None
    return _Text(document, text, is_start, learned)


def _finish(tokenizer: Any, text: _Text, ids: list[int], offsets: Any) -> NDArray[np.uint32]:
    end, document = tokenizer.eos_token_id, text.document
    has_end = end is not None and not document.messages
    # Some tokenizers add it themselves, and one that is written within a text must stay.
    is_written = document.goes_on and text.text.endswith(tokenizer.eos_token or "")
    if has_end and ids[-1:] == [end] and not is_written:
        ids = ids[:-1]
    tokens = np.array(ids, np.uint32)
    if text.learned is not None:
        spans = np.array(offsets[: len(ids)], np.int64).reshape(-1, 2)
        is_learned = np.zeros(len(ids), bool)
        for begin, stop in text.learned:
            is_learned |= (spans[:, 1] > begin) & (spans[:, 0] < stop)
        tokens[~is_learned] |= NOT_LEARNED
    return np.append(tokens, np.uint32(end)) if has_end and not document.goes_on else tokens


def _encode(tokenizer: Any, texts: list[_Text]) -> list[NDArray[np.uint32]]:
    results = {}
    for is_start in {text.is_start for text in texts}:
        places = [place for place, text in enumerate(texts) if text.is_start == is_start]
        marked = next((texts[place] for place in places if texts[place].learned is not None), None)
        if marked and not getattr(tokenizer, "is_fast", False):
            raise UsageError(
                f"{marked.document.place}: this tokenizer cannot tell where a reply begins. Use "
                "one that has a tokenizer.json, or plain text."
            )
        encoded = tokenizer(
            [texts[place].text for place in places],
            add_special_tokens=is_start,
            return_offsets_mapping=marked is not None,
            return_attention_mask=False,
            verbose=False,
        )
        for row, place in enumerate(places):
            offsets = marked and encoded["offset_mapping"][row]
            results[place] = _finish(tokenizer, texts[place], encoded["input_ids"][row], offsets)
    return [results[place] for place in range(len(texts))]


def tokenise(
    tokenizer: Any, documents: Iterable[Document]
) -> Iterator[tuple[NDArray[np.uint32], bool]]:
    """Yields arrays of tokens, each with whether its document ends there."""
    texts: list[_Text] = []
    size, is_start = 0, True

    def flush() -> Iterator[tuple[NDArray[np.uint32], bool]]:
        ends = [not text.document.goes_on for text in texts]
        return zip(_encode(tokenizer, texts), ends, strict=True)

    for document in _in_parts(documents):
        texts.append(_text_of(tokenizer, document, is_start))
        size, is_start = size + len(texts[-1].text) + 64, not document.goes_on
        if size >= _CHARACTERS_AT_ONCE:
            yield from flush()
            texts, size = [], 0
    yield from flush()
