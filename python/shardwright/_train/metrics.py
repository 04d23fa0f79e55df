"""Where each step's record goes, on the first rank."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from shardwright._train.run_files import EVENT_FILES, METRICS, TENSORBOARD

Record = dict[str, Any]


def numbers_in(record: Record) -> dict[str, float]:
    return {
        name: value
        for name, value in record.items()
        if name != "step" and isinstance(value, int | float)
    }


def _log(writer: Any, record: Record) -> None:
    for name, value in numbers_in(record).items():
        writer.add_scalar(name, value, record["step"])


@contextmanager
def metrics_writer(run: Path, tensorboard: bool) -> Iterator[Callable[[Record], None]]:
    """Yields a function that stores a step's record. TensorBoard's files are made anew from
    metrics.jsonl, so that a resumed run has each step once."""
    path, folder = run / METRICS, run / TENSORBOARD
    writer = None

    def write(record: Record) -> None:
        with path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        if writer is not None:
            _log(writer, record)

    with ExitStack() as closing:
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            for old in folder.glob(EVENT_FILES):
                old.unlink()
            writer = closing.enter_context(SummaryWriter(str(folder), flush_secs=10))
            for line in path.read_text().splitlines():
                _log(writer, json.loads(line))
        yield write
