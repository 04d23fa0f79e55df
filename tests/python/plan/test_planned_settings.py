"""The effect of the settings that belong to planning, and the dry run."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds
from models import build, make_batch
from ranks import on_ranks
from training import Network, mean_square, own_rows, settings


@pytest.mark.parametrize("parallel", ["dp=2,tp=2", "fsdp=2,tp=2", "pp=2,tp=2"])
@on_ranks(4)
def test_a_repeated_loss_counts_once_for_each_holder(parallel):
    with settings(loss_repeated_mean=False):
        model, reference = sw.parallelize(build("llama"), make_batch(), parallel), build("llama")
    expected = reference(**make_batch()).loss
    (2 * expected).backward()
    assert_same(sw.forward_backward(model, make_batch()), expected.detach())
    assert_same_gradients(model, reference)


def test_the_search_may_not_choose_how_often_a_loss_counts():
    with settings(loss_repeated_mean=False, device_num=4):
        with pytest.raises(ValueError, match="Give that degree"):
            sw.parallelize(Network(), {"x": torch.ones(2, 4)})
        sw.parallelize(Network(), {"x": torch.ones(2, 4)}, "auto,tp=2")


def own_block(batch):
    rows, columns = divmod(dist.get_rank(), 2)
    return {
        "input_ids": batch["input_ids"].chunk(2)[rows].chunk(2, 1)[columns],
        "labels": batch["labels"].chunk(2)[rows],
    }


@pytest.mark.parametrize("parallel", ["dp=4", "fsdp=2,tp=2", "pp=2,dp=2"])
@on_ranks(4)
def test_each_rank_passes_its_part(parallel):
    batch = make_batch(7)
    for values, part in [
        ({"full_batch": False}, own_rows),
        ({"dataset_strategy": ((2, 2), (2, 1))}, own_block),
    ]:
        with settings(**values):
            model, reference = sw.parallelize(build("llama"), part(batch), parallel), build("llama")
        expected = reference(**batch)
        expected.loss.backward()
        assert_same(sw.forward_backward(model, part(batch)), expected.loss.detach())
        assert_same_gradients(model, reference)
        assert_same(model(**part(batch)).logits, expected.logits)
    with pytest.raises(ValueError, match=r"a tensor of shape \(2,\) in place 0"):
        sw.forward_backward(model, {"input_ids": torch.ones(2)})


@on_ranks(2)
def test_a_rank_may_have_no_rows():
    batch, reference = make_batch(1), build("llama")
    with settings(full_batch=False):
        model = sw.parallelize(build("llama"), make_batch(), "dp=2")
    sw.forward_backward(model, {name: one[dist.get_rank() :] for name, one in batch.items()})
    reference(**batch).loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("name", ["strategy_ckpt_save_file", "group_ckpt_save_file"])
@on_ranks(2)
def test_a_file_that_cannot_be_written_stops_all_ranks_first(name):
    model = Network()
    with settings(**{name: f"{__file__}/plan.json"}), pytest.raises(FileExistsError):
        sw.parallelize(model, {"x": torch.ones(2, 4)})
    assert not isinstance(model.head.weight, sw.DTensor)


@on_ranks(2)
def test_positions_of_buckets_rule_out_a_pipeline():
    with settings(all_reduce_fusion_config=[3]), pytest.raises(ValueError, match="Under pp, use"):
        sw.parallelize(build("llama"), make_batch(), "pp=2")


@on_ranks(2)
def test_without_all_to_all():
    batch, seconds = {"x": torch.arange(48.0).view(2, 6, 4) / 50}, {}
    for is_enabled in (False, True):
        model, reference = Network(), Network()
        sw.shard(model.blocks[0], out_strategy=((None, "tp", None),))
        sw.shard(model.blocks[1], in_strategy=((None, None, "tp"),))
        with settings(enable_alltoall=is_enabled, parallel_mode="semi_auto_parallel"):
            sw.parallelize(model, batch)
        with sw.record_collectives() as records:
            sw.forward_backward(model, batch, mean_square)
        assert ("all_to_all" in kinds(records)) == is_enabled
        mean_square(reference(**batch)).backward()
        assert_same_gradients(model, reference)
        seconds[is_enabled] = sw.explain(model).step_seconds
    assert seconds[False] > seconds[True]


@on_ranks(4)
def test_the_list_of_groups():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "new", "groups.json")
        with settings(group_ckpt_save_file=str(path)):
            sw.parallelize(build("llama"), make_batch(), "dp=2,tp=2")
        if dist.get_rank() == 0:
            document = json.loads(path.read_text())
            groups = {group["name"]: group["ranks"] for group in document["groups"]}
            assert document["version"] == 1
            assert (groups["tp:2@2/gloo"], groups["dp:2@1/gloo"]) == ([2, 3], [1, 3])


@on_ranks(2)
def test_a_job_has_its_own_size():
    with settings(device_num=8), pytest.raises(ValueError, match="a job of 2"):
        sw.parallelize(Network(), {"x": torch.ones(2, 4)})


def test_a_dry_run_of_a_large_job(tmp_path):
    with torch.device("meta"):
        model = build("llama", hidden_size=64, num_hidden_layers=4)
    with settings(
        device_num=3000, global_rank=2999, strategy_ckpt_save_file=str(tmp_path / "plan.json")
    ):
        sw.parallelize(model, make_batch(3000), "pp=2,dp=750,tp=2")
    assert sw.Plan.load(tmp_path / "plan.json") == sw.plan_of(model)
    assert model.model.layers[3].mlp.up_proj.weight.to_local().shape == (28, 64)
    assert model.model.layers[0].mlp.up_proj.weight.to_local().numel() == 0
    dry_run = sw.dry_run_of(model)
    assert dry_run.memory["weights"] == pytest.approx(
        sum(shard.to_local().nbytes for shard in model.parameters()), rel=0.01
    )
    with sw.record_collectives() as records:
        assert sw.forward_backward(model, make_batch(3000)).isnan()
    assert {record.ranks for record in records} == {
        (2998, 2999),
        (2999, 1499),
        tuple(range(1501, 3000, 2)),
        tuple(range(3000)),
    }
    assert "Rank 2999 holds at most" in str(dry_run)
    with pytest.raises(RuntimeError, match="this is a dry run"):
        model(**make_batch())
    with settings(device_num=4, global_rank=4), pytest.raises(ValueError, match="device_num is 4"):
        sw.parallelize(Network(), {"x": torch.ones(2, 4)})
