"""The user's script: running it as `python` would, and telling its code from others'."""

import functools
import importlib.util
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType

from shardwright._job.errors import UsageError


@dataclass(frozen=True)
class Script:
    name: str
    """A path, or a module's name."""
    is_module: bool
    arguments: tuple[str, ...]

    def expect_present(self) -> None:
        """Raises unless Python would find it. Of a module it checks the package, so none runs."""
        if not self.is_module:
            if not os.path.isfile(self.name):
                raise UsageError(f"cannot find the script {self.name}. A module needs -m.")
            return
        before, sys.path = sys.path, [os.getcwd(), *sys.path]
        try:
            if not self.package or importlib.util.find_spec(self.package) is None:
                raise UsageError(f"cannot find the module {self.name}.")
        finally:
            sys.path = before

    @property
    def package(self) -> str | None:
        return self.name.partition(".")[0] if self.is_module else None

    def _module_spec(self) -> ModuleSpec:
        try:
            spec = importlib.util.find_spec(self.name)
        except ModuleNotFoundError as error:
            if not f"{self.name}.".startswith(f"{error.name}."):
                raise
            spec = None
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{self.name}.__main__")
        if spec is None:
            raise UsageError(f"cannot find the module {self.name}, or a __main__ in it.")
        return spec

    def run(self) -> None:
        """Runs it as `__main__`. Unlike `runpy`, this leaves it there until Python exits, which
        then closes the script's files in good order."""
        sys.argv = [self.name, *self.arguments]
        folder = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.name))
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = folder
        main = sys.modules["__main__"] = ModuleType("__main__")
        if self.is_module:
            spec = main.__spec__ = self._module_spec()
            main.__package__, sys.argv[0] = spec.parent, str(spec.origin)
            code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
        else:
            path = os.path.abspath(self.name)
            code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        main.__file__ = code.co_filename
        exec(code, vars(main))

    def owns(self, frame: FrameType | None) -> bool:
        """Returns whether the frame is the user's own code, or in the package that -m has named."""
        return frame is not None and (
            is_users(frame) or package_of(frame) in ("__main__", self.package)
        )


# They are libraries even where they are installed from a checkout.
_LIBRARIES = frozenset(
    ("shardwright", "torch", "transformers", "trl", "peft", "accelerate", "datasets")
)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.cache
def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


@functools.cache
def _is_in_standard_library(path: str) -> bool:
    is_below = path.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen "))
    return is_below and not _is_installed(path)


def is_users(frame: FrameType | None) -> bool:
    """Returns whether the frame's code is neither Python's nor an installed package's."""
    if frame is None or package_of(frame) in _LIBRARIES:
        return False
    path = frame.f_code.co_filename
    return not _is_installed(path) and not _is_in_standard_library(path)


def caller_behind(frame: FrameType | None, packages: Collection[str] = ()) -> FrameType | None:
    """Returns the frame for which the standard library, or one of `packages`, is at work.

    What a module does while it is imported, it does for itself.
    """
    while frame is not None and frame.f_code.co_name != "<module>":
        if package_of(frame) == "importlib":
            return None
        path = frame.f_code.co_filename
        if not _is_in_standard_library(path) and package_of(frame) not in packages:
            break
        frame = frame.f_back
    return frame
