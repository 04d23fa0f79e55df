"""A job on two hosts, which are network namespaces; and one that must keep to loopback."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from commands import metrics_in, without_times

TIMEOUT = 15
ADDRESSES = ("10.231.0.1", "10.231.0.2")
STEPS = 40
TRAIN = ["train", "--steps", STEPS, "--seq-len", 32, "--global-batch", 8, "--device", "cpu"]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Their names. A link called `wire` joins them, and nothing else reaches them."""
    names = [f"shardwright-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as undoing:
        try:
            for name in names:
                ip("netns", "add", name)
                undoing.callback(ip, "netns", "delete", name)
            peer = ["peer", "name", "wire", "netns", names[1]]
            ip("-n", names[0], "link", "add", "wire", "type", "veth", *peer)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("cannot make network namespaces")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names


@contextlib.contextmanager
def running(host, words, log, **variables):
    environment = {name: value for name, value in os.environ.items() if "SOCKET_IFNAME" not in name}
    with log.open("w") as file:
        process = subprocess.Popen(
            ["ip", "netns", "exec", host, sys.executable, "-m", *map(str, words)],
            env=environment | variables,
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def on_both(hosts, port, *words):
    variables = {"GLOO_SOCKET_IFNAME": "wire", "SHARDWRIGHT_TIMEOUT": str(TIMEOUT)}
    with contextlib.ExitStack() as processes:
        started = []
        for index, host in enumerate(hosts):
            place = ["--nnodes", 2, "--node-rank", index, "--nproc-per-node", 2]
            store = ["--master-addr", ADDRESSES[0], "--master-port", port]
            command = ["torch.distributed.run", *place, *store, "-m", "--", "shardwright", *words]
            log = Path(f"host-{index}.log")
            started.append(processes.enter_context(running(host, command, log, **variables)))
        yield started


def wait_for(path, processes):
    while not Path(path).exists():
        logs = [log.read_text() for log in Path().glob("*.log")]
        assert all(process.poll() is None for process in processes), logs
        time.sleep(0.02)


def test_a_cut_link_ends_every_rank_and_the_job_resumes(hosts, here):
    assert here(*TRAIN, "--out", "alone") == 0
    words = [*TRAIN, "--parallel", "fsdp=4", "--locality", "host", "--save-every", 2]
    words += ["--resume", "run", "--out", "run"]
    with on_both(hosts, 29500, *words) as processes:
        wait_for("run/checkpoints/step-2", processes)
        ip("-n", hosts[0], "link", "set", "wire", "down")
        assert [process.wait(8 * TIMEOUT) for process in processes] == [1, 1]
    for index in range(2):
        log = Path(f"host-{index}.log").read_text()
        assert "shardwright: The job cannot go on" in log, log
    assert len(metrics_in("run")) < STEPS

    ip("-n", hosts[0], "link", "set", "wire", "up")
    with on_both(hosts, 29501, *words) as processes:
        codes = [process.wait(600) for process in processes]
        assert codes == [0, 0], Path("host-0.log").read_text()
    for ours, alone in zip(metrics_in("run"), metrics_in("alone"), strict=True):
        assert without_times(ours) == pytest.approx(without_times(alone), rel=2e-3)


@pytest.mark.skipif(not shutil.which("ss"), reason="needs ss")
def test_a_job_on_one_host_listens_on_loopback_only(hosts, here):
    words = ["shardwright", *TRAIN, "--steps", 10**6, "--nproc", 2, "--parallel", "fsdp=2"]
    words += ["--save-every", 1, "--out", "run"]
    with running(hosts[0], words, Path("host.log")) as process:
        wait_for("run/checkpoints/step-1", [process])
        sockets = ["ip", "netns", "exec", hosts[0], "ss", "--listening", "--tcp", "--numeric", "-H"]
        lines = subprocess.run(sockets, capture_output=True, text=True, check=True).stdout
    addresses = [line.split()[3].rpartition(":")[0] for line in lines.splitlines()]
    assert len(addresses) > 2
    assert set(addresses) == {"127.0.0.1"}
