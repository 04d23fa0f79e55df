"""A warm step makes the collectives in pinned_collectives.json, on a grid of layouts.

A change that is meant to alter them rewrites that file: run this one with PIN=1.
"""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from models import build, make_batch
from ranks import on_ranks
from training import check_step

PINS = Path(__file__).with_name("pinned_collectives.json")
# Below this are the few numbers of the loss, which test_priced_collectives.py covers.
LEAST_BYTES = 128
GRID = {
    "dp": ("llama", "dp=4", {}),
    "zero-1": ("llama", "fsdp=4", {"zero_stage": 1}),
    "zero-2": ("llama", "fsdp=4", {"zero_stage": 2}),
    "zero-3": ("llama", "fsdp=4", {}),
    "hsdp-recomputed": ("llama", "dp=2,fsdp=2", {"recompute": "full"}),
    "fsdp-tp": ("llama", "fsdp=2,tp=2", {}),
    "dp-cp": ("llama", "dp=2,cp=2", {}),
    "pp-dp-tied": ("gpt2", "pp=2,dp=2", {"schedule": "zb-h1", "cuts": ["transformer.h.1"]}),
    "pp-fsdp": ("llama", "pp=2,fsdp=2", {"schedule": "1f1b", "cuts": ["model.layers.1"]}),
    "pp-tp": ("llama", "pp=2,tp=2", {"schedule": "gpipe", "cuts": ["model.layers.1"]}),
    "fsdp-ep": ("mixtral", "fsdp=4,ep=2", {}),
}


@pytest.mark.parametrize("name", GRID)
@on_ranks(4)
def test_collectives(name):
    kind, parallel, options = GRID[name]
    batch, reference = make_batch(8), build(kind)
    model = sw.parallelize(build(kind), batch, parallel, **options)
    optimizers = [torch.optim.SGD(network.parameters(), 0.1) for network in (model, reference)]
    for _ in range(2):
        check_step(model, reference, batch, micro_batch=1)
        for optimizer in optimizers:
            optimizer.step()
    with sw.record_collectives() as records:
        sw.forward_backward(model, batch, micro_batch=1)
    counts = Counter(
        # How many tokens go to an expert depends on the weights.
        f"{record.kind} of {list(record.ranks)}"
        + ("" if "ep" in parallel and record.kind == "all_to_all" else f", {record.bytes} bytes")
        for record in records
        if record.bytes >= LEAST_BYTES
    )
    by_rank = [None] * 4
    dist.all_gather_object(by_rank, dict(sorted(counts.items())))
    pins, found = json.loads(PINS.read_text()), {"first": by_rank[0], "last": by_rank[-1]}
    dist.barrier()
    if not os.environ.get("PIN"):
        assert found == pins[name]
    elif dist.get_rank() == 0:
        PINS.write_text(json.dumps(pins | {name: found}, indent=1) + "\n")
