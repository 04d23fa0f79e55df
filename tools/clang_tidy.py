"""Runs clang-tidy on every C++ file of the given CMake build folders.

Parsing the standard library's and torch's headers takes most of the time, so the files of each
folder are checked as one.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The files below each of these folders are checked as one.
UNITS = [
    "csrc/shardwright/runtime",
    "csrc/shardwright/bindings",
    "csrc/shardwright/core",
    "csrc/shardwright/api",
    "tests/core",
    "tests/cpp",
    "tests/device",
    "examples/cpp",
]


def header_flags(build_folders: list[str]) -> list[str]:
    """Returns every definition and include folder that the builds use."""
    flags: dict[str, None] = {}
    for folder in build_folders:
        for entry in json.loads(Path(folder, "compile_commands.json").read_text()):
            words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
            flags.update(
                {word: None for word in words if word.startswith(("-D", "-I", "-isystem"))}
            )
    return list(flags)


def check(unit: str, flags: list[str]) -> bool:
    joined = ROOT / "build" / "tidy" / f"{unit.replace('/', '_')}.cpp"
    joined.parent.mkdir(parents=True, exist_ok=True)
    sources = sorted((ROOT / unit).rglob("*.cpp"))
    joined.write_text("".join(f'#include "{source}"  // NOLINT\n' for source in sources))
    command = ["clang-tidy", "--quiet", str(joined), "--", "-std=c++20", *flags]
    return subprocess.run(command, check=False).returncode == 0


if __name__ == "__main__":
    shared_flags = header_flags(sys.argv[1:])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(0 if all(list(pool.map(lambda unit: check(unit, shared_flags), UNITS))) else 1)
