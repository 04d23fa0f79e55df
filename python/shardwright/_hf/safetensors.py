"""The safetensors format: a length, a JSON header, and each tensor's bytes in row-major order."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

_TRAINED = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPES = {
    **_TRAINED,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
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
            (begin, end), dtype = entry["data_offsets"], _TRAINED[entry["dtype"]]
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


def header_for(like: Mapping[str, torch.Tensor | TensorSpec]) -> tuple[bytes, list[int]]:
    """Returns a file's header for these tensors, and where in the file each of them begins."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    bounds = [0]
    for name, tensor in like.items():
        bounds.append(bounds[-1] + math.prod(tensor.shape) * tensor.dtype.itemsize)
        header[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": bounds[-2:],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    start = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return start, [len(start) + begin for begin in bounds[:-1]]
