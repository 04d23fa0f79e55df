"""Damaged checkpoints, wrong states, full disks and kills."""

import itertools
import json
import pickle
import random
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import kills
import shardwright as sw
from checks import S0, assert_same, counting, line
from fuzzing import flip, mutated
from ranks import on_ranks
from shardwright import _C
from shardwright._hf.safetensors import read_index
from training import Network

MANIFEST = "manifest.json"
VERSION_1 = Path(__file__).parents[1] / "stored" / "checkpoint-version-1"


def split(value):
    return sw.distribute_tensor(value, line(), [S0])


def on_first_rank(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


@pytest.mark.parametrize("damage", ["flipped", "index", "cut", "longer", "missing"])
@on_ranks(2)
def test_a_damaged_shard_is_named_on_every_rank_and_nothing_changes(damage, tmp_path):
    sw.save({"first": split(counting(4)), "weight": split(counting(400_000)), "step": 1}, tmp_path)
    path = max(tmp_path.glob("*.safetensors"))
    data = path.read_bytes()
    changed = {"flipped": flip(data, 8 * 600_000), "cut": data[:-1], "longer": data + b"0"}
    changed["index"] = data.replace(b"first[2:4]", b"first[0:2]")
    on_first_rank(lambda: path.write_bytes(changed[damage]) if damage in changed else path.unlink())
    state = {"first": split(torch.zeros(4)), "weight": split(torch.zeros(400_000)), "step": 0}
    with pytest.raises(sw.CheckpointError, match=path.name):
        sw.load(state, tmp_path)
    assert state["step"] == state["first"].sum() == state["weight"].sum() == 0


@on_ranks(2)
def test_a_state_that_does_not_fit_is_refused(tmp_path):
    model = Network()
    sw.save(
        {"x": counting(4), "model": model, "optimizer": torch.optim.Adam(model.parameters())},
        tmp_path,
    )
    tied, fewer = Network(), Network()
    tied.blocks[1].up = tied.blocks[0].up
    del fewer.head
    for state, message in [
        ({"x": torch.zeros(4, dtype=torch.int8)}, r"torch.int8 \[4\] here, but torch.float32"),
        ({"x": split(torch.zeros(5))}, r"\[5\] here, but torch.float32 \[4\] in .*manifest.json"),
        ({"x": torch.zeros(4, device="meta")}, "on meta"),
        ({"y": 1}, "y is missing"),
        ({"model": tied}, "is tied to"),
        ({"model": fewer}, "head.bias is in .*but not in the model"),
        ({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, "SGD here, but Adam"),
        ({"x": torch.zeros(4 + dist.get_rank())}, "on rank 1"),
    ]:
        with pytest.raises(sw.CheckpointError, match=message):
            sw.load(state, tmp_path)
    sw.load({"model": fewer, "y": 1}, tmp_path, strict=False)
    with pytest.raises(sw.CheckpointError, match="no folder"):
        sw.load({}, tmp_path / "other")


@on_ranks(2)
def test_a_state_that_cannot_be_stored_leaves_the_old_checkpoint(tmp_path):
    sw.save({"x": counting(4)}, tmp_path)
    rank = dist.get_rank()
    replica = sw.distribute_tensor(counting(4), line(), [sw.Replicate()])
    replica.to_local()[0] += rank
    for state, message in [
        ({"x": torch.full((4,), rank)}, r"x counts as replicated.*\[0\] than on ranks \[1\]"),
        ({"x": replica}, "other values"),
        ({"x": torch.zeros(rank + 1)}, "on one rank"),
        ({"step": rank}, "step is 0 on one rank, but 1 on rank 1"),
        ({"x": [object() if rank else 1]}, "x/0 is a object"),
        (Network(), "the state is a dict"),
    ]:
        with pytest.raises(sw.CheckpointError, match=message):
            sw.save(state, tmp_path)
    with pytest.raises(sw.CheckpointError, match="the same folder"):
        sw.save({}, tmp_path / str(rank))
    assert_same(sw.load({"x": None}, tmp_path)["x"], counting(4))


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_a_full_disk_leaves_the_old_checkpoint(background, tmp_path):
    sw.save({"x": split(torch.ones(100_000))}, tmp_path)
    before, limits = sorted(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(sw.CheckpointError, match=r"cannot write .*00001.safetensors"):
            sw.save({"x": split(torch.zeros(100_000))}, tmp_path, background=background).result()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(sw.load({"x": None}, tmp_path)["x"], torch.ones(100_000))
    assert sorted(tmp_path.iterdir()) == before


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(sw.CheckpointError, match="would be overwritten"):
        sw.save({}, tmp_path)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("rank", "step"), [(0, 1), (0, 2), (1, 1)])
def test_a_kill_at_each_stage_of_a_save(rank, step):
    values = []
    for call in itertools.count():
        value, was_killed = kills.run_trial({"rank": rank, "step": step, "call": call})
        values.append(value)
        if not was_killed:
            break
    assert values == sorted(values)
    assert (values[0], values[-1]) == (kills.OLD, kills.NEW)


def small_state():
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "step": (1, 2.5)}


def reseal(folder, document):
    fields = {key: value for key, value in document.items() if key != "checksum"}
    checksum = _C.crc32c(json.dumps(fields, separators=(",", ":")).encode())
    (folder / MANIFEST).write_text(json.dumps({**fields, "checksum": f"{checksum:08x}"}))


def expect_lies_found(folder, state, lies):
    text = json.dumps(json.loads((folder / MANIFEST).read_text()))
    name = next(iter(json.loads(text)["files"]))
    for old, new, message in [
        ('"version": ', '"version": 3', "format version 3., and this Shardwright reads 1 and 2"),
        (name, f"../{name}", "not the name of a shard"),
        (name, str(folder / name), "not the name of a shard"),
        ('"shape": [3]', f'"shape": [{2**61}]', "no tensor has the shape"),
        *lies,
    ]:
        reseal(folder, json.loads(text.replace(old, new)))
        with pytest.raises(sw.CheckpointError, match=f"manifest.json.*{message}"):
            sw.load(state, folder)


def test_manifests_that_lie(tmp_path):
    sw.save({"x": counting(3)}, tmp_path)
    lies = [
        ('"shape": [3]', '"shape": [5]', "hold 3 of its 5"),
        ('"shape": [3]', f'"shape": [{2**40}]', "larger than its files"),
        ('"F32"', '"I32"', "another dtype or size"),
        ('"ranks": [0]', '"ranks": [1]', "hold 0 of its 3"),
    ]
    expect_lies_found(tmp_path, {"x": None}, lies)


def test_manifests_of_version_1_that_lie(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    lies = [('"shape": [3]', '"shape": [5]', "hold 3 of its 5"), ('"F32"', '"F64"', "do not fill")]
    expect_lies_found(tmp_path, {"model": None}, lies)


@on_ranks(2)
def test_a_damaged_file_that_no_rank_needs_is_found(tmp_path):
    sw.save({"x": split(counting(4)), "step": 1}, tmp_path)
    path = max(tmp_path.glob("*.safetensors"))
    on_first_rank(lambda: path.write_bytes(flip(path.read_bytes(), 8 * 20)))
    with pytest.raises(sw.CheckpointError, match=f"{path.name} is damaged"):
        sw.load({"step": 0}, tmp_path, random_state=False)


@pytest.mark.parametrize("version", [1, 2])
def test_fuzzed_manifests_of_split_tensors(version, tmp_path):
    shutil.copytree(VERSION_1.with_name(f"checkpoint-version-{version}"), tmp_path / "copy")
    generator, document = random.Random(3), json.loads((tmp_path / "copy" / MANIFEST).read_text())
    for _ in range(1000):
        key = generator.choice([key for key in ("meshes", "layouts", "tensors") if key in document])
        reseal(tmp_path / "copy", {**document, key: mutated(document[key], generator)})
        weight = torch.zeros(3, 4)
        try:
            sw.load({"model": {"weight": weight}}, tmp_path / "copy", random_state=False)
        except sw.CheckpointError:
            assert not weight.any()
        else:
            assert torch.equal(weight, counting(3, 4) - 0.5)


def test_fuzzed_manifests(tmp_path):
    generator, state = random.Random(0), small_state()
    sw.save(state, tmp_path)
    data = (tmp_path / MANIFEST).read_bytes()
    for _ in range(300):
        changed = flip(data, generator.randrange(8 * len(data)))
        (tmp_path / MANIFEST).write_bytes(changed)
        # The case of an exponent's letter means nothing.
        if changed.replace(b"E-", b"e-") != data:
            with pytest.raises(sw.CheckpointError, match=r"manifest\.json"):
                sw.load(state, tmp_path)
    for _ in range(1000):
        if not isinstance(document := mutated(json.loads(data), generator), dict):
            continue
        reseal(tmp_path, document)
        target = small_state()
        before = target["model"].weight.clone()
        try:
            expected = sw.load(target, tmp_path)["model"] and state["model"].weight
        except sw.CheckpointError:
            expected = before
        assert torch.equal(target["model"].weight, expected), document


def test_fuzzed_safetensors_headers(tmp_path):
    generator = random.Random(1)
    sw.save(small_state(), tmp_path)
    path = next(tmp_path.glob("*.safetensors"))
    data = path.read_bytes()
    end, refused = 8 + int.from_bytes(data[:8], "little"), 0
    for _ in range(500):
        header = json.dumps(mutated(json.loads(data[8:end]), generator)).encode()
        rewritten = len(header).to_bytes(8, "little") + header + data[end:]
        path.write_bytes(generator.choice([rewritten, flip(data, generator.randrange(8 * end))]))
        try:
            for stored in read_index(str(path)).values():
                assert (
                    stored.offset + torch.empty(stored.shape, dtype=stored.dtype).nbytes
                    <= path.stat().st_size
                )
        except ValueError:
            refused += 1
    assert refused > 250


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_pytorch_checkpoints(tmp_path):
    generator, weight = random.Random(2), counting(20, 20)
    dcp.save({"x": weight, "step": 3}, checkpoint_id=tmp_path, no_dist=True)
    for path in list(tmp_path.iterdir()):
        data = path.read_bytes()
        for _ in range(200):
            path.write_bytes(flip(data, generator.randrange(8 * len(data))))
            state = {"x": torch.zeros(20, 20), "step": 0}
            try:
                sw.load(state, tmp_path)
            except sw.CheckpointError:
                assert state["x"].sum() == 0
            else:
                assert torch.equal(state["x"], weight)
                assert state["step"] == 3
        path.write_bytes(data)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(sw.CheckpointError, match=r"names builtins\.print"):
        sw.load({}, tmp_path)
