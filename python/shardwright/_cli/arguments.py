"""The command line's grammar."""

import argparse
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from shardwright._cli.data_arguments import add_data_arguments, add_evaluation_arguments
from shardwright._cli.numbers import at_least, positive
from shardwright._cli.option_files import further_words, options_by_key, takes_paths
from shardwright._cli.planner_arguments import (
    add_calibrate_arguments,
    add_choices,
    add_cluster,
    add_determinism,
    add_lora_arguments,
    add_model,
    add_plan_arguments,
    add_ranks,
)
from shardwright._cli.run_arguments import add_run_arguments, split_at_script
from shardwright._job.errors import UsageError
from shardwright._job.paths import Address, local_path, place


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parses, and refuses an address in any option that takes only a path."""
        arguments, rest = super().parse_known_args(args, namespace)
        for action in filter(takes_paths, self._actions):
            value = getattr(arguments, action.dest)
            for path in filter(None, value if isinstance(value, list) else [value]):
                try:
                    if not isinstance(path, Address):
                        local_path(path)
                except ValueError as error:
                    raise UsageError(f"{error}.") from error
        return arguments, rest


def _add_shared(parser: argparse.ArgumentParser, steps: int, seq_len: int) -> None:
    count = at_least(int, 1)
    amount = at_least(float, 0)
    add = parser.add_argument
    add(
        "--config",
        metavar="FILE",
        type=Path,
        help="a TOML or YAML file of these options, which the command line overrides",
    )
    add_model(parser)
    add(
        "--tokenizer",
        metavar="NAME|DIR|bytes",
        help="take the tokenizer from this model, or make each byte a token (default: the model's "
        "own, or bytes for random weights that have none)",
    )
    add_data_arguments(parser)
    add_ranks(parser)
    add_lora_arguments(parser)
    length = parser.add_mutually_exclusive_group().add_argument
    length("--steps", metavar="N", type=count, help=f"updates to make (default: {steps})")
    length("--epochs", metavar="X", type=positive, help="passes over the data, instead of --steps")
    add(
        "--seq-len",
        metavar="N",
        type=at_least(int, 2),
        help=f"tokens in a row (default: {seq_len}, or the model's limit if that is less)",
    )
    add(
        "--global-batch",
        metavar="N",
        type=count,
        default=8,
        help="rows in a step, over all ranks (default: %(default)s)",
    )
    add(
        "--lr",
        metavar="X",
        type=amount,
        help="peak learning rate (default: 5e-5 for trained weights, 2e-4 for LoRA, 1e-3 for "
        "random weights)",
    )
    add(
        "--lr-schedule",
        choices=["cosine", "linear", "constant", "wsd"],
        help="how the learning rate falls after the warm-up; wsd stays at --lr until the last "
        "fifth (default: cosine)",
    )
    add(
        "--min-lr",
        metavar="X",
        type=amount,
        help="the learning rate of the last step (default: a tenth of --lr)",
    )
    add(
        "--warmup-steps",
        metavar="N",
        type=at_least(int, 0),
        help="steps in which the learning rate rises to --lr (default: a tenth of the steps)",
    )
    add(
        "--weight-decay",
        metavar="X",
        type=amount,
        default=0.01,
        help="weight decay, which applies to matrices only (default: %(default)s)",
    )
    add(
        "--max-grad-norm",
        metavar="X",
        type=amount,
        default=1.0,
        help="clip the gradients to this norm; 0 turns clipping off (default: %(default)s)",
    )
    add(
        "--expert-bias-rate",
        metavar="X",
        type=amount,
        default=0.0,
        help="balances experts by moving their routers' bias so far after each step, such as 1e-3 "
        "(default: not at all)",
    )
    add(
        "--seed",
        metavar="N",
        type=at_least(int, 0),
        default=0,
        help="seeds the order of the data, random weights and dropout (default: %(default)s)",
    )
    add(
        "--dtype",
        choices=["fp32", "bf16"],
        help="bf16 is mixed precision, which computes in bf16 and keeps fp32 weights (default: "
        "bf16 on an accelerator that has it, and otherwise fp32)",
    )
    add(
        "--optimizer",
        choices=["adamw", "muon"],
        default="adamw",
        help="the optimizer; muon leaves embeddings, the head and vectors to AdamW (default: "
        "%(default)s)",
    )
    add_cluster(parser)
    add_choices(parser)
    add_determinism(parser)
    parser.set_defaults(default_seq_len=seq_len, default_steps=steps)


def _add_recovery(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, at_least(int, 1)
    add(
        "--save-every",
        metavar="N",
        type=count,
        help="write a checkpoint every N steps, and after the last (default: only on a stop)",
    )
    add("--keep", metavar="K", type=count, help="keep the last K checkpoints (default: all)")
    add(
        "--resume",
        metavar="DIR",
        type=place,
        help="go on from this checkpoint, or from the newest whole one of this run, with the run's "
        "options where none are given",
    )
    add(
        "--new-data",
        action="store_true",
        help="with --resume, accept data that is not the run's own, and take it from its beginning",
    )
    add(
        "--max-restarts",
        metavar="N",
        type=at_least(int, 0),
        default=3,
        help="with --nproc and --save-every, how often to go on after a rank is killed "
        "(default: %(default)s)",
    )
    add(
        "--check-every",
        metavar="N",
        type=count,
        help="compare the replicas' checksums every N steps (default: only when saving)",
    )


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    texts = {
        "verify": "read every byte, and compare it with its checksum",
        "inspect": "list what it holds",
        "export": "write its model as a Hugging Face folder",
    }
    parsers = {
        name: actions.add_parser(name, help=text, allow_abbrev=False)
        for name, text in texts.items()
    }
    for own in parsers.values():
        own.add_argument(
            "folder", metavar="DIR", type=place, help="a checkpoint, or a run for its newest one"
        )
    parsers["inspect"].add_argument("--tensors", action="store_true", help="list every tensor")
    add = parsers["export"].add_argument
    add("--out", metavar="DIR", type=Path, required=True, help="the Hugging Face folder to write")
    add("--key", default="model", help="the model's key in the saved state (default: %(default)s)")
    add(
        "--model",
        metavar="NAME|DIR|CONFIG",
        help="take the config and the tokenizer from here (default: the checkpoint's)",
    )
    add("--overwrite", action="store_true", help="replace a model in --out")


def _add_train(train: argparse.ArgumentParser) -> None:
    _add_shared(train, steps=100, seq_len=128)
    train.add_argument(
        "--out",
        metavar="DIR",
        type=place,
        help="a folder or an address such as s3://bucket/run, which receives the options, the "
        "metrics, the plan, checkpoints/ and model/ (default: the run that --resume names)",
    )
    train.add_argument("--overwrite", action="store_true", help="replace an earlier run in --out")
    train.add_argument(
        "--export-dtype",
        choices=["fp32", "bf16", "fp16"],
        help="the dtype of the weights in model/ (default: the one that each was loaded from, or "
        "fp32)",
    )
    train.add_argument(
        "--merge",
        action=argparse.BooleanOptionalAction,
        help="export the model with its adapters added in, instead of the adapters",
    )
    train.add_argument(
        "--report-to",
        nargs="+",
        action="extend",
        choices=["tensorboard", "wandb", "mlflow", "none"],
        help="also log the metrics to these trackers",
    )
    train.add_argument(
        "--tensorboard",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="the same as --report-to tensorboard, which writes tensorboard/ in --out",
    )
    train.add_argument(
        "--peak-flops",
        metavar="X",
        type=at_least(float, 1),
        help="a rank's operations a second, for the MFU (default: a known GPU's, or measured)",
    )
    add_evaluation_arguments(train)
    _add_recovery(train)


def train_parser() -> argparse.ArgumentParser:
    _add_train(parser := _Parser())
    return parser


def command_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shardwright", description="Train an unmodified model on many devices.")
    parser.add_argument("--version", action="version", version=version("shardwright"))
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="run a Trainer script on many ranks", allow_abbrev=False)
    add_run_arguments(run)
    train = commands.add_parser("train", help="train a causal language model", allow_abbrev=False)
    _add_train(train)
    verify = commands.add_parser(
        "verify", help="compare a parallel run's gradients with one process's", allow_abbrev=False
    )
    _add_shared(verify, steps=2, seq_len=64)
    verify.add_argument(
        "--tolerance",
        metavar="X",
        type=at_least(float, 0),
        help="the largest difference to accept, as a fraction of each gradient's largest value "
        "(default: 1e-4, or 0.1 for bf16)",
    )
    texts = {
        "plan": "find the best plan for a cluster, and explain it",
        "calibrate": "measure this machine for the planner",
    }
    plan, calibrate = (
        commands.add_parser(name, help=text, allow_abbrev=False) for name, text in texts.items()
    )
    add_plan_arguments(plan)
    add_calibrate_arguments(calibrate)
    _add_checkpoint(commands.add_parser("checkpoint", help="check, show or export a checkpoint"))
    doctor = commands.add_parser(
        "doctor", help="check this installation and host, and name remedies", allow_abbrev=False
    )
    doctor.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive,
        default=60.0,
        help="how long two ranks may take to start and sum a tensor (default: %(default)g)",
    )
    return parser


def subcommands_of(parser: argparse.ArgumentParser) -> Mapping[str, argparse.ArgumentParser]:
    actions = (own for own in parser._actions if isinstance(own, argparse._SubParsersAction))
    return next((action.choices for action in actions), {})


def parse_arguments(
    words: list[str], stored: Mapping[str, Any] | None = None
) -> argparse.Namespace:
    """Parses a command. The options that a resumed run has `stored` count least."""
    commands = subcommands_of(parser := command_parser())
    run, train = commands["run"], commands["train"]
    if words and words[0] in ("train", "verify", "plan"):
        # One file serves all three, and each takes the options that it has.
        further = further_words(commands[words[0]], words[1:], stored or {}, options_by_key(train))
        words = [words[0], *further, *words[1:]]
    if words[:1] == ["run"]:
        own_words, script_arguments = split_at_script(run, words[1:])
        run.set_defaults(script_arguments=script_arguments)
        words = ["run", *own_words]
    arguments = parser.parse_args(words)
    if arguments.command == "train" and arguments.out is None and arguments.resume is None:
        train.error("give --out for a new run, or --resume to go on with one")
    if "default_steps" in arguments and not arguments.epochs:
        arguments.steps = arguments.steps or arguments.default_steps
    return arguments
