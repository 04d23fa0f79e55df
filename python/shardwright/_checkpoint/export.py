"""Hugging Face folders, from a model on many ranks or from a checkpoint."""

import collections
import functools
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._checkpoint import objects, sources
from shardwright._checkpoint.ranks import checkpoint_ranks, run_on_all, run_on_first
from shardwright._checkpoint.save import wait_for_background_save
from shardwright._checkpoint.slabs import Computed, own_slabs
from shardwright._checkpoint.values import Reference
from shardwright._checkpoint.weight_files import WEIGHTS, WeightFiles
from shardwright._hf import conversions, model_files
from shardwright._hf.boxes import Box, whole_box
from shardwright._hf.safetensors import TensorSpec
from shardwright._hf.untrained import Untrained, untrained_of

SHARD_BYTES = 5 * 10**9
ExportDtype: TypeAlias = torch.dtype | Literal["source"] | None
_EXPORT_DTYPES = (None, "source", torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _with_dtypes(
    tensors: Mapping[str, TensorSpec], dtype: ExportDtype, source: Mapping[str, TensorSpec]
) -> dict[str, TensorSpec]:
    """Chooses the exported dtypes. Only floating-point tensors are cast, and only to such."""
    result = {}
    for name, spec in tensors.items():
        wanted = source.get(name, spec).dtype if isinstance(dtype, str) else dtype or spec.dtype
        is_cast = spec.dtype.is_floating_point and wanted.is_floating_point
        result[name] = spec._replace(dtype=wanted) if is_cast else spec
    return result


class _Export:
    """One call of save_pretrained. Each step is done by all ranks, which then agree on it."""

    def __init__(
        self,
        ranks: _C.CheckpointRanks,
        folder: Path,
        state: dict[str, torch.Tensor],
        files: dict[str, bytes],
        computed: Computed,
    ) -> None:
        self._computed = computed
        self._ranks, self._folder, self._state, self._files = ranks, folder, state, files
        self._checksums: list[int] = []
        self._staging: _C.Staging | None = None

    def plan(self, model: Any, dtype: ExportDtype, most_bytes: int) -> bytes:
        """Lays out the files, and returns a digest of that. `model` is None for an adapter."""
        source = conversions.source_of(model) if model is not None else {}
        stored = conversions.stored_format(
            model_files.if_from_transformers(model), self._state, source
        )
        untrained = Untrained() if model is None else untrained_of(model)
        kept = {
            name: spec for name, spec in untrained.tensors.items() if name not in stored.tensors
        }
        # A lone number among them is a constant, such as a mask's -1e9, which fp16 cannot hold.
        tensors = _with_dtypes(stored.tensors | kept, dtype, source) | {
            name: spec for name, spec in kept.items() if not spec.shape
        }
        self._untrained = {name: values for name, values in untrained.held.items() if name in kept}
        self._files |= {name: text.encode() for name, text in untrained.files.items()}
        if model is None:
            self._weights = WeightFiles(tensors, 2**62, "adapter_model")
        else:
            self._weights = WeightFiles(tensors, most_bytes, "model")
        if model is not None and dtype is not None:
            config = self._files["config.json"]
            self._files["config.json"] = model_files.config_with_dtype(
                config, conversions.main_dtype(tensors)
            )
        self._boxes = stored.boxes
        self._tensors = {name: self._state[name] for name in stored.boxes}
        for name, tensor in self._tensors.items():
            objects.expect_own_memory(tensor, name)
            if tensor.is_meta and name not in self._computed:
                raise ValueError(f"{name} is on meta, and has no values")
            is_plain = not (_C.is_distributed(tensor) or tensor.is_meta)
            self._checksums.append(_C.checksum_of(tensor.detach()) if is_plain else -1)
        return hashlib.sha256(repr((tensors, list(self._tensors), most_bytes)).encode()).digest()

    def expect_same_plan(self, digest: bytes) -> None:
        first = self._ranks.from_first("an export's plan", digest, None)

        def compare() -> None:
            if digest != first:
                raise ValueError(
                    f"rank {self._ranks.rank} has other tensors, another dtype or another "
                    "max_shard_bytes than rank 0"
                )

        run_on_all(self._ranks, "an export's plan", compare)

    def differing_tensors(self) -> set[str]:
        """Names the plain tensors in which ranks differ, as they may in batch norm's statistics."""
        differ = self._ranks.agree("whether an export's replicas are equal", self._checksums, None)
        return {name for name, differs in zip(self._tensors, differ, strict=True) if differs}

    def create_files(self) -> bytes:
        """Makes the empty files, and returns the path of a new mark beside them."""
        self._staging = _C.Staging(self._folder)
        self._weights.create(self._staging.path)
        mark = self._staging.path / secrets.token_hex(8)
        mark.touch()
        return bytes(mark)

    def write(self, mark: Path, of_first_rank: set[str]) -> None:
        slabs = own_slabs(
            self._tensors, self._computed, of_first_rank, self._ranks.rank, self._ranks.count
        )
        try:
            if not mark.exists():
                raise ValueError(
                    f"{mark.parent} is not the first rank's; all must share the folder"
                )
            for name, first_row, rows in slabs:
                self._weights.write(mark.parent, self._boxes[name], first_row, rows)
                del rows
            for name, values in self._untrained.items():
                self._weights.write(mark.parent, [whole_box(name, values.shape)], 0, values)
        finally:
            # The other ranks need this one's shards even if it has failed.
            collections.deque(slabs, maxlen=0)
        self._weights.sync()

    def commit(self, mark: Path, tokenizer: Any) -> None:
        mark.unlink()
        files = self._files | ({} if tokenizer is None else model_files.tokenizer_files(tokenizer))
        self._weights.commit(self._folder, mark.parent, files)
        self.clean_up()

    def clean_up(self) -> None:
        if self._staging is not None:
            self._staging.close()


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    max_shard_bytes: int = SHARD_BYTES,
    dtype: ExportDtype = None,
) -> None:
    """Writes a folder that Hugging Face's `from_pretrained` loads. Every rank must call it.

    The weights get the names and shapes that they were loaded from, and all ranks write them at
    once. What the model's folder held beside the model is written too.

    Args:
        model: A Hugging Face model, split or not. Of a peft model, the active adapter is written.
        path: The folder, which all ranks must see.
        tokenizer: The tokenizer to write. The default is the one that came with the model.
        max_shard_bytes: The largest size of one file of weights.
        dtype: A floating-point dtype for the weights, or "source" for the one that each was stored
            in. By default they keep the model's dtypes.

    Example: docs/guides/own-loop.md#load-a-model-that-is-too-large-for-one-rank
    """

    def chosen() -> Any:
        return (
            model_files.own_tokenizer(objects.unwrapped(model)) if tokenizer is None else tokenizer
        )

    _export_model(model, path, chosen, max_shard_bytes, dtype)


def save_merged(model: Any, path: Path, tokenizer: Any, dtype: ExportDtype) -> None:
    """Writes a peft model's base with its LoRA added in, in fp32 and one weight at a time."""
    _export_model(model, path, lambda: tokenizer, SHARD_BYTES, dtype, merges=True)


def save_model_alone(
    model: nn.Module, path: str | os.PathLike[str], max_shard_bytes: int = SHARD_BYTES
) -> None:
    """Does what the model's own `save_pretrained` does, which leaves a folder's tokenizer alone.

    The path is the first rank's, since a script may have put the time into it.
    """
    wait_for_background_save()
    first = checkpoint_ranks(f"save {path}").from_first("an export's path", os.fsencode(path), None)
    _export_model(model, os.fsdecode(first), lambda: None, max_shard_bytes, None)


def _export_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    tokenizer: Callable[[], Any],
    max_shard_bytes: int,
    dtype: ExportDtype,
    merges: bool = False,
) -> None:
    wait_for_background_save()
    if type(max_shard_bytes) is not int or max_shard_bytes < 1:
        raise ValueError(f"max_shard_bytes is a positive number, not {max_shard_bytes!r}")
    if dtype not in _EXPORT_DTYPES:
        raise ValueError(f"dtype is one of {_EXPORT_DTYPES}, not {dtype!r}")
    model = objects.unwrapped(model)
    folder, state = Path(path), objects.state_of_module(model)
    ranks = checkpoint_ranks(f"save {folder}")
    ranks.expect_same_folder(bytes(folder))
    computed: Computed = {}
    if is_adapted := hasattr(type(model), "active_peft_config") and not merges:
        state, files = model_files.adapter_of(model, state)
    elif merges:
        from shardwright._hf.lora import merged_weights

        (state, computed), model = merged_weights(model), model.get_base_model()  # type: ignore[operator]
        files = {name: text.encode() for name, text in model_files.own_configs(model).items()}
    elif not (
        files := {name: text.encode() for name, text in model_files.config_files(model).items()}
    ):
        raise TypeError(
            "save_pretrained takes a Hugging Face model without adapters, or one from "
            f"peft.get_peft_model, not this {type(model).__name__}"
        )
    export = _Export(ranks, folder, state, files, computed)
    plan = functools.partial(export.plan, None if is_adapted else model, dtype, max_shard_bytes)
    export.expect_same_plan(run_on_all(ranks, "an export's plan", plan))
    of_first_rank = export.differing_tensors()
    try:
        mark = Path(os.fsdecode(run_on_first(ranks, "an export's folder", export.create_files)))
        run_on_all(ranks, "an export's written files", lambda: export.write(mark, of_first_rank))
        run_on_first(ranks, "an export's commit", lambda: export.commit(mark, tokenizer()))
    finally:
        export.clean_up()


def _at(state: Any, path: str) -> Any:
    for key in path.split("/") if path else ():
        state = state[int(key) if isinstance(state, list | tuple) else key]
    return state


def _tokenizer_in(source: sources.Source) -> dict[str, bytes]:
    return {
        name: sources.read_whole(source, reference.name).numpy().tobytes()
        for path, about in source.contents.about.items()
        if about.get("kind") == "tokenizer"
        for name, reference in _at(source.contents.state, path).items()
    }


def _write_stored(
    source: sources.Source,
    folder: Path,
    weights: WeightFiles,
    boxes: Iterable[tuple[str, Sequence[Box]]],
    files: dict[str, bytes],
) -> None:
    """`boxes` says where each of the checkpoint's tensors goes."""
    if odd := [
        name for name in files if not re.fullmatch(r"\w[\w.-]*", name) or WEIGHTS.fullmatch(name)
    ]:
        raise ValueError(f"{source.contents.path} is damaged: it holds a file called {odd[0]!r}")
    staging = _C.Staging(folder)
    try:
        weights.create(staging.path)
        for name, own in boxes:
            weights.write(staging.path, own, 0, sources.read_whole(source, name))
        weights.sync()
        weights.commit(folder, staging.path, files)
    finally:
        staging.close()


def export_adapter(
    source: sources.Source, folder: Path, stored: Mapping[str, Reference], config: str
) -> int:
    """Writes a checkpoint's trained weights as peft's adapter, and returns their number."""
    names = {name.replace(".default", ""): value.name for name, value in stored.items()}
    specs = {name: source.contents.tensors[own] for name, own in names.items()}
    boxes = [(own, [whole_box(name, specs[name].shape)]) for name, own in names.items()]
    files = _tokenizer_in(source) | {model_files.ADAPTER_CONFIG: config.encode()}
    _write_stored(source, folder, WeightFiles(specs, 2**62, "adapter_model"), boxes, files)
    return len(specs)


def export_checkpoint(
    source: sources.Source,
    folder: Path,
    key: str,
    complete: Callable[[Mapping[str, torch.Tensor]], dict[str, bytes]],
    model_for: Callable[[bytes], Any],
) -> int:
    """Writes the model at `key` of a checkpoint as a folder, and returns its number of tensors.

    `complete` is shown the weights' shapes, and gives further files. `model_for` builds a config's
    model without weights, or gives None.
    """
    contents = source.contents
    try:
        stored = {
            name: value.name
            for name, value in _at(contents.state, key).items()
            if isinstance(value, Reference)
        }
        files = {
            name: text.encode()
            for name, text in contents.about.get(key, {}).get("files", {}).items()
        }
        untrained = contents.about.get(key, {}).get("untrained", {})
        kept = {name: value.name for name, value in untrained.get("tensors", {}).items()}
        kept_files = {name: text.encode() for name, text in untrained.get("files", {}).items()}
        files |= _tokenizer_in(source)
    except (LookupError, AttributeError, TypeError):
        stored = {}
    if not stored:
        raise ValueError(
            f"{contents.path} has no model under '{key}'; it has {list(contents.state)[:8]}"
        )
    shapes = {
        own: torch.empty(
            contents.tensors[own].shape, dtype=contents.tensors[own].dtype, device="meta"
        )
        for own in stored.values()
    }
    # Tied weights are one object here too.
    state = {name: shapes[own] for name, own in stored.items()}
    origin = conversions.source_from_text(files.pop(objects.SOURCE_FILE, b"{}"))
    files |= complete(state)
    if "config.json" not in files:
        raise ValueError(f"{contents.path} holds no Hugging Face config; give one with --model")
    exported = conversions.stored_format(model_for(files["config.json"]), state, origin)
    for name in sorted(kept.keys() - exported.tensors.keys()):
        spec = exported.tensors[name] = contents.tensors[kept[name]]
        # Under a key that no weight of the model has.
        exported.boxes[f"/{name}"], stored[f"/{name}"] = [whole_box(name, spec.shape)], kept[name]
    files |= kept_files
    if "config.json" in kept_files:
        dtype = conversions.main_dtype(exported.tensors)
        files["config.json"] = model_files.config_with_dtype(files["config.json"], dtype)
    weights = WeightFiles(exported.tensors, SHARD_BYTES, "model")
    boxes = [(stored[name], own) for name, own in exported.boxes.items()]
    _write_stored(source, folder, weights, boxes, files)
    return len(exported.tensors)
