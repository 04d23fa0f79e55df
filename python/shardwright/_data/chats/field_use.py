"""Finding out which fields of a chat reach the text, and which of them are learned.

A copy of the chat has a label in each field, and is rendered as the chat is.
"""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardwright._data.chats.chat import KNOWN_ROLES, Chat, is_filled
from shardwright._data.chats.renderer import MARKING_ADVICE
from shardwright._data.chats.tracing import Span

# Filters such as `upper` and `tojson` leave digits alone.
_STEM = "90210417365"
_LABEL = re.compile(rf"{_STEM}(\d{{8}})")
# Templates cut texts at tags such as <think>, and so would drop a label that stood before one.
_LEADING_TAGS = re.compile(r"(?:\s|<[^<>\s]*>)*")
# They hold no content, and templates test their values.
_STRUCTURE = ("role", "type", "id", "tool_call_id")


@dataclass(frozen=True)
class _Field:
    name: str
    message: int | None
    labels: range
    """Their numbers. A value without text, such as a number, has none."""


class LabelledChat:
    """A copy of a chat whose texts each have a label near their beginning and one at their end."""

    def __init__(self, chat: Chat) -> None:
        self._fields: list[_Field] = []
        self._label_count = 0
        messages = [
            {name: self._in_message(name, value, index, message) for name, value in message.items()}
            for index, message in enumerate(chat.messages)
        ]
        variables = {
            name: self._labelled(name, value, None, only="name" if name == "tools" else None)
            for name, value in chat.variables.items()
        }
        self.chat = Chat(messages, chat.learned, variables)

    def _in_message(self, name: str, value: Any, index: int, message: Any) -> Any:
        if name in _STRUCTURE or (name == "name" and message["role"] == "tool"):
            return value
        if name == "tool_calls":
            return [self._labelled(name, call, index, only="name") for call in value]
        return self._labelled(name, value, index)

    def _new_label(self) -> str:
        self._label_count += 1
        return f"{_STEM}{self._label_count - 1:08d}"

    def _labelled(self, name: str, value: Any, index: int | None, only: str | None = None) -> Any:
        """Labels the texts within a value, or `only` those under one key."""
        first = self._label_count

        def visit(item: Any, key: str) -> Any:
            if isinstance(item, dict):
                return {inner: visit(item[inner], inner) for inner in item}
            if isinstance(item, list):
                return [visit(entry, key) for entry in item]
            if not isinstance(item, str) or not item.strip() or key in _STRUCTURE:
                return item
            if only not in (None, key):
                return item
            begin = tags.end() if (tags := _LEADING_TAGS.match(item)) else 0
            return item[:begin] + self._new_label() + item[begin:] + self._new_label()

        # A variable such as an effort of reasoning is a setting, whose value templates test.
        is_setting = index is None and name not in ("tools", "documents")
        changed = value if is_setting else visit(value, name)
        if is_filled(value):
            self._fields.append(_Field(name, index, range(first, self._label_count)))
        return changed

    def notes(
        self, source: str, text: str, learned: Sequence[Span], has_marks: bool
    ) -> Iterator[str]:
        """Yields what the summary should name, given what the template `source` made of the copy.

        Raises a ValueError if a reply is lost, or if another role's text would be learned.
        """
        shown, among_learned, begins = set(), set(), [begin for begin, _ in learned]
        for found in _LABEL.finditer(text):
            shown.add(int(found[1]))
            place = bisect.bisect_right(begins, found.start())
            if place and found.start() < learned[place - 1][1]:
                among_learned.add(int(found[1]))
        for field in self._fields:
            name, index = repr(field.name), field.message
            if index is not None:
                name += f" of {self.chat.messages[index]['role']} messages"
            is_used = not shown.isdisjoint(field.labels) if field.labels else field.name in source
            if not (is_used and shown.issuperset(field.labels)):
                yield f"the chat template leaves out {'a part of ' * is_used}{name}"
            if index is None or not field.labels or field.name not in ("content", "tool_calls"):
                continue
            is_learned = not among_learned.isdisjoint(field.labels)
            if not is_used:
                self._expect_dispensable(field.name, index)
            elif is_learned != self.chat.learned[index]:
                if not has_marks:
                    raise ValueError(
                        f"it writes message {index + 1} in the turn of another. {MARKING_ADVICE}"
                    )
                verdict = "learned" if is_learned else "not learned"
                yield f"by the template's own marks, {name} is {verdict}"
        roles = {message["role"] for message in self.chat.messages}
        for role in sorted(roles.difference(KNOWN_ROLES)):
            yield f"messages of the role {role!r} are not learned"

    def _expect_dispensable(self, name: str, index: int) -> None:
        """Refuses the loss of a tool call, or of a reply's text unless a call comes with it."""
        is_beside_call = name == "content" and "tool_calls" in self.chat.messages[index]
        if self.chat.learned[index] and not is_beside_call:
            raise ValueError(
                f"it leaves out '{name}' of message {index + 1}, or some of it, which then cannot "
                "be learned. Pass a --chat-template that renders it"
            )
