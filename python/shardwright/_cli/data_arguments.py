"""The options that say what to train on."""

import argparse
from pathlib import Path


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        metavar="FILE",
        nargs="+",
        action="extend",
        type=Path,
        help="text files, or JSON Lines with a document in each line "
        "(default: Python's help topics)",
    )
    add(
        "--text-field",
        metavar="KEY",
        default="text",
        help="where JSON Lines hold the document (default: %(default)s)",
    )
