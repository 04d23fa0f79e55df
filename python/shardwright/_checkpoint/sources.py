"""Checkpoints that are open for reading."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import torch

from shardwright import _C
from shardwright._checkpoint import manifest, pytorch_format
from shardwright._checkpoint.manifest import Contents


class Source(Protocol):
    @property
    def contents(self) -> Contents: ...

    def verify(self, targets: Mapping[str, list[torch.Tensor]]) -> tuple[Callable[[], None], int]:
        """Checks what this rank needs of the named tensors. Returns the function that then fills
        the targets, and the number of bytes that it has checked."""

    def verify_all(self, share: slice = slice(None)) -> int:  # it is immutable
        """Checks every byte of a share of its files."""


class OwnSource:
    def __init__(self, folder: Path, text: str) -> None:
        self.contents, self._files = manifest.parse(folder, text)

    def _new_reader(self) -> _C.ShardReader:
        return _C.ShardReader([file.handle for file in self._files])

    def verify(self, targets: Mapping[str, list[torch.Tensor]]) -> tuple[Callable[[], None], int]:
        reader = self._new_reader()
        for name, tensors in targets.items():
            regions = [_C.StoredRegion(*piece) for piece in self.contents.tensors[name].pieces]
            for tensor in tensors:
                reader.want(tensor, regions)
        return reader.read, reader.verify()

    def verify_all(self, share: slice = slice(None)) -> int:
        return self._verify_files(share, whole=True)

    def verify_headers(self, share: slice) -> int:
        """And so that the files are there, with their sizes."""
        return self._verify_files(share, whole=False)

    def _verify_files(self, share: slice, whole: bool) -> int:
        reader = self._new_reader()
        for index, file in list(enumerate(self._files))[share]:
            reader.want_bytes(index, (0, file.handle.bytes if whole else file.header_bytes))
        return reader.verify()


def manifest_text(folder: Path) -> str | None:
    """None for a checkpoint of torch.distributed.checkpoint."""
    is_pytorchs = (folder / pytorch_format.NAME).is_file() and not (folder / manifest.NAME).exists()
    return None if is_pytorchs else manifest.read_text(folder)


def open_source(folder: Path, text: str | None, share: slice = slice(None)) -> Source:
    """`share` is the part of the files that this rank looks for."""
    if text is None:
        return pytorch_format.PyTorchSource(folder)
    source = OwnSource(folder, text)
    source.verify_headers(share)
    return source


def read_whole(source: Source, name: str) -> torch.Tensor:
    stored = source.contents.tensors[name]
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    read, _ = source.verify({name: [tensor]})
    read()
    return tensor
