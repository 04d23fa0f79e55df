"""Writes the reference's entries, from docstrings and from the command line's grammar.

A page asks for an entry with a line such as `::: parallelize` or `::: shardwright train`. A name or
an option that is not described, or that has no example, is an error.
"""

import argparse
import ast
import functools
import inspect
import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manual_pages import ROOT, Section, all_pages, sections_of

import shardwright as sw
from shardwright import _C
from shardwright._cli.arguments import command_parser, subcommands_of

DIRECTIVE = re.compile(r"^::: (.+)$", re.MULTILINE)
# Users get these from a function, and never call their constructors.
_NOT_CONSTRUCTED = {"CheckpointError", "DTensor", "ParallelStyle", "Placement", "Plan", "Timeline"}
_PAGE_IN_TEXT = re.compile(r"docs/[\w/-]+\.md(?:#[\w-]+)?")
_LONGEST_SIGNATURE = 88


class UndocumentedError(Exception):
    """A public name or an option lacks a part of its entry."""


@dataclass(frozen=True)
class Docstring:
    """The parts of a docstring in Google's style. `example` is code, or else a page's path."""

    text: str
    arguments: dict[str, str]
    attributes: dict[str, str]
    returns: str
    example: str


def parse_docstring(docstring: str) -> Docstring:
    text, *rest = re.split(r"^(Args|Attributes|Returns|Example):", docstring, flags=re.MULTILINE)
    parts = {
        name: textwrap.dedent(body).strip()
        for name, body in zip(rest[::2], rest[1::2], strict=True)
    }

    def items(name: str) -> dict[str, str]:
        lines = re.sub(r"\n +", " ", parts.get(name, "")).splitlines()
        return dict(line.split(": ", 1) for line in lines)

    returns, example = parts.get("Returns", ""), parts.get("Example", "")
    return Docstring(text.strip(), items("Args"), items("Attributes"), returns, example)


@functools.cache
def _stubs() -> dict[str, Any]:
    """Defines the extension's public classes from its stub, which has their signatures."""
    stub = ast.parse(Path(sw.__file__).with_name("_C.pyi").read_text())
    compiled = {name for name in sw.__all__ if getattr(sw, name) is getattr(_C, name, None)}
    public = [node for node in stub.body if getattr(node, "name", None) in compiled]
    names: dict[str, Any] = {}
    exec("\n".join(["from __future__ import annotations", *map(ast.unparse, public)]), names)
    return names


def _public(name: str) -> Any:
    return _stubs().get(name) or getattr(sw, name)


def docstring_of(name: str) -> Docstring:
    """Returns a public name's docstring. That of a class includes its constructor's."""
    target = _public(name)
    docstring = inspect.cleandoc(target.__doc__ or "")
    own = parse_docstring(docstring)
    constructor = target.__init__ if inspect.isclass(target) else None
    if own.arguments or name in _NOT_CONSTRUCTED or not inspect.isfunction(constructor):
        return own
    more = parse_docstring(inspect.cleandoc(constructor.__doc__ or ""))
    text = f"{own.text}\n\n{more.text}".strip()
    return Docstring(text, more.arguments, own.attributes, own.returns, own.example)


@functools.cache
def _sections() -> list[Section]:
    return [section for page in all_pages() for section in sections_of(page, page.read_text())]


def _link(section: Section, page: Path) -> str:
    return f"[{section.title}]({os.path.relpath(section.page, page.parent)}#{section.anchor})"


def _section_at(address: str) -> Section:
    path, _, anchor = address.partition("#")
    for section in _sections():
        if section.page == ROOT / path and anchor in ("", section.anchor):
            return section
    raise UndocumentedError(f"a docstring names {address}, which the manual does not have")


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _prose(text: str, page: Path) -> str:
    """Turns a docstring's text into Markdown, with links to pages and to public names."""
    text = re.sub(r'`[^`]*`|"[^"]*"', lambda found: f"`{found[0].strip('`')}`", text)
    text = _PAGE_IN_TEXT.sub(lambda found: _link(_section_at(found[0]), page), text)
    # Such a name is also that of an argument or of another library's function.
    linked = set(sw.__all__) - {"from_pretrained", "load", "save", "shard"}
    return re.sub(
        r"`(\w+)`",
        lambda found: f"[{found[0]}](#{found[1].lower()})" if found[1] in linked else found[0],
        text,
    )


def _parameters(target: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(target).parameters.values()
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name != "self"
    ]


def _signature(name: str, parameters: list[inspect.Parameter]) -> str:
    def shown(parameter: inspect.Parameter) -> str:
        return re.sub(r"=([A-Z]\w+)\(.+\)$", r"=\1()", str(parameter))

    words = list(map(shown, parameters))
    kinds = [parameter.kind for parameter in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        words.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    text = f"{name}({', '.join(words)})"
    if len(text) > _LONGEST_SIGNATURE:
        lines = textwrap.wrap(", ".join(word.replace(" ", "\0") for word in words), 80)
        text = "\n    ".join([f"{name}(", *lines]).replace("\0", " ") + "\n)"
    return f"```python\n{text}\n```"


def _described(name: str, docstring: Docstring, target: Any, page: Path) -> Iterator[str]:
    """Yields the paragraphs of a function, a class or a method. Without `target`, it is no call."""
    parameters = _parameters(target) if target else []
    described = {word.strip("* ") for names in docstring.arguments for word in names.split(",")}
    if not docstring.text:
        raise UndocumentedError(f"{name} has no docstring")
    if wrong := described ^ {parameter.name for parameter in parameters}:
        raise UndocumentedError(f"the docstring of {name} and its arguments differ: {wrong}")
    if target:
        yield _signature(name, parameters)
    yield _prose(docstring.text, page)
    for kind, items in ("Argument", docstring.arguments), ("Attribute", docstring.attributes):
        rows = [
            [", ".join(f"`{word}`" for word in names.split(", ")), _prose(text, page)]
            for names, text in items.items()
        ]
        if rows:
            yield _table([kind, "Meaning"], rows)
    if docstring.returns:
        yield f"**Returns:** {_prose(docstring.returns, page)}"


def _example(name: str, example: str, page: Path) -> str:
    section = _section_at(example) if _PAGE_IN_TEXT.fullmatch(example) else None
    code = section.code("python", "pycon") if section else example
    if not re.search(rf"\bsw\.{name}\b", code):
        raise UndocumentedError(f"the docstring of {name} has no example that uses sw.{name}")
    if section:
        return f"**Example:** {_link(section, page)}"
    return f"**Example:**\n\n```python\n{code}\n```"


def _members(name: str, page: Path) -> Iterator[str]:
    """Yields the entries of a class's own methods and properties, but not of those it overrides."""
    kind = _public(name)
    for key, member in vars(kind).items():
        is_property = isinstance(member, property)
        is_own = not key.startswith("_") and not hasattr(kind.__base__, key)
        if is_own and (is_property or inspect.isroutine(member)):
            docstring = parse_docstring(inspect.getdoc(getattr(kind, key)) or "")
            yield f"#### `{name}.{key}`"
            yield from _described(
                f"{name}.{key}", docstring, None if is_property else getattr(kind, key), page
            )


def _name_entry(name: str, page: Path) -> Iterator[str]:
    target, docstring = _public(name), docstring_of(name)
    yield f"### `{name}`"
    yield from _described(
        f"sw.{name}", docstring, None if name in _NOT_CONSTRUCTED else target, page
    )
    yield _example(name, docstring.example, page)
    if inspect.isclass(target):
        yield from _members(name, page)


def all_commands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    """Returns a parser and all those below it, by names such as "shardwright checkpoint export"."""
    found = {parser.prog: parser}
    for child in subcommands_of(parser).values():
        found |= all_commands(child)
    return found


def _example_with(flags: list[str], command: str, page: Path) -> str:
    """Links to an example that gives this option, preferably in a section that explains it."""
    option = rf"({'|'.join(flags)})(?![\w-])"

    def gives(section: Section, start: str) -> bool:
        return bool(re.search(rf"{start}\b.* {option}", section.code("sh").replace("\\\n", "")))

    def merit(section: Section) -> tuple[bool, bool, int]:
        mentions = len(re.findall(f"`{option}", section.text))
        return mentions > 0, gives(section, command), mentions

    if not (sections := [section for section in _sections() if gives(section, "shardwright")]):
        raise UndocumentedError(f"no example in the manual gives {flags[0]} to a command")
    return _link(max(sections, key=merit), page)


def _option_row(action: argparse.Action, command: str, page: Path) -> list[str]:
    if not action.help or action.help.startswith("("):
        raise UndocumentedError(f"the help of {command} does not say what {action.dest} is")
    flags, choices = list(action.option_strings), list(map(str, action.choices or ()))
    text = action.help % (vars(action) | {"choices": ", ".join(choices)})
    text = re.sub(r"(?<![\w-])--[a-z][\w-]*", r"`\g<0>`", text)
    # A bar would end the table's cell.
    values = str(action.metavar or "|".join(choices) or action.dest.upper()).split("|")
    value = " or ".join(f"`{word}`" for word in values) + " ..." * (action.nargs == "+")
    if not flags:
        return [value, text, "Above"]
    usage = ", ".join(f"`{flag}`" for flag in flags) + f" {value}" * (action.nargs != 0)
    return [usage, text + " (required)" * action.required, _example_with(flags, command, page)]


def _command_entry(command: str, page: Path) -> Iterator[str]:
    """Yields a table of the command's options, and one more for each group that has a title."""
    positional, usual, *titled = all_commands(command_parser())[command]._action_groups
    groups = {"": positional._group_actions + usual._group_actions}
    for group in titled:
        groups[f"**Options for {group.title}.** {group.description or ''}"] = group._group_actions
    for heading, actions in groups.items():
        rows = [
            _option_row(action, command, page)
            for action in actions
            if not isinstance(action, argparse._HelpAction | argparse._SubParsersAction)
        ]
        yield heading
        yield _table(["Option", "Meaning", "Example"], rows)


def with_entries(page: Path, text: str) -> str:
    """Replaces each directive in a page's text by its entry."""

    def entry(found: re.Match[str]) -> str:
        write = _command_entry if found[1].startswith("shardwright") else _name_entry
        return "\n\n".join(write(found[1], page))

    return DIRECTIVE.sub(entry, text)
