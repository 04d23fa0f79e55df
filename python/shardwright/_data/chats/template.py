"""A chat as the text that the tokenizer's template makes of it, with the spans that are learned."""

import bisect
import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from shardwright._data.chats.chat import REPLYING_ROLE, Chat, are_parts, is_filled
from shardwright._data.chats.conventions import Conventions, conventions_of
from shardwright._data.chats.dates import with_date
from shardwright._data.chats.field_use import LabelledChat
from shardwright._data.chats.renderer import TEMPLATE_FAILURES, Renderer
from shardwright._data.chats.tracing import Span, Trace
from shardwright._data.readers.text_files import lines_of
from shardwright._job.errors import UsageError

# For a tokenizer that has no template.
_PLAIN = (
    "{% if tools %}tools:\n{{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ '\n' if message.content or not loop.first }}"
    "{{ (call.function or call) | tojson }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}\n{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt else '' }}"
)
_LONGEST_TEMPLATE_LINE = 1 << 20
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class RenderedChat:
    text: str
    learned: list[Span]
    """Ranges of characters, in order and apart."""
    has_marks: bool
    """Whether the template's own marks gave them."""


def set_chat_template(tokenizer: Any, path: Path) -> None:
    """Gives the tokenizer the template in a Jinja file, or in a JSON file's "chat_template"."""
    source = "".join(line for _, line in lines_of(path, _LONGEST_TEMPLATE_LINE))
    try:
        if path.suffix.lower() == ".json":
            source = json.loads(source)["chat_template"]
        if not isinstance(source, str) or "messages" not in source:
            raise ValueError("it does not use `messages`")
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"{path} is no chat template ({error}). --chat-template takes a Jinja file, or a JSON "
            'file with one template as "chat_template".'
        ) from error
    try:
        Renderer(tokenizer, source, {}).text([{"role": "user", "content": ""}])
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.message}") from error
    except TEMPLATE_FAILURES:
        # A template may well refuse this chat, and take those of the data.
        pass
    tokenizer.chat_template = source


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for begin, end in sorted(span for span in spans if span[0] < span[1]):
        if joined and begin <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((begin, end))
    return joined


def _marks_by_reply(chat: Chat, trace: Trace) -> dict[int, list[Span]]:
    """Gives each reply the marked text from its turn's beginning to the next reply's."""
    replies = sorted(
        (spans[0][0], index)
        for index, spans in trace.turns.items()
        if chat.messages[index]["role"] == REPLYING_ROLE
    )
    edges = [0, *(begin for begin, _ in replies[1:]), len(trace.text)]
    begins, ends = zip(*trace.marks, strict=True)
    return {
        index: [
            (max(begin, low), min(end, high))
            for begin, end in trace.marks[
                bisect.bisect_right(ends, low) : bisect.bisect_left(begins, high)
            ]
        ]
        for (_, index), low, high in zip(replies, edges, edges[1:], strict=False)
    }


def _lost_by_joining(chat: Chat, conventions: Conventions) -> Iterator[str]:
    """Names what parts hold beside their text, where the template gets only that text."""
    for message in chat.messages:
        if are_parts(message["content"]) and message["role"] not in conventions.roles_with_parts:
            for part in message["content"]:
                others = sorted(part.keys() - {"type", "text"})
                yield from (name for name in others if is_filled(part[name]))


class ChatTemplate:
    """Renders chats for one tokenizer. Its methods raise one of `TEMPLATE_FAILURES`."""

    def __init__(self, tokenizer: Any, date: str) -> None:
        self._tokenizer, self._date = tokenizer, date
        self._conventions: dict[str, Conventions] = {}
        self._needs_parts: dict[str, bool] = {}

    @functools.cached_property
    def _added_token(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self._tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def render(self, chat: Chat, note: Callable[[str], object] | None = None) -> RenderedChat:
        """Renders a chat. With `note`, it also checks and tells what becomes of each field."""
        renderer = self._renderer_for(chat)
        conventions = self._conventions_for(chat, renderer)
        given = self.as_given(chat)
        rendered = self._render(given, renderer, conventions)
        if note is not None:
            for name in _lost_by_joining(chat, conventions):
                note(f"the field {name[:60]!r} of a content's part is not used")
            for text in self._notes(given, renderer, conventions):
                note(text)
        return rendered

    def as_given(self, chat: Chat) -> Chat:
        """Returns the chat in the form that the template gets."""
        conventions = self._conventions_for(chat, self._renderer_for(chat))
        # Nothing asks for a reply that opens the chat.
        learned = [False, *chat.learned[1:]]
        return Chat(list(map(conventions.adapted, chat.messages)), learned, chat.variables)

    def _renderer_for(self, chat: Chat) -> Renderer:
        source = _PLAIN
        if self._tokenizer.chat_template:
            source = self._tokenizer.get_chat_template(None, chat.variables.get("tools"))
        renderer = Renderer(self._tokenizer, with_date(source, self._date), chat.variables)
        if source not in self._needs_parts:
            self._needs_parts[source] = renderer.takes_only_parts()
        return replace(renderer, needs_parts=self._needs_parts[source])

    def _conventions_for(self, chat: Chat, renderer: Renderer) -> Conventions:
        settings = {
            name: name in ("tools", "documents") or value for name, value in chat.variables.items()
        }
        instructions = chat.instructions()[:1]
        key = json.dumps([settings, [message["role"] for message in instructions]])
        if key not in self._conventions:
            # Each record may have settings of its own.
            if len(self._conventions) > 1000:
                self._conventions.clear()
            self._conventions[key] = conventions_of(renderer, instructions, self._added_token)
        return self._conventions[key]

    def _notes(self, chat: Chat, renderer: Renderer, conventions: Conventions) -> Iterator[str]:
        if not self._tokenizer.chat_template:
            yield "without a --chat-template or the tokenizer's own, chats are plain text"
        if chat.messages[0]["role"] == REPLYING_ROLE:
            yield "a reply that opens its chat has no prompt, and is not learned"
        if any(chat.learned) and not (conventions.closing or conventions.reply_ending):
            yield "the chat template has no token that ends a reply"
        labelled = LabelledChat(chat)
        try:
            renderer = replace(renderer, variables=labelled.chat.variables)
            copy = self._render(labelled.chat, renderer, conventions)
        except TEMPLATE_FAILURES:
            yield "it could not be checked whether the chat template uses each field"
        else:
            yield from labelled.notes(renderer.source, copy.text, copy.learned, copy.has_marks)

    def _render(self, chat: Chat, renderer: Renderer, conventions: Conventions) -> RenderedChat:
        trace = renderer.trace(chat.messages)
        marks = _marks_by_reply(chat, trace) if trace.marks else None
        text, learned = trace.text, []
        for index in trace.turns:
            if not chat.learned[index] or (marks is not None and not marks[index]):
                continue
            spans, has_ending = self._spans_of(chat, index, trace, conventions)
            if not has_ending and _SPACE.fullmatch(trace.text, spans[-1][1]):
                # The next role's token would end this reply, and the chat has no next role.
                has_calls = "tool_calls" in chat.messages[index]
                text += conventions.call_ending if has_calls else conventions.reply_ending
                spans[-1], has_ending = (spans[-1][0], len(text)), len(text) > len(trace.text)
            if marks is None:
                learned += spans
                continue
            learned += marks[index]
            marked, closing = text[slice(*marks[index][-1])].rstrip(), conventions.closing
            if has_ending and not (closing and marked.endswith(closing)):
                end = spans[-1][1]
                width = len(closing) if closing and text.endswith(closing, 0, end) else 1
                learned.append((end - width, end))
        return RenderedChat(text, _joined(learned), marks is not None)

    def _spans_of(
        self, chat: Chat, index: int, trace: Trace, conventions: Conventions
    ) -> tuple[list[Span], bool]:
        """Returns what the model writes of a reply's turn, and whether something ends it."""
        text, has_ending = trace.text, True
        spans: list[Span] = []
        for begin, end in trace.turns[index]:
            turn = text[begin:end]
            header = 0 if spans else conventions.header_length(turn)
            if conventions.closing and end not in trace.interruptions:
                spans.append((begin + header, begin + len(turn.rstrip())))
                continue
            following = space.end() if (space := _SPACE.match(text, end)) else end
            token = self._added_token.match(text, following)
            spans.append((begin + header, token.end() if token else end))
            has_ending = token is not None
        # Some templates close the whole chat too.
        is_last = index == len(chat.messages) - 1
        if is_last and text[spans[-1][1] :].strip() == self._tokenizer.eos_token:
            spans[-1] = spans[-1][0], len(text.rstrip())
        return spans, has_ending
