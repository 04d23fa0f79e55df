"""shardwright run"""

import dataclasses
from argparse import Namespace

from shardwright._cli.printing import warn
from shardwright._job.determinism import make_deterministic
from shardwright._job.launcher import is_in_job
from shardwright._job.local_ranks import launch
from shardwright._run.rank import run_script
from shardwright._run.script import Script
from shardwright._train.options import ParallelOptions
from shardwright._train.parallel_options import (
    check_parallel,
    given_plan,
    has_next_plan,
    parallelize_arguments,
)
from shardwright._train.rank_options import check_ranks


def run_script_command(arguments: Namespace, words: list[str]) -> int:
    script = Script(arguments.script, arguments.is_module, tuple(arguments.script_arguments))
    script.expect_present()
    rank_count, device_type = check_ranks(arguments.nproc, arguments.device)
    names = (field.name for field in dataclasses.fields(ParallelOptions))
    plan = ParallelOptions(**{name: getattr(arguments, name) for name in names})
    check_parallel(plan, rank_count, is_in_job() or arguments.nproc is not None)
    if not is_in_job() and rank_count > 1:
        return launch(words, rank_count, 0, warn)
    if arguments.deterministic:
        make_deterministic()
    given = parallelize_arguments(plan, False) | {"device_type": arguments.device}
    options = {name: value for name, value in given.items() if value is not None}
    options |= {"parallel": given_plan(plan), "global_batch": arguments.global_batch}
    return run_script(script, device_type, options, has_next_plan(plan), warn)
