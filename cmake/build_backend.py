"""scikit-build-core, made to build against the torch of the environment that is installed into."""

from typing import TypeAlias

from packaging.requirements import Requirement
from packaging.version import Version
from scikit_build_core import build
from scikit_build_core.build import build_sdist as build_sdist
from scikit_build_core.build import get_requires_for_build_sdist as get_requires_for_build_sdist

import find_torch
from target_environment import output_in_target

SUPPORTED = Requirement("torch>=2.11")
Settings: TypeAlias = dict[str, str | list[str]]


def _release_of(torch: str) -> str:
    return "{}.{}".format(*Version(torch.partition(";")[0]).release)


def _found_torch() -> str:
    # An isolated build has a torch of its own only if the target had none.
    torch = find_torch.describe_torch() or output_in_target(find_torch.__file__)
    if torch and _release_of(torch) not in SUPPORTED.specifier:
        raise SystemExit(
            f"Shardwright needs {SUPPORTED}, but this environment holds {_release_of(torch)}, "
            f"which it will not replace. Use another, or first run: pip install '{SUPPORTED}'"
        )
    return torch


def _missing_torch() -> list[str]:
    """Asks for the newest torch if there is none, which is what the installer will then take."""
    return [] if _found_torch() else [str(SUPPORTED)]


def _with_torch(settings: Settings | None) -> Settings:
    if not (torch := _found_torch()):
        raise SystemExit(f"A build without isolation needs torch: pip install '{SUPPORTED}'")
    # The tag tells the wheels of one version apart, and must start with a digit.
    tag = f"1torch{_release_of(torch)}"
    return {"cmake.define.SHARDWRIGHT_TORCH": torch, "wheel.build-tag": tag, **(settings or {})}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return [*_missing_torch(), *build.get_requires_for_build_wheel(config_settings)]


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return [*_missing_torch(), *build.get_requires_for_build_editable(config_settings)]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    return build.prepare_metadata_for_build_wheel(metadata_directory, _with_torch(config_settings))


def prepare_metadata_for_build_editable(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    settings = _with_torch(config_settings)
    return build.prepare_metadata_for_build_editable(metadata_directory, settings)


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return build.build_wheel(wheel_directory, _with_torch(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return build.build_editable(wheel_directory, _with_torch(config_settings), metadata_directory)
