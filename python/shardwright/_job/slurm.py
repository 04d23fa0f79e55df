"""One job from the tasks of a plain `srun`. It needs no torch."""

import os
import re
import zlib

# Slurm numbers a batch script and an interactive shell from here. They see the task count of the
# whole allocation, but run alone.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that Linux hands out by itself.
_PORTS = range(20000, 30000)


def _first_host(hosts: str) -> str:
    """Gives the first host of a list such as "rack[2-3]-gpu[08-11,15],login"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_by_host(counts: str) -> list[int]:
    """Gives each host's number of tasks, from a list such as "8(x3),4"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _slurm(*names: str) -> str:
    """Reads the first of Slurm's variables that is set."""
    if found := [value for name in names if (value := os.environ.get(f"SLURM_{name}"))]:
        return found[0]
    raise ValueError(f"this is one of several Slurm tasks, but SLURM_{names[0]} is not set")


def is_one_of_several_tasks() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    count = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")
    return step.isdigit() and int(step) < _FIRST_SPECIAL_STEP and int(count) > 1


def adopt_slurm_variables() -> None:
    """Sets torchrun's variables from Slurm's, unless a launcher has set them already."""
    if "RANK" in os.environ or not is_one_of_several_tasks():
        return
    tasks = _tasks_by_host(_slurm("STEP_TASKS_PER_NODE", "TASKS_PER_NODE"))
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = (
            "127.0.0.1" if len(tasks) == 1 else _first_host(_slurm("STEP_NODELIST", "JOB_NODELIST"))
        )
    step = f"{_slurm('JOB_ID')}.{_slurm('STEP_ID')}"
    os.environ.setdefault("MASTER_PORT", str(_PORTS[zlib.crc32(step.encode()) % len(_PORTS)]))
    os.environ.update(
        RANK=_slurm("PROCID"),
        WORLD_SIZE=_slurm("STEP_NUM_TASKS", "NTASKS"),
        LOCAL_RANK=_slurm("LOCALID"),
        LOCAL_WORLD_SIZE=str(tasks[int(_slurm("NODEID"))]),
        GROUP_WORLD_SIZE=str(len(tasks)),
    )
