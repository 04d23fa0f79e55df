"""Making transformers' own `from_pretrained` leave a model's weights in their files.

transformers still does all the rest: it finds the files, builds the model, picks dtypes, ties and
initialises weights, and reports. Only its loader is given tensors on meta, and unread ones then
take the place of what it has put into the model.
"""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwright._hf.boxes import Box
from shardwright._hf.conversions import Conversion, find_conversions
from shardwright._hf.safetensors import Stored, spec_of
from shardwright._hf.weight_folder import StoredTensor, tensors_in_file
from shardwright._hf.weight_reader import WeightReader
from shardwright._tensor.unread import Source, read_now, unread_tensor

FROM_PRETRAINED = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
LOADER = "transformers.modeling_utils:PreTrainedModel._load_pretrained_model"
_PLACING = ("device_map", "distributed_config", "tp_plan", "tp_size")


class _OpenFiles(WeightReader):
    """Keeps the files open, so that a script may delete or replace them once it has the model."""

    def __init__(self, paths: list[str]) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._states: dict[str, tuple[int, int]] = {}
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._states[path] = descriptor, os.fstat(descriptor).st_mtime_ns
            for name, entry in tensors_in_file(path).items():
                if isinstance(entry, Stored):
                    entry = dataclasses.replace(entry, path=f"/proc/self/fd/{descriptor}")
                self.tensors[name] = entry
        super().__init__(self.tensors)

    def read(
        self, target: torch.Tensor, name: str, conversion: Conversion, boxes: list[Box] | None
    ) -> None:
        for path, (descriptor, time) in self._states.items():
            if os.fstat(descriptor).st_mtime_ns != time:
                raise RuntimeError(
                    f"{path} has been written to since from_pretrained, and {name} was still to be "
                    "read from it. Write to another file, or load the model afterwards."
                )
        if target.numel() > 0:
            super().read(target, name, conversion, boxes)


def _put_unread(model: nn.Module, name: str, read: Callable[[torch.Tensor], None]) -> None:
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    on_meta = getattr(module, key)
    tensor: torch.Tensor
    tensor = unread_tensor(Source(read, (on_meta.dtype,)), on_meta.shape, torch.device("cpu"))
    if isinstance(on_meta, nn.Parameter):
        tensor = nn.Parameter(tensor, on_meta.requires_grad)
    else:
        read_now(tensor)
    vars(tensor).update(vars(on_meta))
    setattr(module, key, tensor)


def load_unread(
    usual: Callable[..., Any],
    model: Any,
    state_dict: Any,
    checkpoint_files: list[str] | None,
    load_config: Any,
    expected_keys: Any = None,
) -> Any:
    """Stands in for `PreTrainedModel._load_pretrained_model`."""
    eagerly = functools.partial(usual, model, state_dict, checkpoint_files, load_config)
    # An adapter names the keys that it expects. A quantizer computes with the values.
    if state_dict is not None or expected_keys or load_config.is_quantized or not checkpoint_files:
        return eagerly(expected_keys)
    state = model.state_dict(keep_vars=True)
    # A module computes with its extra state when it gets it.
    if load_config.device_map is not None or any(name.endswith("_extra_state") for name in state):
        return eagerly()
    try:
        files = _OpenFiles(list(map(os.fspath, checkpoint_files)))
        specs = {name: spec_of(entry) for name, entry in files.tensors.items()}
        places = {
            name: (conversion, result.boxes)
            for conversion in find_conversions(model, state, specs, load_config.weight_mapping)
            for name, result in conversion.trace(specs).items()
        }
    except ValueError:
        # It is for transformers to load such files, or to say what is wrong with them.
        return eagerly()

    shapes = {
        name: torch.empty(shape, dtype=dtype, device="meta")
        for name, (dtype, shape) in specs.items()
    }
    on_meta = dataclasses.replace(load_config, device_map={"": "meta"})
    report, offloaded = usual(model, shapes, checkpoint_files, on_meta)
    loaded = model.state_dict(keep_vars=True)
    for name in loaded.keys() - report.missing_and_mismatched():
        conversion, boxes = places[name]
        conversion = dataclasses.replace(conversion, dtype=loaded[name].dtype)
        read = functools.partial(files.read, name=name, conversion=conversion, boxes=boxes)
        _put_unread(model, name, read)
    return report, offloaded


def without_device_map(keywords: dict[str, Any], may_drop: bool) -> dict[str, Any]:
    """Returns the keywords of `from_pretrained` without those that place a model, or refuses them.

    TRL and others add a `device_map` by themselves, which their users could not remove.
    """
    for name in _PLACING:
        if keywords.get(name) is not None and not (may_drop and name == "device_map"):
            raise ValueError(
                f"remove {name}={keywords[name]!r} from from_pretrained, because Shardwright "
                "decides where the weights go. --parallel chooses the layout."
            )
    return {name: value for name, value in keywords.items() if name not in _PLACING}
