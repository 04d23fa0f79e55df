"""The same checks on GPUs and NCCL. Skipped without them."""

import copy

import pytest
import torch

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import build, make_batch
from ranks import on_ranks


def on_gpus(parallel, count):
    reason = f"needs {count} GPUs"
    return pytest.param(
        parallel, count, marks=pytest.mark.skipif(torch.cuda.device_count() < count, reason=reason)
    )


@pytest.mark.parametrize(
    ("parallel", "count"),
    [on_gpus("dp=1", 1), *(on_gpus(f"{kind}=2", 2) for kind in ("tp", "dp", "fsdp", "pp"))],
)
@on_ranks(lambda count, **_: count, backend="nccl")
def test_training_matches_one_process(parallel, count, tmp_path):
    for name in ("gpt2", "llama-9-heads"):
        reference = build(name).cuda()
        batch = {key: value.cuda() for key, value in make_batch(style="padded").items()}
        model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
        expected = reference(**batch).loss
        expected.backward()
        assert_same(sw.forward_backward(model, batch, micro_batch=1), expected.detach())
        assert_same_gradients(model, reference)
        norms = [
            torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, reference)
        ]
        assert_same(*norms)
        for each in (model, reference):
            torch.optim.SGD(each.parameters(), 0.1, fused=True).step()
        assert_same(model.lm_head.weight, reference.lm_head.weight)
        sw.save({"model": model}, tmp_path)
        loaded = sw.load({"model": build(name).cuda()}, tmp_path)["model"]
        assert_same(loaded.lm_head.weight, reference.lm_head.weight)


@pytest.mark.parametrize(("parallel", "count"), [on_gpus("cp=2,ep=2", 2)])
@pytest.mark.parametrize("method", ["ring", "ulysses"])
@on_ranks(2, backend="nccl")
def test_context_and_experts_match_one_process(parallel, count, method):
    # In bf16 the device's own kernels run. With all experts chosen, rounding changes no route.
    for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 0.1)):
        reference = build("mixtral", num_experts_per_tok=4).to("cuda", dtype)
        for style in ("plain", "padded"):
            batch = {key: one.cuda() for key, one in make_batch(2, 64, style=style).items()}
            model = sw.parallelize(copy.deepcopy(reference), batch, parallel, cp_method=method)
            sw.forward_backward(model, batch)
            reference(**batch).loss.backward()
            assert_same_gradients(model, reference, tolerance)
            reference.zero_grad()
