"""What each rank could store of a state, and the choice of who stores what."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwright import _C
from shardwright._checkpoint import objects
from shardwright._checkpoint.manifest import Piece, parse_tensor, shape_of
from shardwright._checkpoint.team import Team
from shardwright._checkpoint.values import encode, merge
from shardwright._hf.model_files import is_tokenizer, tokenizer_files
from shardwright._hf.safetensors import DTYPE_NAMES, DTYPES

# Replicas share out a large tensor in pieces of this size, which also bounds the copies of a save.
PIECE_BYTES = 32 << 20
# In place of a checksum: the value of the first rank that has it is stored, as DDP would.
_FIRST_RANKS = -1


class Listing:
    """One rank's state, as JSON and the tensors that it refers to."""

    def __init__(self, state: Mapping[str, Any], joins_ragged: bool = False) -> None:
        if not isinstance(state, Mapping):
            raise ValueError(
                f"the state is a dict such as {{'model': model}}, not a {type(state).__name__}"
            )
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        # Where ranks run batches of their own, these differ by design.
        self._statistics: set[int] = set()
        self._about: dict[str, Any] = {}
        self._modules = dict(objects.modules_in(state))
        self._cutting = (2**62, True) if joins_ragged else (PIECE_BYTES, False)
        self._state = self.encode(state, "")
        self._encoded_about = self.encode(self._about, "about")

    def encode(self, value: Any, path: str) -> Any:
        return encode(value, path, self._encode_object)

    def _add_tensor(self, tensor: torch.Tensor, path: str) -> str:
        """A tensor that appears twice, as a tied weight does, has the name of its first place."""
        if id(tensor) not in self._names:
            objects.expect_own_memory(tensor, path)
            if tensor.is_meta or tensor.layout != torch.strided or tensor.dtype not in DTYPE_NAMES:
                raise ValueError(
                    f"{path} is a {tensor.layout} {tensor.dtype} tensor on {tensor.device}, "
                    "which cannot be stored"
                )
            if path in self.tensors:
                raise ValueError(f"two tensors are called {path}")
            self._names[id(tensor)], self.tensors[path] = path, tensor
        return self._names[id(tensor)]

    def _encode_object(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            return {"tensor": self._add_tensor(value, path)}
        if isinstance(value, np.ndarray):
            return {"array": self._add_tensor(torch.from_numpy(value.copy()), path)}
        if isinstance(value, torch.Generator):
            return self.encode(value.get_state(), path)
        if isinstance(value, nn.Module):
            module = objects.unwrapped(value)
            self._about[path] = {"kind": "model", "files": objects.configs_of(module)}
            norms = (
                one for one in module.modules() if isinstance(one, nn.modules.batchnorm._NormBase)
            )
            self._statistics.update(id(buffer) for one in norms for buffer in one.buffers())
            return self.encode(objects.state_of_module(module), path)
        if isinstance(value, torch.optim.Optimizer):
            self._about[path] = {"kind": "optimizer", "class": type(value).__name__}
            return self.encode(self._by_name(value), path)
        if is_tokenizer(value):
            self._about[path] = {"kind": "tokenizer"}
            files = tokenizer_files(value).items()
            return self.encode(
                {
                    name: torch.from_numpy(np.frombuffer(data, np.uint8).copy())
                    for name, data in files
                },
                path,
            )
        return self.encode(value.state_dict(), path) if objects.is_stateful(value) else None

    def _by_name(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        names = objects.parameter_names(optimizer, self._modules)
        own = optimizer.state_dict()
        # As a dict, so that the groups of ranks with different parameters can be merged.
        groups = [
            {
                **{key: one for key, one in group.items() if key != "param_names"},
                "params": {names[index]: None for index in group["params"]},
            }
            for group in own["param_groups"]
        ]
        return {
            **own,
            "state": {names[index]: one for index, one in own["state"].items()},
            "param_groups": groups,
        }

    def data_of(self, name: str) -> list[torch.Tensor]:
        return _C.data_to_store(self.tensors[name], *self._cutting)

    def describe(self, rank_count: int) -> dict[str, Any]:
        """It makes the calls of `data_of`, so all ranks must be here."""
        tensors = {}
        for name, tensor in self.tensors.items():
            regions = _C.regions_to_store(tensor, *self._cutting)
            is_split = _C.is_distributed(tensor) and not self._cutting[1]
            is_shared = (_C.layout_of(tensor).shard_count if is_split else 1) < rank_count
            checksums: Iterable[int | None] = (
                map(_C.checksum_of, self.data_of(name)) if is_shared else [None] * len(regions)
            )
            if id(tensor) in self._statistics and not _C.is_distributed(tensor):
                checksums = [_FIRST_RANKS] * len(regions)
            tensors[name] = (
                DTYPE_NAMES[tensor.dtype],
                tensor.shape,
                list(zip(regions, checksums, strict=True)),
            )
        return {"state": self._state, "about": self._encoded_about, "tensors": tensors}


@dataclass
class _Held:
    """One region of a tensor, and the ranks that have it: where in their list, and its checksum."""

    name: str
    region: Any
    holders: dict[int, tuple[int, int | None]] = field(default_factory=dict)

    def expect_equal(self) -> None:
        ranks_by_checksum: dict[int | None, list[int]] = {}
        for rank, (_, checksum) in self.holders.items():
            ranks_by_checksum.setdefault(checksum, []).append(rank)
        if len(ranks_by_checksum) > 1:
            sides = " than on ranks ".join(map(str, ranks_by_checksum.values()))
            raise ValueError(
                f"{self.name} counts as replicated, but has other values on ranks {sides}"
            )


@dataclass
class Division:
    """The whole job's state. `jobs` has for each rank the regions that it writes: a tensor's name,
    and an index into `data_of` it."""

    state: Any
    about: Any
    tensors: dict[str, dict[str, Any]]
    jobs: list[list[tuple[str, int]]]


def divide(descriptions: list[dict[str, Any]]) -> Division:
    first = descriptions[0]
    division = Division(first["state"], first["about"], {}, [[] for _ in descriptions])
    regions: dict[str, dict[str, _Held]] = {}
    for rank, own in enumerate(descriptions):
        division.state = merge(division.state, own["state"], "", rank)
        division.about = merge(division.about, own["about"], "", rank)
        for name, (dtype, shape, pieces) in own["tensors"].items():
            known = division.tensors.setdefault(name, {"dtype": dtype, "shape": shape})
            if known != {"dtype": dtype, "shape": shape}:
                raise ValueError(
                    f"{name} is {known['dtype']} {known['shape']} on one rank, "
                    f"but {dtype} {shape} on rank {rank}"
                )
            for index, (region, checksum) in enumerate(pieces):
                held = regions.setdefault(name, {}).setdefault(
                    json.dumps(region), _Held(name, region)
                )
                if checksum != _FIRST_RANKS or not held.holders:
                    held.holders[rank] = index, checksum
    listed, sizes = [], []
    for name, fields in division.tensors.items():
        own_regions, dtype = list(regions.get(name, {}).values()), DTYPES[fields["dtype"]]
        parse_tensor(name, dtype, fields["shape"], [Piece(0, 0, one.region) for one in own_regions])
        for held in own_regions:
            held.expect_equal()
            listed.append(held)
            sizes.append(math.prod(shape_of(held.region)) * dtype.itemsize)
    for held, rank in zip(
        listed, _C.choose_writers(sizes, [list(one.holders) for one in listed]), strict=True
    ):
        division.jobs[rank].append((held.name, held.holders[rank][0]))
    return division


def expect_equal_replicas(state: Mapping[str, Any]) -> None:
    """Raises on every rank if ranks differ in what they should have copies of."""
    team = Team("go on")
    listing = Listing(state)
    team.agree(lambda: listing.describe(team.size), lambda all_ranks: divide(all_ranks).jobs)
