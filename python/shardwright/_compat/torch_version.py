"""The extension works only with the release of torch that it was built for."""

import importlib

from shardwright._built_with import TORCH

# Without --no-cache-dir, an installer may take the wheel that it built before.
_REBUILD = "pip uninstall shardwright, then pip install --no-cache-dir <its source>"


class WrongTorchError(ImportError):
    """The extension cannot work with the torch that is installed."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem} {remedy}")
        self.problem, self.remedy = problem, remedy


def _release_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def load_extension() -> None:
    """Loads torch and then the extension, which needs its libraries."""
    install = f"pip install 'torch=={_release_of(TORCH)}.*'"
    try:
        import torch
    except (ImportError, OSError) as error:
        raise WrongTorchError(
            f"torch cannot be imported: {error}.", f"Install it anew: {install}"
        ) from error
    found = torch.__version__
    if _release_of(found) != _release_of(TORCH):
        raise WrongTorchError(
            f"Shardwright was built for torch {TORCH}, not {found}.",
            f"Rebuild it: {_REBUILD}. Or take its wheel for torch {_release_of(found)}, or "
            f"change torch: {install}",
        )
    try:
        importlib.import_module("shardwright._C")
    except ImportError as error:
        # A vendor's or a nightly torch may have the same number, and other symbols.
        raise WrongTorchError(
            f"Shardwright was built for torch {TORCH}, and does not load with this build of "
            f"{found}: {error}.",
            f"Rebuild it: {_REBUILD}",
        ) from error
