"""Megatron's indexed datasets: tokens in a .bin, and where each sequence lies in an .idx."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardwright._data.readers.text_files import reading
from shardwright._job.errors import UsageError

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DOCUMENTS_AT_ONCE = 1 << 12


class MegatronIndex:
    def __init__(self, path: Path) -> None:
        self.path, self.tokens_path = path, path.with_suffix(".bin")
        with reading(self.tokens_path):
            self._token_bytes = self.tokens_path.stat().st_size
        with reading(path), path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
        magic, version, code, self._sequences, self._bounds = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise UsageError(f"{path} is not the index of a Megatron dataset.")
        if path.stat().st_size < _HEADER.size + 12 * self._sequences + 8 * self._bounds:
            raise UsageError(f"{path} is cut short.")
        if version != 1 or code not in _TYPES:
            raise UsageError(
                f"{path} has version {version} and type {code}; only version 1 with whole numbers "
                "can be read."
            )
        self.dtype = np.dtype(_TYPES[code])

    def _read(self, dtype: str, table: int, begin: int, end: int) -> Any:
        offset = _HEADER.size + table + begin * np.dtype(dtype).itemsize
        with reading(self.path):
            return np.fromfile(self.path, dtype, end - begin, offset=offset).astype(np.int64)

    def documents(self) -> Iterator[tuple[Any, Any]]:
        """Yields the documents' starts in the .bin and their lengths, in tokens and in batches."""
        count, size = self._sequences, self.dtype.itemsize
        for first in range(0, self._bounds - 1, _DOCUMENTS_AT_ONCE):
            last = min(first + _DOCUMENTS_AT_ONCE + 1, self._bounds)
            bounds = self._read("<i8", 12 * count, first, last)
            if bounds[0] < 0 or bounds[-1] > count or (np.diff(bounds) < 0).any():
                raise UsageError(f"{self.path} is damaged: its documents are out of order.")
            if bounds[0] == bounds[-1]:
                continue
            lengths = self._read("<i4", 0, bounds[0], bounds[-1])
            pointers = self._read("<i8", 4 * count, bounds[0], bounds[-1])
            edges = pointers[0] + size * np.append(0, lengths.cumsum())
            if (
                edges[0] < 0
                or edges[0] % size
                or (lengths < 0).any()
                or any(edges[:-1] != pointers)
            ):
                raise UsageError(f"{self.path} is damaged: its sequences do not follow each other.")
            if edges[-1] > self._token_bytes:
                raise UsageError(f"{self.tokens_path} is shorter than {self.path} says.")
            starts = edges[bounds - bounds[0]] // size
            yield starts[:-1], np.diff(starts)
