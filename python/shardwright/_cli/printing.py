"""The commands' messages."""

import sys

from shardwright._job.launcher import is_first_rank


def say(text: object) -> None:
    """Prints once for the whole job."""
    if is_first_rank():
        print(text, flush=True)


def warn(text: object) -> None:
    """Prints to the standard error of this rank."""
    print(f"shardwright: {text}", file=sys.stderr)
