"""`make kills`: a rank is killed while it saves, and what loads must be wholly old or new."""

import argparse
import collections
import datetime
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardwright as sw
from ranks import fork_server
from shardwright import _C

OLD, NEW = 1.0, 2.0
ROWS = 512


def state_with(value, mesh=None):
    tensors = {f"weight{index}": torch.full((ROWS, 256), value) for index in range(6)}
    for name in list(tensors)[:4] if mesh else ():
        tensors[name] = sw.distribute_tensor(tensors[name], mesh, [sw.Shard(0)], src_data_rank=None)
    return {**tensors, "step": value}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_call(number):
    """Counts the calls that talk to another rank or change the disk."""
    calls = iter(range(number, -1, -1))

    _C.set_save_probe(lambda: next(calls) or die())


def run_rank(rank, port, parent, trial):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=60)
    )
    mesh = sw.init_device_mesh("cpu", (2,))
    old, new = state_with(OLD, mesh), state_with(NEW, mesh)
    started = time.perf_counter()
    sw.save(old, parent / "step-1")
    seconds = time.perf_counter() - started
    if rank == trial["rank"] and "call" in trial:
        die_at_call(trial["call"])
    elif rank == trial["rank"]:
        threading.Timer(trial["fraction"] * seconds, die).start()
    saving = sw.save(
        new, parent / f"step-{trial['step']}", keep=1, background=trial.get("background", False)
    )
    if saving:
        saving.result()


def run_trial(trial):
    """Returns the newest value, and whether the rank was killed before the save had ended."""
    context, store = (
        fork_server(),
        dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False),
    )
    with tempfile.TemporaryDirectory() as folder:
        parent = Path(folder)
        processes = [
            context.Process(target=run_rank, args=(rank, store.port, parent, trial))
            for rank in range(2)
        ]
        for process in processes:
            process.start()
        victim, other = processes[trial["rank"]], processes[1 - trial["rank"]]
        victim.join()
        assert victim.exitcode in (0, -signal.SIGKILL)
        # The other rank may yet finish the save, as it would before torchrun ends it.
        other.join(0.1 if victim.exitcode else None)
        other.kill()
        other.join()
        values = []
        for path in _C.numbered_folders(parent, "step-").values():
            state = sw.load(state_with(0.0), path, random_state=False)
            values.append(state.pop("step"))
            assert all((tensor == values[-1]).all() for tensor in state.values()), trial
        assert values in ([OLD], [NEW], [OLD, NEW]), trial
        # What the kill left must not get in the next save's way, and goes with it.
        sw.save({"step": 3}, parent / f"step-{trial['step']}", keep=1)
        assert len([path for path in parent.rglob("*") if path.is_file()]) == 2, trial
    return values[-1], victim.exitcode != 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    generator, outcomes = random.Random(0), collections.Counter()
    for _ in range(parser.parse_args().count):
        trial = {
            "rank": generator.randrange(2),
            "step": generator.choice([1, 2]),
            "background": generator.random() < 0.3,
            "fraction": generator.uniform(0, 1.1),
        }
        outcomes["old" if run_trial(trial)[0] == OLD else "new"] += 1
    print(f"{outcomes.total()} kills: wholly old {outcomes['old']}, wholly new {outcomes['new']}")


if __name__ == "__main__":
    main()
