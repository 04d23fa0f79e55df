"""The grammar of what decides a plan, and of the commands plan and calibrate."""

import argparse
from pathlib import Path

from shardwright._cli.numbers import at_least, positive

# Repeated here, so that the grammar needs no torch.
SCHEDULES = (
    "gpipe",
    "1f1b",
    "zb-h1",
    "interleaved",
    "interleaved-zb",
    "zb-v",
    "looped-bfs",
    "dualpipe-v",
)
_COUNT = at_least(int, 1)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME|DIR|CONFIG",
        help="a Hugging Face causal language model, or a config file to start from random "
        "weights (default: a small Llama)",
    )
    parser.add_argument(
        "--attn-implementation",
        metavar="NAME",
        help="transformers' name for it, such as sdpa, eager or flex_attention (default: sdpa "
        "where that is exact, and otherwise flex_attention on CUDA, or eager)",
    )


def add_lora_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("LoRA").add_argument
    add("--lora-rank", metavar="R", type=_COUNT, help="freeze the weights, and train adapters")
    add(
        "--lora-alpha",
        metavar="A",
        type=positive,
        help="adapters count A / R times (default: twice the rank)",
    )
    add(
        "--lora-targets",
        metavar="NAME",
        nargs="+",
        action="extend",
        help="the last names of layers or of experts' weights, such as q_proj (default: all linear "
        "layers but the head)",
    )
    add(
        "--quantize", choices=["nf4"], help="hold the frozen linear layers in 4 bits, as QLoRA does"
    )


def add_ranks(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--nproc",
        metavar="N",
        type=_COUNT,
        help="start this many ranks on this host (default: join torchrun's job, or run alone)",
    )
    add("--device", metavar="TYPE", help="cpu, cuda, ... (default: the accelerator, if any)")


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cluster",
        metavar="PRESET|FILE",
        help="the figures to plan with, such as a file from calibrate (default: "
        "SHARDWRIGHT_CLUSTER, or the preset nearest to this machine)",
    )


def add_choices(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the plan", "Under auto, what is not given is searched."
    ).add_argument
    add(
        "--parallel",
        metavar="SPEC|FILE",
        default="auto",
        help="auto, degrees such as fsdp=2,tp=2, both as in auto,tp=2, or a plan's file "
        "(default: %(default)s)",
    )
    add("--micro-batch", metavar="N", type=_COUNT, help="rows that a replica runs at a time")
    add(
        "--zero-stage",
        type=int,
        choices=[1, 2, 3],
        help="what fsdp shards: the optimizer's state, the gradients too, or the parameters too",
    )
    add(
        "--recompute",
        choices=["none", "selective", "full"],
        help="run each block again in the backward pass; selective keeps its products (default: "
        "as many blocks as memory demands)",
    )
    add(
        "--schedule",
        metavar="NAME",
        choices=["auto", "search", *SCHEDULES],
        help="the pipeline's: %(choices)s",
    )
    add(
        "--sequence-parallel",
        action=argparse.BooleanOptionalAction,
        help="split tokens over tp between the products",
    )
    add(
        "--cp-method",
        choices=("ulysses", "ring", "hybrid"),
        help="how attention is split over cp: %(choices)s (default: the fastest)",
    )
    add(
        "--memory-limit",
        metavar="GIB",
        type=at_least(float, 0),
        help="for each rank (default: the device's memory)",
    )
    add(
        "--offload",
        nargs="+",
        action="extend",
        default=[],
        choices=["activations", "parameters"],
        help="keep these in host memory; the optimizer's state follows the parameters",
    )
    add(
        "--loss-chunk",
        metavar="N",
        type=_COUNT,
        help="compute no more logits at a time than this many tokens have",
    )

    for flag, text in (
        ("--compile", "run the blocks and the loss through torch.compile"),
        ("--float8", "run the products of the blocks' linear layers in FP8, which needs torchao"),
    ):
        add(flag, action=argparse.BooleanOptionalAction, help=text)


def add_determinism(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        help="use only kernels that give the same bits in every run",
    )


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_lora_arguments(parser)
    add = parser.add_argument
    add("--config", metavar="FILE", type=Path, help="take these options from a file for train")
    add(
        "--cluster",
        metavar="PRESET:COUNT|FILE",
        required=True,
        help="a100-40gb, a100-80gb, h100, h200, b200, gb200, l40s, rtx4090, mi300x or cpu, as in "
        "h100:64; or a cluster file",
    )
    add("--seq-len", metavar="N", type=at_least(int, 2), required=True, help="tokens in a row")
    add(
        "--global-batch",
        metavar="N",
        type=_COUNT,
        required=True,
        help="rows in a step, over all ranks",
    )
    add("--dtype", choices=["fp32", "bf16"], help="as for train (default: bf16, or fp32 on CPUs)")
    add_choices(parser)
    add("--tokens", metavar="N", type=positive, help="of the whole run, as in 2e9: adds its days")
    add("--price", metavar="X", type=positive, help="for an hour of one GPU: adds the run's cost")
    add(
        "--rehearse",
        action="store_true",
        help="run the busiest rank's steps on this machine, and measure their memory and time",
    )
    add("--device", metavar="TYPE", help="to rehearse on (default: the accelerator, if any)")
    add("--json", action="store_true", help="print one JSON object instead of tables")
    add("--report", metavar="FILE", type=Path, help="write an HTML page that explains the plan")
    add("--save", metavar="FILE", type=Path, help="write the plan, for train's --parallel")
    add("--rank", metavar="R", type=at_least(int, 0), help="add this rank's memory and collectives")


def add_calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    add_ranks(parser)
    add = parser.add_argument
    add("--out", metavar="FILE", type=Path, required=True, help="the cluster file to write")
    add(
        "--rounds",
        metavar="N",
        type=_COUNT,
        default=7,
        help="how often each step is timed (default: %(default)s)",
    )
