"""Running the shardwright command, and reading what it wrote."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from ranks import on_ranks, ranks_in
from shardwright._cli.arguments import parse_arguments
from shardwright._cli.main import _run

LOOPBACK_TORCHRUN = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def launch(*words, module="shardwright"):
    command = [sys.executable, "-m", module, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return result


def tiny_model(folder):
    """Writes a model that has dropout, and trains in no time."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    config = GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes)
    GPT2LMHeadModel(config).save_pretrained(folder)


def without_times(line):
    return {name: value for name, value in line.items() if not name.endswith(("seconds", "mfu"))}


def metrics_in(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@on_ranks(ranks_in)
def _run_command(parallel, folder, words, variables):
    count = str(dist.get_world_size())
    launched = {
        "RANK": str(dist.get_rank()),
        "LOCAL_RANK": str(dist.get_rank()),
        "WORLD_SIZE": count,
    }
    with mock.patch.dict(os.environ, variables | launched | {"LOCAL_WORLD_SIZE": count}):
        os.chdir(folder)
        assert _run([*words, "--parallel", parallel]) == 0


def command_on_ranks(parallel, *words):
    """Runs a command in this folder on a pool's ranks, which is far quicker than starting some."""
    variables = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
    variables["SHARDWRIGHT_CACHE"] = os.environ["SHARDWRIGHT_CACHE"]
    words = list(map(str, words))
    _run_command(parallel=parallel, folder=Path.cwd(), words=words, variables=variables)


def trainer_for(folder, *words):
    """Makes what `train` makes before its first step, on all ranks if this is one of several."""
    from shardwright._cli.typed_options import trainer_options
    from shardwright._train.inputs import check_inputs
    from shardwright._train.trainer import Trainer

    os.chdir(folder)
    count = dist.get_world_size() if dist.is_initialized() else 1
    words = ["verify", "--nproc", count, "--data-cache", ".cache", *words]
    options = trainer_options(parse_arguments(list(map(str, words))))
    return Trainer(options, check_inputs(options, None, lambda: nullcontext(int)), str)
