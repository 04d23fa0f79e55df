"""The documents in a file: plain text, a prompt with its completion, a chat, or tokens."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardwright._data.chats.chat import (
    CHAT_FIELDS,
    Chat,
    Picture,
    chat_of,
    is_filled,
    normalised,
    without_surrogates,
)
from shardwright._data.chats.dialects import alpaca_messages, is_null, with_roles
from shardwright._data.chats.pictures import PICTURE_FIELDS, take_pictures
from shardwright._data.readers import records
from shardwright._data.readers.data_files import kind_of
from shardwright._data.readers.given_tokens import TOKEN_FIELDS, GivenTokens, given_tokens
from shardwright._data.readers.text_files import chunks_of, too_large
from shardwright._data.samples import IDS, LABELS
from shardwright._job.errors import UsageError

# A text file is tokenised in parts of about this many characters.
_PART = 1 << 16
_CHATS = ("messages", "conversations", "conversation")
_INSTRUCTION = "instruction"
# Data in the manner of Alpaca and Dolly spreads one prompt over these.
_PROMPT_PARTS = ("instruction", "input", "context")


@dataclass(frozen=True)
class Document:
    place: str
    text: str = ""
    prompt: str = ""
    """It comes before the text, and is not learned."""
    chat: Chat | None = None
    tokens: GivenTokens | None = None
    goes_on: bool = False
    """Whether the next Document continues this one."""
    unused_fields: tuple[str, ...] = ()
    """The fields of its record that hold something, and are no part of it."""
    null_field: str | None = None
    """The field that should hold it, if its record is passed over because that is null."""
    file: Path | None = None

    def size(self) -> int:
        if self.tokens:
            return len(self.tokens.ids)
        return self.chat.size() if self.chat else len(self.text) + len(self.prompt)


@dataclass(frozen=True)
class Fields:
    """Where records keep their documents. None stands for the usual names."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    takes_pictures: bool = False

    def _options(self) -> list[list[str]]:
        pair = [self.prompt or "prompt", self.completion or "completion"]
        if self.text or self.prompt or self.completion:
            return [[self.text]] if self.text else [pair]
        alpaca = [[_INSTRUCTION, "output"], [_INSTRUCTION, "response"]]
        return [["text"], [_CHATS[0]], pair, *([name] for name in _CHATS[1:]), *alpaca, [IDS]]

    def candidates(self, place: str, names: Sequence[str]) -> list[str]:
        """Returns the columns that any row of a table may keep a part of its document in."""
        self.choose(place, names)
        wanted = {normalised(name) for option in self._options() for name in option}
        wanted.update(CHAT_FIELDS, _PROMPT_PARTS, ["history"], PICTURE_FIELDS * self.takes_pictures)
        wanted.update(TOKEN_FIELDS)
        return [name for name in names if normalised(name) in wanted]

    def choose(self, place: str, names: Sequence[str]) -> list[str]:
        """Returns one name for a text or a chat, or two for a prompt and its completion."""
        options = self._options()
        missing = options[0]
        for option in options:
            found = [
                [name for name in names if name == wanted]
                or [name for name in names if normalised(name) == normalised(wanted)]
                for wanted in option
            ]
            if clashing := next((matches for matches in found if len(matches) > 1), None):
                raise UsageError(
                    f"{place}: the fields {clashing} cannot be told apart. Rename one."
                )
            if all(found):
                return [matches[0] for matches in found]
            if any(found) and missing is options[0]:
                missing = [option[found.index([])]]
        raise UsageError(
            f"{place}: there is no {' and '.join(map(repr, missing))}, only "
            f"{[name[:40] for name in names[:20]]}. Choose with --text-field, or with "
            "--prompt-field and --completion-field."
        )


def _as_text(place: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        shown = json.dumps(value, default=str)[:40]
        raise UsageError(f"{place}: '{name}' is {shown}, not a string.")
    return without_surrogates(value)


def _fields_in_use(place: str, record: dict[str, Any], fields: Fields) -> list[str]:
    """Chooses among the fields that are filled, since a table gives each row all its columns."""
    absent: Sequence[object]
    for absent in ((None, "", []), (None,)):
        with contextlib.suppress(UsageError):
            return fields.choose(place, [name for name in record if record[name] not in absent])
    return fields.choose(place, list(record))


def _decoded_if_chat(value: Any) -> Any:
    """Parses a string that holds messages as JSON, as a table's cell must."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            listed = json.loads(value)
            if any(
                isinstance(message, dict) and {"role", "from"} & set(map(normalised, message))
                for message in listed
            ):
                return listed
    return value


def _holds_ids(name: str, value: Any) -> bool:
    if isinstance(value, str):
        is_listed = normalised(name) != "text" and re.fullmatch(r"\[\d+(, ?\d+)+\]", value)
        return bool(is_listed) or normalised(name) == IDS
    return normalised(name) == IDS or (
        type(value) is list and bool(value) and type(value[0]) is int
    )


def _null_among(record: dict[str, Any], prompt: Sequence[str], name: str) -> str | None:
    """Names the field without which a record has no document. A table's null is an empty cell."""
    value = record[name]
    needs_value = prompt or normalised(name) in (*_CHATS, IDS)
    if value is None or (needs_value and isinstance(value, str) and not value.strip()):
        return name
    if not prompt and _holds_ids(name, value):
        return next(
            (own for own in record if normalised(own) == LABELS and record[own] in (None, "")), None
        )
    is_spread = prompt and normalised(prompt[0]) in _PROMPT_PARTS
    parts = [own for own in record if normalised(own) in _PROMPT_PARTS] if is_spread else prompt
    return prompt[0] if prompt and all(record[own] is None for own in parts) else None


def _document_of(place: str, record: Any, fields: Fields, folder: Path) -> Document:
    if not isinstance(record, dict):
        raise UsageError(
            f'{place}: expected an object such as {{"{fields.text or "text"}": "..."}}.'
        )
    chosen = *prompt, name = _fields_in_use(place, record, fields)
    others = [other for other in record if other not in chosen and is_filled(record[other])]

    def take(wanted: str) -> Any:
        """Returns another field's value, and counts the field as used."""
        found = next((other for other in others if normalised(other) == wanted), None)
        return None if found is None else record[others.pop(others.index(found))]

    def whole_prompt() -> str:
        own = _as_text(place, prompt[0], "" if record[prompt[0]] is None else record[prompt[0]])
        if normalised(prompt[0]) not in _PROMPT_PARTS:
            return own
        parts = {part: take(part) for part in _PROMPT_PARTS} | {normalised(prompt[0]): own}
        filled = {part: value for part, value in parts.items() if value not in (None, "")}
        return "\n\n".join(_as_text(place, part, value) for part, value in filled.items())

    if null_field := _null_among(record, prompt, name):
        return Document(place, null_field=null_field)
    if not prompt and _holds_ids(name, record[name]):
        tokens = given_tokens(place, name, record[name], take)
        return Document(place, tokens=tokens, unused_fields=tuple(others))
    value = record[name] if normalised(name) == "text" else _decoded_if_chat(record[name])
    asked = _decoded_if_chat(record[prompt[0]]) if prompt else []
    if prompt and not isinstance(asked, list):
        asked = whole_prompt()
    if (
        prompt
        and not fields.prompt
        and normalised(prompt[0]) == _INSTRUCTION
        and not isinstance(asked, list)
    ):
        if not is_filled(asked):
            return Document(place, null_field=prompt[0])
        reply = _as_text(place, name, record[name])
        asked, value = [], alpaca_messages(place, take("history"), str(asked), reply)
    is_chat = isinstance(asked, list) if prompt else normalised(name) in _CHATS
    if not (is_chat or isinstance(value, list)):
        text = _as_text(place, name, value)
        return Document(place, text, str(asked or ""), unused_fields=tuple(others))
    if isinstance(asked, str):
        asked = [{"role": "user", "content": asked}]
    if not isinstance(value, list):
        is_reply = prompt and isinstance(value, str)
        value = [{"role": "assistant", "content": value} if is_reply else value]
    if not asked + value:
        return Document(place)
    messages, pictures = with_roles(place, asked + value), list[Picture]()
    if any(is_null(message, "user") for message in messages):
        return Document(place, null_field="question")
    prompt_length = sum(not is_null(message, "system") for message in messages[: len(asked)])
    if not (messages := [message for message in messages if not is_null(message, "system")]):
        return Document(place)
    if fields.takes_pictures:
        listed = next(filter(is_filled, map(take, PICTURE_FIELDS)), None)
        messages, pictures = take_pictures(place, messages, listed, folder)
    own = {field: take(field) for field in CHAT_FIELDS}
    chat = chat_of(place, messages[:prompt_length], messages[prompt_length:], own)
    return Document(place, chat=replace(chat, pictures=pictures), unused_fields=tuple(others))


def _unwrapped(found: records.Records, fields: Fields) -> records.Records:
    """Yields the records, also if the file's only object wraps them, as {"data": [...]} does."""
    first = list(itertools.islice(found, 2))
    for place, record in itertools.chain(first, found):
        values = record.values() if isinstance(record, dict) and len(first) == 1 else ()
        lists = [
            value
            for value in values
            if isinstance(value, list) and value and type(value[0]) is dict
        ]
        try:
            if len(lists) == 1:
                fields.choose(place, list(record))
        except UsageError:
            # Under these names they are reported as not used.
            beside = {
                f"{name}, beside the records": value
                for name, value in record.items()
                if value is not lists[0]
            }
            for number, entry in enumerate(lists[0], 1):
                yield f"{place}, entry {number}", entry | beside if type(entry) is dict else entry
        else:
            yield place, record


def _parts_of_text(path: Path) -> Iterator[Document]:
    """Yields a text file in parts, without the blank lines before and after the text."""
    part: list[str] = []
    size = 0
    for _, chunk in chunks_of(path, _PART):
        if size >= _PART and chunk.strip():
            yield Document(str(path), "".join(part), goes_on=True)
            part, size = [], 0
        if part or chunk.strip():
            part.append(chunk)
            size += len(chunk)
    if part:
        yield Document(str(path), "".join(part).rstrip())


def documents_in(path: Path, fields: Fields, limit: int) -> Iterator[Document]:
    """Yields a file's documents, and refuses a record of more than `limit` characters."""
    kind = kind_of(path, limit)
    if kind == "text":
        yield from _parts_of_text(path)
        return
    found = {
        "json lines": functools.partial(records.json_lines, path, limit),
        "json": functools.partial(records.json_values, path, limit),
        "table": functools.partial(records.table_rows, path, limit, fields.choose),
        "parquet": functools.partial(records.columnar_rows, path, kind, fields.candidates),
        "arrow": functools.partial(records.columnar_rows, path, kind, fields.candidates),
    }[kind]()
    may_be_wrapped = ".json" in map(str.lower, path.suffixes)
    for place, record in _unwrapped(found, fields) if may_be_wrapped else found:
        document = _document_of(place, record, fields, path.parent)
        if document.size() > limit:
            raise too_large(place, limit)
        has_text = document.text.strip() or document.prompt.strip()
        if has_text or document.chat or document.tokens or document.null_field:
            yield document


def help_topics() -> Iterator[Document]:
    from pydoc_data.topics import topics

    return (Document(f"Python's help on {name}", text) for name, text in topics.items())
