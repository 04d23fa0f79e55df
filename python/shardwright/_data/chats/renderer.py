"""Rendering messages with one template, and finding each reply's turn in the text."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from shardwright._data.chats.chat import REPLYING_ROLE, Message, is_filled
from shardwright._data.chats.tracing import INDEX, Loops, Span, Trace, read_signs, with_signs

# What the code of a template can raise.
TEMPLATE_FAILURES = (
    jinja2.TemplateError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
_TRIAL = "5192837465"
MARKING_ADVICE = (
    "Pass a --chat-template that has {% generation %} and {% endgeneration %} around each reply"
)


def shared_beginning(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    source: str
    variables: Mapping[str, Any]
    needs_parts: bool = False
    """Whether the template passes over a content that is a string, as some for pictures do."""

    def takes_only_parts(self) -> bool:
        def shows(content: Any) -> bool:
            with contextlib.suppress(*TEMPLATE_FAILURES):
                return _TRIAL in self.text([{"role": "user", "content": content}])
            return False

        return not shows(_TRIAL) and shows([{"type": "text", "text": _TRIAL}])

    def text(self, messages: Sequence[Message], prompts: bool = False) -> str:
        """Renders messages, and with `prompts` also what asks the model for a reply."""
        return self._run(self.source, messages, prompts)

    def trace(self, messages: Sequence[Message]) -> Trace:
        """Renders messages, and finds the turns of the replies among them."""
        text = self.text(messages)
        replies = [index for index, entry in enumerate(messages) if entry["role"] == REPLYING_ROLE]
        if not replies:
            return Trace(text)
        # A template may skip a reply that is empty.
        needed = [
            index
            for index in replies
            if is_filled(messages[index]["content"]) or "tool_calls" in messages[index]
        ] or replies
        numbered = [{**message, INDEX: index} for index, message in enumerate(messages)]
        loops: Loops
        for loops in ("direct", "all"):
            trace = self._traced(numbered, loops, text)
            if all(index in trace.turns for index in needed):
                return trace
        trace = self._traced(messages, "none", text)
        if len(trace.marks) == len(replies):
            trace.turns = {index: [mark] for index, mark in zip(replies, trace.marks, strict=True)}
        else:
            trace.turns = {index: [self._added_by(messages, index, text)] for index in replies}
        return trace

    def _run(self, source: str, messages: Sequence[Message], prompts: bool = False) -> str:
        if self.needs_parts:
            messages = [
                {**own, "content": [{"type": "text", "text": own["content"]}]}
                if isinstance(own["content"], str)
                else own
                for own in messages
            ]
        text: str = self.tokenizer.apply_chat_template(
            list(messages),
            chat_template=source,
            add_generation_prompt=prompts,
            tokenize=False,
            **self.variables,
        )
        return text

    def _traced(self, messages: Sequence[Message], loops: Loops, text: str) -> Trace:
        """Returns a trace without turns unless tracing leaves the text exactly as it is."""
        with contextlib.suppress(*TEMPLATE_FAILURES):
            trace = read_signs(self._run(with_signs(self.source, loops), messages))
            if trace.text == text:
                return trace
        return Trace(text)

    def _added_by(self, messages: Sequence[Message], index: int, text: str) -> Span:
        """Finds a turn by rendering the chat up to it, where no loop writes the messages."""
        through = self.text(messages[: index + 1])
        if not text.startswith(through.rstrip()):
            raise ValueError(f"message {index + 1} cannot be found in its text. {MARKING_ADVICE}")
        before = self.text(messages[:index]) if index else ""
        return len(shared_beginning(before, through)), len(shared_beginning(through, text))
