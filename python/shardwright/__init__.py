"""Train an unmodified PyTorch or Hugging Face model on many devices."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from shardwright._compat.torch_version import load_extension as _load_extension


def _load() -> None:
    """Waits for its first use if torch is not loaded yet.

    So `--help` answers at once, and `doctor` runs beside the wrong torch.
    """
    _load_extension()
    api = _importlib.import_module("shardwright._api")
    names = ("__all__", *api.__all__)
    globals().update({name: value for name, value in vars(api).items() if name in names})


if _typing.TYPE_CHECKING:
    from shardwright._api import *  # noqa: F403
    from shardwright._api import __all__ as __all__
else:

    def __getattr__(name: str) -> _typing.Any:
        # Python asks for a private module here before it imports it.
        if name == "_C":
            _load_extension()
        elif name == "__all__" or not name.startswith("_"):
            _load()
        if name in ("FSDPModule", "UnshardHandle", "register_fsdp_forward_method"):
            # Their module takes half as long to import as all the rest of torch.
            return getattr(_importlib.import_module("torch.distributed.fsdp"), name)
        if name not in globals():
            raise AttributeError(f"module 'shardwright' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load()
        return list({*globals(), *globals()["__all__"]})

    if _sys.modules.get("torch"):
        _load()
