"""A chat in the form that templates take, made from the values of a record."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardwright._job.errors import UsageError

Message: TypeAlias = Mapping[str, Any]
# A file's path, or its content.
Picture: TypeAlias = str | bytes

REPLYING_ROLE = "assistant"
INSTRUCTING_ROLES = ("system", "developer")
KNOWN_ROLES = (*INSTRUCTING_ROLES, "user", REPLYING_ROLE, "tool", "function", "ipython")
# The fields of a record that belong to its chat, besides the messages.
CHAT_FIELDS = ("system", "tools", "documents", "chat_template_kwargs")
# Other parts, such as a thought or a picture with its caption, must not pass for what is said.
_TEXT_TYPES = (None, "text", "input_text", "output_text")
# What templates take for a picture. Only this very object passes for one.
PICTURE_PART = {"type": "image"}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    learned: Sequence[bool]
    """For each message, whether it is a reply that should be learned."""
    variables: Mapping[str, Any]
    """What the template gets besides the messages, such as the tools."""
    pictures: Sequence[Picture] = ()

    def size(self) -> int:
        return len(json.dumps([self.messages, self.variables], ensure_ascii=False))

    def instructions(self) -> Sequence[Message]:
        """Returns the system messages that the chat begins with."""
        roles = (message["role"] for message in self.messages)
        others = (index for index, role in enumerate(roles) if role not in INSTRUCTING_ROLES)
        return self.messages[: next(others, len(self.messages))]


def normalised(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def without_surrogates(text: str) -> str:
    """Replaces halves of surrogate pairs, which JSON can spell and no tokenizer takes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def are_parts(content: Any) -> bool:
    """Says whether a message's content is a list of parts that are all text."""
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in parts
    )


def has_picture(content: Any) -> bool:
    return isinstance(content, list) and PICTURE_PART in content


def function_of(call: Any) -> Any:
    """Returns the object with a tool call's name and arguments, which may be the call itself."""
    return call.get("function") or call


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:60]


def parsed(place: str, name: str, value: Any) -> Any:
    """Parses a string that holds a JSON object or array, as a table's cell must."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place}: '{name}' is not valid JSON: {error}.") from error


def _objects(place: str, name: str, value: Any) -> list[dict[str, Any]]:
    value = parsed(place, name, value)
    found = [parsed(place, name, item) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in found):
        raise UsageError(f"{place}: '{name}' is {_shown(value)}, not a list of objects.")
    return found


def _as_call(place: str, call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UsageError(
            f"{place}: expected tool calls such as "
            '{"function": {"name": "...", "arguments": {}}}, '
            f"not {_shown(call)}."
        )
    # OpenAI's files hold the arguments as a string, which a template would encode again.
    arguments = parsed(place, "arguments", function.get("arguments"))
    changed: dict[str, Any] = function | {"arguments": arguments if is_filled(arguments) else {}}
    return changed if function is call else call | {"function": changed}


def _as_content(place: str, role: str, content: Any) -> Any:
    # A tool's result may be any value.
    if isinstance(content, str) or role == "tool":
        return content
    if isinstance(content, list):
        parts = [part if isinstance(part, dict) else {"text": part} for part in content]
        texts = [part for part in parts if part is not PICTURE_PART]
        if all(
            isinstance(part.get("text"), str) and part.get("type") in _TEXT_TYPES for part in texts
        ):
            return [own if own is PICTURE_PART else own | {"type": "text"} for own in parts] or ""
    raise UsageError(
        f"{place}: 'content' is {_shown(content)}, not a string or a list of parts such as "
        '{"type": "text", "text": "..."}. Only text can be learned, pictures need a model '
        "that sees them, and reasoning goes into 'reasoning_content'."
    )


def _as_message(place: str, given: Any) -> dict[str, Any]:
    given = parsed(place, "messages", given)
    fields = given.items() if isinstance(given, dict) else ()
    # Tables give every message the fields that any has.
    message = {normalised(name): value for name, value in fields if value is not None}
    # OpenAI's earlier files have one call under this name.
    if is_filled(message.get("function_call")) and not is_filled(message.get("tool_calls")):
        message["tool_calls"] = {"type": "function", "function": message.pop("function_call")}
    has_content = "content" in message or "tool_calls" in message
    if not has_content and any(normalised(name) == "content" for name, _ in fields):
        # A null is no reply, and the model should not learn to say nothing.
        message, has_content = message | {"weight": 0}, True
    if "role" not in message or not has_content:
        raise UsageError(
            f'{place}: expected messages such as {{"role": "user", "content": "..."}}.'
        )
    role = message["role"] = normalised(message["role"])
    message["content"] = _as_content(place, role, message.get("content", ""))
    # Templates take the key alone for a sign that there are calls.
    calls = parsed(place, "tool_calls", message.pop("tool_calls", None))
    if is_filled(calls):
        if role != REPLYING_ROLE:
            raise UsageError(
                f"{place}: a message of {role!r} has tool calls, which would not be learned. Give "
                f"it the role '{REPLYING_ROLE}'."
            )
        message["tool_calls"] = [
            _as_call(place, call) for call in _objects(place, "tool_calls", calls)
        ]
    return message


def _has_weight(place: str, weight: Any) -> bool:
    if weight not in (0, 1, "0", "1", ""):
        raise UsageError(
            f"{place}: a message has the 'weight' {_shown(weight)}. It can be 1, to learn a reply, "
            "or 0."
        )
    return weight not in (0, "0")


def _variables(place: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if is_filled(given := fields.get("chat_template_kwargs")):
        for settings in _objects(place, "chat_template_kwargs", given):
            variables |= settings
    for name in ("tools", "documents"):
        if is_filled(given := parsed(place, name, fields.get(name))):
            variables[name] = _objects(place, name, given)
    return variables


def _as_json(place: str, value: Any) -> Any:
    try:
        return json.loads(without_surrogates(json.dumps(value, ensure_ascii=False)))
    except (TypeError, RecursionError) as error:
        raise UsageError(
            f"{place}: a chat can hold only what JSON can ({error}). Store it as a string of JSON."
        ) from error


def chat_of(place: str, prompt: list[Any], rest: list[Any], fields: Mapping[str, Any]) -> Chat:
    """Makes a chat of two lists of messages, and those of `CHAT_FIELDS` that a record has.

    The replies in `prompt` are not learned. A UsageError names the `place` and what is wrong.
    """
    messages = [_as_message(place, message) for message in prompt + rest]
    weights = [_has_weight(place, message.pop("weight", 1)) for message in messages]
    learned = [
        has_weight and index >= len(prompt) and message["role"] == REPLYING_ROLE
        for index, (message, has_weight) in enumerate(zip(messages, weights, strict=True))
    ]
    if is_filled(fields.get("system")):
        system = _as_message(place, {"role": "system", "content": fields["system"]})
        if messages[0]["role"] not in INSTRUCTING_ROLES:
            messages, learned = [system, *messages], [False, *learned]
        elif not is_filled(messages[0]["content"]):
            messages[0]["content"] = system["content"]
        elif messages[0]["content"] != system["content"]:
            raise UsageError(
                f"{place}: 'system' differs from the system message that the chat begins with. "
                "Keep one of them."
            )
    roles = {message["role"] for message in messages}
    if REPLYING_ROLE not in roles and (unknown := sorted(roles.difference(KNOWN_ROLES))):
        raise UsageError(
            f"{place}: there is nothing to predict, since this chat has {unknown} but no "
            f"'{REPLYING_ROLE}'. Give the replies that role."
        )
    return Chat(_as_json(place, messages), learned, _as_json(place, _variables(place, fields)))
