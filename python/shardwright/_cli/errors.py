class UsageError(Exception):
    """A wrong argument or input. The command prints the message and exits with 2."""


class RunError(Exception):
    """A failure that every rank sees alike. The first prints the message, and all exit with 1."""


class StoppedError(Exception):
    """A signal has ended the run in good order. All ranks exit with 128 and its number."""

    def __init__(self, text: str, signal_number: int) -> None:
        super().__init__(text)
        self.exit_code = 128 + signal_number
