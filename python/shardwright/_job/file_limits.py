"""Reading files that describe a job, each kind up to a size that no honest one comes near."""

import os
from typing import Literal, TypeAlias

FileKind: TypeAlias = Literal[
    "an option file", "a cluster file", "a plan", "a config", "an index of weights", "a manifest"
]
MOST_MEGABYTES: dict[FileKind, int] = {
    "an option file": 1,
    "a cluster file": 1,
    "a plan": 32,
    "a config": 16,
    # That of DeepSeek-V3 has 9 MB.
    "an index of weights": 64,
    # PyTorch's. Ours is read in C++, and core/checkpoint/manifest.cpp has its limit.
    "a manifest": 32,
}
# It raises all limits, that of core/checkpoint/manifest.cpp too.
_VARIABLE = "SHARDWRIGHT_MAX_FILE_MB"


def _allowed_megabytes() -> int:
    text = os.environ.get(_VARIABLE) or "0"
    if not (text.isascii() and text.isdigit() and int(text) < 2**32):
        raise ValueError(f"{_VARIABLE} must be a whole number of megabytes, not '{text}'")
    return int(text)


def read_limited(path: str | os.PathLike[str], kind: FileKind, more_bytes: int = 0) -> bytes:
    """Reads a file, or raises a ValueError before anything is parsed if it is too large.

    `more_bytes` raises the limit of a file that grows with what it describes.
    """
    most = max(MOST_MEGABYTES[kind], _allowed_megabytes()) * 10**6 + more_bytes
    with open(path, "rb") as file:
        # A pipe or a device has no size until it is read.
        size = os.fstat(file.fileno()).st_size
        if size <= most and len(data := file.read(size or most + 1)) <= most:
            return data
    raise ValueError(
        f"{path} is too large for {kind}, which has at most {most // 10**6} MB. If it is the "
        f"right file, set {_VARIABLE}={max(size, most) // 10**6 + 1} or more"
    )
