"""The versions of what is installed, held against what the package declares."""

import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Iterator

from packaging.requirements import Requirement

from shardwright._built_with import TORCH
from shardwright._cli.doctor.finding import Finding
from shardwright._compat.torch_version import WrongTorchError, load_extension


def check_versions() -> Iterator[Finding]:
    yield Finding("ok", f"Python {platform.python_version()} at {sys.executable}")
    own = importlib.metadata.version("shardwright")
    yield Finding("ok", f"Shardwright {own} on {platform.platform()}, built for torch {TORCH}")
    try:
        load_extension()
    except WrongTorchError as error:
        yield Finding("fault", error.problem, error.remedy)
    else:
        torch = sys.modules["torch"]
        yield Finding("ok", f"torch {torch.__version__} at {torch.__path__[0]}")


def _check_group(title: str, requirements: list[Requirement], extra: str) -> Iterator[Finding]:
    found, missing = [], []
    for requirement in requirements:
        name = requirement.name
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            # Another distribution may bring the module, as mlflow-skinny does.
            if importlib.util.find_spec(name):
                found.append(name)
            else:
                missing.append(f"'{name}{requirement.specifier}'")
            continue
        if requirement.specifier.contains(version, prereleases=True):
            found.append(f"{name} {version}")
        else:
            remedy = f"Upgrade it: pip install '{name}{requirement.specifier}'"
            is_needed, text = extra in ("", "train"), f"{title}: {name} {version} is too old."
            yield Finding("fault" if is_needed else "warning", text, remedy)
    if found:
        yield Finding("ok", f"{title}: {', '.join(found)}")
    if missing:
        remedy = f"{'If you need it' if extra else 'Install them'}: pip install {' '.join(missing)}"
        yield Finding("note" if extra else "fault", f"{title}: packages are missing.", remedy)


def check_packages() -> Iterator[Finding]:
    metadata = importlib.metadata.metadata("shardwright")
    # `check_versions` has spoken of torch.
    left = [Requirement(text) for text in metadata.get_all("Requires-Dist", [])]
    left = [requirement for requirement in left if requirement.name != "torch"]
    for extra in ["", *metadata.get_all("Provides-Extra", [])]:
        own = [each for each in left if not each.marker or each.marker.evaluate({"extra": extra})]
        left = [each for each in left if each not in own]
        yield from _check_group(f"The extra '{extra}'" if extra else "The library", own, extra)
