"""The shardwright command."""

import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator

import shardwright
from shardwright._cli.arguments import parse_arguments
from shardwright._job.errors import RunError, StoppedError, UsageError, expect_writable
from shardwright._job.launcher import is_in_job, launched_number
from shardwright._job.local_ranks import is_first_rank, launch

INTERRUPTED = 130


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """What imports make stays, so the garbage collector need not visit it, now or at the exit."""
    gc.disable()
    try:
        yield
    finally:
        # Triton would report its frozen objects as leaks.
        if "triton" not in sys.modules:
            gc.freeze()
        gc.enable()


def _run(words: list[str]) -> int:
    options = parse_arguments(words)
    # Imported late, so that --help and a mistyped option answer without loading torch.
    with _importing():
        shardwright._load()
    if options.command == "checkpoint":
        from shardwright._cli.checkpoints import run_checkpoint_command

        return run_checkpoint_command(options)
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("this command needs transformers: pip install 'shardwright[train]'")
    with _importing():
        from shardwright._cli import plan
        from shardwright._train import calibration as calibrate
        from shardwright._train import inputs
        from shardwright._train import training_loop as train
        from shardwright._train import verification as verify

    if options.command == "plan":
        plan.plan(options)
        return 0
    if options.command == "calibrate":
        rank_count, device_type = inputs.check_ranks(options)
        if is_first_rank():
            expect_writable(options.out)
        if not is_in_job() and rank_count > 1:
            return launch(words, rank_count, 0)
        calibrate.calibrate(options, device_type)
        return 0
    if is_in_job() and "TORCHELASTIC_RUN_ID" not in os.environ:
        # Nothing ends the others if one rank refuses its inputs, so they must be able to notice.
        rank_count, device_type = inputs.check_ranks(options)
        shardwright.init_device_mesh(device_type, (rank_count,))
    checked = inputs.check_inputs(options)
    if not is_in_job() and checked.rank_count > 1:
        restarts = options.max_restarts if getattr(options, "save_every", None) else 0
        return launch(words, checked.rank_count, restarts)
    command = train.train if options.command == "train" else verify.verify
    command(options, checked)
    return 0


def main() -> int:
    try:
        return _run(sys.argv[1:])
    except UsageError as error:
        # An input may be wrong on one host only, so each host says what it found.
        if launched_number("LOCAL_RANK", 0) == 0:
            print(f"shardwright: {error}", file=sys.stderr)
        if is_in_job() and (job := sys.modules.get("shardwright._job.job")):
            job.announce_failure(f"ended with: {error}")
        return 2
    except (RunError, StoppedError) as error:
        if is_first_rank():
            print(f"shardwright: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, StoppedError) else 1
    except RuntimeError as error:
        if not isinstance(error, sys.modules["torch"].distributed.DistError):
            raise
        # Each rank may be the last that can speak, and may know something else.
        print(f"shardwright: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
