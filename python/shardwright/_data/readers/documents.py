"""The documents in a file: plain text, a prompt with its completion, or a chat."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright._data.readers import records
from shardwright._data.readers.data_files import kind_of
from shardwright._data.readers.text_files import chunks_of, too_large
from shardwright._job.errors import UsageError

# A text file is tokenised in parts of about this many characters.
_PART = 1 << 16
_MESSAGES = "messages"
REPLYING_ROLE = "assistant"


@dataclass(frozen=True)
class Document:
    place: str
    text: str = ""
    prompt: str = ""
    """It comes before the text, and is not learned."""
    messages: Sequence[Mapping[str, Any]] = ()
    prompt_messages: int = 0
    """How many of the first messages are a prompt, whose replies are not learned."""
    goes_on: bool = False
    """Whether the next Document continues this one."""

    def size(self) -> int:
        return (
            len(self.text)
            + len(self.prompt)
            + sum(len(message["content"]) for message in self.messages)
        )


def _normalised(name: object) -> str:
    return str(name).strip().casefold()


@dataclass(frozen=True)
class Fields:
    """Where records keep their documents. None stands for the usual names."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    def _options(self) -> list[list[str]]:
        pair = [self.prompt or "prompt", self.completion or "completion"]
        if self.text or self.prompt or self.completion:
            return [[self.text]] if self.text else [pair]
        return [["text"], [_MESSAGES], pair]

    def candidates(self, place: str, names: Sequence[str]) -> list[str]:
        """Returns the columns that any row of a table may keep its document in."""
        self.choose(place, names)
        wanted = {_normalised(name) for option in self._options() for name in option}
        return [name for name in names if _normalised(name) in wanted]

    def choose(self, place: str, names: Sequence[str]) -> list[str]:
        """Returns one name for a text or a chat, or two for a prompt and its completion."""
        options = self._options()
        missing = options[0]
        for option in options:
            found = [
                [name for name in names if name == wanted]
                or [name for name in names if _normalised(name) == _normalised(wanted)]
                for wanted in option
            ]
            if clashing := next((matches for matches in found if len(matches) > 1), None):
                raise UsageError(
                    f"{place}: the fields {clashing} cannot be told apart. Rename one."
                )
            if all(found):
                return [matches[0] for matches in found]
            if any(found):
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
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _as_message(place: str, given: Any) -> dict[str, Any]:
    fields = given.items() if isinstance(given, dict) else ()
    # Parquet gives every message the fields that any has.
    message = {_normalised(name): value for name, value in fields if value is not None}
    if "role" not in message or not ("content" in message or "tool_calls" in message):
        raise UsageError(
            f'{place}: expected messages such as {{"role": "user", "content": "..."}}.'
        )
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(_as_text(place, "text", part.get("text")) for part in content)
    return message | {
        "role": _normalised(message["role"]),
        "content": _as_text(place, "content", content),
    }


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
                isinstance(message, dict) and "role" in map(_normalised, message)
                for message in listed
            ):
                return listed
    return value


def _document_of(place: str, record: Any, fields: Fields) -> Document:
    if not isinstance(record, dict):
        raise UsageError(
            f'{place}: expected an object such as {{"{fields.text or "text"}": "..."}}.'
        )
    *prompt, name = _fields_in_use(place, record, fields)
    value = record[name] if _normalised(name) == "text" else _decoded_if_chat(record[name])
    asked = _decoded_if_chat(record[prompt[0]]) if prompt else None
    if isinstance(asked, list) and isinstance(value, list):
        messages = [_as_message(place, message) for message in asked + value]
        return Document(place, messages=messages, prompt_messages=len(asked))
    if prompt:
        before = _as_text(place, prompt[0], record[prompt[0]])
        return Document(place, _as_text(place, name, record[name]), before)
    if isinstance(value, list) or _normalised(name) == _MESSAGES:
        listed = value if isinstance(value, list) else [value]
        return Document(place, messages=[_as_message(place, message) for message in listed])
    return Document(place, _as_text(place, name, value))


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
            yield from (
                (f"{place}, entry {number}", entry) for number, entry in enumerate(lists[0], 1)
            )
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
        "parquet": functools.partial(records.parquet_rows, path, fields.candidates),
    }[kind]()
    may_be_wrapped = ".json" in map(str.lower, path.suffixes)
    for place, record in _unwrapped(found, fields) if may_be_wrapped else found:
        document = _document_of(place, record, fields)
        if document.size() > limit:
            raise too_large(place, limit)
        if document.messages or document.text.strip() or document.prompt.strip():
            yield document


def help_topics() -> Iterator[Document]:
    from pydoc_data.topics import topics

    return (Document(f"Python's help on {name}", text) for name, text in topics.items())
