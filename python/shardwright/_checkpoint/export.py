"""Hugging Face folders, from a model or from a checkpoint, one tensor at a time."""

import collections
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._checkpoint import folders, objects, sources
from shardwright._checkpoint.save import expect_one_folder, wait_for_background_save
from shardwright._checkpoint.stored_experts import Pieces, as_stored, stored_pieces
from shardwright._checkpoint.team import Team
from shardwright._checkpoint.values import Reference
from shardwright._mesh import DeviceMesh
from shardwright._safetensors import write_one_by_one

SHARD_BYTES = 5 * 10**9
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_INDEX = "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def _by_file(
    like: Mapping[str, torch.Tensor], most_bytes: int, stem: str
) -> dict[str, dict[str, torch.Tensor]]:
    groups: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in like.items():
        size += (own := tensor.numel() * tensor.element_size())
        if size > most_bytes and groups[-1]:
            groups, size = [*groups, {}], own
        groups[-1][name] = tensor
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {
        f"{stem}-{index:05}-of-{len(groups):05}.safetensors": one
        for index, one in enumerate(groups, 1)
    }


def _write_folder(
    folder: Path,
    weights: Mapping[str, Mapping[str, torch.Tensor]],
    values: Iterator[torch.Tensor],
    files: Mapping[str, bytes],
) -> None:
    """A model that is there already stays until all of the new one has been written."""
    staging = folders.make_staging(folder)
    try:
        for name, like in weights.items():
            write_one_by_one(staging / name, like, (next(values) for _ in like))
        if len(weights) > 1:
            total = sum(
                one.numel() * one.element_size()
                for like in weights.values()
                for one in like.values()
            )
            places = {key: name for name, like in weights.items() for key in like}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            files = {**files, _INDEX: json.dumps(index, indent=2).encode()}
        for name, data in files.items():
            (staging / name).write_bytes(data)
        names = [*weights, *files]
        for name in names:
            folders.sync(staging / name)
        if staging.parent != folder:
            os.rename(staging, folder)
            return
        # Without its weights the folder is refused, where a mix of old and new would load.
        for path in list(folder.iterdir()):
            if _WEIGHTS.fullmatch(path.name) and "config.json" in files:
                path.unlink()
        for name in reversed(names):
            os.replace(staging / name, folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _own_tokenizer(model: Any) -> Any:
    """That of the folder or Hub name that the model came from, if it is on this machine."""
    import transformers
    from transformers.utils import hub

    name = model.config.name_or_path
    try:
        if any(
            hub.cached_file(
                name, file, local_files_only=True, _raise_exceptions_for_missing_entries=False
            )
            for file in TOKENIZER_FILES
            if name
        ):
            return transformers.AutoTokenizer.from_pretrained(
                name, local_files_only=True, trust_remote_code=False
            )
    except (OSError, ValueError):
        pass
    return None


def _adapter_of(
    model: Any, state: dict[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], dict[str, bytes]]:
    import peft

    name = model.active_adapter
    config = {**model.peft_config[name].to_dict(), "inference_mode": True}
    weights = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers="auto")
    return weights, {"adapter_config.json": json.dumps(config, indent=2, default=sorted).encode()}


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    max_shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a folder that Hugging Face's from_pretrained loads. Every rank must call it.

    The first rank takes the weights one at a time. The tokenizer defaults to the one that came with
    the model. Of a peft model, the active adapter is written.
    """
    wait_for_background_save()
    if type(max_shard_bytes) is not int or max_shard_bytes < 1:
        raise ValueError(f"max_shard_bytes is a positive number, not {max_shard_bytes!r}")
    model = objects.unwrapped(model)
    folder, state = Path(path), objects.state_of_module(model)
    team = Team(f"save {folder}")
    team.agree(lambda: str(folder), expect_one_folder)
    if is_adapted := hasattr(type(model), "active_peft_config"):
        state, files = _adapter_of(model, state)
    elif not (files := {name: text.encode() for name, text in objects.configs_of(model).items()}):
        raise TypeError(
            "save_pretrained takes a Hugging Face model without adapters, or one from "
            f"peft.get_peft_model, not this {type(model).__name__}"
        )
    # A tied weight is stored once, under its first name.
    names = {id(tensor): name for name, tensor in reversed(state.items())}
    like = {name: tensor.detach() for name, tensor in state.items() if names[id(tensor)] == name}

    def on_first_rank(tensor: torch.Tensor) -> torch.Tensor:
        if not _C.is_distributed(tensor):
            return tensor
        device = _C.mesh_of(tensor).device
        moved = _C.redistribute(
            tensor.to(device), DeviceMesh(device.type, [0])._handle, [_C.Replicate()]
        )
        return _C.local_of(moved, False, None)

    def write() -> None:
        values = map(on_first_rank, like.values())
        try:
            if team.rank == 0:
                own = _own_tokenizer(model) if tokenizer is None else tokenizer
                shapes, stored = as_stored({} if is_adapted else stored_pieces(model), like, values)
                weights = _by_file(
                    shapes,
                    2**62 if is_adapted else max_shard_bytes,
                    "adapter_model" if is_adapted else "model",
                )
                _write_folder(
                    folder, weights, stored, files | ({} if own is None else objects.files_of(own))
                )
        finally:
            # The others send their shards even if the first rank has failed.
            collections.deque(values, maxlen=0)

    team.agree(write)


def _at(state: Any, path: str) -> Any:
    for key in path.split("/") if path else ():
        state = state[int(key) if isinstance(state, list | tuple) else key]
    return state


def export_checkpoint(
    source: sources.Source,
    folder: Path,
    key: str,
    complete: Callable[[Mapping[str, torch.Tensor]], dict[str, bytes]],
    pieces_for: Callable[[bytes], Mapping[str, Pieces]],
) -> int:
    """`key` is the model's place in the state. `complete` is shown the weights' shapes, and gives
    further files. `pieces_for` is given the config. Returns the number of tensors."""
    contents = source.contents
    try:
        stored = {
            name: one.name
            for name, one in _at(contents.state, key).items()
            if isinstance(one, Reference)
        }
        files = {
            name: text.encode()
            for name, text in contents.about.get(key, {}).get("files", {}).items()
        }
        for path, about in contents.about.items():
            for name, one in (
                _at(contents.state, path).items() if about.get("kind") == "tokenizer" else ()
            ):
                files[name] = sources.read_whole(source, one.name).numpy().tobytes()
    except (LookupError, AttributeError, TypeError):
        stored = {}
    if not stored:
        raise ValueError(
            f"{contents.path} has no model under '{key}'; it has {list(contents.state)[:8]}"
        )
    first_names = {source_name: name for name, source_name in reversed(stored.items())}
    like = {
        name: torch.empty(
            contents.tensors[own].shape, dtype=contents.tensors[own].dtype, device="meta"
        )
        for name, own in stored.items()
        if first_names[own] == name
    }
    files |= complete(like)
    if "config.json" not in files:
        raise ValueError(f"{contents.path} holds no Hugging Face config; give one with --model")
    if odd := [
        name for name in files if not re.fullmatch(r"\w[\w.-]*", name) or _WEIGHTS.fullmatch(name)
    ]:
        raise ValueError(f"{contents.path} is damaged: it holds a file called {odd[0]!r}")
    values = (sources.read_whole(source, stored[name]) for name in like)
    has_experts = any(one.dim() == 3 for one in like.values())
    shapes, pieces = as_stored(
        pieces_for(files["config.json"]) if has_experts else {}, like, values
    )
    _write_folder(folder, _by_file(shapes, SHARD_BYTES, "model"), pieces, files)
    return len(shapes)
