"""A job whose last rank raises in its second step, after it has noted the time in a file."""

import sys
import time
from pathlib import Path

import torch.distributed as dist

import shardwright as sw
from models import build, make_batch

parallel, place, note = sys.argv[1:]
model = sw.parallelize(build("llama"), make_batch(), parallel)
sw.forward_backward(model, make_batch()).item()


def fail(*_):
    Path(note).write_text(str(time.time()))
    raise KeyError("planted")


if dist.get_rank() == (0 if place == "between steps" else dist.get_world_size() - 1):
    if place == "between steps":
        fail()
    model.model.layers[-1].mlp.register_forward_hook(fail)
sw.forward_backward(model, make_batch()).item()
