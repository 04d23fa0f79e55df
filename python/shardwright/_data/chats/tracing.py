"""Making a chat template tell which of its text it writes for which message.

The template's loops over the messages, and its own `{% generation %}` blocks, get signs at both
ends. The messages' texts stay as they are, so neither what they hold nor what the template does to
them can mislead it, and one rendering serves all replies.
"""

import functools
import re
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import jinja2

Span: TypeAlias = tuple[int, int]
# "direct" leaves out the loops whose text the template captures, and might then trim or test.
Loops: TypeAlias = Literal["direct", "all", "none"]

# The key under which a traced template expects each message's index.
INDEX = "shardwright_index"
# Halves of surrogate pairs are the only characters that no chat can hold.
_SIGN = re.compile("\ud800(.)(\\d*)\ud800")
_TURN_BEGINS = (
    "{% set shardwright_item = ITEM %}"
    f"{{% set shardwright_turn = shardwright_item.get('{INDEX}', -1) "
    "if shardwright_item is mapping else -1 %}"
    "{% if shardwright_turn >= 0 %}\ud800({{ shardwright_turn }}\ud800{% endif %}"
)
_TURN_ENDS = "{% if shardwright_turn >= 0 %}\ud800)\ud800{% endif %}"
_CAPTURING = ("macro", "call", "filter", "set")


@dataclass
class Trace:
    text: str
    turns: dict[int, list[Span]] = field(default_factory=dict)
    """The text that is written for each message, by its index."""
    interruptions: set[int] = field(default_factory=set)
    """Where a message's text begins within another's, as a tool's result may within its call."""
    marks: list[Span] = field(default_factory=list)
    """The text of the template's `generation` blocks."""


@dataclass
class _Statement:
    opening: str
    body: str = ""
    closing: str = ""
    words: list[str] = field(default_factory=list)
    before: str = ""
    after: str = ""

    def __str__(self) -> str:
        if not (self.before or self.after):
            return self.opening + self.body + self.closing
        # The outer tags keep the statement's own control of the whitespace around it.
        return (
            f"{self.opening} if true %}}{self.before}{{% endif %}}{{% {self.body} %}}"
            f"{self.after}{{% if true %}}{{% endif {self.closing}"
        )


@dataclass
class _Block:
    name: str
    position: int
    exits: list[_Statement] = field(default_factory=list)


def _pieces_of(source: str) -> list[str | _Statement]:
    """Splits a template into its statements and the source between them, without comments."""
    pieces: list[str | _Statement] = []
    statement = None
    for _, kind, value in jinja2.Environment(keep_trailing_newline=True).lex(source):
        if kind == "block_begin":
            pieces.append(statement := _Statement(value))
        elif statement is None:
            pieces.append(" " if kind == "comment" else value)
        elif kind == "block_end":
            statement.closing, statement = value, None
        else:
            statement.body += value
            statement.words += value.split()[:1]
    return pieces


def _item_of(loop: _Statement, body: list[str | _Statement]) -> str:
    """Returns the expression for what an iteration is about, which an index may stand for."""
    position = loop.words.index("in")
    name = [word for word in loop.words[1:position] if word.isidentifier()][-1]
    indexed = re.search(rf"([\w.]+)\[\s*{name}\s*\]", "".join(map(str, body)))
    if loop.words[position + 1] == "range" and indexed:
        return f"{indexed[0]} if {indexed[1]} is defined else none"
    return name


def _trace_loop(pieces: list[str | _Statement], block: _Block, end: int) -> None:
    loop, body = pieces[block.position], pieces[block.position + 1 : end]
    # Templates look ahead for each message, and signs there would grow with the square.
    writes = any(isinstance(piece, str) and piece.strip(" \t\n{#-+}") for piece in body)
    if isinstance(loop, _Statement) and writes:
        loop.after = _TURN_BEGINS.replace("ITEM", _item_of(loop, body))
        for statement in block.exits:
            statement.before = _TURN_ENDS


@functools.lru_cache
def with_signs(source: str, loops: Loops) -> str:
    """Returns a template that also writes the signs that `read_signs` takes."""
    pieces = _pieces_of(source)
    blocks: list[_Block] = []
    for position, piece in enumerate(pieces):
        if isinstance(piece, str):
            continue
        name = piece.words[0]
        if name == "generation":
            piece.after = "\ud800[\ud800"
        elif name == "endgeneration":
            piece.before = "\ud800]\ud800"
        elif name in ("for", "if", *_CAPTURING) and not (name == "set" and "=" in piece.words):
            blocks.append(_Block(name, position))
        elif name in ("continue", "break"):
            next(block for block in blocks[::-1] if block.name == "for").exits.append(piece)
        elif name in ("else", "endfor") and blocks[-1].name == "for":
            block = blocks[-1]
            block.exits.append(piece)
            is_captured = any(outer.name in _CAPTURING for outer in blocks)
            if loops == "all" or (loops == "direct" and not is_captured):
                _trace_loop(pieces, block, position)
            # What follows a loop's `else` is no iteration.
            blocks[-1:] = [_Block("else", position)] if name == "else" else []
        elif blocks and name == "end" + blocks[-1].name.replace("else", "for"):
            blocks.pop()
    return "".join(map(str, pieces))


def read_signs(output: str) -> Trace:
    """Separates the text from the signs. Raises a ValueError if they do not come in pairs."""
    parts = _SIGN.split(output)
    trace = Trace("".join(parts[::3]))
    position = len(parts[0])
    messages: list[int] = []
    marks: list[int] = []
    for sign, number, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        if sign == "(":
            messages.append(int(number))
        elif sign == "[":
            marks.append(position)
        elif not (messages if sign == ")" else marks):
            raise ValueError("it cuts up its own text")
        elif sign == ")":
            messages.pop()
        elif (begin := marks.pop()) < position and not marks:
            trace.marks.append((begin, position))
        end = position + len(text)
        if messages and text:
            spans = trace.turns.setdefault(messages[-1], [])
            spans.append((spans.pop()[0] if spans and spans[-1][1] == position else position, end))
            if messages[-1] != messages[0] and text.strip():
                trace.interruptions.add(position)
        position = end
    if messages or marks:
        raise ValueError("it cuts up its own text")
    trace.turns = {
        index: written
        for index, spans in trace.turns.items()
        if (written := [(begin, end) for begin, end in spans if trace.text[begin:end].strip()])
    }
    return trace
