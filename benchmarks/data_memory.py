"""The peak memory of `shardwright train` on a file, and on one of ten times the size."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from timing import say

MEGABYTES = 4, 40
# A child's ru_maxrss begins at its parent's size, and this figure does not.
_MEASURED = """
import re, sys
from shardwright._cli.main import main
assert main() == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _write_documents(path: Path, size: int) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghij", k=draw.randint(1, 9))) for _ in range(5000)]
    with path.open("w") as file:
        while file.tell() < size:
            count = 1 + int(draw.lognormvariate(5, 1.2))
            print(json.dumps({"text": " ".join(draw.choices(words, k=count))}), file=file)


def _peak_mebibytes(megabytes: int) -> float:
    alone = {
        name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")
    }
    with tempfile.TemporaryDirectory() as folder:
        _write_documents(Path(folder, "data.jsonl"), megabytes * 10**6)
        words = "train --data data.jsonl --data-cache cache --device cpu --steps 30 --out run"
        command = [sys.executable, "-c", _MEASURED, *words.split()]
        result = subprocess.run(command, cwd=folder, env=alone, capture_output=True, check=True)
    return int(result.stdout.split()[-1]) / 1024


def tenfold_data() -> dict[str, float]:
    if dist.get_rank() > 0:
        return {}
    peaks = list(map(_peak_mebibytes, MEGABYTES))
    say("\nTokenising and 30 steps")
    for megabytes, peak in zip(MEGABYTES, peaks, strict=True):
        say(f"{megabytes:>4} MB of JSON Lines: a peak of {peak:.0f} MiB")
    return {"tenfold_data_memory": peaks[1] / peaks[0]}
