"""The safetensors format: a length, a JSON header, and each tensor's bytes in row-major order."""

import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwright import _C

DTYPE_NAMES = _C.stored_dtype_names()
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_TRAINED = DTYPES.keys() - {"C64", "F8_E4M3", "F8_E5M2", "U16", "U32", "U64"}
_LENGTH_BYTES = 8
_COMPARED_BYTES = 1 << 22


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Stored:
    path: str
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def spec_of(tensor: torch.Tensor | Stored) -> TensorSpec:
    return TensorSpec(tensor.dtype, tuple(tensor.shape))


def read_index(path: str) -> dict[str, Stored]:
    """Reads where each tensor lies in the file."""
    size = os.path.getsize(path)
    try:
        with open(path, "rb") as file:
            start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if start > size:
                raise ValueError("its header is longer than the file")
            header = json.loads(file.read(start - _LENGTH_BYTES))
        index = {}
        for name, entry in header.items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _TRAINED:
                raise ValueError(f"{name} has the dtype {entry['dtype']}, which cannot be trained")
            (begin, end), dtype = entry["data_offsets"], DTYPES[entry["dtype"]]
            if (
                not 0 <= begin <= end <= size - start
                or end - begin != math.prod(entry["shape"]) * dtype.itemsize
            ):
                raise ValueError(f"{name} does not fit in it")
            index[name] = Stored(path, start + begin, dtype, tuple(entry["shape"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    return index


def are_equal(first: Stored, second: Stored) -> bool:
    if first == second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return first == second
    size = math.prod(first.shape) * first.dtype.itemsize
    with open(first.path, "rb") as first_file, open(second.path, "rb") as second_file:
        first_file.seek(first.offset)
        second_file.seek(second.offset)
        counts = (min(_COMPARED_BYTES, size - start) for start in range(0, size, _COMPARED_BYTES))
        return all(first_file.read(count) == second_file.read(count) for count in counts)


def header_for(tensors: Mapping[str, TensorSpec]) -> tuple[bytes, list[int]]:
    """Returns the start of a file of these tensors, and the byte at which each then begins."""
    entries = [(name, DTYPE_NAMES[dtype], shape) for name, (dtype, shape) in tensors.items()]
    header = _C.safetensors_header(entries)
    sizes = (spec.nbytes for spec in tensors.values())
    return header, list(itertools.accumulate(sizes, initial=len(header)))[:-1]
