"""The options that say what to train on."""

import argparse
import datetime
from pathlib import Path

from shardwright._cli.numbers import at_least


def date(text: str) -> str:
    return datetime.date.fromisoformat(text).isoformat()


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        metavar="FILE",
        nargs="+",
        action="extend",
        type=Path,
        help="files, folders or patterns: text, JSON Lines, JSON, CSV, TSV, Parquet, or Megatron's "
        ".bin and .idx (default: Python's help topics)",
    )
    add(
        "--text-field",
        metavar="KEY",
        help="where records hold a text or a chat (default: text, else messages, else prompt and "
        "completion)",
    )
    add("--prompt-field", metavar="KEY", help="what is read but not learned (default: prompt)")
    add("--completion-field", metavar="KEY", help="what follows it (default: completion)")
    add(
        "--chat-template",
        metavar="FILE",
        type=Path,
        help="render chats with this Jinja template, and export it (default: the tokenizer's)",
    )
    add(
        "--chat-date",
        metavar="YYYY-MM-DD",
        type=date,
        default=datetime.date.today().isoformat(),
        help="for a template that writes the date (default: the day on which the run began)",
    )
    add(
        "--long-documents",
        choices=["split", "cut"],
        default="split",
        help="split a document that exceeds --seq-len into several, a chat between its "
        "exchanges, or keep only its beginning (default: %(default)s)",
    )
    add(
        "--max-record",
        metavar="N",
        type=at_least(int, 1),
        default=10_000_000,
        help="refuse a record of more characters (default: %(default)s)",
    )
    add(
        "--data-cache",
        metavar="DIR",
        type=Path,
        help="keeps tokens for later runs (default: $SHARDWRIGHT_CACHE, or ~/.cache/shardwright)",
    )
    add(
        "--locality",
        choices=["global", "host"],
        default="global",
        help="balance documents over all replicas, or only within each host (default: %(default)s)",
    )
    parser.set_defaults(eval_data=None)


def add_evaluation_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--eval-data",
        metavar="FILE",
        nargs="+",
        action="extend",
        type=Path,
        help="report the loss on all of these, read as --data is",
    )
    add(
        "--eval-every",
        metavar="N",
        type=at_least(int, 1),
        help="do so every N steps (default: only after the last)",
    )
