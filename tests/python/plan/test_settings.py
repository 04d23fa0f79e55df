"""The settings context, and each setting's effect on a run."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds
from models import build, make_batch
from ranks import on_ranks
from shardwright._job.job import current_job
from training import Network, mean_square, own_rows, settings, train_side_by_side

EXAMPLE = {"x": torch.ones(4, 4)}


def test_values_defaults_and_spellings():
    get, is_set = sw.get_auto_parallel_context, sw.is_auto_parallel_context_set
    with settings(full_batch=False, all_reduce_fusion_config={"dp": (2, 5)}, gradients_mean=False):
        assert (get("dataset_strategy"), get("all_reduce_fusion_config")) == (
            "data_parallel",
            {"dp": [2, 5]},
        )
        assert is_set("gradients_mean")
        sw.set_auto_parallel_context(dataset_strategy="full_batch")
        assert get("full_batch") is True
    assert not is_set("gradients_mean")
    assert [get(name) for name in ("parallel_mode", "pipeline_stages", "device_num")] == [
        "auto_parallel",
        None,
        1,
    ]


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"gradient_mean": True}, ValueError, "did you mean 'gradients_mean'"),
        ({"grad_accumulation_step": True}, TypeError, "takes an int"),
        ({"gradients_mean": 1}, TypeError, "True or False"),
        ({"grad_accumulation_step": 0}, ValueError, "from 1"),
        ({"device_num": 2**70}, ValueError, "cannot be"),
        ({"parallel_mode": "fast"}, ValueError, "one of"),
        ({"all_reduce_fusion_config": []}, ValueError, "one or more"),
        ({"all_reduce_fusion_config": [3, 3]}, ValueError, "without repeats"),
        ({"all_reduce_fusion_config": {"dp": [4, 1]}}, ValueError, "ascending"),
        ({"all_reduce_fusion_config": [1.5]}, TypeError, "list of ints"),
        ({"all_reduce_fusion_split_sizes": [60, 60]}, ValueError, "add up to 100"),
        ({"full_batch": True, "dataset_strategy": "data_parallel"}, ValueError, "contradict"),
    ],
)
def test_a_call_that_fails_changes_nothing(values, error, message):
    with pytest.raises(error, match=message):
        sw.set_auto_parallel_context(parameter_broadcast=True, **values)
    assert not sw.is_auto_parallel_context_set("parameter_broadcast")


@pytest.mark.parametrize(
    ("values", "parallel", "message"),
    [
        ({"gradients_mean": True}, "auto", "it applies in"),
        ({"parallel_mode": "stand_alone", "grad_accumulation_step": 2}, "auto", "no effect"),
        ({"parallel_mode": "stand_alone"}, "dp=4", "conflicts"),
        ({"parallel_mode": "data_parallel"}, "tp=4", "conflicts"),
        ({"enable_parallel_optimizer": False}, "fsdp=4", "conflicts"),
        (
            {"enable_parallel_optimizer": True, "optimizer_weight_shard_size": 3},
            "auto",
            "does not divide",
        ),
        ({"optimizer_weight_shard_size": 2}, "auto", "no effect without"),
        ({"all_reduce_fusion_config": [17]}, "auto", "has 17 trainable"),
        ({"all_reduce_fusion_config": {"tp": [1]}}, "dp=4", "names the axis 'tp'"),
        (
            {"all_reduce_fusion_config": [1], "enable_all_reduce_fusion": False},
            "auto",
            "set only one",
        ),
        ({"enable_all_reduce_fusion": False}, "fsdp=4", "no effect on sharded"),
        ({"sharding_propagation": True}, "auto", "at least one sw.shard"),
    ],
)
@on_ranks(4)
def test_a_setting_that_cannot_apply_is_reported(values, parallel, message):
    model = Network()
    with settings(**values), pytest.raises(ValueError, match=message):
        sw.parallelize(model, EXAMPLE, parallel)
    assert not isinstance(model.head.weight, sw.DTensor)


@on_ranks(2)
def test_stand_alone_sends_nothing():
    with settings(parallel_mode="stand_alone"), sw.record_collectives() as records:
        model, reference = sw.parallelize(build("llama"), make_batch()), build("llama")
        train_side_by_side(model, reference, steps=2, rows=2 + dist.get_rank())
    assert records == []


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("mean", [False, True])
@on_ranks(2)
def test_data_parallel_sums_or_averages_each_ranks_own_batch(mean, sharded):
    batch, reference = make_batch(), build("gpt2")
    with settings(
        parallel_mode="data_parallel", gradients_mean=mean, enable_parallel_optimizer=sharded
    ):
        model = sw.parallelize(build("gpt2"), own_rows(batch))
    model(**own_rows(batch)).loss.backward()
    for rows in (slice(2), slice(2, 4)):
        (
            reference(**{name: value[rows] for name, value in batch.items()}).loss
            / (2 if mean else 1)
        ).backward()
    assert_same_gradients(model, reference)
    # Not a mean of means: the two ranks have different numbers of live tokens.
    loss, expected = (
        sw.forward_backward(model, own_rows(batch), micro_batch=1),
        reference(**batch).loss,
    )
    (expected * (1 if mean else 2)).backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_data_parallel_ranks_use_different_parameters():
    with settings(parallel_mode="data_parallel"):
        model, reference = sw.parallelize(Network(), EXAMPLE), Network()
    model(EXAMPLE["x"], [dist.get_rank()]).sum().backward()
    for rank in range(2):
        reference(EXAMPLE["x"], [rank]).sum().backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_replicas_that_start_apart_are_an_error_or_a_broadcast():
    model = Network(seed=dist.get_rank())
    with (
        settings(parallel_mode="data_parallel"),
        pytest.raises(
            ValueError, match=r"blocks\.0\.up\.weight starts with other values on rank 1"
        ),
    ):
        sw.parallelize(model, EXAMPLE)
    with settings(parallel_mode="data_parallel", parameter_broadcast=True):
        sw.parallelize(model, EXAMPLE)
    assert torch.equal(model.head.weight, Network().head.weight)


@on_ranks(2)
def test_hybrid_parallel_leaves_marked_parameters_out():
    rank, model = dist.get_rank(), Network()
    model.head = nn.Linear(4, 1 + rank, bias=False)
    model.head.weight.layerwise_parallel = True
    references = [Network(), Network()]
    for other, reference in enumerate(references):
        reference.head = nn.Linear(4, 1 + other, bias=False)
        reference(EXAMPLE["x"]).sum().backward()
    model.head.load_state_dict(references[rank].head.state_dict())
    with settings(parallel_mode="hybrid_parallel"):
        sw.parallelize(model, EXAMPLE)
    model(EXAMPLE["x"]).sum().backward()
    assert_same(model.head.weight.grad, references[rank].head.weight.grad)
    assert_same(model.blocks[0].scale.grad, sum(plain.blocks[0].scale.grad for plain in references))


def reductions(model, parallel="auto", batch=EXAMPLE, **values):
    with settings(**values):
        sw.parallelize(model, batch, parallel)
    with sw.record_collectives() as records:
        sw.forward_backward(model, batch, mean_square)
    # The sum of the loss comes before the backward pass.
    records.remove(next(record for record in records if record.kind == "all_reduce"))
    return [record for record in records if record.kind in ("all_reduce", "reduce_scatter")]


@on_ranks(2)
def test_buckets_by_position_by_share_or_not_at_all():
    def sizes(**values):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(10)))
        return [
            record.bytes // 64
            for record in reductions(model, batch={"input": torch.ones(2, 4)}, **values)
        ]

    # Buckets leave in the order of the backward pass.
    assert sizes() == [10]
    assert sizes(all_reduce_fusion_config=[1, 4]) == [5, 3, 2]
    assert sizes(all_reduce_fusion_config={"dp": [8]}, parallel_mode="data_parallel") == [1, 9]
    assert sizes(all_reduce_fusion_split_sizes=[10, 30.0, 60]) == [6, 3, 1]
    assert sizes(enable_all_reduce_fusion=False) == [1] * 10


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2"])
@on_ranks(2)
def test_half_precision_gradients_are_summed_in_fp32(parallel):
    batch = {"x": EXAMPLE["x"].bfloat16()}
    wide, narrow = (
        reductions(Network().bfloat16(), parallel, batch, gradient_fp32_sync=on)
        for on in (True, False)
    )
    assert [record.bytes for record in wide] == [2 * record.bytes for record in narrow] != []


@on_ranks(4)
def test_the_shard_size_cuts_replicas_into_blocks():
    records = reductions(Network(), enable_parallel_optimizer=True, optimizer_weight_shard_size=2)
    rank = dist.get_rank()
    groups = {(record.kind, record.ranks) for record in records if record.bytes > 4}
    assert groups == {
        ("reduce_scatter", (rank & 2, rank | 1)),
        ("all_reduce", (rank & 1, rank | 2)),
    }


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2"])
@pytest.mark.parametrize("as_step", [True, False])
@on_ranks(2)
def test_gradients_stay_local_for_the_accumulation_steps(parallel, as_step):
    with settings(grad_accumulation_step=3):
        model, reference = sw.parallelize(build("llama"), make_batch(), parallel), build("llama")
    for step in range(6):
        batch = make_batch(seed=step)
        with sw.record_collectives() as records:
            sw.forward_backward(model, batch, micro_batch=1) if as_step else model(
                **batch
            ).loss.backward()
        reference(**batch).loss.backward()
        large = kinds(record for record in records if record.bytes > 1000)
        assert bool({"all_reduce", "reduce_scatter"} & set(large)) == (step % 3 == 2)
        if step % 3 == 2:
            assert_same_gradients(model, reference)


@on_ranks(4)
def test_which_groups_may_communicate_at_once():
    communicator = current_job("cpu").communicator
    for mode, most in [
        ("no_group_parallel", 1),
        ("same_server_group_parallel", 2),
        ("all_group_parallel", 2),
    ]:
        with settings(communi_parallel_mode=mode):
            model = sw.parallelize(build("llama"), make_batch(), "fsdp=2,tp=2")
        communicator.most_groups_in_flight()
        train_side_by_side(model, build("llama"), steps=1)
        assert communicator.most_groups_in_flight() == most


@on_ranks(2)
def test_a_plan_is_saved_and_loaded(tmp_path):
    path = str(tmp_path / "plans" / "plan.json")
    with settings(strategy_ckpt_save_file=path):
        saved = sw.plan_of(sw.parallelize(Network(), EXAMPLE, "fsdp=2", zero_stage=2))
    dist.barrier()
    with settings(strategy_ckpt_load_file=path):
        assert sw.plan_of(sw.parallelize(Network(), EXAMPLE)) == saved
