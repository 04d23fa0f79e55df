"""What `shardwright doctor` finds, and the remedies that it names."""

import importlib.metadata
import multiprocessing
import shutil
import socket
import subprocess
import sys
import warnings
from email.message import Message
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardwright._cli.doctor import devices
from shardwright._cli.doctor.collective import check_collective
from shardwright._cli.doctor.host import check_host
from shardwright._cli.doctor.packages import check_packages
from shardwright._cli.main import _run_and_report


@pytest.fixture(autouse=True)
def _ask_no_name_server(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.0.1")


def report(findings):
    return " ".join("\n".join(map(str, findings)).split())


def test_a_sound_installation_has_no_faults(capsys):
    assert _run_and_report(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"torch {torch.__version__} at" in output
    assert "Two ranks on cpu summed a tensor through shared memory" in output
    assert output.endswith("No faults found.\n")


def test_it_runs_beside_another_torch_where_other_commands_refuse(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert _run_and_report(["doctor"]) == 1
    output = capsys.readouterr().out
    assert all(text in output for text in ("not 2.99.0", "Rebuild it", "gloo", "1 fault found."))
    assert _run_and_report(["verify"]) == 1
    assert "not 2.99.0. Rebuild it" in capsys.readouterr().err


def test_it_runs_without_torch():
    program = (
        "import socket, sys; sys.modules['torch'] = None; sys.argv[1:] = ['doctor']\n"
        "socket.gethostname = lambda: '127.0.0.1'\n"
        "from shardwright._cli.main import main; sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert "pip install 'torch==2." in result.stdout


def test_packages_that_are_missing_or_too_old(monkeypatch):
    metadata = Message()
    metadata["Provides-Extra"] = "more"
    for text in ("needed", "unneeded; python_version < '3'", "pytest>=999; extra == 'more'"):
        metadata["Requires-Dist"] = text
    metadata["Requires-Dist"] = "absent>=2; extra == 'more'"
    monkeypatch.setattr(importlib.metadata, "metadata", lambda _: metadata)
    assert [(each.level, each.remedy.partition(": ")[2]) for each in check_packages()] == [
        ("fault", "pip install 'needed'"),
        ("warning", "pip install 'pytest>=999'"),
        ("note", "pip install 'absent>=2'"),
    ]


@pytest.mark.parametrize(
    ("cuda", "has_driver", "visible", "complaint", "level", "text"),
    [
        (None, False, None, None, "ok", "run on CPUs"),
        ("13.0", False, None, None, "note", "install NVIDIA's driver"),
        (None, True, None, None, "warning", "Install a torch for CUDA"),
        ("13.0", True, "", None, "warning", "Unset it"),
        ("13.0", True, "0", "The driver is too old.", "fault", "The driver is too old."),
    ],
)
def test_why_there_is_no_gpu(
    cuda, has_driver, visible, complaint, level, text, monkeypatch, tmp_path
):
    def accelerators():
        if complaint:
            warnings.warn(complaint, stacklevel=1)
        return "cpu", 0

    monkeypatch.setattr(devices, "accelerators", accelerators)
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path if has_driver else tmp_path / "none")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    _, finding = devices.check_devices()
    assert finding.level == level
    assert text in str(finding)


@pytest.mark.parametrize(("found", "level"), [(("cuda", 2), "fault"), (("cpu", 0), "note")])
def test_only_gpus_need_nccl(found, level, monkeypatch):
    monkeypatch.setattr(devices, "accelerators", lambda: found)
    monkeypatch.setattr(dist, "is_backend_available", lambda name: name == "gloo")
    assert f"{level} This torch has no nccl" in report(devices.check_backends())


def test_a_poor_host(monkeypatch):
    def refuse(*_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,absent0")
    text = report(check_host())
    assert all(part in text for part in ("warning /dev/shm has 64 MiB", "--shm-size", "/etc/hosts"))
    assert "does not resolve" in text
    assert "fault GLOO_SOCKET_IFNAME names absent0" in text


def test_ranks_that_take_too_long_are_ended():
    before = set(multiprocessing.active_children())
    assert "fault Two ranks on cpu could not" in (text := report(check_collective(0.01)))
    assert "Raise --timeout" in text
    assert set(multiprocessing.active_children()) <= before
