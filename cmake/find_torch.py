"""Finds the torch that this Python would import, without importing it.

As a script, it prints CMake's list of the version and the places of the headers and libraries, or
nothing if there is no torch.
"""

import importlib.util
import runpy
import sys
from pathlib import Path


def describe_torch() -> str:
    found = importlib.util.find_spec("torch")
    # An uninstalled torch may leave a bare folder behind, which has no origin.
    if found is None or found.origin is None:
        return ""
    folder = Path(found.origin).parent
    version = runpy.run_path(str(folder / "version.py"))["__version__"]
    # Wheels keep everything in the package. conda-forge keeps it in the prefix.
    return f"{version};{folder};{sys.prefix}"


if __name__ == "__main__":
    print(describe_torch(), end="")
