"""The chats of ShareGPT and Alpaca, as messages with a role and a content."""

from typing import Any

from shardwright._data.chats.chat import REPLYING_ROLE, is_filled, normalised, parsed
from shardwright._job.errors import UsageError

_CALLER = "function_call"
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), REPLYING_ROLE),
    **dict.fromkeys(("observation", "function_response", "function", "tool"), "tool"),
    "system": "system",
    _CALLER: REPLYING_ROLE,
}


def _with_role(place: str, message: Any) -> Any:
    message = parsed(place, "messages", message)
    fields = (
        {normalised(name): own for name, own in message.items()} if type(message) is dict else {}
    )
    if fields.get("role") is not None or fields.get("from") is None:
        return message
    speaker, value = normalised(fields.pop("from")), fields.pop("value", ...)
    if speaker not in _ROLES or value is ...:
        problem = "no 'value'" if speaker in _ROLES else f"a speaker other than {', '.join(_ROLES)}"
        raise UsageError(f"{place}: a message from {speaker[:40]!r} has {problem}.")
    if speaker != _CALLER:
        return fields | {"role": _ROLES[speaker], "content": value}
    calls = parsed(place, "value", value)
    calls = [
        {"type": "function", "function": call}
        for call in (calls if type(calls) is list else [calls])
    ]
    return fields | {"role": REPLYING_ROLE, "tool_calls": calls}


def with_roles(place: str, messages: list[Any]) -> list[Any]:
    """Translates ShareGPT's `from` and `value`, and leaves other messages as they are."""
    return [_with_role(place, message) for message in messages]


def is_null(message: Any, role: str) -> bool:
    """Says whether a message is of this role, and has a null for its content."""
    fields = (
        {normalised(name): own for name, own in message.items()} if type(message) is dict else {}
    )
    return normalised(fields.get("role")) == role and fields.get("content", "") is None


def alpaca_messages(place: str, history: Any, prompt: str, reply: str) -> list[dict[str, str]]:
    earlier = parsed(place, "history", history) if is_filled(history) else []
    if type(earlier) is not list or any(type(own) is not list or len(own) != 2 for own in earlier):
        raise UsageError(f"{place}: 'history' is a list of pairs of a question and its reply.")
    return [
        {"role": role, "content": text}
        for pair in [*earlier, [prompt, reply]]
        for role, text in zip(("user", REPLYING_ROLE), pair, strict=True)
    ]
