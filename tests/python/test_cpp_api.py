"""The C++ example, built outside the tree against the package that `make cpp` installs."""

import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import shardwright as sw
from commands import LOOPBACK_TORCHRUN
from shardwright import _C

ROOT = Path(__file__).parents[2]
PREFIX = ROOT / "build" / "prefix"

pytestmark = pytest.mark.skipif(not PREFIX.exists(), reason="needs `make cpp`")


def run(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """As the manual makes it."""
    folder = tmp_path_factory.mktemp("user")
    shutil.copytree(ROOT / "examples" / "cpp", folder / "examples" / "cpp")
    shutil.copytree(PREFIX, folder / "build" / "prefix")
    script = (ROOT / "docs" / "cpp.md").read_text().split("```")[1].removeprefix("sh")
    script = script.replace("--standalone", " ".join(LOOPBACK_TORCHRUN))
    losses_of(run("bash", "-ec", f"cd {folder}{script}"))
    return folder / "example" / "train"


def train(program, ranks, *words):
    torchrun = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK_TORCHRUN]
    return run(*torchrun, "--nproc-per-node", ranks, "--no-python", program, *words)


def losses_of(result):
    assert result.returncode == 0, result.stderr
    assert "Every gradient matches one process" in result.stdout
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def test_it_links_no_python(program):
    libraries = [line.split()[0] for line in run("ldd", program).stdout.splitlines()]
    assert "libshardwright.so" in libraries
    assert not [name for name in libraries if "python" in name]


def test_training_and_resuming_on_other_layouts_match_one_process(program, tmp_path):
    expected = losses_of(run(program, 1, 6, tmp_path / "alone"))
    shutil.copytree(program.parents[1] / "checkpoint", tmp_path / "run")
    found = losses_of(train(program, 3, 1, 6, tmp_path / "run"))
    assert found == pytest.approx(expected[3:], rel=1e-4)
    assert expected[-1] < expected[0]
    shards = list((tmp_path / "run").glob("shard-*"))
    assert len(shards) == 3
    assert all(safe_open(path, "pt").keys() for path in shards)


def python_twin():
    def block():
        names = ("query", "key", "value", "output")
        layers = {name: nn.Linear(48, 48, bias=name != "key") for name in names}
        norms = {name: nn.LayerNorm(48) for name in ("first_norm", "second_norm")}
        return nn.ModuleDict(
            {**layers, **norms, "up": nn.Linear(48, 192), "down": nn.Linear(192, 48)}
        )

    blocks = nn.ModuleList([block(), block()])
    return nn.ModuleDict(
        {"embedding": nn.Embedding(101, 48), "blocks": blocks, "head": nn.Linear(48, 101)}
    )


def test_checkpoints_go_to_python_and_back(program, tmp_path):
    expected = losses_of(run(program, 1, 4, tmp_path / "alone"))
    losses_of(run(program, 1, 2, tmp_path / "first"))
    model = python_twin()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-16)
    stored = sw.load({"model": model, "optimizer": None, "step": None}, tmp_path / "first")
    assert stored["step"] == 2
    for name, parameter in model.named_parameters():
        optimizer.state[parameter] = stored["optimizer"]["state"][name]
    sw.save({**stored, "optimizer": optimizer, "note": 'é "\\'}, tmp_path / "second")
    assert losses_of(run(program, 1, 4, tmp_path / "second")) == expected[2:]


def test_bad_input_stops_all_ranks_with_its_cause(program, tmp_path):
    losses_of(run(program, 1, 1, tmp_path / "run"))
    (shard,) = (tmp_path / "run").glob("shard-*")
    shard.write_bytes(shard.read_bytes()[:-4] + b"torn")
    result = train(program, 2, 2, 2, tmp_path / "run")
    assert result.stderr.count(f"cannot load {tmp_path / 'run'}: {shard}") == 2
    manifest = tmp_path / "run" / "manifest.json"
    manifest.write_text(manifest.read_text().replace("[48]", "[47]"))
    assert "does not match its checksum" in run(program, 1, 2, tmp_path / "run").stderr
    assert "does not have the job's 1 ranks" in run(program, 2, 1, tmp_path / "new").stderr
    with contextlib.closing(_C.Staging(tmp_path / "busy")):
        assert "another job is writing there" in run(program, 1, 1, tmp_path / "busy").stderr
    assert "is an address" in run(program, 1, 1, "s3://bucket/run").stderr


def test_the_habits_of_libtorchs_users(tmp_path):
    configure = ["-S", ROOT / "tests" / "cpp", f"-DCMAKE_PREFIX_PATH={PREFIX}", "-B"]
    for words in (configure, ["--build"]):
        result = run("cmake", *words, tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
    result = train(tmp_path / "habits", 2, tmp_path / "checkpoint")
    assert result.returncode == 0, result.stderr
