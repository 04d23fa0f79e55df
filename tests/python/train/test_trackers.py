"""Weights & Biases in its offline mode, and MLflow in a folder."""

import json
import os
from pathlib import Path

import pytest

from commands import metrics_in
from ranks import fork_server
from shardwright._cli.main import _run

RUN = ["train", "--device", "cpu", "--seq-len", "16", "--global-batch", "2", "--save-every", "2"]


def _train_twice(folder, variables):
    """It runs apart, because the trackers and accelerate keep state in their process."""
    import mlflow

    os.chdir(folder)
    os.environ.update(variables)
    assert _run([*RUN, "--steps", "2", "--out", "run", "--report-to", "wandb", "mlflow"]) == 0
    assert _run(["train", "--resume", "run", "--steps", "3"]) == 0
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("shardwright").experiment_id])
    losses = {own.step: own.value for own in client.get_metric_history(run.info.run_id, "loss")}
    found = {"losses": losses, "name": run.info.run_name, "options": run.data.params}
    Path("mlflow.json").write_text(json.dumps(found))


def test_a_resumed_run_goes_on_in_its_trackers(here):
    variables = {
        "SHARDWRIGHT_CACHE": os.environ["SHARDWRIGHT_CACHE"],
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": os.getcwd() for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": (Path.cwd() / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    (process := fork_server().Process(target=_train_twice, args=(Path.cwd(), variables))).start()
    process.join()
    assert process.exitcode == 0
    expected = {str(line["step"]): line["loss"] for line in metrics_in("run")}
    found = json.loads(Path("mlflow.json").read_text())
    assert found["losses"] == pytest.approx(expected)
    assert (found["name"], found["options"]["seq-len"]) == ("run", "16")
    logs = list(Path("wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1
    logged = b"".join(path.read_bytes() for path in logs)
    assert all(repr(loss).encode() in logged for loss in expected.values())
