"""Starting one of accelerate's trackers, as a process alone would."""

import os
from typing import Any

from accelerate import PartialState, tracking

from shardwright._hosting.one_process import see_one_process

_PROJECT = "shardwright"


def start_tracker(kind: str, name: str, known_id: str | None) -> tuple[Any, str]:
    """Returns a tracker and its run's id. The libraries' own variables win over these names."""
    see_one_process()
    PartialState(cpu=True)
    if kind == "wandb":
        settings = {"id": known_id, "resume": "allow"} if known_id else {}
        project, name = (
            os.environ.get("WANDB_PROJECT", _PROJECT),
            os.environ.get("WANDB_NAME", name),
        )
        tracker = tracking.WandBTracker(project, name=name, **settings)
    else:
        tracker = tracking.MLflowTracker(_PROJECT, run_id=known_id, run_name=name)
    try:
        tracker.start()
    except Exception:
        if known_id is None:
            raise
        # That run may have been deleted, or be on another server.
        return start_tracker(kind, name, None)
    run = tracker.tracker
    return tracker, run.id if kind == "wandb" else run.info.run_id
