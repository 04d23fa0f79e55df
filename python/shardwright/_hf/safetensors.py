"""The safetensors format: a length, a JSON header, and each tensor's bytes in row-major order."""

import itertools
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
_COMPARED_BYTES = 1 << 22
DEQUANTIZE = "Use the unquantized model, or dequantize this one with transformers and save it"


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


def expect_trainable(path: str, name: str, dtype_name: str | None) -> None:
    if dtype_name not in _TRAINED:
        raise ValueError(
            f"{name} in {path} has the dtype {dtype_name or 'of a quantizer'}, which cannot be "
            f"trained. {DEQUANTIZE}"
        )


def read_index(path: str) -> dict[str, Stored]:
    """Reads where each tensor lies in the file, once the safetensors library has checked it."""
    import safetensors

    try:
        # For torch, the library would also ask for a private copy of the whole file's pages.
        with safetensors.safe_open(path, "numpy") as file:
            slices = ((name, file.get_slice(name)) for name in file.offset_keys())
            entries = [(name, own.get_dtype(), tuple(own.get_shape())) for name, own in slices]
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). Download or save it again"
        ) from error
    # The library has seen to it that the tensors follow each other up to the file's end.
    index, offset = {}, os.path.getsize(path)
    for name, dtype_name, shape in reversed(entries):
        expect_trainable(path, name, dtype_name)
        offset -= TensorSpec(DTYPES[dtype_name], shape).nbytes
        index[name] = Stored(path, offset, DTYPES[dtype_name], shape)
    return dict(reversed(index.items()))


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
