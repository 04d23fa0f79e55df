"""The extension works only with the release of torch that it was built for."""

import sys
from importlib.metadata import version

from shardwright._built_with import TORCH


def expect_same_torch() -> None:
    found = sys.modules["torch"].__version__ if "torch" in sys.modules else version("torch")
    if found.split(".")[:2] != TORCH.split(".")[:2]:
        raise ImportError(
            f"Shardwright was built for torch {TORCH}, not {found}. Rebuild it: pip install "
            "scikit-build-core, then pip install --no-build-isolation --no-cache-dir "
            "--force-reinstall --no-deps <its source>"
        )
