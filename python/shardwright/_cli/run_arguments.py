"""The grammar of the command run."""

import argparse
import itertools

from shardwright._cli.numbers import at_least
from shardwright._cli.planner_arguments import (
    add_choices,
    add_cluster,
    add_determinism,
    add_ranks,
)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] {script.py | -m module} [the script's arguments]"
    add = parser.add_argument
    add("script", help="a script that trains with transformers.Trainer, or with one of TRL's")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add_ranks(parser)
    add(
        "--global-batch",
        metavar="N",
        type=at_least(int, 1),
        help="rows in a batch, over all ranks (default: per_device_train_batch_size for each rank)",
    )
    add_cluster(parser)
    add_choices(parser)
    add_determinism(parser)


def split_at_script(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[list[str], list[str]]:
    """Returns the command's own words with the script's name, and the script's arguments.

    argparse would take the script's options for its own, and its name for a further --offload.
    """
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    index = 0
    while index < len(words) and words[index].startswith("-"):
        action, index = actions.get(words[index]), index + 1
        if words[index - 1] == "--":
            return words[: index + 1], words[index + 1 :]
        if action is not None and action.nargs != 0:
            index += 1
            if action.nargs == "+":
                further = itertools.takewhile(
                    list(action.choices or ()).__contains__, words[index:]
                )
                index += len(list(further))
    if index >= len(words):
        return words, []
    return [*words[:index], "--", words[index]], words[index + 1 :]
