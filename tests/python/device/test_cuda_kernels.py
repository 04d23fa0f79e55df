"""flex_attention and a Triton kernel on CUDA, against one process. Skipped without a GPU."""

import copy

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import shardwright as sw
from checks import assert_same, assert_same_gradients
from kernel_models import with_eager_attention
from models import VOCABULARY, make_batch
from ranks import on_ranks
from shardwright._hf.packing_facts import packing_facts
from shardwright._model.initialize import parameters_on_meta

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

DEVICE = "cuda"


def on_device(batch):
    return {
        name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()
    }


def check_against(model, reference, batch):
    """The device's kernels add up in other orders than the reference's products do."""
    loss = sw.forward_backward(model, batch, micro_batch=2)
    expected = reference(**batch).loss
    expected.backward()
    assert_same(loss, expected.detach(), rtol=1e-4, atol=0)
    assert_same_gradients(model, reference, 1e-3)


# A rank has 2 rows and 4 heads under either layout, and a model has one kind of mask, so each
# model's attention is compiled once.
@pytest.mark.parametrize(("parallel", "rows", "heads"), [("tp=2", 2, 8), ("fsdp=2", 4, 4)])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        # With all experts chosen, rounding changes no route.
        ("gpt-oss", {"layer_types": ["sliding_attention"] * 2, "num_experts_per_tok": 4}),
        ("gemma2", {"layer_types": ["full_attention"] * 2}),
    ],
    ids=["gpt-oss", "gemma2"],
)
@on_ranks(2, backend="nccl")
def test_flex_attention_matches_eager_attention(name, changes, parallel, rows, heads):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "sliding_window": 48}
    reference = with_eager_attention(name, head_dim=16, **sizes, **changes).to(DEVICE)
    positions = torch.arange(256) % (70 + 30 * torch.arange(rows)[:, None])
    batch = on_device(make_batch(rows, 256) | {"position_ids": positions, "use_cache": False})
    model = copy.deepcopy(reference)
    model.set_attn_implementation("flex_attention")
    sw.parallelize(model, batch, parallel)
    assert model.config._attn_implementation == "flex_attention"
    assert sw.plan_of(model).mixes_samples is None
    device = batch["input_ids"].device
    assert packing_facts(model, device) == packing_facts(reference, device)
    check_against(model, reference, batch)


@triton.jit
def _product_kernel(first, second, result, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < count
    values = tl.load(first + offsets, inside) * tl.load(second + offsets, inside)
    tl.store(result + offsets, values, inside)


def product(first, second):
    first, second = first.contiguous(), second.contiguous()
    result, count = torch.empty_like(first), first.numel()
    _product_kernel[(triton.cdiv(count, 256),)](first, second, result, count, 256)
    return result


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, first, second):
        context.save_for_backward(first, second)
        return product(first, second)

    @staticmethod
    def backward(context, gradient):
        first, second = context.saved_tensors
        return product(gradient, second), product(gradient, first)


class GatedLayer(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)
        self.multiply = multiply

    def forward(self, hidden):
        return hidden + self.down(self.multiply(self.gate(hidden).sigmoid(), self.up(hidden)))


class GatedModel(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.layers = nn.Sequential(GatedLayer(multiply), GatedLayer(multiply))

    def forward(self, input_ids, labels):
        logits = self.head(self.layers(self.embedding(input_ids)))
        return CausalLMOutput(nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


@pytest.mark.parametrize("parallel", ["tp=2", "fsdp=2", "pp=2"])
@on_ranks(2, backend="nccl")
def test_a_triton_kernel_in_a_model_on_meta(parallel):
    batch = on_device(make_batch(4, 16))
    with parameters_on_meta():
        model = GatedModel(Product.apply)
    plan = sw.plan_of(sw.parallelize(model, batch, parallel, device_type=DEVICE))
    assert (plan.kernel_functions, plan.mixes_samples) == (("Product",), None)
    reference = GatedModel(torch.mul).to(DEVICE)
    reference.load_state_dict(
        {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    )
    check_against(model, reference, batch)
