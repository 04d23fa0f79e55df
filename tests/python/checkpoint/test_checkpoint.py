"""sw.save and sw.load: the same run on any layout."""

import collections
import copy
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardwright as sw
from checks import S0, S1, R, assert_same, counting, line, spread, whole
from layouts import random_layout
from models import build, make_batch
from ranks import on_ranks
from shardwright._checkpoint import sources
from training import Network, mean_square, settings

LAYOUTS = ["one process", "dp=4", "fsdp=4", "tp=4", "pp=4", "fsdp=2,tp=2", "pp=2,fsdp=2"]
STORED = Path(__file__).parents[1] / "stored"


def start(parallel, dropout=0.0, scale=1.0, **options):
    """GPT-2 has fused and tied weights."""
    model = build("gpt2", num_hidden_layers=3, resid_pdrop=dropout)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(scale)
    if parallel != "one process":
        sw.parallelize(model, make_batch(), parallel, **options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def run_until(state, end):
    model = state["model"]
    for step in range(state["step"], end):
        batch = make_batch(seed=step)
        if isinstance(next(model.parameters()), sw.DTensor):
            sw.forward_backward(model, batch)
        else:
            model(**batch).loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["step"] = step + 1
    return [whole(parameter.detach()).clone() for parameter in model.parameters()]


@pytest.mark.parametrize("parallel", LAYOUTS)
@on_ranks(4)
def test_resuming_is_exact_on_the_same_layout(parallel, tmp_path):
    state = start(parallel, dropout=0.1)
    run_until(state, 3)
    saving = sw.save(state, tmp_path / "step-3", background=True)
    straight = run_until(state, 6)
    saving.result()
    resumed = sw.load(start(parallel, dropout=0.1, scale=2), tmp_path / "step-3")
    assert resumed["step"] == 3
    assert all(map(torch.equal, run_until(resumed, 6), straight))


@pytest.mark.sweep(0)
@on_ranks(4)
def test_resuming_between_every_pair_of_layouts(tmp_path):
    straight = run_until(start("one process"), 6)
    states = [start(parallel) for parallel in LAYOUTS]
    for index, state in enumerate(states):
        run_until(state, 3)
        sw.save(state, tmp_path / str(index))
    for state in states:
        for index in range(len(states)):
            for ours, theirs in zip(
                run_until(sw.load(state, tmp_path / str(index)), 6), straight, strict=True
            ):
                assert_same(ours, theirs, rtol=0, atol=1e-4)


@on_ranks(4)
def save_on_four(path):
    state = start("pp=2,tp=2")
    run_until(state, 3)
    sw.save(state, path)


@on_ranks(3)
def resume_on_three(path):
    resumed = run_until(sw.load(start("fsdp=3", zero_stage=2), path), 6)
    torch.testing.assert_close(resumed, run_until(start("one process"), 6), rtol=0, atol=1e-4)


def test_other_rank_counts(tmp_path):
    save_on_four(path=tmp_path)
    resume_on_three(path=tmp_path)
    alone = run_until(sw.load(start("one process"), tmp_path), 6)
    torch.testing.assert_close(alone, run_until(start("one process"), 6), rtol=0, atol=1e-4)


@on_ranks(4)
def test_any_layout_loads_into_any_other(tmp_path):
    generator = random.Random(0)
    meshes = [line(), sw.DeviceMesh("cpu", [[3, 1], [0, 2]]), sw.DeviceMesh("cpu", [2, 0, 1])]
    values = {
        str(index): counting(*(generator.randint(1, 6) for _ in range(3))) for index in range(40)
    }

    def laid_out(value):
        mesh = generator.choice(meshes)
        return sw.distribute_tensor(value, mesh, random_layout(generator, mesh, value.shape, ()))

    state = {name: laid_out(value) for name, value in values.items()}
    state |= {
        "pending": spread(counting(3), meshes[0], [sw.Partial()]),
        "turned": state["0"].permute(2, 0, 1),
    }
    values |= {"pending": counting(3), "turned": values["0"].permute(2, 0, 1)}
    sw.save(state, tmp_path)
    loaded = sw.load({name: laid_out(value * 0) for name, value in values.items()}, tmp_path)
    for name, value in values.items():
        assert_same(loaded[name].redistribute(meshes[0], [R]), value)


@on_ranks(4)
def test_each_element_is_written_once_and_read_only_where_needed(tmp_path):
    mesh = line()
    state = {
        str(index): sw.distribute_tensor(torch.randn(1024, 512), mesh, [R]) for index in range(8)
    }
    sw.save(state, tmp_path)
    files = [safetensors.torch.load_file(path) for path in sorted(tmp_path.glob("*.safetensors"))]
    assert [sum(not key.startswith("random") for key in file) for file in files] == [2] * 4
    source = sources.open_source(tmp_path, sources.manifest_text(tmp_path))
    target = sw.distribute_tensor(torch.zeros(1024, 512), mesh, [S0])
    assert source.verify({"0": [target]})[1] < 0.4 * 1024 * 512 * 4


@on_ranks(4)
def test_a_rank_reads_only_the_indexes_that_it_needs(tmp_path):
    steps = {str(index): torch.tensor(index) for index in range(50)}
    sw.save({"x": sw.distribute_tensor(counting(8, 3), line(), [S0]), **steps}, tmp_path)
    grid = sw.init_device_mesh("cpu", (2, 2))
    for targets, count in [
        ({"x": [sw.distribute_tensor(torch.zeros(8, 3), grid, [S0, S1])]}, 2),
        ({name: [step.clone()] for name, step in steps.items()}, 1),
    ]:
        source = sources.open_source(tmp_path, sources.manifest_text(tmp_path))
        source.verify(targets)
        assert source.opened_index_count() == count


@on_ranks(4)
def test_copies_on_several_meshes_are_compared_and_share_the_work(tmp_path):
    mesh = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    state = {name: sw.distribute_tensor(counting(1024, 512), mesh, [S0]) for name in "ab"}
    sw.save(state, tmp_path)
    assert all(path.stat().st_size > 2**20 for path in tmp_path.glob("shard-*"))
    assert_same(sw.load({"b": None}, tmp_path)["b"], counting(1024, 512))
    if dist.get_rank() == 2:
        state["b"].to_local()[0, 0] = -1
    with pytest.raises(sw.CheckpointError, match=r"b counts .*\[0\] than on ranks \[2\]"):
        sw.save(state, tmp_path)
    with pytest.raises(sw.CheckpointError, match="a is not whole"):
        sw.save({} if dist.get_rank() % 2 else {"a": state["a"]}, tmp_path)


@on_ranks(4)
def test_aggregated_save_joins_only_the_optimizers_split(tmp_path):
    with settings(optimizer_weight_shard_aggregated_save=True):
        state = start("fsdp=2,tp=2")
        weights = run_until(state, 1)
        sw.save(state, tmp_path)
    source = sources.open_source(tmp_path, sources.manifest_text(tmp_path))
    names = [name for name in source.contents.tensors if "mlp.c_fc.weight" in name]
    assert [source.piece_count(name) for name in names if not name.endswith("step")] == [2] * 9
    assert all(map(torch.equal, run_until(sw.load(start("tp=4"), tmp_path), 1), weights))


@pytest.mark.parametrize("kind", ["SGD", "NAdam", "Adafactor", "Muon", "fused"])
@on_ranks(2)
def test_a_fresh_optimizer_gets_its_state(kind, tmp_path):
    def state_for(parallel):
        batch = {"x": counting(4, 4) / 9}
        model = sw.parallelize(Network(), batch, parallel)
        options = {"SGD": {"momentum": 0.9}, "fused": {"fused": True}}.get(kind, {})
        make = sw.Muon if kind == "Muon" else getattr(torch.optim, kind, torch.optim.Adam)
        return {"model": model, "optimizer": make(model.parameters(), 0.01, **options)}, batch

    def step(state, batch):
        sw.forward_backward(state["model"], batch, mean_square)
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    first, batch = state_for("dp=2")
    step(first, batch)
    sw.save(first, tmp_path)
    step(first, batch)
    for parallel in ("tp=2", "pp=2"):
        second, _ = state_for(parallel)
        step(sw.load(second, tmp_path), batch)
        for ours, theirs in zip(
            second["model"].parameters(), first["model"].parameters(), strict=True
        ):
            assert_same(ours, whole(theirs), rtol=0, atol=2e-4 if kind == "Muon" else 1e-6)


@on_ranks(2)
def test_stages_cut_by_hand_join_up(tmp_path):
    def state_of(model):
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    reference = Network().blocks[:2]
    stage = nn.ModuleDict({str(dist.get_rank()): copy.deepcopy(reference[dist.get_rank()])})
    state = state_of(stage)
    sum(weight.sum() for weight in stage.parameters()).backward()
    state["optimizer"].step()
    sw.save(state, tmp_path)
    joined = sw.load(state_of(Network(1).blocks[:2]), tmp_path)
    for ours, theirs in zip(joined["model"].parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs - 1e-3)
        assert joined["optimizer"].state[ours]["step"] == 1
    sw.load(state, tmp_path)


def test_values_come_back_as_they_were(tmp_path):
    values = {
        "numbers": [1, -(2**80), 0.1, float("inf"), True, None],
        "nested": {"pair": (1, ("é\ud800", b"\x00")), 3: {4, 5}, "type": torch.bfloat16},
        "counts": collections.Counter({2: 1}),
        "python": random.Random(1).getstate(),
    }
    tensors = {
        "empty": torch.zeros(0, 3),
        "number": torch.tensor(True),
        "half": counting(3).bfloat16(),
    }
    generator = torch.Generator().manual_seed(7)
    sw.save({**values, **tensors, "array": np.arange(3), "generator": generator}, tmp_path)
    expected = torch.rand(2), torch.rand(2, generator=generator)
    loaded = sw.load(
        {**dict.fromkeys([*values, *tensors, "array"]), "generator": generator}, tmp_path
    )
    assert {name: loaded[name] for name in values} == values
    assert type(loaded["counts"]) is collections.Counter
    assert loaded["array"].tolist() == [0, 1, 2]
    torch.testing.assert_close({name: loaded[name] for name in tensors}, tensors)
    torch.testing.assert_close((torch.rand(2), torch.rand(2, generator=generator)), expected)


def test_keeping_the_last_ones(tmp_path):
    (tmp_path / "step-0").mkdir()
    for step in (9, 10, 11, 2):
        sw.save({"step": step}, tmp_path / f"step-{step}", keep=2)
    assert {path.name for path in tmp_path.iterdir()} == {"step-0", "step-2", "step-10", "step-11"}


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_example_opens(version):
    example = STORED / f"checkpoint-version-{version}"
    model = nn.Linear(4, 3)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1.0), "step": 0}
    sw.load(state, example, random_state=False)
    assert_same(model.weight, counting(3, 4) - 0.5)
    assert_same(state["optimizer"].state[model.bias]["momentum_buffer"], torch.ones(3))
    assert (state["step"], state["optimizer"].param_groups[0]["lr"]) == (1, 0.5)
    source = sources.open_source(example, sources.manifest_text(example))
    assert source.verify_all() == sum(path.stat().st_size for path in example.glob("shard-*"))
    states = [source.random_state(rank)["cpu"] for rank in range(3)]
    assert torch.equal(states[0], states[2])
    torch.Generator().set_state(states[1])


@pytest.mark.parametrize("parallel", ["fsdp=2,tp=2", "pp=2,tp=2"])
@on_ranks(4)
def test_save_pretrained(parallel, tmp_path):
    reference = build("gpt2", num_hidden_layers=3)
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), parallel)
    ids = make_batch()["input_ids"]
    for most, count in [(10**9, 1), (60_000, 4), (10**9, 1)]:
        sw.save_pretrained(model, tmp_path / "out", max_shard_bytes=most)
        assert len(list(tmp_path.glob("out/*.safetensors"))) == count
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert torch.equal(loaded(ids).logits, reference(ids).logits)
        dist.barrier()


@on_ranks(2)
def test_save_pretrained_writes_an_adapter(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(build("llama"), config)
    sw.save_pretrained(sw.parallelize(copy.deepcopy(reference), make_batch(), "fsdp=2"), tmp_path)
    loaded, ids = (
        peft.PeftModel.from_pretrained(build("llama"), tmp_path),
        make_batch()["input_ids"],
    )
    assert_same(loaded(ids).logits, reference(ids).logits)


@on_ranks(2)
def test_pytorchs_checkpoints_load(tmp_path):
    theirs = start("one process")
    torch.distributed.fsdp.fully_shard(theirs["model"], mesh=dist.init_device_mesh("cpu", (2,)))
    theirs["optimizer"] = torch.optim.AdamW(theirs["model"].parameters(), 1e-2, eps=1e-4)
    theirs["model"](**make_batch()).loss.backward()
    theirs["optimizer"].step()
    model, optimizer = get_state_dict(theirs["model"], theirs["optimizer"])
    dcp.save({"model": model, "optimizer": optimizer, "step": 1}, checkpoint_id=tmp_path)

    ours = start("tp=2", scale=2)
    with pytest.raises(sw.CheckpointError, match="scheduler is missing"):
        sw.load(ours, tmp_path)
    resumed = run_until(sw.load(ours, tmp_path, strict=False), 2)
    torch.testing.assert_close(resumed, run_until(start("one process"), 2), rtol=0, atol=1e-4)
    target = sw.distribute_tensor(torch.zeros(101, 32), line(), [S1])
    sw.load({"model": {"transformer.wte.weight": target}}, tmp_path)
    assert_same(target, model["transformer.wte.weight"].full_tensor())
    with pytest.raises(sw.CheckpointError, match="only plain tensors and Shardwright's"):
        sw.save({"model": theirs["model"]}, tmp_path / "ours")


@pytest.mark.filterwarnings("ignore")
def test_what_pytorchs_format_loses_is_restored_or_refused(tmp_path):
    theirs = start("one process")
    model = {**theirs["model"].state_dict(), "lm_head.weight": torch.zeros(101, 32)}
    state = {"model": model, "scheduler": theirs["scheduler"], "array": np.ones(2)}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    scheduler = sw.load({"scheduler": start("one process")["scheduler"]}, tmp_path)["scheduler"]
    assert scheduler.milestones == collections.Counter([2, 4])
    for wanted, message in [
        ({"model": theirs["model"]}, "values of its own"),
        ({"array": 0}, "pickled"),
    ]:
        with pytest.raises(sw.CheckpointError, match=message):
            sw.load(wanted, tmp_path)


def test_wrappers_do_not_change_the_names(tmp_path):
    model = build("llama")
    model.model.layers[0] = torch.compile(model.model.layers[0])
    sw.save({"model": torch.compile(model)}, tmp_path / "checkpoint")
    sw.load({"model": build("llama")}, tmp_path / "checkpoint")
    sw.save_pretrained(torch.compile(model), tmp_path / "model")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(loaded.state_dict(), build("llama").state_dict())
    with pytest.raises(sw.CheckpointError, match="but only such as"):
        sw.load({"model": Network()}, tmp_path / "checkpoint", strict=False)


@on_ranks(2)
def test_what_each_rank_has_its_own_of(tmp_path):
    rank, norm = dist.get_rank(), nn.BatchNorm1d(2)
    norm(counting(2, 2) + rank)
    sw.save({"norm": norm, "positions": {rank: rank + 5}}, tmp_path)
    loaded = sw.load({"norm": nn.BatchNorm1d(2), "positions": None}, tmp_path)
    assert_same(loaded["norm"].running_mean, torch.tensor([0.2, 0.3]))
    assert loaded["positions"] == {0: 5, 1: 6}


def test_the_users_files_and_folder_do_not_matter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sw.save({"step": 1}, "step-1")
    Path("step-1/scores.json").touch()
    saving = sw.save({"step": 2}, "step-2", background=True, keep=1)
    monkeypatch.chdir(tmp_path.parent)
    saving.result()
    assert [path.name for path in (tmp_path / "step-1").iterdir()] == ["scores.json"]
    assert sw.load({"step": 0}, tmp_path / "step-2") == {"step": 2}
