"""The names of what `train` keeps under --out."""

import os
from pathlib import Path

from shardwright import _C

METRICS, PLAN, CHECKPOINTS, MODEL = OUTPUTS = "metrics.jsonl", "plan.json", "checkpoints", "model"
OPTIONS = "options.yaml"
TENSORBOARD = "tensorboard"
EVENT_FILES = "events.out.tfevents.*"
STEP = "step-"
# The key under which a checkpoint of LoRA has what trains, in the place of the model.
ADAPTER = "adapter"
# Says which job wrote the folder, so that its restarts may go on there and no other job's.
OWNER = ".job"
# The ids of the run in its trackers.
TRACKERS = ".trackers.json"


def write_whole(path: Path, text: str) -> None:
    """Replaces a file's text, so that a kill leaves the old one or the new."""
    staged = path.with_name(f".{path.name}.unfinished")
    staged.write_text(text)
    _C.sync_to_disk(staged)
    os.replace(staged, path)
