"""The accelerator's fused attention kernels: for documents, tiles and dropout."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwright as sw
from accelerator import (
    DEVICE,
    Calls,
    needs_accelerator,
    needs_simulation,
    on_ranks,
    rank_count,
)
from checks import assert_as_exact_as_plain, assert_same, whole
from models import build, make_batch
from training import check_step

pytestmark = needs_accelerator


def prepare(name, parallel, **options):
    # With all experts chosen, rounding changes no route.
    changes = {"num_experts_per_tok": 4} if name == "mixtral" else {}
    model = sw.parallelize(build(name, **changes), make_batch(2, 64), parallel, **options)
    assert sw.attend_by_document(model)
    return model, build(name, **changes)


def step_in_bf16(model, batch):
    model.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16):
        sw.forward_backward(model, batch)


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("llama", "dp=2"),
        ("llama-9-heads", "tp=2"),
        ("mistral", "tp=2"),
        ("llama-1-kv-head", "tp=2"),
    ],
)
@on_ranks(2)
def test_a_packed_row_takes_one_call_a_layer(name, parallel):
    model, reference = prepare(name, parallel, recompute="none", micro_batch=2)
    for lengths in ([40, 24], [1, 7, 2, 30, 1, 9, 14], [2] * 32):
        positions = torch.cat([torch.arange(length) for length in lengths])
        batch = make_batch(2, 64, style="packed") | {"position_ids": positions.expand(2, -1)}
        with Calls() as calls:
            check_step(model, build(name), batch)
        with Calls() as calls_in_bf16:
            step_in_bf16(model, batch)
        assert_as_exact_as_plain(model, reference, batch, DEVICE)
        for own, kernel in ((calls, "_efficient"), (calls_in_bf16, "_flash")):
            fused = [name for name in own.names if name.startswith(("_flash", "_efficient"))]
            assert (
                fused == [f"{kernel}_attention_forward"] * 2 + [f"{kernel}_attention_backward"] * 2
            )


@pytest.mark.parametrize(("name", "style"), [("mixtral", "padded"), ("mistral", "packed")])
@pytest.mark.parametrize("method", ["ring", "ulysses"])
@on_ranks(2)
def test_masked_tiles_are_fused(name, style, method):
    model, reference = prepare(name, "cp=2,ep=2" if name == "mixtral" else "cp=2", cp_method=method)
    batch = make_batch(2, 64, style=style)
    if style == "padded":
        # Every rank has queries that see this key.
        batch["attention_mask"][0, 5] = 0
    check_step(model, reference, batch)
    reference.zero_grad()
    # Attention under cp hides its operators from dispatch modes.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step_in_bf16(model, batch)
    names = {event.name for event in profile.events() if "attention" in event.name}
    assert "aten::_efficient_attention_backward" in names, names
    assert_as_exact_as_plain(model, reference, batch, DEVICE)


def attend_with_dropout(mesh, placement, operands, bias, is_causal):
    leaves = [
        sw.distribute_tensor(operand, mesh, [own], src_data_rank=None).requires_grad_()
        for operand, own in zip(operands, (placement, *[sw.Replicate()] * 3), strict=False)
    ]
    mask = leaves[3] if bias else None
    sw.manual_seed(3)
    with Calls() as calls:
        result = F.scaled_dot_product_attention(*leaves[:3], mask, 0.25, is_causal, enable_gqa=True)
    assert set(calls.of_attention()) == {"_efficient_attention_forward"}
    result.square().sum().backward()
    return [whole(tensor).cpu() for tensor in (result, *(leaf.grad for leaf in leaves[: 3 + bias]))]


@pytest.mark.parametrize(("bias", "is_causal"), [(False, True), (True, False), (False, False)])
@on_ranks(2)
def test_dropout_is_fused_and_the_same_under_any_split(bias, is_causal):
    # These values make the result show which scores were kept.
    values = torch.eye(23).expand(3, 2, 23, 23).clone()
    operands = [
        torch.randn(3, 4, 23, 12),
        torch.randn(3, 2, 23, 12),
        values,
        torch.randn(4, 23, 23),
    ]
    alone = sw.DeviceMesh(DEVICE, [dist.get_rank()])
    expected = attend_with_dropout(alone, sw.Replicate(), operands, bias, is_causal)
    for dim in range(3):
        mesh = sw.init_device_mesh(DEVICE, (2,))
        actual = attend_with_dropout(mesh, sw.Shard(dim), operands, bias, is_causal)
        assert_same(actual, expected, rtol=1e-4, atol=1e-5)

    query, key, value, mask = leaves = [operand.clone().requires_grad_() for operand in operands]
    sees = torch.ones(23, 23).tril(0 if is_causal else 23).bool()
    scores = query @ key.repeat_interleave(2, 1).mT / 12**0.5 + (mask if bias else 0)
    kept = expected[0] != 0
    weights = scores.masked_fill(~sees, -torch.inf).softmax(-1) * kept / 0.75
    result = weights @ value.repeat_interleave(2, 1)
    result.square().sum().backward()
    wanted = [result.detach(), *(leaf.grad for leaf in leaves[: 3 + bias])]
    assert_same(expected, wanted, rtol=1e-4, atol=1e-5)
    assert kept[..., sees].float().mean() == pytest.approx(0.75, abs=0.03)
    assert len(kept.flatten(0, 1).unique(dim=0)) == 12


@pytest.mark.sweep(2)
@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2", "pp=2", "cp=2"])
@on_ranks(rank_count)
def test_training_with_dropout_is_the_same_under_any_layout(parallel):
    batch, rates = make_batch(style="padded"), {"attn_pdrop": 0.3, "resid_pdrop": 0.2}

    def gradients(model, micro_batch):
        sw.manual_seed(1)
        sw.forward_backward(model, batch, micro_batch=micro_batch)
        return [whole(parameter.grad).cpu() for parameter in model.parameters()]

    expected = gradients(sw.parallelize(build("gpt2", **rates), batch, "dp=2"), None)
    actual = gradients(sw.parallelize(build("gpt2", **rates), batch, parallel, recompute="full"), 1)
    assert_same(actual, expected, rtol=1e-4, atol=1e-6)


@on_ranks(2)
def test_offload_keeps_a_bias_aligned():
    def gradients(offloads):
        model, batch = (
            build("llama", attention_dropout=0.2, num_attention_heads=2),
            make_batch(style="padded"),
        )
        sw.parallelize(model, batch, "tp=2", offload_activations=offloads)
        sw.manual_seed(1)
        sw.forward_backward(model, batch)
        return [whole(parameter.grad).cpu() for parameter in model.parameters()]

    assert_same(gradients(True), gradients(False))


@needs_simulation
@pytest.mark.skipif(torch.__version__ < "2.12", reason="one of its meta kernels cannot be called")
@on_ranks(2)
def test_calls_of_cuda_operators_pass_on_fake_cuda_tensors():
    """CUDA's meta kernels check shapes, dtypes and strides, and say what the results are like."""
    from simulated_device.cuda_operators import recording_calls

    with recording_calls() as calls:
        for name, parallel in (("mistral", "tp=2"), ("mixtral", "cp=2,ep=2")):
            model, _ = prepare(name, parallel)
            for style in ("plain", "packed"):
                step_in_bf16(model, make_batch(2, 64, style=style))
                sw.forward_backward(model, make_batch(2, 64, style=style))
        model = sw.parallelize(build("gpt2", attn_pdrop=0.1), make_batch(), "tp=2")
        step_in_bf16(model, make_batch(style="padded"))
    assert len({operator for operator, *_ in calls}) == 5

    def on_cuda(tensor):
        device = "cpu" if tensor.is_cpu else "cuda"
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    for operator, arguments, keywords, results in calls:
        with FakeTensorMode():
            faked = operator(*tree_map_only(torch.Tensor, on_cuda, arguments), **keywords)
        count = 1 if "forward" in operator.__name__ else 3
        for ours, theirs in zip(tree_leaves(results)[:count], tree_leaves(faked), strict=False):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), operator
