"""A sequence-parallel MLP whose products take their rows in pieces, beside one that waits."""

import contextlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright import _C
from timing import interleave, say
from transports import on_gloo

WIDTH, TOKENS = 256, 8192


def _passes(overlaps: bool) -> Callable[[], object]:
    mesh, by_token = sw.init_device_mesh("cpu", (dist.get_world_size(),)), sw.Shard(1)
    model = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH, False), nn.Linear(2 * WIDTH, WIDTH, False))
    styles = {
        "0": sw.ColwiseParallel(input_layouts=by_token),
        "1": sw.RowwiseParallel(output_layouts=by_token),
    }
    sw.parallelize_module(model, mesh, styles)
    rows = sw.distribute_tensor(torch.randn(1, TOKENS, WIDTH), mesh, [by_token])
    usual = _C.least_overlapped_bytes()

    def run() -> None:
        _C.set_least_overlapped_bytes(usual if overlaps else 2**60)
        model(rows).backward(rows)
        _C.set_least_overlapped_bytes(usual)

    return run


def overlapped_products() -> dict[str, float]:
    gains = {}
    say("")
    for name, transport in (("shared memory", contextlib.nullcontext), ("Gloo", on_gloo)):
        with transport():
            rivals = {"whole": _passes(False), "in pieces": _passes(True)}
        whole, pieces = interleave(rivals, 30).values()
        say(f"products on {name}: {whole * 1e3:.1f} ms whole, {pieces * 1e3:.1f} ms in pieces")
        gains[f"overlap speedup on {name}"] = whole / pieces
    return gains
