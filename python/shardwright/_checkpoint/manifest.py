"""A checkpoint's manifest, which docs/checkpoint-format.md describes. Nothing in it is trusted."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from shardwright import _C
from shardwright._checkpoint.values import Reference, decode, map_references
from shardwright._hf.safetensors import DTYPES

NAME = "manifest.json"
FORMAT = "shardwright-checkpoint"
VERSION = 1
BLOCK_BYTES = 1 << 18
SHARD_NAME = re.compile(r"shard-[0-9a-f]{16}-[0-9]{5,}\.safetensors")
_MOST_BLOCK_BYTES = 1 << 30

Region: TypeAlias = list[list[tuple[int, int]]]


class Piece(NamedTuple):
    file: int
    offset: int
    region: Region


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: list[Piece]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Contents:
    """What a checkpoint of any format holds."""

    path: Path
    """The file that says so."""
    state: dict[Any, Any]
    tensors: Mapping[str, StoredTensor]
    about: Mapping[str, Mapping[str, Any]]
    """By the path of an object in the state, what else is known of it."""
    random_states: list[Any]
    """By rank."""


class ShardFile(NamedTuple):
    name: str
    header_bytes: int
    handle: _C.CheckedFile


def shape_of(region: Region) -> list[int]:
    return [sum(end - begin for begin, end in ranges) for ranges in region]


def _checksum_of(document: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in document.items() if key != "checksum"}
    return f"{_C.crc32c(json.dumps(rest, separators=(',', ':')).encode()):08x}"


def to_text(fields: Mapping[str, Any]) -> str:
    document = {"format": FORMAT, "version": VERSION, **fields}
    document["checksum"] = _checksum_of(document)

    def lines(value: Any) -> str:
        if not isinstance(value, dict) or not value:
            return json.dumps(value)
        entries = (f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
        return "{\n" + ",\n".join(entries) + "\n  }"

    return "{\n" + ",\n".join(f'  "{key}": {lines(one)}' for key, one in document.items()) + "\n}\n"


def read_text(folder: Path) -> str:
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder}")
    if not (folder / NAME).is_file():
        raise ValueError(f"{folder / NAME} is missing, so this is no whole checkpoint")
    # Whatever is not ASCII is damage, which the checksum then finds.
    return (folder / NAME).read_bytes().decode("utf-8-sig", "replace")


def is_checkpoint(folder: Path) -> bool:
    """Whether it was written as one. It may have been damaged since."""
    return (folder / NAME).is_file() and (
        FORMAT in read_text(folder)[:200]
        or any(SHARD_NAME.fullmatch(one.name) for one in folder.iterdir())
    )


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**62:
        raise ValueError(f"{str(value)[:40]} is not a size")
    return value


def _parse_file(folder: Path, name: str, fields: Any, block_bytes: int) -> ShardFile:
    if not SHARD_NAME.fullmatch(name):
        raise ValueError(f"it lists {name!r}, which is not the name of a shard in its folder")
    size, header_bytes, digits = (
        _count(fields["bytes"]),
        _count(fields["header_bytes"]),
        fields["checksums"],
    )
    if len(digits) != 8 * -(-size // block_bytes) or header_bytes > size:
        raise ValueError(f"the size of {name} does not fit its checksums")
    checksums = [_count(int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8)]
    return ShardFile(
        name, header_bytes, _C.CheckedFile(str(folder / name), size, block_bytes, checksums)
    )


def parse_tensor(name: str, dtype: torch.dtype, shape: Any, pieces: list[Piece]) -> StoredTensor:
    try:
        sizes = tuple(map(_count, shape))
        _C.check_tiling(sizes, [piece.region for piece in pieces])
    except ValueError as error:
        raise ValueError(f"{name} is not whole: {error}") from error
    return StoredTensor(dtype, sizes, pieces)


def _parse_tensors(entries: Any, files: list[ShardFile]) -> dict[str, StoredTensor]:
    tensors = {}
    spans: list[list[tuple[int, int]]] = [[] for _ in files]
    for name, fields in entries.items():
        pieces = [
            Piece(_count(file), _count(offset), region) for file, offset, region in fields["pieces"]
        ]
        tensor = tensors[name] = parse_tensor(
            name, DTYPES[fields["dtype"]], fields["shape"], pieces
        )
        for piece in pieces:
            spans[piece.file].append(
                (piece.offset, math.prod(shape_of(piece.region)) * tensor.dtype.itemsize)
            )
    # So no tensor can claim more memory than its files have bytes.
    for file, own in zip(files, spans, strict=True):
        end = file.header_bytes
        for offset, size in sorted(own):
            end = end + size if offset == end else -1
        if end != file.handle.bytes:
            raise ValueError(f"its pieces do not fill {file.name}")
    return tensors


def _parse(folder: Path, document: Any) -> tuple[Contents, list[ShardFile]]:
    if document["checksum"] != _checksum_of(document):
        raise ValueError("it does not match its checksum")
    block_bytes = _count(document["block_bytes"])
    if not 0 < block_bytes <= _MOST_BLOCK_BYTES:
        raise ValueError(f"its blocks have {block_bytes} bytes")
    files = [_parse_file(folder, name, one, block_bytes) for name, one in document["files"].items()]
    tensors = _parse_tensors(document["tensors"], files)
    state, about, random_states = (
        decode(document[key]) for key in ("state", "about", "random_states")
    )

    def check(reference: Reference) -> None:
        if reference.name not in tensors:
            raise ValueError(f"it lacks the tensor {reference.name}")

    map_references([state, about, random_states], check)
    if not all(type(one) is dict for one in [state, about, *about.values(), *random_states]):
        raise ValueError("its state is not a dict")
    return Contents(folder / NAME, state, tensors, about, list(random_states)), files


def parse(folder: Path, text: str) -> tuple[Contents, list[ShardFile]]:
    path = folder / NAME
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it does not say "format": "{FORMAT}"')
        if (version := _count(document["version"])) == VERSION:
            return _parse(folder, document)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except (LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"{path} is damaged: {repr(error)[:200]}") from error
    raise ValueError(f"{path} has format version {version}, and this Shardwright reads {VERSION}")
