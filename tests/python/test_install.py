"""Which torch a build takes, and what happens beside another. Nothing is compiled or fetched."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from shardwright._compat.toml import parse_toml
from shardwright._compat.torch_version import WrongTorchError, load_extension

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
# The real backend, which says what it would build against, and ends.
BACKEND = f"""
import sys
sys.path += [{str(ROOT / "cmake")!r}, {sysconfig.get_path("purelib")!r}]
import build_backend
sys.path.pop()

def get_requires_for_build_wheel(config_settings=None):
    missing = build_backend._missing_torch()
    sys.exit(f"asks for {{missing}}" if missing else str(build_backend._with_torch(None)))
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def write_torch(folder, version):
    (folder / "torch").mkdir(parents=True)
    (folder / "torch/__init__.py").write_text("raise SystemExit('a build need not import it')")
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}")
    return folder / "torch"


@pytest.fixture
def packages(tmp_path):
    """Makes a project and an empty environment, and gives the folder of its packages."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project/backend.py").write_text(BACKEND)
    (tmp_path / "project/pyproject.toml").write_text(PROJECT)
    venv.create(tmp_path / "target", symlinks=True)
    return next(tmp_path.glob("target/lib/*/site-packages"))


def install(folder, installer, **variables):
    words = {
        "pip": [sys.executable, "-m", "pip", "--python", "target/bin/python", "install"],
        "uv": [UV, "pip", "install", "--offline"],
        "uv --python": [UV, "pip", "install", "--offline", "--python", "target"],
    }[installer]
    return subprocess.run(
        [*words, "--no-index", "--no-cache-dir", "./project"],
        cwd=folder,
        env={"PATH": os.environ["PATH"], **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


@pytest.mark.parametrize("installer", ["pip", "uv", "uv --python"])
def test_an_isolated_build_takes_the_targets_torch(installer, packages, tmp_path):
    folder = write_torch(packages, "2.11.0a0+vendor")
    activated = {"VIRTUAL_ENV": str(tmp_path / "target")} if installer == "uv" else {}
    output = install(tmp_path, installer, **activated)
    assert f"2.11.0a0+vendor;{folder};" in output
    assert "'1torch2.11'" in output


@pytest.mark.usefixtures("packages")
def test_it_takes_one_that_a_cluster_puts_on_the_path(tmp_path):
    folder = write_torch(tmp_path / "module", "2.13.1")
    assert f"2.13.1;{folder};" in install(tmp_path, "pip", PYTHONPATH=str(folder.parent))


def test_it_asks_for_torch_if_there_is_none(packages, tmp_path):
    (packages / "torch").mkdir()
    assert "asks for ['torch>=2.11']" in install(tmp_path, "uv --python")


def test_it_refuses_a_torch_that_is_too_old(packages, tmp_path):
    write_torch(packages, "2.9.1")
    assert "holds 2.9, which it will not replace" in install(tmp_path, "uv --python")


def test_no_requirement_can_replace_torch():
    project = parse_toml((ROOT / "pyproject.toml").read_bytes())["project"]
    extras = [text for texts in project["optional-dependencies"].values() for text in texts]
    requirements = map(Requirement, project["dependencies"] + extras)
    assert [str(each) for each in requirements if each.name == "torch"] == ["torch"]


def test_wheels_are_built_for_each_supported_torch():
    oldest = re.search(r"torch>=2\.(\d+)", (ROOT / "cmake/build_backend.py").read_text())[1]
    newest = re.search(r"torch==2\.(\d+)", (ROOT / "requirements-dev.txt").read_text())[1]
    releases = ", ".join(f'"2.{minor}"' for minor in range(int(oldest), int(newest) + 1))
    assert f"torch: [{releases}]" in (ROOT / ".github/workflows/build.yml").read_text()


def test_another_release_of_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.raises(ImportError, match=r"not 2\.99\.0\. Rebuild it: pip uninstall"):
        load_extension()


@pytest.mark.parametrize(
    ("module", "text"),
    [("shardwright._C", "does not load .* Rebuild it"), ("torch", "cannot be imported.* pip")],
)
def test_what_does_not_load_is_explained(module, text, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(WrongTorchError, match=text):
        load_extension()
