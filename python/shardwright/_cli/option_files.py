"""The options of --config and of a resumed run, as the words that would give them."""

import argparse
import difflib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from shardwright._compat.toml import parse_toml
from shardwright._job.errors import UsageError
from shardwright._job.file_limits import read_limited

VERSION = 1
_PLACES = ("FILE", "DIR")
# Whichever of these counts more takes the place of the other.
_LENGTHS = frozenset({"--steps", "--epochs"})
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _from_yaml(data: bytes) -> list[tuple[str, Any]]:
    """Parses a mapping and keeps its scalars as text, since YAML reads 010 as 8."""
    import yaml

    def value_of(node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        return list(map(value_of, node.value)) if isinstance(node, yaml.SequenceNode) else {}

    try:
        document = yaml.compose(data, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error
    if document is not None and not isinstance(document, yaml.MappingNode):
        raise ValueError("it must map options to their values")
    return [(str(key.value), value_of(value)) for key, value in getattr(document, "value", ())]


def _entries_in(path: Path) -> list[tuple[str, Any]]:
    if path.suffix.lower() == ".toml":
        return list(parse_toml(read_limited(path, "an option file")).items())
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise ValueError("its name must end in .toml, .yaml or .yml")
    return _from_yaml(read_limited(path, "an option file"))


def _words_for(action: argparse.Action, flag: str, value: Any) -> list[str]:
    if action.nargs == 0:
        if (is_on := _TRUTHS.get(str(value).lower())) is None:
            raise ValueError(f"{flag[2:]} is true or false, not {value!r}")
        return (
            [flag]
            if is_on
            else [negation for negation in action.option_strings if negation != flag]
        )
    takes_several = action.nargs in ("+", "*")
    values = value if takes_several and isinstance(value, list) else [value]
    if any(isinstance(item, list | dict | bool | None) for item in values):
        raise ValueError(f"{flag[2:]} takes {'a list or ' * takes_several}one number or text")
    texts = [
        str(Path(item).expanduser()) if str(item).startswith("~/") else str(item) for item in values
    ]
    for text in texts:
        try:
            parsed = action.type(text) if callable(action.type) else text
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise ValueError(f"{flag[2:]}: {error}") from error
        if action.choices is not None and parsed not in action.choices:
            raise ValueError(f"{flag[2:]} is one of {list(action.choices)}, not {text!r}")
    if takes_several:
        return [flag, *texts] if texts else []
    return [f"{flag}={texts[0]}"]


def options_by_key(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Lists the options that a file may give."""
    return {
        flag.removeprefix("--"): action
        for action in parser._actions
        for flag in action.option_strings[:1]
        if action.dest not in ("help", "config")
    }


def takes_paths(action: argparse.Action) -> bool:
    """Says whether an option's text may name a file or a folder, as its help shows."""
    return action.type is Path or any(word in str(action.metavar) for word in _PLACES)


def _words_of(
    entries: Iterable[tuple[str, Any]],
    parser: argparse.ArgumentParser,
    given: set[str],
    ignored: Collection[str],
) -> list[str]:
    """Returns the words for the entries whose flags are not `given`, and adds those flags to it."""
    actions = options_by_key(parser)
    words, seen = [], set()
    if given & _LENGTHS:
        given |= _LENGTHS
    for spelling, value in entries:
        key = spelling.replace("_", "-")
        if key in seen:
            raise ValueError(f"it gives {spelling} twice")
        seen.add(key)
        if key == "version":
            if str(value) != str(VERSION):
                raise ValueError(f"it has version {value}, and this Shardwright reads {VERSION}")
        elif key not in actions:
            if key in ignored:
                continue
            near = difflib.get_close_matches(key, actions, 1)
            raise ValueError(
                f"there is no option {spelling}" + "".join(f"; try {name}" for name in near)
            )
        elif value is not None and given.isdisjoint(actions[key].option_strings):
            words += _words_for(actions[key], f"--{key}", value)
            given.add(f"--{key}")
    return words


def further_words(
    parser: argparse.ArgumentParser,
    words: list[str],
    stored: Mapping[str, Any],
    ignored: Collection[str],
) -> list[str]:
    """Returns words for the options that `words` lack: those of the file that --config names, and
    those that a resumed run has `stored`. The file wins, and may have `ignored` keys."""
    finder = type(parser)(prog=parser.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    path = finder.parse_known_args(words)[0].config
    given = {word.partition("=")[0] for word in words}
    try:
        further = _words_of(_entries_in(path), parser, given, ignored) if path else []
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, ImportError, RecursionError) as error:
        raise UsageError(f"cannot use {path}: {error}.") from error
    try:
        return further + _words_of(stored.items(), parser, given, ())
    except ValueError as error:
        raise UsageError(f"cannot use the options that the run has stored: {error}.") from error
