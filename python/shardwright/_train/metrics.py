"""Where each step's record goes, on the first rank."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardwright._job.launcher import is_first_rank
from shardwright._train import run_folder
from shardwright._train.options import RunOptions

Record = dict[str, Any]


def _log(writer: Any, record: Record) -> None:
    for name, value in record.items():
        if name != "step" and isinstance(value, int | float):
            writer.add_scalar(name, value, record["step"])


@contextmanager
def metrics_writer(options: RunOptions) -> Iterator[Callable[[Record], None]]:
    """Yields a function that stores a step's record. TensorBoard's files are made anew from
    metrics.jsonl, so that a resumed run has each step once."""
    path, folder = options.out / run_folder.METRICS, options.out / run_folder.TENSORBOARD
    writer = None

    def write(record: Record) -> None:
        if is_first_rank():
            with path.open("a") as file:
                file.write(json.dumps(record) + "\n")
        if writer is not None:
            _log(writer, record)

    with ExitStack() as closing:
        if options.tensorboard and is_first_rank():
            from torch.utils.tensorboard import SummaryWriter

            for old in folder.glob("events.out.tfevents.*"):
                old.unlink()
            writer = closing.enter_context(SummaryWriter(str(folder), flush_secs=10))
            for line in path.read_text().splitlines():
                _log(writer, json.loads(line))
        yield write
