"""The errors that end a command with one message, and an exit code of their own."""

import os
from pathlib import Path


class UsageError(Exception):
    """A wrong argument or input. The command prints the message and exits with 2."""


class RunError(Exception):
    """A failure that every rank sees alike. The first prints the message, and all exit with 1."""


class StoppedError(Exception):
    """A signal has ended the run in good order. All ranks exit with 128 and its number."""

    def __init__(self, text: str, signal_number: int) -> None:
        super().__init__(text)
        self.exit_code = 128 + signal_number


def expect_writable(path: Path) -> None:
    """Makes the file's folder, so that a wrong path shows before the work and not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder of {path}: {error.strerror}.") from error
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write the file {path}.")
