"""Turns a state's Python objects into the values and named tensors that a checkpoint stores."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwright import _C
from shardwright._checkpoint import objects
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_all
from shardwright._checkpoint.values import encode
from shardwright._compat.modules import NormBase
from shardwright._hf.model_files import is_tokenizer, tokenizer_files
from shardwright._hf.untrained import untrained_of


class _StateEncoder:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.saved = _C.SavedState()
        self.about: dict[str, Any] = {}
        # Where ranks run batches of their own, these differ by design.
        self._statistics: set[int] = set()
        self._modules = dict(objects.modules_in(state))

    def encode(self, value: Any, path: str) -> Any:
        return encode(value, path, self._encode_object)

    def _add_tensor(self, tensor: torch.Tensor, path: str) -> str:
        objects.expect_own_memory(tensor, path)
        return self.saved.add_tensor(path, tensor, id(tensor) in self._statistics)

    def _encode_object(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            return {"tensor": self._add_tensor(value, path)}
        if isinstance(value, np.ndarray):
            return {"array": self._add_tensor(torch.from_numpy(value.copy()), path)}
        if isinstance(value, torch.Generator):
            return self.encode(value.get_state(), path)
        if isinstance(value, nn.Module):
            module = objects.unwrapped(value)
            self.about[path] = {"kind": "model", "files": objects.configs_of(module)}
            if (untrained := untrained_of(module)).tensors or untrained.files:
                # Each rank gives its share of the tensors, and the shares are merged.
                self.about[path]["untrained"] = {
                    "files": untrained.files,
                    "tensors": untrained.held,
                }
            norms = (inner for inner in module.modules() if isinstance(inner, NormBase))
            self._statistics.update(id(buffer) for norm in norms for buffer in norm.buffers())
            return self.encode(objects.state_of_module(module), path)
        if isinstance(value, torch.optim.Optimizer):
            self.about[path] = {"kind": "optimizer", "class": type(value).__name__}
            return self.encode(self._state_by_name(value), path)
        if is_tokenizer(value):
            self.about[path] = {"kind": "tokenizer"}
            files = {
                name: torch.from_numpy(np.frombuffer(data, np.uint8).copy())
                for name, data in tokenizer_files(value).items()
            }
            return self.encode(files, path)
        return self.encode(value.state_dict(), path) if objects.is_stateful(value) else None

    def _state_by_name(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        names = objects.parameter_names(optimizer, self._modules)
        own = optimizer.state_dict()
        # As a dict, so that the groups of ranks with different parameters can be merged.
        groups = [
            {
                **{key: option for key, option in group.items() if key != "param_names"},
                "params": {names[index]: None for index in group["params"]},
            }
            for group in own["param_groups"]
        ]
        return {
            **own,
            "state": {names[index]: state for index, state in own["state"].items()},
            "param_groups": groups,
        }


def saved_state_of(state: Mapping[str, Any]) -> _C.SavedState:
    objects.expect_dict(state, Mapping)
    encoder = _StateEncoder(state)
    values = encoder.encode(dict(state), ""), encoder.encode(encoder.about, "about")
    encoder.saved.set_values(*map(json.dumps, values))
    return encoder.saved


def expect_equal_replicas(state: Mapping[str, Any]) -> None:
    """Raises on every rank if ranks differ in what they should have copies of."""
    ranks = checkpoint_ranks("go on")
    saved = run_on_all(ranks, "the state to compare", lambda: saved_state_of(state))
    _C.expect_equal_replicas(ranks, saved)
