"""The safetensors files of an export, which many ranks fill at once."""

import collections
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from shardwright import _C
from shardwright._hf.boxes import Box, narrowed
from shardwright._hf.model_files import ADAPTER_CONFIG
from shardwright._hf.safetensors import Stored, TensorSpec, header_for

WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_INDEX = "model.safetensors.index.json"


def is_of_whole_model(name: str) -> bool:
    return name == "config.json" or bool(WEIGHTS.fullmatch(name))


def is_exported(name: str) -> bool:
    """Says whether a file holds the weights or the config of a model or of an adapter."""
    return is_of_whole_model(name) or name in (ADAPTER_CONFIG, "adapter_model.safetensors")


def remove_other_kind(folder: Path, is_adapter: bool) -> None:
    """transformers would load an earlier export's adapter onto the merged model, or the reverse."""
    for path in list(folder.iterdir()):
        if is_exported(path.name) and is_of_whole_model(path.name) == is_adapter:
            path.unlink()


def _by_file(
    tensors: Mapping[str, TensorSpec], most_bytes: int, stem: str
) -> dict[str, dict[str, TensorSpec]]:
    groups: list[dict[str, TensorSpec]] = [{}]
    size = 0
    for name, spec in tensors.items():
        size += spec.nbytes
        if size > most_bytes and groups[-1]:
            groups, size = [*groups, {}], spec.nbytes
        groups[-1][name] = spec
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {
        f"{stem}-{index:05}-of-{len(groups):05}.safetensors": group
        for index, group in enumerate(groups, 1)
    }


def _write_at(descriptor: int, offset: int, values: torch.Tensor) -> None:
    data = values.view(torch.uint8).numpy().data
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


class WeightFiles:
    """Lays out and fills the files. Each byte's place follows from the shapes, so no rank asks."""

    def __init__(self, tensors: Mapping[str, TensorSpec], most_bytes: int, stem: str) -> None:
        self._headers: dict[str, bytes] = {}
        self._sizes: dict[str, int] = {}
        self._places: dict[str, Stored] = {}
        self._written: set[Path] = set()
        for file, group in _by_file(tensors, most_bytes, stem).items():
            # The widest elements first, so that each tensor is aligned.
            ordered = dict(sorted(group.items(), key=lambda entry: -entry[1].dtype.itemsize))
            self._headers[file], offsets = header_for(ordered)
            size = sum(spec.nbytes for spec in group.values())
            self._sizes[file] = len(self._headers[file]) + size
            for (name, spec), offset in zip(ordered.items(), offsets, strict=True):
                self._places[name] = Stored(file, offset, spec.dtype, spec.shape)

    def create(self, staging: Path) -> None:
        """Makes the files at their full size. What no rank writes, such as padding, is zero."""
        for file, header in self._headers.items():
            (staging / file).write_bytes(header)
            os.truncate(staging / file, self._sizes[file])
            _C.sync_to_disk(staging / file)

    def write(
        self, staging: Path, boxes: Sequence[Box], first_row: int, rows: torch.Tensor
    ) -> None:
        """Writes some rows of the tensor that `boxes` tile."""
        rows = rows.cpu()
        by_source = collections.defaultdict(list)
        for box in narrowed(boxes, 0, first_row, len(rows)) if rows.dim() else boxes:
            if 0 not in box.size:
                by_source[box.source].append(box)
        for name, own in by_source.items():
            self._write_stored(staging, name, own, rows)

    def _write_stored(self, staging: Path, name: str, boxes: list[Box], rows: torch.Tensor) -> None:
        """Lays the boxes out as the file has them, to write them in as few stretches as can be."""
        place = self._places[name]
        begin = min(box.offset for box in boxes)
        last = max(
            box.offset + sum((size - 1) * stride for _, size, stride in box.spans) for box in boxes
        )
        buffer = torch.empty(last + 1 - begin, dtype=place.dtype, device="cpu")
        for box in boxes:
            values = rows[tuple(slice(start, start + size) for start, size, _ in box.spans)]
            cast = buffer.as_strided(box.size, box.strides, box.offset - begin).copy_(values)
            if cast.dtype != values.dtype:
                _expect_no_overflow(name, values, cast)
        bounds = [0, len(buffer)]
        if sum(math.prod(box.size) for box in boxes) < len(buffer):
            # The gaps are other ranks' or other tensors'.
            is_own = torch.zeros(len(buffer) + 2, dtype=torch.bool, device="cpu")
            for box in boxes:
                is_own.as_strided(box.size, box.strides, box.offset - begin + 1).fill_(True)
            bounds = (is_own[1:] != is_own[:-1]).nonzero().flatten().tolist()
        # Write-only, so that a network file system does not send back a neighbour's stale bytes.
        descriptor = os.open(staging / place.path, os.O_WRONLY)
        self._written.add(staging / place.path)
        try:
            for start, end in zip(bounds[::2], bounds[1::2], strict=True):
                offset = place.offset + (begin + start) * place.dtype.itemsize
                _write_at(descriptor, offset, buffer[start:end])
        finally:
            os.close(descriptor)

    def sync(self) -> None:
        """Syncs what this process has written to the disk."""
        for path in self._written:
            _C.sync_to_disk(path)

    def commit(self, folder: Path, staging: Path, files: Mapping[str, bytes]) -> None:
        """Adds `files`, and puts everything in the place of a model that `folder` may have."""
        if len(self._headers) > 1:
            total = sum(self._sizes.values()) - sum(map(len, self._headers.values()))
            places = {name: place.path for name, place in self._places.items()}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            files = {**files, _INDEX: json.dumps(index, indent=2).encode()}
        for name, data in files.items():
            (staging / name).write_bytes(data)
            _C.sync_to_disk(staging / name)
        if staging.parent != folder:
            os.rename(staging, folder)
            return
        # Without its weights the folder is refused, where a mix of old and new would load.
        for path in list(folder.iterdir()):
            if WEIGHTS.fullmatch(path.name) and "config.json" in files:
                path.unlink()
        for name in reversed([*self._headers, *files]):
            os.replace(staging / name, folder / name)


def _expect_no_overflow(name: str, values: torch.Tensor, cast: torch.Tensor) -> None:
    is_infinite = cast.isinf()
    if is_infinite.any() and (lost := values[is_infinite & values.isfinite()]).numel():
        raise ValueError(
            f"{name} holds {float(lost[0]):.6g}, which is too large for {cast.dtype}. Export in "
            "a dtype with a wider range"
        )
