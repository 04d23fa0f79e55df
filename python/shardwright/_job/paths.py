"""Telling the address of a store from a local path."""

import os
import re
from pathlib import Path


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns the path, and refuses an address such as s3://bucket/run, which would otherwise make
    a local folder named "s3:". A Path has kept only one of the two slashes."""
    if address := re.match(r"([^/]+:)//?(.*)", os.fspath(path)):
        raise ValueError(
            f"{address[1]}//{address[2]} is an address, and only local paths work. Mount that "
            "store, or copy the files"
        )
    return Path(path)
