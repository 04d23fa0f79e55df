"""Runs the manual's examples, and follows its links."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from doc_examples import FILES, GIVEN, write_files
from ranks import on_ranks
from shardwright._cli.arguments import parse_arguments
from shardwright._plan.clusters import find_cluster

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(*languages):
    """By a name such as "planner-2", which counts the page's examples in these languages."""
    found = {}
    for page in PAGES:
        texts = [
            text for language, text in FENCE.findall(page.read_text()) if language in languages
        ]
        found |= {f"{page.stem}-{index + 1}": text for index, text in enumerate(texts)}
    return found


PYTHON = examples("python", "pycon")
# test_cpp_api.py runs the first, and test_plan_command.py the second.
SHELL = {name: text for name, text in examples("sh").items() if name not in ("cpp-1", "clusters-1")}
# A real model would take minutes. The tests under run/ train these scripts, with a tiny one.
RUNS = [SHELL.pop(name) for name in list(SHELL) if SHELL[name].startswith("shardwright run")]


def test_every_example_is_of_a_kind_that_runs():
    languages = {language for page in PAGES for language, _ in FENCE.findall(page.read_text())}
    assert languages == {"python", "pycon", "sh", "toml", "json", "text"}
    assert list(examples("toml")) == ["clusters-1", "commands-1"]
    assert examples("sh")["clusters-1"] == "shardwright calibrate --nproc 2 --out cluster.toml\n"


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(
            r"\]\((?!https:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())
        ):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"))


@pytest.fixture
def folder(files, tmp_path):
    for name in FILES:
        (tmp_path / name).symlink_to(files / name)
    (tmp_path / "README.md").symlink_to(PAGES[0])
    (tmp_path / "run.toml").write_text(examples("toml")["commands-1"])
    return tmp_path


@pytest.mark.parametrize("name", PYTHON)
@on_ranks(lambda name, **_: {"README-1": 2, "planner-3": 1}.get(name, 4))
def test_python(name, folder):
    names, before = {"sw": sw, "torch": torch}, os.getcwd()
    os.chdir(folder)
    try:
        names |= GIVEN.get(name, dict)()
        if PYTHON[name].startswith(">>>"):
            example = doctest.DocTestParser().get_doctest(PYTHON[name], names, name, name, 0)
            assert doctest.DocTestRunner().run(example).failed == 0
        else:
            exec(compile(PYTHON[name], name, "exec", dont_inherit=True), names)
        if isinstance(loss := names.get("loss"), torch.Tensor):
            assert loss.isfinite()
        dist.barrier()
    finally:
        sw.reset_auto_parallel_context()
        os.chdir(before)


@pytest.mark.parametrize("name", SHELL)
def test_shell(name, folder):
    # One host of two ranks stands in for a cluster. `make` is running this very test.
    substitutes = f"""
        srun() {{ "$@"; }}
        scontrol() {{ echo "$FIRST_HOST"; }}
        make() {{ command make --dry-run --directory {shlex.quote(str(ROOT))} "$@"; }}
        shardwright() {{ {sys.executable} -m shardwright "$@"; }}
        torchrun() {{ {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"; }}
        HOSTS=1 RANKS_PER_HOST=2 FIRST_HOST=127.0.0.1:0
        SLURM_NNODES=1 SLURM_GPUS_ON_NODE=2 SLURM_JOB_ID=1 SLURM_JOB_NODELIST=host
    """
    result = subprocess.run(
        ["bash", "-euc", substitutes + SHELL[name]], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert (folder / "run" / "model").is_dir() == ("--out run" in SHELL[name])


def test_the_lines_that_run_a_script():
    commands = [
        parse_arguments(shlex.split(line, comments=True)[1:])
        for line in "".join(RUNS).replace("\\\n", "").splitlines()
    ]
    scripts = [command.script for command in commands if command.script.startswith("examples/")]
    assert scripts
    assert all((ROOT / script).is_file() for script in scripts)


def test_files(folder):
    (folder / "cluster.toml").write_text(examples("toml")["clusters-1"])
    assert find_cluster(folder / "cluster.toml").name == "Our racks"
    assert (
        parse_arguments(["train", "--config", str(folder / "run.toml"), "--out", "run"]).lr == 3e-4
    )
    (plan,) = examples("json").values()
    assert sw.Plan.from_json(plan).parallel == "tp=2"
