"""The commands' messages."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from shardwright._job.launcher import is_first_rank
from shardwright._job.paths import with_addresses


def say(text: object) -> None:
    """Prints once for the whole job."""
    if is_first_rank():
        # It may quote data, which the terminal's encoding need not cover.
        encoding = sys.stdout.encoding or "utf-8"
        print(
            with_addresses(text).encode(encoding, "backslashreplace").decode(encoding), flush=True
        )


def warn(text: object) -> None:
    """Prints to the standard error of this rank."""
    print(f"shardwright: {with_addresses(text)}", file=sys.stderr)


class _ExpendableStream:
    """Passes text on, and drops it from the first failure on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # What is left in the buffer would otherwise fail again, and change the exit code.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Keeps a closed terminal or pipe from ending a run before it has saved."""
    streams: list[Any] = [
        stream and _ExpendableStream(stream) for stream in (sys.stdout, sys.stderr)
    ]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        yield
