"""Expert parallel against one process."""

import copy
import re

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import assert_same, assert_same_gradients, whole
from models import build, make_batch
from ranks import on_ranks, ranks_in
from training import check_step, overlapping_from, train_side_by_side

AUXILIARY = {"output_router_logits": True}


def _pair(name, batch, parallel, changes=None, **options):
    reference = build(name, "eager" if name == "gpt-oss" else "sdpa", **(changes or {}))
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel, **options)
    return model, reference


MESHES = [
    "dp=2,ep=2",
    "fsdp=4,ep=4",
    "dp=2,tp=2,ep=2",
    "pp=2,dp=2,ep=2",
    "fsdp=4,ep=2",
    "dp=4,ep=2",
    "cp=2,dp=2,ep=4",
    "tp=2",
]


@pytest.mark.sweep(7)
@pytest.mark.parametrize("parallel", MESHES)
@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
@on_ranks(ranks_in)
def test_every_gradient(name, parallel):
    model, reference = _pair(name, make_batch(), parallel)
    assert sw.plan_of(model).mixes_samples is None
    # Some replicas get fewer micro-batches than others, and then no row at all.
    for rows in (8, 5, 1):
        check_step(model, reference, make_batch(rows, style="padded"), micro_batch=1)
    for network in (model, reference):
        network.zero_grad()
    train_side_by_side(model, reference, steps=2)


@pytest.mark.sweep(5)
@pytest.mark.parametrize("parallel", MESHES[:4] + MESHES[6:7])
@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
@on_ranks(ranks_in)
def test_the_auxiliary_loss(name, parallel):
    model, reference = _pair(name, make_batch() | AUXILIARY, parallel)
    degrees = sw.plan_of(model).degrees
    for style, size in (("plain", 1), ("padded", 2)):
        batch = make_batch(7, style=style) | AUXILIARY
        check_step(model, reference, batch, size, size * degrees["dp"] * degrees["fsdp"])


@on_ranks(2)
def test_the_auxiliary_loss_of_each_replica_and_its_weight_under_accumulation():
    batch = make_batch(4) | AUXILIARY
    model, reference = _pair("mixtral", batch, "dp=2,ep=2", mixes_samples=False)
    check_step(model, reference, batch, 1, 1)
    count = (batch["labels"][:, 1:] != -100).sum()
    rows = [{**batch, "input_ids": batch["input_ids"][[row]], "labels": None} for row in range(4)]
    auxiliary = sum(reference(**row).aux_loss for row in rows) / 4
    expected = reference(**batch | {"output_router_logits": False}).loss + 0.5 * auxiliary
    for network in (model, reference):
        network.zero_grad()
    expected.backward()
    loss = sw.forward_backward(model, batch | {"num_items_in_batch": count}, micro_batch=1)
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("name", "parallel", "changes", "options"),
    [
        ("qwen2-moe", "dp=2,tp=2,ep=2", {"num_experts": 5}, {"sequence_parallel": True}),
        ("deepseek", "fsdp=2,tp=2,ep=2", {}, {"recompute": "selective"}),
        ("gpt-oss", "dp=2,tp=2,ep=2", {}, {}),
        ("mixtral", "fsdp=4,ep=4", {"num_local_experts": 3}, {"zero_stage": 1}),
        (
            "mixtral",
            "dp=4,ep=4",
            {"num_local_experts": 6, "intermediate_size": 7},
            {"recompute": "full"},
        ),
        ("qwen3-moe", "pp=2,fsdp=2,ep=2", {}, {"schedule": "zb-h1"}),
        ("qwen3-moe", "cp=4,ep=2", {}, {"offload_policy": sw.CPUOffloadPolicy()}),
    ],
)
@on_ranks(4, checks=True)
def test_shared_biased_and_uneven_experts(name, parallel, changes, options):
    model, reference = _pair(name, make_batch(), parallel, changes, **options)
    check_step(model, reference, make_batch(5, 7), micro_batch=2)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("name", "parallel", "changes", "options"),
    [
        ("qwen3-moe", "dp=2,ep=2", {}, {"recompute": "selective"}),
        ("qwen3-moe", "fsdp=4,ep=4", {"num_experts": 6}, {"recompute": "full"}),
        ("mixtral", "dp=4,ep=4", {"num_local_experts": 3}, {}),
        ("gpt-oss", "dp=2,tp=2,ep=2", {}, {}),
        ("qwen3-moe", "pp=2,dp=2,ep=2", {"num_hidden_layers": 4}, {"schedule": "dualpipe-v"}),
    ],
)
@on_ranks(ranks_in)
def test_tokens_that_travel_in_rounds(name, parallel, changes, options):
    model, reference = _pair(name, batch := make_batch(7), parallel, changes, **options)
    exchanges = []
    for least_bytes in (1 << 20, 1):
        with overlapping_from(least_bytes), sw.record_collectives() as records:
            check_step(model, reference, batch, micro_batch=1)
        exchanges.append([record for record in records if record.kind == "all_to_all"])
    assert exchanges[0] == exchanges[1] != []


@on_ranks(2)
def test_each_round_computes_while_others_travel():
    model, _ = _pair("mixtral", batch := make_batch(), "dp=2,ep=2", {"num_hidden_layers": 1})
    with overlapping_from(1), torch.profiler.profile() as profile:
        sw.forward_backward(model, batch)
    travelling, during_products = 0, []
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if "all_to_all" in event.name:
            travelling += 1 if "start" in event.name else -1
        elif event.name == "aten::_grouped_mm":
            during_products.append(travelling)
    # Each of two rounds has two products in the forward pass, and four in the backward pass.
    assert during_products == [1] * 12


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
@on_ranks(4)
def test_a_rank_without_an_expert_trains_on(zero_stage):
    changes = {"num_local_experts": 3}
    model, reference = _pair("mixtral", make_batch(), "fsdp=4,ep=4", changes, zero_stage=zero_stage)
    train_side_by_side(model, reference, steps=2)


@on_ranks(4)
def test_loads_and_experts_that_get_no_token():
    reference, batch = build("deepseek"), make_batch(3, 6)
    reference.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=4,ep=4", recompute="full")
    check_step(model, reference, batch)
    (path, load), *others = sw.expert_loads(model).items()
    assert (path, load.tolist(), others) == ("model.layers.1.mlp.experts", [18, 18, *[0] * 6], [])
    assert len(model.get_submodule(path).down_proj.to_local()) == 2


@pytest.mark.parametrize("parallel", ["pp=2,tp=2", "cp=2,tp=2,ep=2", "pp=2,dp=2"])
@on_ranks(4)
def test_each_token_is_counted_once(parallel):
    model, reference = _pair("mixtral", batch := make_batch(3), parallel)
    sw.forward_backward(model, batch, micro_batch=1)
    logits = reference(**batch | AUXILIARY).router_logits
    for load, own in zip(sw.expert_loads(model).values(), logits, strict=True):
        assert_same(load, own.topk(2).indices.flatten().bincount(minlength=4))


@on_ranks(2)
def test_calls_generation_and_bf16():
    batch = make_batch(3)
    model, reference = _pair("mixtral", batch, "dp=2,ep=2")
    for rows in (3, 1):
        for network in (model, reference):
            network(**make_batch(rows)).loss.backward()
    assert_same_gradients(model, reference)
    prompt = {"input_ids": batch["input_ids"][:1], "max_new_tokens": 3, "do_sample": False}
    assert_same(model.eval().generate(**prompt), reference.eval().generate(**prompt))
    policy = sw.MixedPrecisionPolicy(torch.bfloat16)
    halved, reference = _pair("mixtral", batch, "fsdp=2,ep=2", mp_policy=policy)
    assert_same(sw.forward_backward(halved, batch), reference(**batch).loss, rtol=1e-2, atol=0)


@on_ranks(2)
def test_what_would_be_wrong_is_refused():
    batch = make_batch()
    for name, parallel, message in [
        ("llama", "dp=2,ep=2", "the example reaches no layer of experts"),
        ("mixtral", "tp=2,ep=2", "ep=2 must divide their product, which is 1"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            sw.parallelize(build(name), batch, parallel)

    def decayed(model):
        return lambda output, _: (
            output.logits.mean() + model.model.layers[0].mlp.experts.down_proj.square().sum()
        )

    model, reference = _pair("mixtral", batch, "dp=2,ep=2")
    with pytest.raises(RuntimeError, match="outside their layer"):
        sw.forward_backward(model, batch, lambda *both: (decayed(model)(*both), 1))
    check_step(model, reference, batch)
    for options in ({}, {"mixes_samples": True}):
        model, reference = _pair("mixtral", batch, "dp=2,ep=2", **options)
        sw.forward_backward(model, batch, decayed(model))
        decayed(reference)(reference(batch["input_ids"]), None).backward()
        assert_same_gradients(model, reference)


@on_ranks(2)
def test_replicas_that_run_different_layers_are_told():
    model, _ = _pair("mixtral", batch := make_batch(), "dp=2,ep=2")
    del model.model.layers[dist.get_rank()]
    with pytest.raises(RuntimeError, match=r"(?s)same layers.*layers\.1.*layers\.0"):
        sw.forward_backward(model, batch)


@on_ranks(2, breaks_after=60)
def test_a_replica_that_fails_does_not_leave_the_others_waiting():
    model, _ = _pair("mixtral", batch := make_batch(), "dp=2,ep=2")
    batch["input_ids"][-1, 0] = 1000
    with pytest.raises((IndexError, dist.DistError), match="index out of range") as caught:
        sw.forward_backward(model, batch)
    assert isinstance(caught.value, IndexError) == (dist.get_rank() == 1)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
@on_ranks(4)
def test_files_of_one_tensor_for_each_expert(name, tmp_path):
    from safetensors.torch import load_file

    reference, batch = build(name), make_batch()
    if dist.get_rank() == 0:
        reference.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    dist.barrier()
    model = sw.from_pretrained(tmp_path / "theirs", batch, "fsdp=2,tp=2,ep=2")
    check_step(model, reference, batch)
    sw.save_pretrained(model, tmp_path / "ours", max_shard_bytes=30_000)
    ours, theirs = (
        {
            key: tensor
            for file in (tmp_path / folder).glob("*.safetensors")
            for key, tensor in load_file(file).items()
        }
        for folder in ("ours", "theirs")
    )
    assert any(".experts.3." in key for key in theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@on_ranks(4)
def test_checkpoints_and_plans_move_between_layouts(tmp_path):
    batch = make_batch()
    model, reference = _pair("qwen3-moe", batch, "cp=2,fsdp=2,ep=2", {"num_experts": 5})
    optimizer = torch.optim.AdamW(model.parameters())
    sw.forward_backward(model, batch)
    optimizer.step()
    sw.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    plan = sw.Plan.from_json(sw.plan_of(model).to_json())
    assert plan == sw.plan_of(model)
    for parallel in ("pp=2,dp=2,ep=2", plan):
        other = sw.parallelize(copy.deepcopy(reference), batch, parallel)
        loaded = torch.optim.AdamW(other.parameters())
        sw.load({"model": other, "optimizer": loaded}, tmp_path / "saved")
        for ours, theirs in zip(other.parameters(), model.parameters(), strict=True):
            assert_same(ours, whole(theirs))
            assert_same(loaded.state[ours]["exp_avg"], whole(optimizer.state[theirs]["exp_avg"]))
        assert_same(sw.forward_backward(other, batch), sw.forward_backward(model, batch))


@on_ranks(2)
def test_a_loader_leaves_a_replica_without_a_bin():
    model, reference = _pair("mixtral", make_batch(style="packed"), "dp=2,ep=2")
    ids = torch.arange(3, 10)
    (batch,) = sw.BalancedLoader([{"input_ids": ids}], model, batch_size=2, lengths=[len(ids)])
    sw.forward_backward(model, batch)
    reference(input_ids=ids[None], labels=ids[None]).loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("parallel", ["dp=2,ep=2", "pp=2,dp=2,ep=2"])
@on_ranks(ranks_in)
def test_a_constant_in_place_of_one_replicas_loss(parallel):
    def loss_fn(output, micro_batch):
        labels = micro_batch["labels"].flatten()
        if (labels < 0).all():
            return torch.zeros(())
        return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), labels)

    batch = make_batch()
    model, reference = _pair("mixtral", batch, parallel)
    batch["labels"][2] = -100
    sw.forward_backward(model, batch, loss_fn, micro_batch=1)
    loss_fn(reference(input_ids=batch["input_ids"]), batch).backward()
    assert_same_gradients(model, reference)
