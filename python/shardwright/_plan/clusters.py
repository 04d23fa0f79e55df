"""What the cost model knows about a cluster: presets, and files in TOML."""

from __future__ import annotations

import difflib
import json
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwright import _C
from shardwright._compat.toml import parse_toml
from shardwright._job.devices import device_name_and_memory, ranks_per_device
from shardwright._job.file_limits import read_limited
from shardwright._job.paths import local_path
from shardwright._plan.data_sheets import data_sheet_of, peak_flops_of

VERSION = 1
MOST_RANKS = 2**20
_PRESETS = Path(__file__).with_name("presets")

DEVICE = {
    "memory_bytes": "What one rank may use.",
    "fp32_flops_per_second": "Of a large matrix product, while all ranks are busy.",
    "bf16_flops_per_second": "The same for elements of two bytes.",
    "fp8_speedup": "How many times faster than that it is in FP8. 1 if the device has no FP8.",
    "product_bytes_per_second": "A product also streams its operands, so thin ones are slow.",
    "wave_elements": "Elements of a product's result that the cores work on at once.",
    "attention_efficiency": "Fused attention's rate over that of a product.",
    "attention_block": "Keys that it takes at a time. Causal attention skips whole blocks only.",
    "memory_bytes_per_second": "Read and written together, by an element-wise operator.",
    "cache_bytes": "This much of an operator's memory comes from the cache,",
    "cache_bytes_per_second": "at this rate.",
    "seconds_per_kernel": "The least that the device spends on a kernel.",
    "offload_bytes_per_second": "Between the device and its host. 0 if the device is the host.",
}
SOFTWARE = {
    "seconds_per_operator": "The host's time for an operator, Python and autograd included.",
    "seconds_per_dispatch": "What a distributed operand adds to that.",
    "seconds_per_collective": "For one that the computation waits for, besides the network's time.",
    "seconds_per_parameter": "For each parameter in a step.",
    "seconds_per_gather": "For each visit to a sharded module.",
    "seconds_per_action": "For each pass of a micro-batch through a pipeline's stage.",
    "seconds_per_step": "Once in a step, whatever the model.",
    "optimizer_passes": "How often an update reads or writes memory of the size of the weights.",
    "overlap": "The share of a background collective's time in which the device can compute.",
    "reserved_bytes": "What the process holds besides tensors.",
    "allocator_factor": "What the allocator takes for each byte of them.",
}
_MAY_BE_ZERO = {
    "wave_elements",
    "cache_bytes",
    "offload_bytes_per_second",
    "reserved_bytes",
    "overlap",
}
_ESSENTIAL = (
    "memory_bytes",
    "fp32_flops_per_second",
    "bf16_flops_per_second",
    "memory_bytes_per_second",
)


class Level(NamedTuple):
    """Links that join blocks of `ranks` consecutive ranks. The last level joins all."""

    ranks: int
    latency_seconds: float
    bytes_per_second: float


@dataclass(frozen=True)
class Cluster:
    name: str
    rank_count: int | None
    device: Mapping[str, float]
    network: tuple[Level, ...]
    software: Mapping[str, float]
    preset_name: str = ""
    """The one that its file names, if any."""

    @property
    def is_accelerator(self) -> bool:
        return self.device["offload_bytes_per_second"] > 0

    def peak_flops(self, in_bf16: bool) -> float:
        """Returns a rank's rate by its data sheet, or else that of a large product."""
        known = peak_flops_of(self.name, in_bf16) or peak_flops_of(self.preset_name, in_bf16)
        return known or self.device[f"{'bf16' if in_bf16 else 'fp32'}_flops_per_second"]

    def to_handle(self, has_all_to_all: bool = True) -> _C.Cluster:
        device, software = _C.Device(), _C.Software()
        for target, figures in ((device, self.device), (software, self.software)):
            for name, value in figures.items():
                setattr(target, name, value)
        return _C.Cluster(device, software, self.network, has_all_to_all)

    def to_toml(self) -> str:
        def section(
            title: str, figures: Mapping[str, float], notes: Mapping[str, str]
        ) -> list[str]:
            return [
                "",
                title,
                *(f"# {notes[name]}\n{name} = {figures[name]:.4g}" for name in notes),
            ]

        lines = [f"version = {VERSION}", f"name = {json.dumps(self.name, ensure_ascii=False)}"]
        lines += [f'preset = "{self.preset_name}"'] if self.preset_name in preset_names() else []
        lines += [f"ranks = {self.rank_count}"] if self.rank_count else []
        lines += section("[device]", self.device, DEVICE)
        lines += ["", "# From the fastest links to the slowest. Each level joins blocks of `ranks`"]
        lines += ["# consecutive ranks, and the last joins all. The rate is one rank's, each way."]
        for level in self.network:
            lines += [
                "[[network]]",
                *([f"ranks = {level.ranks}"] * (level is not self.network[-1])),
            ]
            lines += [f"{name} = {getattr(level, name):.4g}" for name in Level._fields[1:]] + [""]
        return "\n".join([*lines[:-1], *section("[software]", self.software, SOFTWARE), ""])


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def _table(value: Any, where: str, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a table, not {value!r}")
    for name in value:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1, 0)[0]
            raise ValueError(f"{where} has no '{name}'; did you mean '{nearest}'?")
    return value


def _figure(name: str, value: Any) -> float:
    may_be_zero = name in _MAY_BE_ZERO or name.startswith(("seconds_", "latency_"))
    least = (
        1 if name in ("allocator_factor", "fp8_speedup") or name.endswith("_per_second") else 1e-9
    )
    most = 1 if name == "overlap" else 1e30
    if type(value) not in (int, float) or not (
        least <= value <= most or (may_be_zero and value == 0)
    ):
        span = (
            f"from {0 if may_be_zero else least:g} to {most:g}"
            if most == 1 or least == 1
            else "above 0"
        )
        raise ValueError(f"{name} must be a number {span}, not {value!r}")
    return float(value)


def _count(name: str, value: Any) -> int:
    if type(value) is not int or not 1 <= value <= MOST_RANKS:
        raise ValueError(f"{name} must be a whole number from 1 to {MOST_RANKS}, not {value!r}")
    return value


def _levels(tables: Any) -> tuple[Level, ...]:
    if not isinstance(tables, list) or not tables:
        raise ValueError("write each level of the network under [[network]], in double brackets")
    levels: list[Level] = []
    for index, table in enumerate(tables):
        fields = _table(table, "[[network]]", Level._fields)
        is_last = index == len(tables) - 1
        if missing := [name for name in Level._fields[is_last:] if name not in fields]:
            raise ValueError(f"level {index + 1} of the network lacks {missing[0]}")
        ranks = MOST_RANKS if is_last else _count("a level's ranks", fields["ranks"])
        if levels and not is_last and (ranks == levels[-1].ranks or ranks % levels[-1].ranks):
            raise ValueError(
                f"a level's ranks must be a multiple of the {levels[-1].ranks} before it"
            )
        levels.append(Level(ranks, *(_figure(name, fields[name]) for name in Level._fields[1:])))
    return tuple(levels)


def _decode(document: dict[str, Any], fallback_name: str) -> Cluster:
    if "version" not in document:
        raise ValueError(f"it must begin with `version = {VERSION}`")
    if type(document["version"]) is not int or document["version"] != VERSION:
        raise ValueError(
            f"it has version {document['version']!r}, and this Shardwright reads {VERSION}"
        )
    _table(
        document,
        "a cluster file",
        ("version", "name", "preset", "ranks", "device", "network", "software"),
    )
    device, software = (
        {
            name: _figure(name, value)
            for name, value in _table(document.get(key, {}), f"[{key}]", known).items()
        }
        for key, known in (("device", DEVICE), ("software", SOFTWARE))
    )
    if "preset" not in document:
        missing = [name for name in _ESSENTIAL if name not in device] + ["[[network]]"] * (
            "network" not in document
        )
        if missing:
            raise ValueError(f"it lacks {missing[0]}, and names no preset to take that from")
    network = _levels(document["network"]) if "network" in document else None
    if (len(device), len(software)) != (len(DEVICE), len(SOFTWARE)) or network is None:
        base = preset(
            document.get(
                "preset", "cpu" if device.get("offload_bytes_per_second") == 0 else "a100-80gb"
            )
        )
        device, software = {**base.device, **device}, {**base.software, **software}
        network = network or base.network
    count = _count("ranks", document["ranks"]) if "ranks" in document else None
    name = str(document.get("name", fallback_name))
    return Cluster(name, count, device, network, software, str(document.get("preset", "")))


def _load(path: Path) -> Cluster:
    try:
        return _decode(parse_toml(read_limited(path, "a cluster file")), path.name)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read the cluster file {path}: {reason}") from error


def preset(name: Any) -> Cluster:
    if name not in preset_names():
        raise ValueError(f"there is no preset {name!r}; there are {', '.join(preset_names())}")
    return _load(_PRESETS / f"{name}.toml")


def find_cluster(spec: str | os.PathLike[str]) -> Cluster:
    """Reads a preset or a file. Either may be followed by a colon and a number of ranks."""
    text = os.fspath(spec)
    local_path(text)
    name, colon, count = text.rpartition(":")
    if not colon or os.path.exists(text):
        name, count = text, ""
    elif not (count.isascii() and count.isdigit() and 1 <= float(count) <= MOST_RANKS):
        raise ValueError(f"the number of ranks in '{text}' must be from 1 to {MOST_RANKS}")
    if name.lower() in preset_names() and not os.path.isfile(name):
        cluster = preset(name.lower())
    elif os.path.exists(name):
        cluster = _load(Path(name))
    else:
        raise ValueError(
            f"the cluster '{name}' is no file, and no preset: {', '.join(preset_names())}"
        )
    return replace(cluster, rank_count=int(count)) if count else cluster


def chosen_cluster(spec: str | os.PathLike[str] | None) -> Cluster | None:
    """Reads the cluster that is given, or else the one that SHARDWRIGHT_CLUSTER names, if any."""
    spec = spec or os.environ.get("SHARDWRIGHT_CLUSTER")
    return find_cluster(spec) if spec else None


def host_memory_bytes() -> float:
    """Returns the host's memory, or a container's limit if that is less."""
    total = float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        text = Path(name).read_text().strip() if os.access(name, os.R_OK) else ""
        total = min(total, int(text) if text.isdigit() else math.inf)
    return total


def cluster_at_hand(device_type: str, ranks_per_host: int) -> Cluster:
    """Returns the nearest preset, with this machine's memory."""
    if device_type == "cpu":
        # Python, libraries and freed memory that the allocator keeps take the rest.
        nearest, memory = preset("cpu"), 0.8 * host_memory_bytes() / ranks_per_host
        threads = torch.get_num_threads()
        rates = {name: nearest.device[name] * threads for name in _ESSENTIAL[1:3]}
        nearest = replace(nearest, device={**nearest.device, **rates})
    else:
        name, memory = device_name_and_memory(device_type)
        known = sheet.preset if (sheet := data_sheet_of(name)) else "a100-80gb"
        known = "a100-40gb" if known == "a100-80gb" and memory < 60e9 else known
        nearest = replace(preset(known), name=f"{name}, priced as the preset {known}")
        memory /= ranks_per_device(device_type, ranks_per_host)
    # A rack's fast links may join more ranks than a host has, but not every job lies in one rack.
    network = (nearest.network[0]._replace(ranks=ranks_per_host), *nearest.network[1:])
    return replace(nearest, device={**nearest.device, "memory_bytes": memory}, network=network)
