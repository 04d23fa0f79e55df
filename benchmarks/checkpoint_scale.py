"""The metadata of one save of Llama-3.1-405B with AdamW's state, on the busiest of many ranks.

That is the first rank, which is the root of every agreement and writes the manifest. It runs the
code of `sw.save` on tensors of their real layouts, and skips only their values. The other ranks do
not exist: `_OtherRanks` gives what their votes add up to, and links files in their names.
"""

import ctypes
import datetime
import gc
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright import _C
from shardwright._checkpoint.save import begin_save

LAYERS, HIDDEN, INNER, KEY_FEATURES, VOCABULARY = 126, 16384, 53248, 1024, 128256
RANKS_PER_HOST = 8
# By name, the degrees of tp and pp. The other ranks are for fsdp.
LAYOUTS = {"tp=8, pp=16, fsdp": (8, 16), "fsdp": (1, 1)}
# By name, a weight's shape and the dim that tp splits.
_Weights = dict[str, tuple[tuple[int, ...], int | None]]
_BLOCK: _Weights = {
    "self_attn.q_proj": ((HIDDEN, HIDDEN), 0),
    "self_attn.k_proj": ((KEY_FEATURES, HIDDEN), 0),
    "self_attn.v_proj": ((KEY_FEATURES, HIDDEN), 0),
    "self_attn.o_proj": ((HIDDEN, HIDDEN), 1),
    "mlp.gate_proj": ((INNER, HIDDEN), 0),
    "mlp.up_proj": ((INNER, HIDDEN), 0),
    "mlp.down_proj": ((HIDDEN, INNER), 1),
    "input_layernorm": ((HIDDEN,), None),
    "post_attention_layernorm": ((HIDDEN,), None),
}
_CPU = torch.device("cpu")


class SaveCost(NamedTuple):
    message_bytes: int
    """Sent and received."""
    held_bytes: int
    """By how much the process's memory grew at most."""
    written_bytes: int
    """The manifest and the rank's own index."""
    cpu_seconds: float


def _units() -> list[_Weights]:
    """Lists the groups of weights that fsdp flattens together."""
    blocks = [
        {f"model.layers.{layer}.{name}": weight for name, weight in _BLOCK.items()}
        for layer in range(LAYERS)
    ]
    return [
        {"model.embed_tokens": ((VOCABULARY, HIDDEN), 0)},
        *blocks,
        {"model.norm": ((HIDDEN,), None), "lm_head": ((VOCABULARY, HIDDEN), 0)},
    ]


def _tp_layout(grid: _C.Grid, shape: tuple[int, ...], split_dim: int | None) -> _C.ShapedLayout:
    tp = [(1, grid.shape[1], 1)]
    dims = [[(extent, tp if dim == split_dim else [], None)] for dim, extent in enumerate(shape)]
    return _C.ShapedLayout(grid, (dims, [], None))


def _first_ranks_state(rank_count: int, tp: int, pp: int) -> tuple[Any, list[torch.Tensor]]:
    """Returns the state, and its tensors in the order in which a save meets them."""

    def no_group(ranks: list[int], on_host: bool) -> Any:
        raise AssertionError("a save needs no collective here")

    limit = datetime.timedelta(minutes=1)
    job = _C.Communicator(0, rank_count, RANKS_PER_HOST, limit, None, False, no_group)
    size = rank_count // pp
    grids = [
        _C.Grid([size // tp, tp], range(stage * size, (stage + 1) * size), ["dp", "tp"])
        for stage in range(pp)
    ]
    model, units = nn.Module(), _units()
    moments: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
    for number, unit in enumerate(units):
        grid = grids[number * pp // len(units)]
        mesh = _C.Mesh.get(job, grid, _CPU)
        layouts = [_tp_layout(grid, *weight) for weight in unit.values()]
        for name, layout in zip(unit, _C.flatten_over(layouts, 0, size // tp, _CPU), strict=True):
            # Integers are as wide as fp32, and their memory is never touched.
            weight, mean, square = (_C.unset_tensor(layout, mesh, torch.int32, _CPU) for _ in "wms")
            module = model
            for key in name.split("."):
                if not hasattr(module, key):
                    module.add_module(key, nn.Module())
                module = module.get_submodule(key)
            module.register_parameter("weight", parameter := nn.Parameter(weight, False))
            moments[parameter] = {"step": torch.ones(()), "exp_avg": mean, "exp_avg_sq": square}
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.state.update(moments)
    tensors = [*moments, *(tensor for state in moments.values() for tensor in state.values())]
    return {"model": model, "optimizer": optimizer, "step": 1}, tensors


class _OtherRanks:
    """Answers each agreement of a save for all ranks but the first, and times itself."""

    def __init__(self, rank_count: int, tensors: list[torch.Tensor], folder: Path) -> None:
        self.cpu_seconds, self.index_bytes = 0.0, 0
        self._rank_count, self._folder = rank_count, folder
        # As core/checkpoint/save_plan.cpp lays the sums out, two for each tensor.
        self._totals: dict[str, list[int]] = {
            "who holds the saved tensors": [],
            "whether replicas are equal": [],
        }
        holders, elements = self._totals.values()
        stages: dict[tuple[int, ...], list[int]] = {}
        for index, tensor in enumerate(tensors):
            elements += [tensor.numel(), 0]
            if not _C.is_distributed(tensor):
                holders += [rank_count, rank_count]
                continue
            ranks = tuple(_C.mesh_of(tensor).grid.ranks)
            holders += [len(ranks), 1]
            stages.setdefault(ranks, []).append(index)
        self._meshes = [json.dumps(stage) for stage in stages.items() if stage[0][0] != 0]

    def __call__(self, use: str, first: tuple[list[int], list[str]]) -> tuple[list[int], list[str]]:
        start = time.process_time()
        sums = [total - own for total, own in zip(self._totals.get(use, []), first[0], strict=True)]
        entries = self._meshes if use == "who writes the saved tensors" else []
        if use == "a checkpoint's written files":
            entries = self._copy_first_file(*json.loads(first[1][0])[1:])
        self.cpu_seconds += time.process_time() - start
        return sums, entries

    def _copy_first_file(self, size: int, index_bytes: int, checksum: int) -> list[str]:
        self.index_bytes = index_bytes
        (first,) = self._folder.rglob("shard-*")
        for rank in range(1, self._rank_count):
            first.with_name(first.name.replace("-00000.", f"-{rank:05}.")).hardlink_to(first)
        return [f"[{rank},{size},{index_bytes},{checksum}]" for rank in range(1, self._rank_count)]


def _memory_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def save_cost(rank_count: int, tp: int, pp: int) -> SaveCost:
    state, tensors = _first_ranks_state(rank_count, tp, pp)
    with tempfile.TemporaryDirectory() as parent:
        folder, messages = Path(parent, "step-1"), list[int]()
        others = _OtherRanks(rank_count, tensors, Path(parent))
        ranks = _C.simulated_first_rank(rank_count, RANKS_PER_HOST, others, messages.append)
        # Free memory goes back to the system, and the record of the peak starts anew.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before, start = _memory_bytes("VmRSS"), time.process_time()
        begin_save(ranks, state, folder).finish()
        seconds = time.process_time() - start - others.cpu_seconds
        held = _memory_bytes("VmHWM") - before
        written = (folder / _C.MANIFEST_NAME).stat().st_size + others.index_bytes
    return SaveCost(sum(messages), held, written, seconds)


def main() -> None:
    print(f"{'One save':<20}{'ranks':>7}{'messages':>12}{'held':>12}{'written':>12}{'CPU':>9}")
    for name, (tp, pp) in LAYOUTS.items():
        for rank_count in (1024, 16384):
            *sizes, seconds = save_cost(rank_count, tp, pp)
            megabytes = "".join(f"{size / 1e6:>9.1f} MB" for size in sizes)
            print(f"{name:<20}{rank_count:>7}{megabytes}{seconds:>7.2f} s")


if __name__ == "__main__":
    main()
