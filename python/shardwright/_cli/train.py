"""shardwright train and shardwright verify"""

import functools
import os
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from tqdm import tqdm

import shardwright as sw
from shardwright._cli.printing import say, warn
from shardwright._cli.stored_options import (
    changes_between,
    options_to_store,
    resumed_arguments,
    with_found_defaults,
)
from shardwright._cli.typed_options import run_options, trainer_options
from shardwright._job.determinism import make_deterministic
from shardwright._job.launcher import is_first_rank, is_in_job
from shardwright._job.local_ranks import launch
from shardwright._job.next_plan import FirstSteps
from shardwright._train.inputs import check_inputs
from shardwright._train.metrics import Record
from shardwright._train.parallel_options import has_next_plan
from shardwright._train.rank_options import check_ranks
from shardwright._train.stored_run import discard_copies
from shardwright._train.training_loop import train
from shardwright._train.verification import verify


@contextmanager
def _token_bar() -> Iterator[Callable[[int], object]]:
    with tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, disable=None, delay=2) as bar:
        yield bar.update


@contextmanager
def _step_bar(
    first_steps: FirstSteps, has_begun: threading.Event, done: int, total: int
) -> Iterator[Callable[[Record], None]]:
    def show(record: Record) -> None:
        if "eval_loss" in record and is_first_rank():
            bar.write(f"step {record['step']}: evaluation loss {record['eval_loss']:.4f}")
        speed = record["tokens"] / record["seconds"]
        bar.set_postfix_str(f"loss {record['loss']:.4f}, {speed:,.0f} tokens/s", False)
        bar.update()
        first_steps.note_step()

    has_begun.set()
    with tqdm(initial=done, total=total, unit="step", disable=not is_first_rank()) as bar:
        yield show


def _run_trainer_command(arguments: Namespace, words: list[str]) -> int:
    run, changes = None, {}
    if arguments.command == "train":
        arguments, earlier = resumed_arguments(arguments, words)
        stored = options_to_store(arguments)
        changes = changes_between(earlier, stored) if earlier else {}
        run = run_options(arguments, stored, None if earlier is None else frozenset(changes))
    options = trainer_options(arguments)
    if options.deterministic:
        make_deterministic()
    if is_in_job() and "TORCHELASTIC_RUN_ID" not in os.environ:
        # Nothing ends the others if one rank refuses its inputs, so they must be able to notice.
        rank_count, device_type = check_ranks(options.nproc, options.device)
        sw.init_device_mesh(device_type, (rank_count,))
    inputs = check_inputs(options, run, _token_bar)
    if not is_in_job() and inputs.rank_count > 1:
        restarts = arguments.max_restarts if run and run.save_every else 0
        return launch(words, inputs.rank_count, restarts, warn)
    for change in changes.values():
        say(change)
    if run is None:
        verify(options, inputs, arguments.tolerance, say)
    else:
        run = replace(run, stored=with_found_defaults(run.stored, inputs))
        # Only from the first step on does the run's folder tell a restart what is this job's.
        first_steps, has_begun = FirstSteps(inputs.device_type), threading.Event()
        watching = first_steps.watching(has_begun.is_set)
        with watching if has_next_plan(options.plan) else nullcontext():
            train(options, run, inputs, say, functools.partial(_step_bar, first_steps, has_begun))
    return 0


def run_trainer_command(arguments: Namespace, words: list[str]) -> int:
    try:
        return _run_trainer_command(arguments, words)
    finally:
        discard_copies()
