"""Which files of a Hugging Face folder hold its weights, and which tensors are in them."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import TypeAlias

import torch

from shardwright._hf import safetensors
from shardwright._hf.model_files import ADAPTER_CONFIG, find_file, has_any_file
from shardwright._job.file_limits import read_limited

# In the order in which transformers looks for them. Each may be an index of several files instead.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_ENDING = re.compile(r"\.(safetensors|bin|pth?|ckpt|distcp|gguf|h5|msgpack|npz|onnx)\b")
# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to a name.
_WRAPPER = r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
_WRAPPERS = re.compile(rf"^(?:module\.|{_WRAPPER})+|(?<=\.){_WRAPPER}")
_SAMPLED_BYTES = 1 << 14

# A place in a safetensors file, or a pickle's tensor, which is mapped into memory.
StoredTensor: TypeAlias = safetensors.Stored | torch.Tensor


def _files_in_index(source: str, index: str) -> list[str]:
    text = read_limited(index, "an index of weights")
    try:
        files = sorted(set(map(PurePath, json.loads(text)["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{index} is not an index of weight files: {error!r:.200}") from error
    if not files:
        raise ValueError(f"{index} lists no weights. Download or save the model again")
    paths = []
    for file in files:
        # Only the name counts, since each file of a snapshot in the Hub's cache links out of it.
        if file.is_absolute() or ".." in file.parts:
            raise ValueError(
                f"{index} lists {file}, which is outside its folder. Put that file into the "
                "folder, and list it by its name"
            )
        if not (path := find_file(source, str(file))):
            raise ValueError(f"{index} lists {file}, which is missing. Download or save it again")
        paths.append(path)
    return paths


def weight_files(source: str) -> list[str]:
    """Finds the files of a folder or a Hub name that transformers would load, if there are any."""
    for name in WEIGHT_FILES:
        if path := find_file(source, name):
            return [path]
        if index := find_file(source, f"{name}.index.json"):
            return _files_in_index(source, index)
    return []


def what_looks_like_weights(folder: str) -> list[str]:
    """Lists the files at any depth of a folder whose names end as those of weights do."""
    paths = (path for path in Path(folder).rglob("*") if _WEIGHT_ENDING.search(path.name))
    return sorted(str(path.relative_to(folder)) for path in paths)


def unread_files(source: str, paths: list[str]) -> list[str]:
    """Names the safetensors files of a folder that are not among `paths`."""
    read = set(map(os.path.basename, paths))
    return sorted({path.name for path in Path(source).glob("*.safetensors")} - read)


def refuse_adapter(source: str) -> None:
    """Raises for a folder with a peft adapter, whose training would otherwise be left out."""
    if has_any_file(source, (ADAPTER_CONFIG,)):
        raise ValueError(
            f"{source} holds a peft adapter, which would not be loaded. Merge it into its base "
            "model with peft's merge_and_unload and save that, or take the adapter's files out"
        )


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or torch.equal(first, second)
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return False
    return safetensors.are_equal(first, second)


def load_file(path: str) -> dict[str, torch.Tensor]:
    """Maps a file's tensors into memory. No code of a pickle is run."""
    from transformers.modeling_utils import load_state_dict

    try:
        tensors = load_state_dict(path)
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(f"{path} is not a whole file of weights: {error!r:.200}") from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise ValueError(f"{path} holds more than tensors by name. Save the model's state_dict")
    for name, tensor in tensors.items():
        safetensors.expect_trainable(path, name, safetensors.DTYPE_NAMES.get(tensor.dtype))
    return tensors


def tensors_in_file(path: str) -> Mapping[str, StoredTensor]:
    return safetensors.read_index(path) if path.endswith(".safetensors") else load_file(path)


def stored_tensors(paths: list[str]) -> dict[str, StoredTensor]:
    """Lists the files' tensors, under the names that they had before any wrapper added to them."""
    tensors: dict[str, StoredTensor] = {}
    places: dict[str, str] = {}
    for path in paths:
        for stored_name, tensor in tensors_in_file(path).items():
            name, place = without_wrappers(stored_name), f"{stored_name} in {path}"
            if not are_equal(tensors.setdefault(name, tensor), tensor):
                raise ValueError(
                    f"one weight is stored twice with different values, as {places[name]} and as "
                    f"{place}. Remove the stale one, or save the model again into an empty folder"
                )
            places[name] = place
    return tensors


def fingerprint_of(source: str) -> int:
    """Returns a checksum of each stored tensor's name and first values, which training changes."""
    checksum = 0
    for name, tensor in sorted(stored_tensors(weight_files(source)).items()):
        if isinstance(tensor, torch.Tensor):
            data = tensor.flatten().view(torch.uint8)[:_SAMPLED_BYTES].numpy().tobytes()
        else:
            with open(tensor.path, "rb") as file:
                size = min(safetensors.spec_of(tensor).nbytes, _SAMPLED_BYTES)
                data = os.pread(file.fileno(), size, tensor.offset)
        checksum = zlib.crc32(name.encode() + data, checksum)
    return checksum
