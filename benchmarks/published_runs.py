"""Published training runs, as requests to the planner."""

import csv
import functools
import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import shardwright as sw
from published_models import Decoder, Sizes
from shardwright import _C
from shardwright._plan.cluster_fit import Figure, scaled
from shardwright._plan.clusters import Cluster, preset
from shardwright._plan.forecast import Forecast
from shardwright._plan.options import Options
from shardwright._plan.planner import Planning
from shardwright._plan.task import Task

# By stack: the factors that fit_published.py has found, and the groups that it saw.
FITS = Path(__file__).with_name("published_fits.json")
# What is known of each framework. Those that are not listed count as Megatron Core.
_MEGATRON = {
    "fuses_operators": True,
    "regathers_inputs": True,
    "replays_whole_blocks": True,
    "splits_transfers": True,
    "optimizer_passes": 13,
}
_SOFTWARE: dict[str, dict[str, Any]] = {
    # Its smallest runs take the same time for any width, because the host is the slower one.
    "megatron-deepspeed": {**_MEGATRON, "overlap": 0, "seconds_per_operator": 35e-6},
    "megatron-lm": {**_MEGATRON, "overlap": 0},
    "nanotron": {"regathers_inputs": True, "overlaps_all_sums": True, "kept_factor": 1},
    "torchtitan": {"fuses_operators": True, "overlaps_all_sums": True},
    "composer-fsdp": {"fuses_operators": True, "replays_whole_blocks": True},
}
_KEEPS_SCORES = ("megatron-deepspeed", "megatron-lm")
_SUMS_IN_16_BITS = ("megatron-deepspeed", "composer-fsdp")
# Tensor cores do twice as much in 8 bits, less what scaling and casting take.
_FP8_GAIN = 1.6
_NEEDED = (
    "dataset",
    "group",
    "gpu",
    "gpus",
    "layers",
    "hidden",
    "heads",
    "vocab",
    "global_batch",
    "seq_len",
)


class NotCoveredError(Exception):
    """The planner has no model of this kind of run."""


@dataclass(frozen=True)
class Run:
    fields: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.fields.get(name) or ""

    def number(self, name: str) -> float | None:
        value = float(self[name]) if self[name] else None
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value}")
        return value

    def count(self, name: str, fallback: int | None = None) -> int:
        if not (value := self.number(name) or fallback):
            raise ValueError(f"{name} is missing")
        return int(value)

    @property
    def preset_name(self) -> str:
        gpu = self["gpu"].lower()
        if gpu.startswith("a100"):
            return "a100-40gb" if "40" in gpu[4:] else "a100-80gb"
        if gpu[:4] not in ("h100", "h200"):
            raise NotCoveredError(f"no preset for {self['gpu']}")
        return gpu[:4]

    @property
    def stack(self) -> str:
        # vTrain names no memory size, and its runs on one host are from another machine.
        is_one_host = self["gpu"] == "A100" and self.count("gpus") <= 8
        return f"{self['framework']} on {self['gpu']}" + ", one host" * is_one_host

    @property
    def sizes(self) -> Sizes:
        if self["experts"] or self.count("cp", 1) > 1:
            raise NotCoveredError("experts or context parallel")
        is_llama, hidden, heads = self["arch"] != "gpt", self.count("hidden"), self.count("heads")
        return Sizes(
            is_llama,
            self.count("layers"),
            hidden,
            self.count("ffn", 4 * hidden),
            heads,
            # With fewer KV heads than ranks, frameworks repeat them.
            max(self.count("kv_heads", heads), math.gcd(self.count("tp", 1), heads)),
            self.count("vocab"),
            self["tied_embeddings"] == "1" if self["tied_embeddings"] else not is_llama,
            self["framework"] not in _KEEPS_SCORES,
            self["framework"] == "nanotron",
        )


def read_runs(path: Path) -> list[Run]:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").lstrip()
    separator = max(",;\t", key=text.partition("\n")[0].count)
    header, *rows = [
        *filter(any, csv.reader(io.StringIO(text, newline=""), delimiter=separator))
    ] or [[]]
    names = [name.strip().lower() for name in header]
    if missing := [name for name in _NEEDED if name not in names]:
        raise ValueError(f"it has no column '{missing[0]}'")
    return [Run(dict(zip(names, map(str.strip, row), strict=False))) for row in rows]


@functools.cache
def known_fits() -> dict[str, Any]:
    return dict(json.loads(FITS.read_text()))


def figure_named(name: str) -> Figure:
    level, _, figure = name.partition(" ")
    return (int(level), figure) if figure else name


@functools.cache
def _unfitted(preset_name: str, framework: str) -> Cluster:
    cluster = preset(preset_name)
    software = _SOFTWARE.get(framework, {**_MEGATRON, "overlaps_all_sums": True})
    return replace(cluster, software={**cluster.software, **software})


def unfitted_cluster(run: Run) -> Cluster:
    return _unfitted(run.preset_name, run["framework"])


def cluster_of(run: Run) -> Cluster:
    """A stack that was not fitted takes the factors of the same framework on a like device."""
    fits = known_fits()
    alike = [name for name in fits if name.startswith(f"{run['framework']} on {run['gpu'][:4]}")]
    fit: dict[str, Any] = fits.get(run.stack) or next(
        (fits[name] for name in alike), {"factors": {}}
    )
    return scaled(
        unfitted_cluster(run),
        {figure_named(name): factor for name, factor in fit["factors"].items()},
    )


@functools.lru_cache(maxsize=24)
def _planning_for(sizes: Sizes, length: int, framework: str) -> Planning:
    with torch.device("meta"):
        model = Decoder(sizes)
    options = Options(mp_policy=sw.MixedPrecisionPolicy(torch.bfloat16), recompute="none")
    task = Task("dp=1", None, options, _C.Settings(), _unfitted("h100", framework), 1, "cpu")
    example = {"input_ids": torch.zeros(2, length, dtype=torch.long)}
    return Planning(model, example, replace(task, only_estimates=True))


def _cuts(sizes: Sizes, stages: int, framework: str) -> list[str] | None:
    """Nothing where the framework's rule would leave a stage empty."""
    if framework != "nanotron":
        cuts = [f"layers.{stage * sizes.layers // stages}" for stage in range(1, stages)]
        return cuts if 1 < stages <= sizes.layers else None
    # A stage ends with the layer that takes it past its share of the products, the head's included.
    layer, cuts = 4 * sizes.hidden + 3 * sizes.ffn, []
    for done in range(1, sizes.layers + 1):
        if done * layer > (len(cuts) + 1) * (sizes.layers * layer + sizes.vocab) / stages:
            cuts.append(f"layers.{done}" if done < sizes.layers else "norm")
    cuts += ["norm", "head"]
    cuts = list(dict.fromkeys(cuts))[: stages - 1]
    return cuts if cuts and len(cuts) == stages - 1 else None


class Prediction:
    """One run's request. Only the cluster is left open."""

    def __init__(self, run: Run) -> None:
        if run["precision"].endswith("fp4"):
            raise NotCoveredError("4-bit products")
        sizes, tp, pp = run.sizes, run.count("tp", 1), run.count("pp", 1)
        replicas = max(run.count("gpus") // tp // pp, 1)
        self._gain = _FP8_GAIN if "fp8" in run["precision"] else 1
        self._planning = _planning_for(sizes, run.count("seq_len"), run["framework"])
        # Frameworks since Megatron Core shard the optimizer unless a run says otherwise.
        zero_stage = int(run["zero_stage"] or run["framework"] not in _KEEPS_SCORES)
        self._degrees = {
            "cp": 1,
            "ep": 1,
            "pp": pp,
            "tp": tp,
            "dp": 1 if zero_stage else replicas,
            "fsdp": replicas if zero_stage else 1,
        }
        self._request = request = self._planning.request()
        request.row_count = run.count("global_batch")
        request.micro_batch = run.count("micro_batch", 1 if pp > 1 else request.row_count)
        request.zero_stage = max(zero_stage, 1)
        request.summed_size = 2 if run["framework"] in _SUMS_IN_16_BITS else 4
        request.sequence_parallel = tp > 1 and (
            run["sequence_parallel"] == "1"
            if run["sequence_parallel"]
            else sizes.has_fused_attention
        )
        suffix = {"full": "", "selective_op": "", "selective_attention": ".core"}.get(
            run["recompute"]
        )
        if suffix is not None:
            request.recomputed = {f"layers.{index}{suffix}" for index in range(sizes.layers)}
            request.is_selective = run["recompute"] == "selective_op"
        chunks = run.count("vpp", 2 if run["schedule"] == "interleaved" else 1) if pp > 1 else 1
        request.schedules, request.stages_per_rank = (
            ["interleaved" if chunks > 1 else "1f1b"],
            chunks,
        )
        request.cuts = _cuts(sizes, pp * chunks, run["framework"])

    def on(self, cluster: Cluster) -> Forecast:
        if self._gain != 1:
            cluster = scaled(
                cluster,
                {"bf16_flops_per_second": self._gain, "attention_efficiency": 1 / self._gain},
            )
        self._request.cluster = cluster.to_handle()
        return Forecast(**self._planning.search(self._request, [self._degrees]).summaries()[0])
