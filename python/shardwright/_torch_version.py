"""Loads torch's libraries, then the extension, which works only with the torch it was built for."""

import torch

_REBUILD = "Rebuild it: pip install --no-build-isolation --force-reinstall --no-deps <its source>"


def _release(version: str) -> list[str]:
    return version.split(".")[:2]


try:
    from shardwright._C import built_with_torch
except ImportError as error:
    raise ImportError(
        f"Shardwright's extension does not load with torch {torch.__version__}. {_REBUILD}"
    ) from error

if _release(built_with_torch) != _release(torch.__version__):
    raise ImportError(
        f"Shardwright was built for torch {built_with_torch}, not {torch.__version__}. {_REBUILD}"
    )
