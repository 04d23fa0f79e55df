"""Shardwright beside PyTorch's DTensor and plain tensors, on two Gloo ranks: `make bench`."""

import argparse
import json
import platform

import torch
import torch.distributed as dist

import checkpoints
import operators
import pipelines
import redistribution
import steps
from timing import say

SECTIONS = {
    "operators": operators.small_operators,
    "new-shapes": operators.new_shapes,
    "redistribution": redistribution.redistributions,
    "planning": redistribution.planning,
    "small-step": lambda: steps.training_step("small"),
    "medium-step": lambda: steps.training_step("medium"),
    "small-pipeline": lambda: pipelines.pipeline_step("small"),
    "medium-pipeline": lambda: pipelines.pipeline_step("medium"),
    "checkpoint": checkpoints.save_and_load,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    say(f"torch {torch.__version__}, {platform.machine()}, {dist.get_world_size()} ranks, Gloo")
    ratios = {}
    for name in options.only:
        ratios.update(SECTIONS[name]())
    say("\n" + json.dumps({name: round(value, 2) for name, value in ratios.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
