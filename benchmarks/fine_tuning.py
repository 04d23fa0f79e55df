"""recipes/laptop-lora.toml beside TRL's SFTTrainer under DDP: `make bench-lora`.

Each setting of the trainer is a job of its own. All are alive at once, and take turns at a step.
"""

import argparse
import contextlib
import json
import os
import runpy
import statistics
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from memory import MEBIBYTE
from shardwright._cli.arguments import parse_arguments
from shardwright._cli.typed_options import corpus_options
from shardwright._data.corpus import Corpus
from trainer_scripts import OURS, TORCHRUN, Job, started_job

ROOT = Path(__file__).parents[1]
RECIPE = ["train", "--config", str(ROOT / "recipes/laptop-lora.toml"), "--out", "run"]
RANK_SCRIPT = Path(__file__).with_name("fine_tuning_rank.py")
# Each has about the recipe's tokens in a step. bf16 and recomputation would slow all of them.
RIVALS: dict[str, dict[str, object]] = {
    "padded": {"per_device_train_batch_size": 8},
    "grouped": {"per_device_train_batch_size": 8, "train_sampling_strategy": "group_by_length"},
    "padding-free": {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    | {"padding_free": True, "max_length": None},
    "packed": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "packing": True},
}


def write_inputs() -> None:
    """The trainer gets the very tokens and labels that `train` makes of the chats."""
    runpy.run_path(str(ROOT / "examples/make_chats.py"))
    options = parse_arguments(RECIPE)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    corpus = Corpus(
        options.data, corpus_options(options), tokenizer, len(tokenizer), options.seq_len
    )
    samples = (corpus[index] for index in range(len(corpus)))
    lines = (json.dumps({name: own.tolist() for name, own in sample.items()}) for sample in samples)
    Path("tokens.jsonl").write_text("\n".join(lines))


def compare(jobs: list[Job], steps: int) -> None:
    rates: dict[str, list[tuple[float, float]]] = {job.name: [] for job in jobs}
    for job in jobs:
        job.reports(1)
    for step in range(2, steps + 1):
        for job in jobs if step % 2 else reversed(jobs):
            job.go_on(step - 1)
            reports = job.reports(step)
            tokens = sum(report["tokens"] for report in reports)
            rates[job.name].append((tokens, max(report["seconds"] for report in reports)))
    speeds = {
        name: statistics.fmean(tokens for tokens, _ in own)
        / statistics.fmean(time for _, time in own)
        for name, own in rates.items()
    }
    for job in jobs:
        peak = max(report["peak"] for report in job.reports(steps)) / MEBIBYTE
        print(
            f"{job.name}: {[tokens for tokens, _ in rates[job.name]]} tokens in its steps, "
            f"{speeds[job.name]:.1f} learned tokens/s, which {OURS} has "
            f"{speeds[OURS] / speeds[job.name]:.2f} times; a rank's peak is {peak:,.0f} MiB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--rounds", type=int, default=6)
    options, further = parser.parse_known_args()
    steps = 1 + options.rounds
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as ending:
        os.chdir(folder)
        write_inputs()
        words = {name: json.dumps(RIVALS[name]) for name in options.only} | {
            OURS: json.dumps(further)
        }
        launcher = [*TORCHRUN, "--nproc-per-node=2", str(RANK_SCRIPT)]
        jobs = [
            ending.enter_context(started_job(name, 2, launcher, Path(folder), [own, *RECIPE]))
            for name, own in words.items()
        ]
        compare(jobs, steps)
        for job in jobs:
            # `train` ends its step before it obeys the signal that ends the job.
            job.go_on(steps)


if __name__ == "__main__":
    main()
