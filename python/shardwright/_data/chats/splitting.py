"""Splitting a long chat into shorter ones, so that each reply keeps its prompt."""

from collections.abc import Callable, Iterator, Sized
from typing import TypeVar

from shardwright._data.chats.chat import INSTRUCTING_ROLES, REPLYING_ROLE, Chat

Tokens = TypeVar("Tokens", bound=Sized)


def _exchange_edges(chat: Chat) -> list[int]:
    """Returns where exchanges begin, and the chat's end.

    An exchange is a question with all that answers it, tool calls and their results included.
    """
    messages = chat.messages
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    edges = [len(chat.instructions())]
    for index in questions[1:]:
        while messages[index - 1]["role"] in INSTRUCTING_ROLES:
            index -= 1
        if messages[index - 1]["role"] == REPLYING_ROLE and "tool_calls" not in messages[index - 1]:
            edges.append(index)
    return [*edges, len(messages)]


def split_chat(
    chat: Chat, length: int, most: int, encode: Callable[[Chat], Tokens]
) -> Iterator[Tokens]:
    """Yields the tokens of chats of whole exchanges, which each have the system text and the tools.

    The whole chat has `length` tokens. Only a part of one exchange can have more than `most`.
    """
    edges = _exchange_edges(chat)
    first, total = 0, len(edges) - 1
    count = max(total * most // length, 1)
    later_instruction: list[int] = []
    while first < total:
        count = min(count, total - first)
        own = range(edges[first], edges[first + count])
        indices = [*range(edges[0]), *later_instruction, *own]
        messages = [chat.messages[index] for index in indices]
        tokens = encode(Chat(messages, [chat.learned[index] for index in indices], chat.variables))
        # Guessing each part's size from the last keeps the work linear in the chat's length.
        fitting = max(count * most // max(len(tokens), 1), 1)
        if len(tokens) <= most or count == 1:
            yield tokens
            first += count
            later_instruction = [
                index for index in own if chat.messages[index]["role"] in INSTRUCTING_ROLES
            ][-1:] or later_instruction
        count = fitting
