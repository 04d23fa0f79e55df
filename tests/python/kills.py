"""`make kills`: a rank is killed while it saves, or two jobs save to one folder at once. What
loads must be the whole of one save."""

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


def run_saver(connection):
    torch.set_num_threads(1)
    while request := connection.recv():
        folder, value, delay, background = request
        state = state_with(value)
        connection.send("ready")
        connection.recv()
        time.sleep(delay)
        started = time.perf_counter()
        try:
            if saving := sw.save(state, folder, keep=1, background=background):
                saving.result()
        except sw.CheckpointError as error:
            connection.send(str(error))
        else:
            connection.send(time.perf_counter() - started)


def race_savers(count):
    """Counts the races by how many of the two jobs were refused."""
    generator, outcomes, context = random.Random(0), collections.Counter(), fork_server()
    ours, theirs = zip(context.Pipe(), context.Pipe(), strict=True)
    for connection in theirs:
        context.Process(target=run_saver, args=(connection,), daemon=True).start()
        connection.close()
    seconds = 0
    with tempfile.TemporaryDirectory() as parent:
        step = 0
        for race in range(count):
            # Half of the races are for a new folder, and half for one that holds a checkpoint.
            step += generator.randrange(2)
            folder, values = Path(parent, f"step-{step}"), (2.0 * race, 2.0 * race + 1)
            for connection, value in zip(ours, values, strict=True):
                delay = generator.choice([0, generator.uniform(0, 1.2)]) * seconds
                connection.send((folder, value, delay, generator.random() < 0.3))
            assert [connection.recv() for connection in ours] == ["ready"] * 2
            for connection in ours:
                connection.send("go")
            answers = {value: end.recv() for value, end in zip(values, ours, strict=True)}
            refusals = [answer for answer in answers.values() if isinstance(answer, str)]
            assert all("another job is writing there" in text for text in refusals), refusals
            state = sw.load(state_with(-1.0), folder, random_state=False)
            value = state.pop("step")
            seconds = answers.get(value)
            assert isinstance(seconds, float), (race, value, answers)
            assert all((tensor == value).all() for tensor in state.values()), race
            assert len(list(Path(parent).rglob("*"))) == 3, race
            outcomes[len(refusals)] += 1
    for connection in ours:
        connection.send(None)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--races", type=int, default=300)
    arguments = parser.parse_args()
    races = race_savers(arguments.races)
    print(f"{races.total()} races: none torn, one saver refused in {races[1]}")
    generator, outcomes = random.Random(0), collections.Counter()
    for _ in range(arguments.count):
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
