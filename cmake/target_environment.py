"""Looks out of an isolated build, into the environment that is being installed into.

No standard tells a backend which that is. But the installer is this process's parent, and Linux
keeps the command and the variables that it was started with.
"""

import argparse
import os
import subprocess
from pathlib import Path


def _parent(entry: str) -> Path:
    return Path("/proc", str(os.getppid()), entry)


def _parents_words(entry: str) -> list[str]:
    return os.fsdecode(_parent(entry).read_bytes()).split("\0")[:-1]


def _parents_variables() -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in _parents_words("environ"))


def _run_as_parent(*words: str) -> str:
    return subprocess.check_output(words, cwd=_parent("cwd"), env=_parents_variables(), text=True)


def _python_of_uv(words: list[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--python", default=_parents_variables().get("UV_PYTHON"))
    parser.add_argument("--system", action="store_const", const="--system")
    options, others = parser.parse_known_args(words[1:])
    # Its other commands choose a torch themselves, whichever is installed.
    if "pip" not in others:
        return None
    choice = filter(None, (options.system, options.python))
    return _run_as_parent(words[0], "python", "find", "--no-project", *choice).strip()


def _target_python() -> str | None:
    words, program = _parents_words("cmdline"), _parent("exe").readlink().name
    if program == "uv":
        return _python_of_uv(words)
    # pip installs for the Python that runs it.
    return words[0] if program.startswith("python") else None


def output_in_target(script: str) -> str:
    """Runs a script in that environment. Gives nothing if the installer is of an unknown kind."""
    try:
        python = _target_python()
    except OSError:
        return ""
    return _run_as_parent(python, script) if python else ""
