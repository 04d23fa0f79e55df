"""Runs the manual's shell examples.

Starting ranks takes far longer than an example's own work. So a line that only starts ranks on this
host runs on a pool's, one that needs no ranks runs in this process, and bash runs the others.
"""

import os
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from ranks import fork_server, on_ranks
from shardwright._cli.arguments import parse_arguments
from shardwright._cli.main import _run

ROOT = Path(__file__).parents[2]
# One host of two ranks stands in for a cluster. `make` is running this very test.
_SUBSTITUTES = f"""
    srun() {{ "$@"; }}
    make() {{ command make --dry-run --directory {shlex.quote(str(ROOT))} "$@"; }}
    shardwright() {{ {sys.executable} -m shardwright "$@"; }}
    torchrun() {{ {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"; }}
    HOSTS=1 RANKS_PER_HOST=2 FIRST_HOST=127.0.0.1:0
    SLURM_NNODES=1 SLURM_GPUS_ON_NODE=2 SLURM_JOB_ID=1 SLURM_JOB_NODELIST=host
"""
# These take minutes, or ranks of their own. The tests under run/, plan/ and cli/ run them.
_ONLY_PARSED = ("run", "calibrate", "doctor")


def _python(words):
    with mock.patch.object(sys, "argv", words):
        runpy.run_path(words[0], run_name="__main__")


def _call(program, words):
    if program == "python":
        _python(words)
    else:
        assert _run(words) == 0


@on_ranks(lambda count, **_: count)
def _call_on_ranks(count, program, words, folder, cache):
    rank = str(dist.get_rank())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "SHARDWRIGHT_CACHE": cache}
    variables |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    os.chdir(folder)
    with (
        mock.patch.dict(os.environ, variables),
        open(f".printed-{rank}", "w") as printed,
        redirect_stdout(printed),
    ):
        _call(program, words)


def _launch(count, program, words):
    cache = os.environ["SHARDWRIGHT_CACHE"]
    _call_on_ranks(count=count, program=program, words=words, folder=Path.cwd(), cache=cache)
    print(Path(".printed-0").read_text())


def _call_alone(words):
    """A rehearsal makes its process a rank of a job that does not exist."""
    process = fork_server().Process(target=_call, args=("shardwright", words))
    process.start()
    process.join()
    assert process.exitcode == 0


def _run_line(program, *words):
    words = list(words)
    if program == "python":
        _python(words)
    elif program == "torchrun":
        _launch(int(words[2]), "python", words[3:])
    elif words[0] in _ONLY_PARSED:
        script = getattr(parse_arguments(words), "script", "")
        assert not script.startswith("examples/") or Path(script).is_file()
    elif "--rehearse" in words:
        _call_alone(words)
    elif (count := getattr(parse_arguments(words), "nproc", None) or 1) > 1:
        _launch(count, program, words)
    else:
        _call(program, words)


def _is_simple(words):
    is_command = words[0] == "shardwright" and not words[1].startswith("-")
    return is_command or words[0] == "python" or words[:2] == ["torchrun", "--standalone"]


def run_shell(text):
    """Runs an example in the working folder, and prints what its first rank prints."""
    lines = [shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()]
    if all(map(_is_simple, lines := list(filter(None, lines)))):
        for words in lines:
            _run_line(*words)
    else:
        result = subprocess.run(
            ["bash", "-euc", _SUBSTITUTES + text], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
