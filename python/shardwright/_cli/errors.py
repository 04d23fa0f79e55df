class UsageError(Exception):
    """A wrong argument or input. The command prints the message and exits with 2."""


class RunError(Exception):
    """A failure that every rank sees alike. The first prints the message, and all exit with 1."""
