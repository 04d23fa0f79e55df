"""Telling the address of a store from a local path."""

import argparse
import os
import re
from pathlib import Path

# By local folder, the address that it is a copy of.
_copies: dict[Path, str] = {}


class Address(str):
    """A place that fsspec opens, such as s3://bucket/run."""


def place(text: str) -> Path | Address:
    if not re.match(r"[\w+.:-]+://", text):
        return Path(text)
    if re.match(r"[^/]*//[^/]*:[^/]*@", text):
        raise argparse.ArgumentTypeError(
            "an address with a password would be printed and stored. Give that in fsspec's "
            "configuration or environment"
        )
    return Address(text.rstrip("/"))


def note_copy(folder: Path, address: str) -> None:
    _copies[folder] = address


def with_addresses(text: object) -> str:
    """Names the addresses in the place of their local copies, which mean nothing to the user."""
    named = str(text)
    for folder, address in _copies.items():
        named = named.replace(str(folder), address)
    return named


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns the path, and refuses an address such as s3://bucket/run, which would otherwise make
    a local folder named "s3:". A Path has kept only one of the two slashes."""
    if address := re.match(r"([^/]+:)//?(.*)", os.fspath(path)):
        raise ValueError(
            f"{address[1]}//{address[2]} is an address, and only local paths work. Mount that "
            "store, or copy the files"
        )
    return Path(path)
