"""Text files as people save them, a bounded piece at a time."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright._job.errors import UsageError

# What a decoder makes of bytes that are not text.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# UTF-16 without a byte order mark shows in a beginning of ASCII characters.
_UNMARKED = {
    "utf-16-le": re.compile(rb"(?:[\t\n\r -~]\0){4}"),
    "utf-16-be": re.compile(rb"(?:\0[\t\n\r -~]){4}"),
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error


def too_large(place: str, limit: int) -> UsageError:
    return UsageError(
        f"{place}: a record has more than {limit:,} characters. If it is whole, raise --max-record."
    )


def _encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return next((name for name, one in _UNMARKED.items() if one.match(start)), "utf-8-sig")


def pieces_of(path: Path, most: int) -> Iterator[tuple[int, str]]:
    """Lines with their numbers. One of more than `most` characters comes in several pieces."""
    number = 1
    with reading(path), path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        text = io.TextIOWrapper(stream, _encoding_of(stream.peek(8)), "surrogateescape")
        try:
            while piece := text.readline(most):
                if _NOT_TEXT.search(piece):
                    raise UnicodeError
                yield number, piece
                number += piece.endswith("\n")
        except UnicodeError as error:
            raise UsageError(
                f"{path}, line {number}: this is not UTF-8 text, or has a NUL. Save it as UTF-8."
            ) from error


def lines_of(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    for number, line in pieces_of(path, limit + 1):
        if len(line) > limit and not line.endswith("\n"):
            raise too_large(f"{path}, line {number}", limit)
        yield number, line
