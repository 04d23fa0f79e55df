"""Slurm's variables. device/test_device_jobs.py runs whole jobs from them."""

import os

import pytest

from shardwright._job.job import place_in_job

TASK = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "20",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[08-09,12]",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(TASK))
    return os.environ


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[08-09,12]", "gpu08"),
        ("a.lab,b[1-2].lab", "a.lab"),
        ("rack[2-3]-gpu[1,5],login", "rack2-gpu1"),
    ],
)
def test_tasks_make_one_job(variables, hosts, first):
    variables["SLURM_STEP_NODELIST"] = hosts
    assert place_in_job() == (17, 20)
    names = ("MASTER_ADDR", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
    assert [variables[name] for name in names] == [first, "1", "4", "3"]


def test_each_step_has_a_port_of_its_own(variables):
    ports = set()
    for step in ("0", "1"):
        variables.clear()
        variables.update(TASK, SLURM_STEP_ID=step)
        place_in_job()
        ports.add(variables["MASTER_PORT"])
    assert len(ports) == 2


@pytest.mark.parametrize(
    "changes",
    [{"SLURM_STEP_ID": ""}, {"SLURM_STEP_ID": "4294967290"}, {"SLURM_STEP_NUM_TASKS": "1"}],
    ids=["batch script", "interactive shell", "one task"],
)
def test_a_process_that_runs_alone_joins_nothing(variables, changes):
    variables.update(changes)
    assert place_in_job() == (0, 1)


def test_torchrun_under_srun_wins(variables):
    variables.update(RANK="3", WORLD_SIZE="4")
    assert place_in_job() == (3, 4)
