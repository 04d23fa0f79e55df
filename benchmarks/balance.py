"""The balancer beside longest-first greedy, and balanced steps beside those dealt in order."""

import csv
import functools
import heapq
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import shardwright as sw
from shardwright._data.balance import cost_from
from timing import say

Draw = Callable[[int], Any]

RANK_COUNTS = (2, 4, 8, 16, 64, 256, 1024)
# SmolLM2's tokenizer makes a token of 4.01 bytes of the PEPs.
BYTES_PER_TOKEN = {"byte": 1, "subword": 4}
DOCUMENTS_PER_RANK = 8
STEPS = {"byte": 30, "subword": 120}
# Padding makes a step so slow that a few must do.
PADDED_STEPS = 4


def _rows_of(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def _lengths(folder: Path | None, random: np.random.Generator) -> dict[str, Draw]:
    """The first is in bytes, and is what the training steps use."""
    uniform = {"uniform": lambda count: random.integers(1, 8193, count)}
    if folder is None:
        say("\nNo folder of lengths was given (DATA=), so they are drawn from a log-normal.")
        return {"log-normal": lambda count: np.ceil(random.lognormal(7, 1.2, count)), **uniform}
    sections = [int(row["utf8_bytes"]) for row in _rows_of(folder / "pep_section_lengths.csv")]
    bins = _rows_of(folder / "document_length_histogram.csv")
    bounds = np.array([json.loads(row["range"]) for row in bins])
    weights = np.array([float(row["number"]) for row in bins])

    def from_histogram(count: int) -> Any:
        low, high = random.choice(bounds, count, p=weights / weights.sum()).T
        return random.integers(low, high + 1)

    return {
        "PEP": functools.partial(random.choice, sections),
        "histogram": from_histogram,
        **uniform,
    }


def _greedy(costs: Any, ranks: int) -> Any:
    loads, found = [(0.0, rank) for rank in range(ranks)], np.zeros(len(costs), int)
    for sample in np.argsort(-costs, kind="stable"):
        load, found[sample] = loads[0]
        heapq.heapreplace(loads, (load + costs[sample], loads[0][1]))
    return found


def _step_of(draw: Draw, count: int, ranks: int) -> tuple[Any, Any, Any]:
    """Lengths, their costs in a Llama of 7B parameters, and their ranks if dealt in order."""
    lengths: Any = np.clip(draw(count), 1, 8192).astype(int)
    return lengths, cost_from(LlamaConfig(), None).of(lengths), np.arange(count) * ranks // count


def _quality(draw: Draw, ranks: int) -> tuple[float, float, float, float]:
    """Over the lower bound: in order, greedy and ours. Then our bytes over greedy's."""
    ratios, moved = [], np.zeros(2)
    for _ in range(max(8, 1024 // ranks)):
        lengths, costs, homes = _step_of(draw, ranks * DOCUMENTS_PER_RANK, ranks)
        greedy = _greedy(costs, ranks)
        found = (homes, greedy, sw.balance(costs, ranks))
        slowest = np.array([np.bincount(assignment, costs).max() for assignment in found])
        assert slowest[2] <= slowest[1] * (1 + 1e-12), "slower than greedy"
        ratios.append(slowest / max(costs.sum() / ranks, costs.max()))
        tolerant = sw.balance(costs, ranks, current=homes, sizes=lengths, tolerance=0.01)
        moved += [lengths[homes != assignment].sum() for assignment in (tolerant, greedy)]
    return (*np.mean(ratios, axis=0), moved[0] / moved[1])


def balancer(folder: Path | None) -> dict[str, float]:
    if dist.get_rank() > 0:
        return {}
    draws, results = _lengths(folder, np.random.default_rng(0)), []
    say(f"\n{'over the bound':<16}{'ranks':>6}{'in order':>10}{'greedy':>9}{'ours':>9}  our bytes")
    for name, draw in draws.items():
        for ranks in RANK_COUNTS:
            in_order, greedy, ours, moved = _quality(draw, ranks)
            results.append((100 * (ours - 1), moved))
            excesses = f"{in_order - 1:>10.1%}{greedy - 1:>9.2%}{ours - 1:>9.3%}"
            say(f"{name:<16}{ranks:>6}{excesses}  {moved:.2f} of greedy's")
    say(f"\n{'samples':>9}{'ranks':>8}{'ms':>9}{'ns / (n log2 n)':>17}")
    for count in (10**3, 10**4, 10**5, 10**6):
        for ranks in (64, count // 8):
            lengths, costs, homes = _step_of(next(iter(draws.values())), count, ranks)
            seconds = math.inf
            for _ in range(3):
                started = time.perf_counter()
                sw.balance(costs, ranks, current=homes, sizes=lengths, tolerance=0.01)
                seconds = min(seconds, time.perf_counter() - started)
            unit = seconds / count / math.log2(count) * 1e9
            say(f"{count:>9}{ranks:>8}{seconds * 1e3:>9.1f}{unit:>17.0f}")
    excess, moved = np.max(results, axis=0)
    return {"balance_worst_excess_percent": excess, "balance_worst_bytes_over_greedy": moved}


def _padded(documents: list[torch.Tensor], size: int) -> Any:
    """As a usual collator gives them. Padding at the end needs no mask."""
    for start in range(0, len(documents), size):
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, documents[start:][:size], True)
        yield {"input_ids": pad(), "labels": pad(-100), "use_cache": False}


def _train_in_turns(lengths: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The seconds of each step. Every rival takes it in turn, and must get the same loss."""
    torch.manual_seed(0)
    documents = [torch.randint(257, (int(length),)) for length in lengths]
    size = DOCUMENTS_PER_RANK * dist.get_world_size()
    settings: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 192, "vocab_size": 257}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 4096}
    rivals, loaders = {}, {}
    for name, group_size in {
        "padded, in order": 0,
        "packed, in order": 1,
        "balanced": None,
    }.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(LlamaConfig(**settings))
        example = torch.zeros(2, 16, dtype=torch.long)
        sw.parallelize(
            model, {"input_ids": example, "labels": example}, f"dp={dist.get_world_size()}"
        )
        if group_size != 0:
            # No lengths are given, so samples are sent.
            loaders[name] = sw.BalancedLoader(
                documents, model, batch_size=size, balance_group_size=group_size
            )
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        rivals[name] = model, optimizer, iter(loaders.get(name) or _padded(documents, size))
    seconds = torch.zeros(len(documents) // size, len(rivals), dtype=torch.float64)
    for step in range(len(seconds)):
        losses = []
        for index, (model, optimizer, batches) in enumerate(rivals.values()):
            if index == 0 and step >= PADDED_STEPS:
                continue
            dist.barrier()
            started = time.perf_counter()
            losses.append(sw.forward_backward(model, next(batches)))
            optimizer.step()
            optimizer.zero_grad()
            seconds[step, index] = time.perf_counter() - started
        for loss in losses[1:]:
            torch.testing.assert_close(loss, losses[0], rtol=1e-4, atol=0)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(rivals, seconds.t(), strict=True)), loaders["balanced"].report


def balanced_steps(folder: Path | None, unit: str) -> dict[str, float]:
    source, draw = next(iter(_lengths(folder, np.random.default_rng(0)).items()))
    sizes = draw(STEPS[unit] * DOCUMENTS_PER_RANK * dist.get_world_size())
    lengths = np.clip(sizes // BYTES_PER_TOKEN[unit], 2, 4096)
    seconds, report = _train_in_turns(lengths)
    waited = torch.tensor(report.waited_seconds)
    dist.all_reduce(waited, dist.ReduceOp.MAX)
    waiting = float(waited / seconds["balanced"].sum())
    say(f"\n{f'{source}, {unit} tokens':<28}{'ms a step':>10}{'over balanced':>15}")
    ratios = {}
    for name, own in seconds.items():
        # Steps differ in their work, so a median would not do.
        ran = own > 0
        ratios[name] = float(own.sum() / seconds["balanced"][ran].sum())
        say(f"{name:<28}{own[ran].mean() * 1e3:>10.0f}{ratios[name]:>14.2f}x")
    say(
        f"Imbalance {report.imbalance_before:.3f} before and {report.imbalance_after:.3f} after. "
        f"It waited for data {waiting:.2%} of the time."
    )
    return {
        f"{unit}_balanced_over_padded": ratios["padded, in order"],
        f"{unit}_balanced_over_packed": ratios["packed, in order"],
        f"{unit}_data_wait_percent": 100 * waiting,
    }
