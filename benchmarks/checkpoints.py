"""Saving and loading 1 GB beside torch.distributed.checkpoint. Both sync their files."""

import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint, tensor
from torch.distributed.device_mesh import init_device_mesh

import shardwright as sw
from timing import interleave, say

TENSORS, SHAPE, ROUNDS = 64, (4096, 1024), 3


def _state(library: Any, mesh: Any, dim: int) -> dict[str, Any]:
    torch.manual_seed(0)
    values = ((str(index), torch.rand(SHAPE)) for index in range(TENSORS))
    return {
        name: library.distribute_tensor(one, mesh, [library.Shard(dim)], src_data_rank=None)
        for name, one in values
    }


def save_and_load() -> dict[str, float]:
    folders: list[Any] = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folders)
    parent, shape = Path(folders[0]), (dist.get_world_size(),)
    meshes = [(sw, sw.init_device_mesh("cpu", shape)), (tensor, init_device_mesh("cpu", shape))]
    ours, theirs = (_state(library, mesh, 0) for library, mesh in meshes)
    # A new folder each time, so that neither pays for removing the last.
    numbers = itertools.count()

    def writer() -> Any:
        return checkpoint.FileSystemWriter(parent / str(next(numbers)), sync_files=True)

    saves = {
        "Shardwright": lambda: sw.save(ours, parent / str(next(numbers))),
        "PyTorch": lambda: checkpoint.save(theirs, storage_writer=writer()),
    }
    rows = {"save": interleave(saves, ROUNDS, warmup=1)}
    for name, dim in [("load", 0), ("load by columns", 1)]:
        ours, theirs = (_state(library, mesh, dim) for library, mesh in meshes)
        expected = ours["0"].to_local().clone()
        for state in (ours, theirs):
            state["0"].zero_()
        loads = {
            "Shardwright": lambda: sw.load(ours, parent / "0"),  # noqa: B023
            "PyTorch": lambda: checkpoint.load(theirs, checkpoint_id=parent / "1"),  # noqa: B023
        }
        rows[name] = interleave(loads, ROUNDS, warmup=1)
        for state in (ours, theirs):
            torch.testing.assert_close(state["0"].to_local(), expected)
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(parent)

    say(f"\n{'1 GiB checkpoint, ms':<22}{'Shardwright':>12}{'PyTorch':>10}{'speed-up':>10}")
    ratios = {}
    for name, seconds in rows.items():
        own, other = seconds.values()
        ratios[f"checkpoint_{name.replace(' ', '_')}_speedup"] = other / own
        say(f"{name:<22}{own * 1e3:>12.0f}{other * 1e3:>10.0f}{other / own:>9.2f}x")
    return ratios
