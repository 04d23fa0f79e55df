"""examples/sft.py under `shardwright run`, beside torchrun's DDP and FSDP: `make bench-trainer`.

Each rival is a job of its own. Two are alive at a time, and take turns at a step.
"""

import argparse
import json
import math
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils import logging

from memory import LARGE, MEBIBYTE
from shardwright._hf.causal_lm import byte_tokenizer
from shardwright._job.launcher import store_on_loopback

OURS = "Shardwright"
RANK_SCRIPT = Path(__file__).with_name("trainer_rank.py")
TORCHRUN = [
    *("torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
    "--local-addr=127.0.0.1",
]
RIVALS = {"DDP": [], "FSDP": ["--fsdp"]}
# SmolLM2-135M's.
BLOCKS, VOCABULARY = 30, 49152
SMOL: dict[str, Any] = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "CI": "1"}
WARMUP_STEPS = 2


@dataclass
class Job:
    name: str
    rank_count: int
    store: Any
    process: subprocess.Popen[bytes]
    log: Path

    def reports(self, event: object) -> list[Any]:
        keys = [f"{self.name}/{event}/{rank}" for rank in range(self.rank_count)]
        while not self.store.check(keys):
            if self.process.poll() is not None and not self.store.check(keys):
                sys.exit(f"{self.name} has failed:\n{self.log.read_text()}")
            time.sleep(0.1)
        return [json.loads(self.store.get(key)) for key in keys]

    def go_on(self, after_step: int) -> None:
        self.store.set(f"{self.name}/{after_step}/go", "")

    def time_step(self, step: int) -> float:
        self.go_on(step - 1)
        return float(max(self.reports(step)))


@contextmanager
def started_job(
    name: str, ranks: int, launcher: list[str], folder: Path, words: list[str]
) -> Iterator[Job]:
    """The launcher's script gets the port of a store, the name, and the words."""
    store, log = store_on_loopback(), folder / f"{name}.log"
    command = [sys.executable, "-m", *launcher, str(store.port), name, *words]
    variables = os.environ | VARIABLES | {"HF_DATASETS_CACHE": str(folder / "cache")}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process,
    ):
        try:
            yield Job(name, ranks, store, process, log)
        finally:
            process.terminate()


def started(
    name: str, ranks: int, parallel: str, folder: Path, words: list[str]
) -> AbstractContextManager[Job]:
    if name == OURS:
        launcher = ["shardwright", "run", f"--nproc={ranks}", f"--parallel={parallel}"]
        launcher.append("--device=cpu")
    else:
        launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"]
        words = [*words, "--ddp_backend=gloo", *RIVALS[name]]
    words = [*words, f"--model={folder}/model", f"--data={folder}/data.jsonl", "--bf16=false"]
    words += [f"--output_dir={folder}/{name}", "--use_cpu", "--per_device_train_batch_size=1"]
    return started_job(name, ranks, [*launcher, str(RANK_SCRIPT)], folder, words)


def write_inputs(folder: Path, shape: dict[str, Any], tokens: int) -> int:
    """Writes random weights, and texts of one token for each letter. Counts the parameters."""
    model = AutoModelForCausalLM.from_config(LlamaConfig(**shape))
    model.save_pretrained(folder / "model")
    byte_tokenizer(shape["vocab_size"]).save_pretrained(folder / "model")
    texts = ("".join(random.choices(string.ascii_letters, k=tokens - 1)) for _ in range(200))
    (folder / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return int(model.num_parameters())


def compare_steps(rival: str, folder: Path, options: argparse.Namespace) -> None:
    steps = WARMUP_STEPS + options.rounds
    words = [f"--max_steps={steps}", "--save_strategy=no", *options.script_arguments]
    seconds: dict[str, list[float]] = {OURS: [], rival: []}
    with (
        started(OURS, 2, options.parallel, folder, words) as ours,
        started(rival, 2, "", folder, words) as theirs,
    ):
        jobs = [ours, theirs]
        for job in jobs:
            job.reports(1)
        for step in range(2, steps + 1):
            for job in jobs if step % 2 else reversed(jobs):
                seconds[job.name].append(job.time_step(step))
        for job in jobs:
            job.go_on(steps)
        losses = [job.reports("end")[0]["loss"] for job in jobs]
    assert math.isclose(*losses, rel_tol=1e-3), f"the losses differ: {losses}"
    own, other = (times[-options.rounds :] for times in seconds.values())
    ratios = [first / second for first, second in zip(own, other, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    layout = ours.log.read_text().partition("shardwright: ")[2].split()[0]
    print(
        f"{layout} {statistics.median(own):.2f} s, {rival} {statistics.median(other):.2f} s: "
        f"{median:.2f} times as long, with quartiles of {low:.2f} and {high:.2f}",
        flush=True,
    )


def measure_memory(folder: Path) -> None:
    """The peak is that of the whole process, and includes loading and a checkpoint."""
    count = write_inputs(folder, LARGE, 256)
    with started(OURS, 4, "fsdp=4", folder, ["--max_steps=2"]) as job:
        for step in (1, 2):
            job.go_on(step)
        peak = max(report["peak"] for report in job.reports("end"))
    state = 16 * count
    print(
        f"{count:,} parameters under fsdp=4: the highest peak is {peak / MEBIBYTE:,.0f} MiB, or "
        f"{peak / state:.2f} of {state / MEBIBYTE:,.0f} MiB for weights, gradients and AdamW"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, parts = parser.add_argument, [*RIVALS, "memory"]
    add("--only", nargs="+", choices=parts, default=parts)
    add("--parallel", default="auto")
    add("--blocks", type=int, default=BLOCKS, help="(default: all of SmolLM2-135M's)")
    add("--vocabulary", type=int, help="(default: in proportion to the blocks)")
    add("--tokens", type=int, default=512, help="in each rank's row")
    add("--rounds", type=int, default=8)
    options, script_arguments = parser.parse_known_args()
    options.script_arguments = script_arguments
    logging.disable_progress_bar()
    vocabulary = options.vocabulary or VOCABULARY * options.blocks // BLOCKS // 64 * 64
    shape = SMOL | {"num_hidden_layers": options.blocks, "vocab_size": vocabulary}
    for part in options.only:
        with tempfile.TemporaryDirectory() as name:
            if part == "memory":
                measure_memory(Path(name))
            else:
                write_inputs(Path(name), shape, options.tokens)
                compare_steps(part, Path(name), options)


if __name__ == "__main__":
    main()
