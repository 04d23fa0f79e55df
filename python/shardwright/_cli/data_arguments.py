"""The options that say what to train on."""

import argparse
import datetime
from pathlib import Path

from shardwright._cli.numbers import at_least
from shardwright._job.paths import place


def date(text: str) -> str:
    return datetime.date.fromisoformat(text).isoformat()


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        metavar="FILE",
        nargs="+",
        action="extend",
        type=place,
        help="files, folders or patterns, also at an address such as s3://bucket/data: text, JSON "
        "Lines, JSON, CSV, TSV, Parquet, Arrow, or Megatron's .bin and .idx. Or a dataset, as in "
        "hf://datasets/OWNER/NAME (default: Python's help topics)",
    )
    add(
        "--data-weights",
        metavar="W",
        nargs="+",
        action="extend",
        type=at_least(float, 0),
        help="for each of --data, its share of the tokens (default: each sample counts alike)",
    )
    add(
        "--packing",
        action=argparse.BooleanOptionalAction,
        help="fill a step's rows with samples, or else take --global-batch of them (default: on)",
    )
    add(
        "--text-field",
        metavar="KEY",
        help="where records hold a text, a chat or tokens (default: the usual names, such as text "
        "or messages)",
    )
    add(
        "--prompt-field",
        metavar="KEY",
        help="where records hold a prompt, which is read but not learned (default: prompt)",
    )
    add(
        "--completion-field",
        metavar="KEY",
        help="where records hold the completion, which is learned (default: completion)",
    )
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
        type=place,
        help="held-out data, read as --data is, on all of which the loss is reported",
    )
    add(
        "--eval-every",
        metavar="N",
        type=at_least(int, 1),
        help="evaluate on --eval-data every N steps (default: only after the last)",
    )
