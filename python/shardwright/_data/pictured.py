"""Chats with pictures, which the model's processor turns into tokens and pixels.

The cache has their tokens, and the text and the pictures that gave them. Pixels are far larger, and
are made again when a step needs them.
"""

import base64
import difflib
import functools
import io
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from shardwright._data.chats.chat import Picture
from shardwright._job.errors import UsageError

# `start` is the document's in the tokens' file, and `offset` its record's in RECORDS.
_ENTRY = np.dtype([("start", "<i8"), ("needed", "<i8"), ("offset", "<i8"), ("size", "<i8")])
TABLE, RECORDS = "pictured.bin", "pictured.jsonl"


class Pictured(NamedTuple):
    text: str
    pictures: Sequence[Picture]
    needed: int
    """How many of its tokens reach to the end of its last picture."""
    checksum: int
    token_fields: list[str]
    """What the processor gives for each token, besides its id."""


def _bytes_of(picture: Picture) -> bytes:
    return picture if isinstance(picture, bytes) else Path(picture).read_bytes()


class PictureEncoder:
    """`load` gives the processor, which only data with pictures needs."""

    def __init__(self, load: Callable[[], Any], identity: object, placeholder: int | None) -> None:
        self._load, self.identity, self.placeholder = load, identity, placeholder

    @functools.cached_property
    def _processor(self) -> Any:
        return self._load()

    def inputs_for(
        self, text: str, files: Sequence[bytes]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the model's inputs that have an entry for each token, and the others."""
        from PIL import Image, ImageOps

        images = [ImageOps.exif_transpose(Image.open(io.BytesIO(own))) for own in files]
        images = [image.convert("RGB") for image in images if image is not None]
        inputs = self._processor(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
        )
        tensors = {name: own for name, own in inputs.items() if torch.is_tensor(own)}
        shape = tensors["input_ids"].shape
        by_token = {name: own[0].numpy() for name, own in tensors.items() if own.shape == shape}
        others = {name: own for name, own in tensors.items() if name not in by_token}
        by_token.pop("attention_mask", None)
        return by_token, others

    def expand(
        self, place: str, text: str, pictures: Sequence[Picture], ids: Any, is_learned: Any
    ) -> tuple[Any, Any, Pictured]:
        """From the text's own tokens, returns those with the pictures', and which are learned."""
        marks = [getattr(self._processor, name, None) for name in ("image_token", "boi_token")]
        if any(marks) and len(pictures) not in [text.count(str(own)) for own in marks if own]:
            raise UsageError(
                f"{place}: the chat has {len(pictures)} pictures, but its text does not have a "
                f"placeholder for each. The template may leave pictures out, or a message may "
                f"hold {next(filter(None, marks))}."
            )
        try:
            files = list(map(_bytes_of, pictures))
            by_token = self.inputs_for(text, files)[0]
        except Exception as error:  # A decoder can raise anything.
            raise UsageError(f"{place}: cannot use a picture: {error}.") from error
        expanded = by_token.pop("input_ids")
        matcher = difflib.SequenceMatcher(None, ids.tolist(), expanded.tolist(), autojunk=False)
        learned, needed = np.zeros(len(expanded), bool), 0
        for change, begin, end, first, last in matcher.get_opcodes():
            if change == "equal":
                learned[first:last] = is_learned[begin:end]
            else:
                # The placeholder itself may have been matched with the first of its copies.
                needed = last + 1
        if learned.sum() != is_learned.sum():
            raise UsageError(f"{place}: the processor has changed the tokens of a reply.")
        checksum = functools.reduce(lambda total, data: zlib.crc32(data, total), files, 0)
        return expanded, learned, Pictured(text, pictures, needed, checksum, sorted(by_token))


def write_pictured(table: BinaryIO, records: BinaryIO, start: int, pictured: Pictured) -> None:
    pictures = [
        {"bytes": base64.b64encode(own).decode()} if isinstance(own, bytes) else {"path": own}
        for own in pictured.pictures
    ]
    record = {"text": pictured.text, "pictures": pictures, "checksum": pictured.checksum}
    line = json.dumps(record).encode() + b"\n"
    table.write(np.array([(start, pictured.needed, records.tell(), len(line))], _ENTRY).tobytes())
    records.write(line)


class PicturedChats:
    """Those of one entry of the cache, by where their tokens start."""

    def __init__(self, folder: Path, encoder: PictureEncoder | None) -> None:
        self._folder, self._encoder = folder, encoder
        self._table = np.fromfile(folder / TABLE, _ENTRY)

    def __len__(self) -> int:
        return len(self._table)

    def entry_at(self, start: int) -> Any:
        index = np.searchsorted(self._table["start"], start)
        is_there = index < len(self) and self._table["start"][index] == start
        return self._table[index] if is_there else None

    def inputs_at(self, start: int, length: int) -> dict[str, Any]:
        """Returns what a sample has besides its ids, if it has pictures."""
        if (entry := self.entry_at(start)) is None or self._encoder is None:
            return {}
        with (self._folder / RECORDS).open("rb") as file:
            file.seek(entry["offset"])
            record = json.loads(file.read(entry["size"]))
        pictures = [own.get("path") or base64.b64decode(own["bytes"]) for own in record["pictures"]]
        files = list(map(_bytes_of, pictures))
        if zlib.crc32(b"".join(files)) != record["checksum"]:
            paths = ", ".join(own for own in pictures if isinstance(own, str))
            raise ValueError(f"{paths} has changed since it was tokenised. Delete {self._folder}")
        by_token, others = self._encoder.inputs_for(record["text"], files)
        del by_token["input_ids"]
        return {name: own[:length] for name, own in by_token.items()} | others
