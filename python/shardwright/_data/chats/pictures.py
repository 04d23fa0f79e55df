"""Finding a chat's pictures, in its messages' parts or in a field of its record."""

import base64
import binascii
import os
import re
from pathlib import Path
from typing import Any

from shardwright._data.chats.chat import PICTURE_PART, Picture, is_filled, normalised, parsed
from shardwright._job.errors import UsageError

PICTURE_FIELDS = ("images", "image")
# It stands for the next of the record's pictures, in data in the manner of LLaVA.
_MARK = "<image>"
_TYPES = ("image", "image_url", "input_image")
_SOURCES = ("bytes", "image", "image_url", "url", "path")


def _source_in(value: Any) -> Any:
    while isinstance(value, dict):
        value = next(filter(is_filled, map(value.get, _SOURCES)), None)
    return value


def _picture_from(place: str, source: Any, folder: Path) -> Picture:
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise UsageError(f"{place}: a picture is a path, a data: address or bytes.")
    if inline := re.match(r"data:[^,]*;base64,", source):
        try:
            return base64.b64decode(source[inline.end() :])
        except binascii.Error as error:
            raise UsageError(f"{place}: a picture's base64 is damaged: {error}.") from error
    if re.match(r"\w+://", source := source.removeprefix("file://")):
        raise UsageError(
            f"{place}: the picture {source[:80]} is not downloaded. Save it beside the data, and "
            "give its path."
        )
    return os.path.abspath(Path(folder, os.path.expanduser(source)))


def _parts_of(content: Any, has_marks: bool) -> list[Any]:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    result: list[Any] = []
    for part in parts:
        text = part.get("text") if isinstance(part, dict) else None
        if has_marks and isinstance(text, str) and _MARK in text:
            pieces = filter(None, re.split(rf"\n?({_MARK})\n?", text))
            result += [PICTURE_PART if own == _MARK else part | {"text": own} for own in pieces]
        else:
            result.append(part)
    return result


def _is_picture(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TYPES


def take_pictures(
    place: str, messages: list[Any], field: Any, folder: Path
) -> tuple[list[Any], list[Picture]]:
    """Returns the messages with a bare part for each picture, and the pictures in their order.

    `field` has those that the messages only mark. If they mark none, they go before the first
    question. Paths count from `folder`.
    """
    field = parsed(place, "images", field) if is_filled(field) else []
    listed = list(filter(is_filled, map(_source_in, field if type(field) is list else [field])))
    result, sources, marks = [], [], 0
    for given in messages:
        own = (
            {normalised(name): value for name, value in given.items()}
            if type(given) is dict
            else {}
        )
        is_question = normalised(own.get("role")) == "user"
        parts = _parts_of(own.get("content"), bool(listed) and is_question)
        if not any(map(_is_picture, parts)):
            result.append(given)
            continue
        if not is_question:
            raise UsageError(f"{place}: only a message of 'user' can have a picture.")
        for source in map(_source_in, filter(_is_picture, parts)):
            marks += source is None
            sources.append(listed[marks - 1] if source is None and marks <= len(listed) else source)
        parts = [PICTURE_PART if _is_picture(part) else part for part in parts]
        result.append(own | {"content": parts})
    if listed and not sources:
        for index, given in enumerate(messages):
            own = {normalised(name): value for name, value in dict(given).items()}
            if normalised(own.get("role")) == "user":
                parts = [*[PICTURE_PART] * len(listed), *_parts_of(own.get("content") or "", False)]
                result[index], sources, marks = own | {"content": parts}, listed, len(listed)
                break
    if marks != len(listed):
        raise UsageError(
            f"{place}: the messages mark {marks} pictures, but 'images' has {len(listed)}."
        )
    return result, [_picture_from(place, source, folder) for source in sources]
