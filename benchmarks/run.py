"""Shardwright beside PyTorch's DTensor and plain tensors, on two CPU ranks: `make bench`."""

import argparse
import json
import platform
from pathlib import Path

import torch
import torch.distributed as dist

import automatic
import balance
import checkpoints
import data_memory
import data_time
import loss_cases
import operators
import overlap
import pipelines
import real_step
import redistribution
import spreading
import steps
import transports
from chart import steps_as_svg
from timing import say

SECTIONS = {
    "operators": operators.small_operators,
    "new-shapes": operators.new_shapes,
    "redistribution": redistribution.redistributions,
    "planning": redistribution.planning,
    "all-reduce": transports.all_reduces,
    "small-step": lambda: steps.training_step("small"),
    "medium-step": lambda: steps.training_step("medium"),
    "losses": loss_cases.loss_cases,
    "overlap": overlap.overlapped_products,
    "small-pipeline": lambda: pipelines.pipeline_step("small"),
    "medium-pipeline": lambda: pipelines.pipeline_step("medium"),
    "context": spreading.context_step,
    "experts": spreading.expert_step,
    "automatic": automatic.automatic_plans,
    "checkpoint": checkpoints.save_and_load,
    "data-memory": data_memory.tenfold_data,
    "data-time": data_time.tenfold_chats,
}
# These take the folder of --data.
DATA_SECTIONS = {
    "balancer": balance.balancer,
    "balanced-bytes": lambda folder: balance.balanced_steps(folder, "byte"),
    "balanced-subwords": lambda folder: balance.balanced_steps(folder, "subword"),
}
# These take one of real_step.MODELS, and the options.
REAL_SECTIONS = {
    "real-step": lambda model, options: real_step.step_times(
        model, options.cases, options.rounds, not options.as_they_are
    ),
    "real-memory": lambda model, options: real_step.peak_memory(model, options.cases),
}


def run_section(name: str, options: argparse.Namespace) -> dict[str, float]:
    if name == "real-experts":
        return real_step.expert_times(options.rounds, not options.as_they_are)
    if name in REAL_SECTIONS:
        parts = [REAL_SECTIONS[name](model, options) for model in options.models]
        return {key: ratio for part in parts for key, ratio in part.items()}
    return SECTIONS[name]() if name in SECTIONS else DATA_SECTIONS[name](options.data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*REAL_SECTIONS, "real-experts", *SECTIONS, *DATA_SECTIONS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--data",
        type=Path,
        help="a folder with pep_section_lengths.csv and document_length_histogram.csv",
    )
    parser.add_argument("--chart", type=Path, help="draws both step sections into this SVG file")
    real = parser.add_argument_group("the sections whose names begin with real")
    for flag, choices in [("--models", list(real_step.MODELS)), ("--cases", list(real_step.CASES))]:
        real.add_argument(flag, nargs="+", choices=choices, default=choices)
    real.add_argument("--rounds", type=int, default=real_step.ROUNDS)
    real.add_argument(
        "--as-they-are", action="store_true", help="leave PyTorch's rivals their own bf16 products"
    )
    options = parser.parse_args()
    if options.chart and not {"small-step", "medium-step"} <= set(options.only):
        parser.error("--chart needs the sections small-step and medium-step")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    say(f"torch {torch.__version__}, {platform.machine()}, {dist.get_world_size()} ranks")
    ratios = {}
    for name in options.only:
        ratios.update(run_section(name, options))
        dist.barrier()
    say("\n" + json.dumps({name: round(value, 2) for name, value in ratios.items()}))
    if options.chart and dist.get_rank() == 0:
        options.chart.write_text(steps_as_svg(ratios))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
