"""The commands' messages."""

import sys

from shardwright._job.launcher import is_first_rank


def say(text: object) -> None:
    """Prints once for the whole job."""
    if is_first_rank():
        # It may quote data, which the terminal's encoding need not cover.
        encoding = sys.stdout.encoding or "utf-8"
        print(str(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(text: object) -> None:
    """Prints to the standard error of this rank."""
    print(f"shardwright: {text}", file=sys.stderr)
