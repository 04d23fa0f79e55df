"""The shardwright command."""

import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator

import shardwright
from shardwright._cli.arguments import parse_arguments
from shardwright._cli.printing import outliving_the_terminal, warn
from shardwright._compat.torch_version import WrongTorchError
from shardwright._job.errors import RunError, StoppedError, UsageError
from shardwright._job.launcher import is_first_rank, is_in_job, launched_number
from shardwright._job.local_ranks import end_with_launcher

INTERRUPTED = 130


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Keeps the garbage collector away from what imports make, since all of that stays."""
    gc.disable()
    try:
        yield
    finally:
        # Triton would report its frozen objects as leaks.
        if "triton" not in sys.modules:
            gc.freeze()
        gc.enable()


def _hash_alike() -> None:
    """Has all ranks order a set of strings in the same way, which Python settles as it starts."""
    if os.environ.get("PYTHONHASHSEED", "") in ("", "random"):
        os.environ["PYTHONHASHSEED"] = "0"
        if is_in_job():
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _run(words: list[str]) -> int:
    options = parse_arguments(words)
    if options.command == "doctor":
        from shardwright._cli.doctor.command import run_doctor_command

        return run_doctor_command(options.timeout)
    if options.command == "run":
        _hash_alike()
    # Imported late, so that --help and a mistyped option answer without loading torch.
    with _importing():
        shardwright._load()
    if options.command == "checkpoint":
        from shardwright._cli.checkpoints import run_checkpoint_command

        return run_checkpoint_command(options)
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("this command needs transformers: pip install 'shardwright[train]'")
    if options.command == "run":
        from shardwright._cli.run import run_script_command

        return run_script_command(options, words)
    with _importing():
        from shardwright._cli import calibrate, plan, train

    if options.command == "plan":
        plan.run_plan_command(options)
        return 0
    if options.command == "calibrate":
        return calibrate.run_calibrate_command(options, words)
    return train.run_trainer_command(options, words)


def _run_and_report(words: list[str]) -> int:
    try:
        return _run(words)
    except UsageError as error:
        # An input may be wrong on one host only, so each host says what it found.
        if launched_number("LOCAL_RANK", 0) == 0:
            warn(error)
        if is_in_job() and (job := sys.modules.get("shardwright._job.job")):
            job.announce_failure(f"ended with: {error}")
        return 2
    except WrongTorchError as error:
        warn(error)
        return 1
    except (RunError, StoppedError) as error:
        if is_first_rank():
            warn(error)
        return error.exit_code if isinstance(error, StoppedError) else 1
    except RuntimeError as error:
        if not isinstance(error, sys.modules["torch"].distributed.DistError):
            raise
        # Each rank may be the last that can speak, and may know something else.
        warn(error)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def main() -> int:
    end_with_launcher()
    words = sys.argv[1:]
    with outliving_the_terminal() if words[:1] == ["train"] else contextlib.nullcontext():
        return _run_and_report(words)
