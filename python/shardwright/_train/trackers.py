"""Weights & Biases and MLflow, through accelerate's trackers, on the first rank."""

import json
import re
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwright._job.errors import UsageError
from shardwright._train import run_files
from shardwright._train.options import StoredOptions


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        for package in (name, "accelerate")[: 1 + (name != "tensorboard")]:
            if find_spec(package) is None:
                raise UsageError(f"reporting to {name} needs {package}: pip install {package}")


class Trackers:
    """A run that goes on in its folder also goes on in its trackers' runs."""

    def __init__(
        self, kinds: Sequence[str], name: str, earlier: Path | None, options: StoredOptions
    ) -> None:
        self._trackers: dict[str, Any] = {}
        path = earlier and earlier / run_files.TRACKERS
        self._ids = ids = json.loads(path.read_text()) if path and path.is_file() else {}
        # An address's query may be a secret.
        shown = json.loads(re.sub(r'(https?://[^"?]*)\?[^"]*', r"\1", json.dumps(options)))
        for kind in sorted(set(kinds) - {"tensorboard"}):
            from shardwright._hosting.trackers import start_tracker

            try:
                known_id = ids.get(kind)
                self._trackers[kind], ids[kind] = start_tracker(kind, name, known_id)
                # MLflow refuses to change a parameter.
                if ids[kind] != known_id or kind == "wandb":
                    self._trackers[kind].store_init_configuration(shown)
            except Exception as error:
                self.close()
                raise UsageError(f"cannot report to {kind}: {str(error).rstrip('.')}.") from error

    def store_ids(self, folder: Path) -> None:
        if self._ids:
            run_files.write_whole(folder / run_files.TRACKERS, json.dumps(self._ids))
        else:
            (folder / run_files.TRACKERS).unlink(missing_ok=True)

    def _call(self, method: str, *arguments: Any) -> None:
        """A tracker that cannot be reached must not cost the run, whose metrics are on disk too."""
        for kind, tracker in self._trackers.items():
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                warnings.warn(f"cannot report to {kind}: {error}", stacklevel=1)

    def log(self, numbers: dict[str, float], step: int) -> None:
        self._call("log", numbers, step)

    def close(self) -> None:
        self._call("finish")
        self._trackers = {}
