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
from shardwright._plan.data_sheets import data_sheet_of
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
# Megatron Core with Transformer Engine, as NVIDIA's recipes switch it on.
_MEGATRON_CORE = {
    **_MEGATRON,
    "overlaps_all_sums": True,
    "overlaps_tensor_traffic": True,
    "shares_casts": True,
    "accumulates_in_products": True,
    "keeps_ring_order": True,
}
# Its attention is cuDNN's, where the presets' figure is that of FlashAttention 2.
_CUDNN = 0.75
# What the models' configs say, and the table of runs has no columns for.
_FURTHER_SIZES: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {"head_size": 128},
    "deepseek-v3": {"head_size": 128, "dense_layers": 3, "dense_ffn": 18432}
    | {"has_shared_expert": True, "latent_ranks": (1536, 512)},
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
        if (sheet := data_sheet_of(gpu)) is None:
            raise NotCoveredError(f"no preset for {self['gpu']}")
        return sheet.preset

    @property
    def stack(self) -> str:
        # vTrain names no memory size, and its runs on one host are from another machine.
        is_one_host = self["gpu"] == "A100" and self.count("gpus") <= 8
        framework = self["framework"] if self["framework"] in _SOFTWARE else "megatron-core"
        experts = ", experts" * bool(self["experts"])
        return f"{framework} on {self['gpu']}" + ", one host" * is_one_host + experts

    @property
    def job(self) -> str:
        """Names its group without the framework's release, so that a job is held out as a whole."""
        return self["group"].rsplit("/", 2)[0] if self["dataset"] == "nemo" else self["group"]

    @property
    def kind(self) -> str:
        return "experts" if self["experts"] else "cp" if self.count("cp", 1) > 1 else "dense"

    @property
    def sizes(self) -> Sizes:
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
            self["framework"] not in ("torchtitan", "composer-fsdp", *_KEEPS_SCORES),
            int(self.number("experts") or 0),
            int(self.number("top_k") or 0),
            **_FURTHER_SIZES.get(self["model"], {}),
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
    software = {**_SOFTWARE.get(framework, _MEGATRON_CORE), "holds_logits": True}
    if framework not in _SOFTWARE:
        cluster = replace(cluster, device={**cluster.device, "attention_efficiency": _CUDNN})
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
def _planning_for(sizes: Sizes, length: int, framework: str, in_fp8: bool) -> Planning:
    with torch.device("meta"):
        model = Decoder(sizes)
    options = Options(mp_policy=sw.MixedPrecisionPolicy(torch.bfloat16), recompute="none")
    task = Task("dp=1", None, options, _C.Settings(), _unfitted("h100", framework), 1, "cpu")
    example = {"input_ids": torch.zeros(2, length, dtype=torch.long)}
    planning = Planning(model, example, replace(task, only_estimates=True))
    for value, (name, weight) in enumerate(model.named_parameters()):
        if in_fp8 and name.startswith("layers.") and weight.dim() > 1 and "router" not in name:
            planning.captured.graph.mark_float8(value)
    return planning


def _cuts(sizes: Sizes, stages: int, framework: str) -> list[str] | None:
    """Nothing where the framework's rule would leave a stage empty."""
    if framework not in _SOFTWARE and sizes.layers % stages:
        # Its recipes then balance the stages by hand.
        return None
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


def _expert_traffic(run: Run, cluster: Cluster) -> dict[str, Any]:
    """Megatron's ranks of tp each send their own tokens, and DeepEP sends each once to a host."""
    ep, top_k = run.count("ep"), run.count("top_k")
    hosts = max(ep // cluster.network[0].ranks, 1)
    places = hosts if hosts > 1 else ep
    reached = places * (1 - (1 - 1 / places) ** top_k)
    return {
        "expert_traffic_factor": reached / top_k / run.count("tp", 1),
        "overlaps_expert_traffic": hosts > 1 and run.count("vpp", 1) > 1,
    }


class Prediction:
    """One run's request. Only the cluster is left open."""

    def __init__(self, run: Run) -> None:
        if run["precision"].endswith("fp4"):
            raise NotCoveredError("4-bit products")
        sizes, tp, pp = run.sizes, run.count("tp", 1), run.count("pp", 1)
        if run["dataset"] == "nemo" and not run["precision"]:
            raise NotCoveredError("precision not stated")
        cp, self._run = run.count("cp", 1), run
        replicas = max(run.count("gpus") // tp // pp // cp, 1)
        in_fp8 = "fp8" in run["precision"]
        self._planning = _planning_for(sizes, run.count("seq_len"), run["framework"], in_fp8)
        # Frameworks since Megatron Core shard the optimizer unless a run says otherwise.
        zero_stage = int(run["zero_stage"] or run["framework"] not in _KEEPS_SCORES)
        self._degrees = {
            "cp": cp,
            "ep": math.gcd(run.count("ep", 1), replicas * cp),
            "pp": pp,
            "tp": tp,
            "dp": 1 if zero_stage else replicas,
            "fsdp": replicas if zero_stage else 1,
        }
        self._request = request = self._planning.request()
        request.context_method, request.is_context_open = "ring" * (cp > 1), False
        request.row_count = run.count("global_batch")
        request.micro_batch = run.count("micro_batch", 1 if pp > 1 else request.row_count)
        request.zero_stage = max(zero_stage, 1)
        request.summed_size = 2 if run["framework"] in _SUMS_IN_16_BITS else 4
        request.sequence_parallel = tp > 1 and (
            run["sequence_parallel"] == "1"
            if run["sequence_parallel"]
            else sizes.has_fused_attention
        )
        suffix = {"full": "", "selective_op": "", "selective_attention": ".attention.core"}.get(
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
        if self._degrees["ep"] > 1:
            software = {**cluster.software, **_expert_traffic(self._run, cluster)}
            cluster = replace(cluster, software=software)
        self._request.cluster = cluster.to_handle()
        return Forecast(**self._planning.search(self._request, [self._degrees]).summaries()[0])
