"""Checkpoints that are open for reading, in Shardwright's format or PyTorch's."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import torch

from shardwright import _C
from shardwright._checkpoint import pytorch_format
from shardwright._checkpoint.contents import Contents
from shardwright._checkpoint.values import decode
from shardwright._hf.safetensors import TensorSpec


class Source(Protocol):
    @property
    def contents(self) -> Contents: ...

    def verify(self, targets: Mapping[str, list[torch.Tensor]]) -> tuple[Callable[[], None], int]:
        """Checks what this rank needs of the named tensors. Returns the function that then fills
        the targets, and the number of bytes that it has checked."""

    def verify_all(self) -> int:
        """Checks every byte, and returns how many there are."""

    def piece_count(self, name: str) -> int: ...

    def random_state(self, rank: int) -> dict[str, torch.Tensor]:
        """Reads the states of a rank's generators, by device type."""


class OwnSource(_C.OpenCheckpoint):
    def __init__(self, folder: Path, text: bytes, rank: int, rank_count: int) -> None:
        super().__init__(folder, text, rank, rank_count)
        path = folder / _C.MANIFEST_NAME
        try:
            state, about = (decode(json.loads(value)) for value in self.values())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {repr(error)[:200]}") from error
        tensors = {name: TensorSpec(dtype, tuple(shape)) for name, dtype, shape in self.tensors()}
        self.contents = Contents(path, state, tensors, about, self.rank_count())

    def verify(self, targets: Mapping[str, list[torch.Tensor]]) -> tuple[Callable[[], None], int]:
        reader = _C.ShardReader(self)
        for name, tensors in targets.items():
            for tensor in tensors:
                reader.want(name, tensor)
        return reader.read, reader.verify()


def manifest_text(folder: Path) -> bytes:
    """Reads the manifest. It is empty for a checkpoint of torch.distributed.checkpoint."""
    if (folder / pytorch_format.NAME).is_file() and not (folder / _C.MANIFEST_NAME).exists():
        return b""
    return _C.read_manifest_text(folder) or b" "


def open_source(folder: Path, text: bytes, rank: int = 0, rank_count: int = 1) -> Source:
    """Opens a checkpoint. The ranks share the work of checking that all its files are there."""
    if not text:
        return pytorch_format.PyTorchSource(folder)
    return OwnSource(folder, text, rank, rank_count)


def read_whole(source: Source, name: str) -> torch.Tensor:
    stored = source.contents.tensors[name]
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    read, _ = source.verify({name: [tensor]})
    read()
    return tensor
