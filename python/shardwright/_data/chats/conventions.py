"""How a template begins and ends a reply, and which forms of content it takes.

All of it is found by rendering a few small chats.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwright._data.chats.chat import (
    INSTRUCTING_ROLES,
    REPLYING_ROLE,
    Message,
    are_parts,
    function_of,
    has_picture,
)
from shardwright._data.chats.renderer import TEMPLATE_FAILURES, Renderer, shared_beginning

# Filters such as `upper` and `tojson` leave digits alone.
_TEXT, _OTHER_TEXT = "4815162342", "2718281828"
_QUESTION = {"role": "user", "content": _OTHER_TEXT}
_REPLY = {"role": REPLYING_ROLE, "content": _TEXT}


def _tool_use(arguments: Any, result: Any) -> list[Message]:
    # Some templates insist on an id of nine characters.
    identity = "call00000"
    call = {"id": identity, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        _QUESTION,
        {"role": REPLYING_ROLE, "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": identity, "name": "f", "content": result},
    ]


def _without_open_tag(text: str) -> str:
    """Drops the `<` and the like that two different tags have in common."""
    return re.sub(r"<[^<>\s]*\Z", "", text)


@dataclass(frozen=True)
class Conventions:
    prompt: str
    """What asks the model for a reply. It may go on into the reply, as by opening its reasoning."""
    header: str
    """The part of that which earlier replies begin with too."""
    closing: str
    """What follows a reply's text in its turn, up to the first added token."""
    reply_ending: str
    call_ending: str
    """Where nothing closes a turn: the next role's token, after a reply and after a tool call."""
    roles_with_parts: frozenset[str]
    takes_arguments_as_object: bool
    takes_result_as_object: bool

    def header_length(self, turn: str) -> int:
        """Returns how much of a reply's turn the model is given, and does not write."""
        if turn.startswith(self.prompt):
            return len(self.prompt)
        if turn.startswith(self.header):
            return len(self.header)
        return len(_without_open_tag(shared_beginning(self.header, turn)))

    def adapted(self, message: Message) -> Message:
        """Turns into text what the template would fail on, drop, or print as Python does."""
        changed, content = dict(message), message["content"]
        if are_parts(content):
            if message["role"] not in self.roles_with_parts:
                changed["content"] = "".join(part["text"] for part in content)
        elif not (self.takes_result_as_object or has_picture(content)):
            changed["content"] = _as_text(content)
        if "tool_calls" in message and not self.takes_arguments_as_object:
            changed["tool_calls"] = json.loads(json.dumps(message["tool_calls"]))
            for function in map(function_of, changed["tool_calls"]):
                function["arguments"] = _as_text(function["arguments"])
        return changed


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class _Trials:
    def __init__(self, renderer: Renderer, instructions: Sequence[Message]) -> None:
        # Some templates insist on a system message.
        self._first = [{**message, "content": _OTHER_TEXT} for message in instructions]
        self._renderer = renderer

    def text(self, messages: Sequence[Message], prompts: bool = False) -> str:
        """Renders a chat, and returns nothing if the template refuses it."""
        is_instructed = messages[0]["role"] in INSTRUCTING_ROLES
        with contextlib.suppress(*TEMPLATE_FAILURES):
            return self._renderer.text(
                [*([] if is_instructed else self._first), *messages], prompts
            )
        return ""

    def around_reply(self, messages: Sequence[Message]) -> tuple[str, str, str]:
        """Returns the text before the second message's turn, in it and after it."""
        with contextlib.suppress(*TEMPLATE_FAILURES):
            trace = self._renderer.trace([*self._first, *messages])
            begin, end = trace.turns[len(self._first) + 1][0]
            return trace.text[:begin], trace.text[begin:end], trace.text[end:]
        return "", "", ""

    def takes_parts(self, role: str) -> bool:
        def text_with(content: Any) -> str:
            message = {"role": role, "content": content}
            if role == "tool":
                return self.text(_tool_use({}, content))
            if role in INSTRUCTING_ROLES:
                return self.text([message, _QUESTION])
            return self.text([message] if role == "user" else [_QUESTION, message])

        text = text_with([{"type": "text", "text": _TEXT}])
        return _TEXT in text and text.count("text") <= text_with(_TEXT).count("text")

    def takes_object(self, messages: Sequence[Message]) -> bool:
        text = self.text(messages)
        return _TEXT in text and repr({"key": _TEXT}) not in text


def conventions_of(
    renderer: Renderer, instructions: Sequence[Message], added_token: re.Pattern[str]
) -> Conventions:
    def first_token(text: str) -> str:
        return found[0] if (found := added_token.match(text.lstrip())) else ""

    trials = _Trials(renderer, instructions)
    before, last_turn, _ = trials.around_reply([_QUESTION, _REPLY])
    _, turn, after = trials.around_reply([_QUESTION, _REPLY, _QUESTION, _REPLY])
    turn = turn or last_turn
    asking = trials.text([_QUESTION], True)
    if asking == trials.text([_QUESTION]):
        prompt = turn.partition(_TEXT)[0]
    else:
        prompt = asking[len(before) :] if asking.startswith(before) else ""
    header = (
        prompt if turn.startswith(prompt) else _without_open_tag(shared_beginning(prompt, turn))
    )
    closing = turn.partition(_TEXT)[2].strip()
    if found := added_token.search(closing):
        closing = closing[: found.end()]

    takes_arguments = trials.takes_object(_tool_use({"key": _TEXT}, _OTHER_TEXT))
    arguments = {} if takes_arguments else "{}"
    after_call = trials.around_reply(_tool_use(arguments, _TEXT))[2]
    return Conventions(
        prompt,
        header,
        closing,
        reply_ending=first_token(after),
        call_ending=first_token(after_call) or first_token(after),
        roles_with_parts=frozenset(
            filter(trials.takes_parts, (*INSTRUCTING_ROLES, "user", REPLYING_ROLE, "tool"))
        ),
        takes_arguments_as_object=takes_arguments,
        takes_result_as_object=trials.takes_object(_tool_use(arguments, {"key": _TEXT})),
    )
