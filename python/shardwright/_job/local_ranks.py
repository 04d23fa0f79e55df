"""Starting ranks on this host, through torchrun."""

import ctypes
import logging
import os
import signal
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

from shardwright._job.launcher import LOOPBACK, is_in_job, store_on_loopback

_RESTARTS = "SHARDWRIGHT_RESTART_COUNT"
FAILED_PLANS = "SHARDWRIGHT_FAILED_PLANS"
# A job that `launch` has started is named by this, its launcher's process, and a random part.
_OWN_JOB = "shardwright-launcher-"
_PR_SET_PDEATHSIG = 1
# A run ends its step and saves before it obeys these.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def heeded_signals() -> list[signal.Signals]:
    """Lists the signals that stop this run. Under nohup, SIGHUP is not among them."""
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (ignores_hangup and number == signal.SIGHUP)]


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def end_with_launcher() -> None:
    """Has the kernel kill this rank when torchrun dies, which has no say under SIGKILL."""
    if sys.platform != "linux" or (name := os.environ.get("TORCHELASTIC_RUN_ID")) is None:
        return
    end_with_parent()
    # It may have died while Python was starting.
    if name.startswith(_OWN_JOB) and not name.startswith(f"{_OWN_JOB}{os.getppid()}-"):
        signal.raise_signal(signal.SIGKILL)


def is_restart() -> bool:
    return any(
        os.environ.get(name, "0") != "0"
        for name in ("TORCHELASTIC_RESTART_COUNT", _RESTARTS, FAILED_PLANS)
    )


def job_name() -> str:
    """Returns a name that stays the same after a restart, and differs for the next job."""
    if (name := os.environ.get("TORCHELASTIC_RUN_ID", "none")) != "none":
        return name
    if is_in_job():
        return f"started by process {os.getppid()}"
    # A lone process restarts in place. Containers reuse its id, but not its time of start.
    started = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]
    return f"process {os.getpid()} of tick {started}"


def launch(words: list[str], rank_count: int, restarts: int, warn: Callable[[str], None]) -> int:
    """Runs `shardwright` with these words on each rank, and returns its exit code.

    It starts again only if a rank was killed, because an error would just come back.
    """
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // rank_count, 1)))
    # The ranks explain their own failures.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    # The ranks finish their step and save before they obey a signal.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    job = [f"--rdzv-id={_OWN_JOB}{os.getpid()}-{uuid.uuid4()}", f"--nproc-per-node={rank_count}"]
    job.append("--signals-to-handle=SIGINT,SIGQUIT")
    # A terminal that closes sends several signals. After the third, torchrun's own handler would
    # leave, and take the ranks with it while they save.
    passed_once = set(heeded_signals()) - {signal.SIGINT}

    def stop(number: int, frame: object) -> None:
        for other in passed_once:
            signal.signal(other, lambda *_: None)
        raise SignalException("the launcher was stopped", signal.Signals(number))

    for number in passed_once:
        signal.signal(number, stop)
    # torchrun reads its arguments as templates.
    escaped = [word.replace("$", "$$") for word in words]
    for attempt in range(restarts + 1):
        os.environ[_RESTARTS] = str(attempt)
        store = store_on_loopback()
        place = [f"--master-addr={LOOPBACK}", f"--master-port={store.port}"]
        try:
            run.main([*place, *job, "-m", "--", "shardwright", *escaped])
        except ChildFailedError as error:
            codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
            # torchrun itself ends the others with SIGTERM.
            killed = [rank for rank, code in codes.items() if code < 0 and code != -signal.SIGTERM]
            if not killed:
                return max(int(error.get_first_failure()[1].exitcode), 1)
            name, again = (
                error.failures[killed[0]].signal_name(),
                "; starting again" * (attempt < restarts),
            )
            warn(f"rank {killed[0]} was ended by {name}{again}")
        except SignalException as error:
            return 128 + int(error.sigval)
        else:
            return 0
    return 1
