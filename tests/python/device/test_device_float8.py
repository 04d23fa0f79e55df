"""FP8 products and gathers, against torchao's own layers in one process."""

import copy
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwright as sw
from accelerator import DEVICE, on_ranks
from checks import assert_same, whole
from commands import metrics_in
from models import build, make_batch
from training import mean_square

# `make setup` puts torchao there. Where transformers finds it, each process takes longer to start.
sys.path.append(str(Path(sys.prefix, "optional")))
pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao"),
    pytest.mark.skipif(
        DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8"
    ),
]


def with_torchaos_layers(model):
    from torchao import float8

    config = float8.Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True)
    float8.convert_to_float8_training(model.model.layers, config=config)
    return model


def distance(model, reference):
    """Returns the largest error of a gradient, relative to its norm."""
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    errors = [
        (whole(own.grad).cpu() - other.grad).norm() / other.grad.norm() for own, other in pairs
    ]
    return torch.stack(errors).max()


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("cp=2,tp=2", {"sequence_parallel": True, "recompute": "selective"}),
        ("fsdp=2,tp=2", {"recompute": "full"}),
        ("pp=2,fsdp=2", {"schedule": "zb-h1", "micro_batch": 1}),
    ],
    ids=str,
)
@on_ranks(4)
def test_gradients_are_those_of_torchao_in_one_process(parallel, options):
    exact, batch = build("llama", mlp_bias=True), make_batch(style="padded")
    model = sw.parallelize(copy.deepcopy(exact), make_batch(), parallel, float8=True, **options)
    reference = with_torchaos_layers(copy.deepcopy(exact))
    for _ in range(2):
        sw.forward_backward(model, batch)
        for network in (reference, exact):
            network(**batch).loss.backward()
    # Where a last bit differs, a value may be rounded the other way. So the measure is what FP8
    # itself costs. A GPU's sums differ in many last bits.
    cost = distance(reference, exact)
    assert cost / 2 < distance(model, exact) < 2 * cost
    assert DEVICE == "cuda" or distance(model, reference) < cost / 4


@on_ranks(2)
def test_a_compiled_split_block_keeps_its_fp8_products():
    batch, backend = make_batch() | {"use_cache": False}, "aot_eager"
    compiled, eager = (
        sw.parallelize(build("llama"), batch, "tp=2", float8=True, compile=how)
        for how in (backend, False)
    )
    for model in (compiled, eager):
        sw.forward_backward(model, batch)
    for ours, theirs in zip(compiled.parameters(), eager.parameters(), strict=True):
        assert_same(ours.grad, whole(theirs.grad))


class Reader(nn.Module):
    """It reads one weight beside its product, and has a thin layer."""

    def __init__(self):
        super().__init__()
        self.wide, self.read, self.thin = nn.Linear(64, 255), nn.Linear(255, 16), nn.Linear(16, 1)

    def forward(self, x):
        return x + self.thin(self.read(self.wide(x)) / self.read.weight.norm())


@on_ranks(4)
def test_weights_travel_in_8_bits_only_to_their_products():
    plain, batch, seen = nn.Sequential(Reader(), Reader()), {"input": torch.randn(4, 64)}, {}
    models = [
        copy.deepcopy(sw.parallelize(copy.deepcopy(plain), batch, "fsdp=4", float8=float8))
        for float8 in (False, True)
    ]
    sizes = []
    for model in models:
        with sw.record_collectives() as records:
            sw.forward_backward(model, batch, mean_square)
        sizes.append(sum(record.bytes for record in records if record.kind == "all_gather"))
    assert sizes[1] < 0.9 * sizes[0]

    def note(block, arguments, output):
        seen.update(
            {name: whole(value).detach().clone() for name, value in block.named_parameters()}
        )

    def changed():
        own = plain[0].named_parameters()
        return [name for name, value in own if not torch.equal(seen[name].cpu(), value)]

    model[0].thin.register_forward_hook(lambda _, *rest: note(model[0], *rest))
    sw.forward_backward(model, batch, mean_square)
    assert changed() == ["wide.weight"]
    assert_same(seen["wide.weight"], plain[0].wide.weight, rtol=1 / 16, atol=1e-6)
    model(**batch)
    assert changed() == []


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_kernel_takes_any_sizes_under_autocast(backend, monkeypatch):
    from shardwright._parallel.float8 import products

    device = "cuda" if DEVICE == "cuda" else "cpu"
    layer, x = nn.Linear(21, 13, device=device), torch.randn(3, 5, 21, device=device)
    results = []
    for is_emulated in (True, False):
        monkeypatch.setattr(products, "_is_emulated", lambda _, answer=is_emulated: answer)
        forward = products.Float8Forward(layer)
        if backend and not is_emulated:
            forward = torch.compile(forward, backend=backend, fullgraph=True)
        with torch.autocast(device, torch.bfloat16):
            output = forward(x.requires_grad_())
        results.append([output, *torch.autograd.grad(output.sum(), [x, layer.weight])])
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


def test_train_has_the_flag_and_resumes_with_it(here):
    words = ["train", "--seq-len", 16, "--global-batch", 2, "--device", DEVICE, "--steps", 3]
    assert here(*words, "--out", "plain") == 0
    assert here(*words, "--out", "run", "--float8", "--save-every", 2) == 0
    plain, rounded = ([line["loss"] for line in metrics_in(run)] for run in ("plain", "run"))
    assert rounded != plain
    assert rounded == pytest.approx(plain, rel=0.02)
    first = min(Path("run/checkpoints").iterdir())
    assert here("train", "--resume", first, "--out", "again") == 0
    assert metrics_in("again")[-1]["loss"] == pytest.approx(rounded[-1], rel=1e-6)


def test_mistakes_are_refused_before_the_model_changes(monkeypatch):
    with pytest.raises(ValueError, match="this model has none"):
        sw.parallelize(build("gpt2"), make_batch(), float8=True)
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ImportError, match="pip install"):
        sw.parallelize(model := build("llama"), make_batch(), float8=True)
    assert not isinstance(model.lm_head.weight, sw.DTensor)
