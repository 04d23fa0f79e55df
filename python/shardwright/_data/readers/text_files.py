"""Text files as people save them, a bounded chunk at a time."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardwright._job.errors import UsageError

# What a decoder makes of bytes that are not text.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of reading a file into a UsageError that names it."""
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


def unpacked(raw: io.BufferedReader) -> Any:
    """Returns a stream of a file's content, which gzip or Zstandard may have packed."""
    if raw.peek(2).startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    # The second is a frame without content, with which pzstd begins.
    if raw.peek(4).startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
    return raw


def chunks_of(path: Path, most: int) -> Iterator[tuple[int, str]]:
    """Yields numbered lines. A line of more than `most` characters comes in several chunks."""
    number = 1
    with reading(path), path.open("rb") as raw:
        stream = unpacked(raw)
        start = stream.peek(8)[:8]
        text = io.TextIOWrapper(stream, json.detect_encoding(start), "surrogateescape")
        # The bytes of other characters are valid in either order, and would be read as nonsense.
        if text.encoding.endswith(("-le", "-be")) and not (
            start.decode(text.encoding, "replace").isascii()
        ):
            raise UsageError(
                f"{path}, line 1: this has a NUL, or is UTF-16 without a byte order mark. "
                "Save it as UTF-8."
            )
        try:
            while chunk := text.readline(most):
                if _NOT_TEXT.search(chunk):
                    raise UnicodeError
                yield number, chunk
                number += chunk.endswith("\n")
        except UnicodeError as error:
            raise UsageError(
                f"{path}, line {number}: this is not UTF-8 text, or has a NUL. Save it as UTF-8."
            ) from error


def lines_of(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Yields numbered lines, and refuses one of more than `limit` characters."""
    for number, line in chunks_of(path, limit + 1):
        if len(line) > limit and not line.endswith("\n"):
            raise too_large(f"{path}, line {number}", limit)
        yield number, line
