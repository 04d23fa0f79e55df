"""The devices that torch finds, and the backends through which they talk."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from shardwright._cli.doctor.finding import Finding

# It is there once NVIDIA's driver is loaded.
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_OTHER_TORCH = "and then build Shardwright again."


def accelerators() -> tuple[str, int]:
    """Gives the type of the accelerators that torch can use, and their number."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return ("cpu", 0) if device is None else (device.type, torch.accelerator.device_count())


def _explain_no_accelerator(complaints: list[str]) -> Finding:
    cuda, visible = torch.version.cuda, os.environ.get("CUDA_VISIBLE_DEVICES")
    if not _NVIDIA_DRIVER.exists():
        if cuda is None:
            return Finding("ok", "No accelerator, so jobs run on CPUs")
        return Finding(
            "note",
            f"torch was built for CUDA {cuda}, but there is no driver, so jobs run on CPUs.",
            "If this host has GPUs, install NVIDIA's driver, or start the container with --gpus.",
        )
    if cuda is None:
        return Finding(
            "warning",
            "This host has NVIDIA's driver, but torch was built without CUDA.",
            f"Install a torch for CUDA, {_OTHER_TORCH}",
        )
    if visible is not None and not complaints:
        return Finding(
            "warning",
            f"No GPU is visible with CUDA_VISIBLE_DEVICES='{visible}'.",
            "Unset it, or ask your scheduler for GPUs.",
        )
    return Finding(
        "fault",
        " ".join([f"torch, built for CUDA {cuda}, finds no GPU through this driver.", *complaints]),
        f"See what nvidia-smi says. Upgrade the driver, or install a torch for the CUDA that it "
        f"supports, {_OTHER_TORCH}",
    )


def check_devices() -> Iterator[Finding]:
    cores = len(os.sched_getaffinity(0))
    yield Finding("ok", f"cpu: {cores} cores, {torch.backends.cpu.get_cpu_capability()}")
    # torch gives the reason, such as an old driver, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        device_type, count = accelerators()
    if count == 0:
        yield _explain_no_accelerator([str(warning.message) for warning in caught])
    for index in range(count):
        device = torch.get_device_module(device_type).get_device_properties(index)
        memory = f"{device.total_memory / 2**30:.0f} GiB"
        yield Finding("ok", f"{device_type}:{index}: {device.name}, {memory}")


def check_backends() -> Iterator[Finding]:
    remedy = f"Install one of PyTorch's own builds for Linux, {_OTHER_TORCH}"
    if not dist.is_available():
        yield Finding("fault", "This torch has no torch.distributed.", remedy)
        return
    device_type, count = accelerators()
    needed = {"gloo", dist.get_default_backend_for_device(device_type)}
    for name in sorted({"nccl", *needed}):
        if dist.is_backend_available(name):
            has_version = name == "nccl" and count > 0 and device_type == "cuda"
            version = ".".join(map(str, torch.cuda.nccl.version())) if has_version else ""
            yield Finding("ok", f"{name} {version}".strip())
        elif name in needed:
            yield Finding("fault", f"This torch has no {name}, which jobs here need.", remedy)
        else:
            yield Finding("note", f"This torch has no {name}, which only GPUs need.", remedy)
