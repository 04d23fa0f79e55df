"""Starting ranks on this host, through torchrun."""

import logging
import os
import sys


def is_in_job() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def launch(words: list[str], rank_count: int) -> int:
    """Runs this same command on each rank, and returns its exit code."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // rank_count, 1)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    # The ranks explain their own failures.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        run.main([*rendezvous, f"--nproc-per-node={rank_count}", "-m", "--", "shardwright", *words])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"shardwright: rank {rank} was ended by {failure.signal_name()}", file=sys.stderr)
        return 2 if failure.exitcode == 2 else 1
    except SignalException as error:
        return 128 + int(error.sigval)
    return 0
