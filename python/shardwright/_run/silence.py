"""Keeping the ranks after the first from printing, and from logging to trackers."""

import os
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

from shardwright._run.patches import wrap_when_imported


def silence_rank(undoing: ExitStack) -> None:
    """Drops this rank's output for good, since the script's exit handlers may print too.

    The descriptor of the standard error stays, for the last words of native code.
    """
    sys.stdout.flush()
    sys.stderr = open(os.devnull, "w", errors="backslashreplace")  # noqa: SIM115
    os.dup2(sys.stderr.fileno(), 1)
    os.environ["WANDB_MODE"] = "disabled"
    scratch = tempfile.TemporaryDirectory(prefix="shardwright-", ignore_cleanup_errors=True)

    def log_to_scratch(usual: Any, writer: Any, log_dir: Any, *others: Any, **keywords: Any) -> Any:
        return usual(writer, scratch.name, *others, **keywords)

    # The wrapper keeps the folder, which Python removes when it exits.
    wrap_when_imported({"torch.utils.tensorboard:FileWriter.__init__": log_to_scratch}, undoing)
