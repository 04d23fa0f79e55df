"""The device that these tests run on: a GPU, the simulated one, or else the CPU."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import ranks

_found = torch.accelerator.current_accelerator(check_available=True)
DEVICE = _found.type if _found else "cpu"
on_ranks = functools.partial(ranks.on_ranks, backend=dist.get_default_backend_for_device(DEVICE))
needs_accelerator = pytest.mark.skipif(DEVICE == "cpu", reason="needs an accelerator")
needs_simulation = pytest.mark.skipif(DEVICE != "sim", reason="needs the simulated device")


def rank_count(parallel, **_):
    """ep lies within the other degrees."""
    degrees = dict(part.split("=") for part in parallel.split(",") if "=" in part)
    return math.prod(int(size) for name, size in degrees.items() if name != "ep")


def on_device(batch):
    return {
        name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()
    }


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*arguments, **keywords or {})

    def of_attention(self):
        return [name for name in self.names if "attention" in name or "softmax" in name]
