"""Running the shardwright command, and reading what it wrote."""

import json
import subprocess
import sys
from pathlib import Path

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
