"""Models whose tensors cross the cuts in less usual ways, and stages that fail."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import VOCABULARY, build, make_batch
from ranks import on_ranks
from training import Network, mean_square


class Tangle(nn.Module):
    """`body(self, x)` is its forward pass, up to the head."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.head = nn.Linear(4, 2)
        self.gain = nn.Parameter(torch.randn(4))
        self.body = body

    def forward(self, x):
        return self.head(self.body(self, x))


def skipping_stages(model, x):
    first = model.layers[0](x)
    second = model.layers[1](first.tanh())
    return model.layers[3](model.layers[2](second) * first) + second + first


def residual_between_modules(model, x):
    for layer in model.layers:
        x = x + layer(x).tanh()
    return x


def writing_in_place(model, x):
    x = x * 1
    for layer in model.layers:
        x += layer(x * 2).relu_()
    return x


def writing_through_views(model, x):
    kept = model.layers[0](x)
    view = kept[:, :2]
    for layer in model.layers[1:]:
        x = layer(x)
        view.add_(x[:, 2:])
    return kept + x


def adding_to_a_plain_tensor(model, x):
    total = torch.zeros(len(x), 4)
    for layer in model.layers:
        x = layer(x)
        total += x
    return total


def reading_weights_between_modules(model, x):
    scale = model.gain.exp()
    for layer in model.layers:
        x = layer(x * scale)
    return x @ model.layers[0].weight + model.gain


def branching_on_a_value(model, x):
    x = model.layers[0](x)
    sign = 1 if x.abs().max().item() > 0 else -1
    for layer in model.layers[1:]:
        x = layer(x) * sign
    return x


def passing_integers_and_transposes(model, x):
    x = model.layers[0](x)
    order, turned = x.argsort(1), x.t()
    for layer in model.layers[1:]:
        x = layer(x)
    return x.gather(1, order) + turned.t().view(-1).view(-1, 4)


def multiplying_two_weights(model, x):
    x = model.layers[0](x) @ model.layers[1](model.layers[2].weight)
    return model.layers[3](model.layers[2](x))


BODIES = [
    multiplying_two_weights,
    skipping_stages,
    residual_between_modules,
    writing_in_place,
    writing_through_views,
    adding_to_a_plain_tensor,
    reading_weights_between_modules,
    branching_on_a_value,
    passing_integers_and_transposes,
]


def compare(model, reference, batch, **options):
    loss = sw.forward_backward(model, batch, mean_square, **options)
    expected = mean_square(reference(**batch))
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("body", BODIES)
@on_ranks(4)
def test_tensors_cross_any_cut(body):
    batch = {"x": torch.randn(5, 4)}
    cuts = ["layers.1", "layers.2", "layers.3"]
    for parallel, schedule in [
        ("pp=4", "zb-h1"),
        ("pp=2,fsdp=2", "zb-v"),
        ("pp=2,tp=2", "interleaved"),
    ]:
        model = Tangle(body)
        sw.parallelize(model, batch, parallel, schedule=schedule, cuts=cuts, mixes_samples=False)
        compare(model, Tangle(body), batch, micro_batch=2)


@on_ranks(2)
def test_a_residual_sends_no_more_than_it_needs():
    batch = {"x": torch.randn(16, 4)}
    model = sw.parallelize(Tangle(residual_between_modules), batch, "pp=2", cuts=["layers.3"])
    with sw.record_collectives() as records:
        sw.forward_backward(model, batch, mean_square, micro_batch=16)
    assert [record.bytes for record in records if record.kind == "send"] == [batch["x"].nbytes]


class Penalised(nn.Linear):
    penalty = 0.0

    def forward(self, x):
        self.features = super().forward(x)
        self.penalty, self.large = self.features.square().mean(), self.features.repeat(1, 2000)
        return self.features


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
@on_ranks(2)
def test_the_loss_reads_what_earlier_stages_stored(schedule):
    def loss_of(model, name="penalty"):
        return lambda output, batch: (
            mean_square(output) + sum(getattr(layer, name).mean() for layer in model)
        )

    reference, batch = (
        nn.Sequential(*(Penalised(4, 4) for _ in range(4))),
        {"input": torch.randn(4, 4)},
    )
    model = sw.parallelize(copy.deepcopy(reference), batch, "pp=2", schedule=schedule)
    loss = sw.forward_backward(model, batch, loss_of(model), micro_batch=2)
    expected = loss_of(reference)(reference(**batch), batch)
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)
    with pytest.raises(RuntimeError, match="stayed in another stage"):
        sw.forward_backward(model, batch, loss_of(model, "large"))


@on_ranks(2)
def test_hooks_at_a_cut_run_once():
    def body(model, x):
        x = model.layers[1](model.layers[0](x))
        if x.requires_grad:
            x.register_hook(lambda gradient: -0.5 * gradient)
        return model.layers[3](model.layers[2](x))

    batch = {"x": torch.randn(4, 4)}
    model, reference = sw.parallelize(Tangle(body), batch, "pp=2", cuts=["layers.2"]), Tangle(body)
    compare(model, reference, batch, micro_batch=2)
    for network in (model, reference):
        network.layers[0].register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 3,))
        network.layers[2].register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 2,))
    compare(model, reference, batch, micro_batch=2)
    model.layers[1].register_full_backward_pre_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="next to a cut"):
        sw.forward_backward(model, batch, mean_square)


@on_ranks(2)
def test_inter_module_operators_have_one_buffer_and_one_draw_for_all_stages():
    def body(model, x):
        draw = random.random() + np.random.rand()
        for layer in model.layers:
            x = layer(x) * draw
        with torch.no_grad():
            model.last.copy_(x.mean() * 0 + draw)
        return x

    batch = {"x": torch.randn(4, 4)}
    model = Tangle(body)
    model.last = nn.Buffer(torch.zeros(()))
    random.seed(dist.get_rank())
    sw.parallelize(model, batch, "pp=2", mixes_samples=False)
    with torch.no_grad():
        output, x, reference = model(**batch), batch["x"], Tangle(body)
        for layer in reference.layers:
            x = layer(x) * model.last
        assert_same(output, reference.head(x))


@on_ranks(2)
def test_checkpointing_around_pieces():
    def body(model, x, is_reentrant=False):
        x = model.layers[0](x)
        for layer in model.layers[1:]:
            x = checkpoint(layer, x, use_reentrant=is_reentrant)
        return x

    batch = {"x": torch.randn(4, 4)}
    model = sw.parallelize(Tangle(body), batch, "pp=2", schedule="zb-h1")
    compare(model, Tangle(body), batch)
    model.body = functools.partial(body, is_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        sw.forward_backward(model, batch, mean_square)


@on_ranks(2)
def test_modules_that_are_left_out_or_called_twice():
    batch = {"x": torch.randn(4, 4)}
    model = sw.parallelize(Network(), batch, "pp=2", cuts=["blocks.1"])
    reference = Network()
    for path in [(0, 2), (0, 0, 1, 1), (1, 2)]:
        compare(model, reference, {**batch, "path": path}, micro_batch=2)
    with pytest.raises(RuntimeError, match="called out of turn"):
        sw.forward_backward(model, {**batch, "path": (1, 0)}, mean_square)
    with pytest.raises(ValueError, match="called on both sides"):
        sw.parallelize(Network(), {**batch, "path": (0, 1, 0)}, "pp=2", cuts=["blocks.1"])
    with pytest.raises(ValueError, match="at most 1 stages"):
        sw.parallelize(nn.Linear(4, 4), {"input": batch["x"]}, "pp=2")


@pytest.mark.parametrize("parallel", ["pp=4", "pp=2,dp=2"])
@on_ranks(4)
def test_batch_norm_statistics_reach_every_rank(parallel):
    def layers():
        return nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.ReLU(inplace=True)

    reference = nn.Sequential(*layers(), *layers(), nn.Flatten(), nn.Linear(32, 3))
    batch = {"input": torch.randn(4, 2, 4, 4)}
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
    compare(model, reference, batch, micro_batch=4)
    for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
        assert_same(ours, theirs)


def _t5():
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=32, num_layers=2)
    config.update({"num_heads": 4, "dropout_rate": 0.0, "decoder_start_token_id": 0})
    return transformers.T5ForConditionalGeneration(config), {}


def _bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, hidden_size=16, intermediate_size=32)
    config.update({"num_hidden_layers": 3, "num_attention_heads": 2})
    return transformers.BertForMaskedLM(config).eval(), {}


def _mixtral():
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, hidden_size=16, intermediate_size=32)
    config.update({"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2})
    config.update({"num_local_experts": 4, "router_aux_loss_coef": 0.5})
    return transformers.MixtralForCausalLM(config), {"output_router_logits": True}


@pytest.mark.parametrize("make", [_t5, _bert, _mixtral])
@on_ranks(4)
def test_other_architectures(make):
    reference, flags = make()
    batch = {**make_batch(style="padded"), **flags}
    model = sw.parallelize(copy.deepcopy(reference), batch, "pp=4")
    loss = sw.forward_backward(model, batch, micro_batch=4)
    expected = reference(**batch).loss
    expected.backward()
    assert_same(loss, expected.detach())
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5, msg=name)


class Fuse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        raise KeyError("the fuse has blown")


def blow_in(model, path, where, ranks):
    def hook(module, inputs, output):
        if dist.get_rank() not in ranks:
            return None
        if where == "forward":
            raise KeyError("the fuse has blown")
        return Fuse.apply(output)

    return model.get_submodule(path).register_forward_hook(hook)


@pytest.mark.parametrize(
    ("parallel", "ranks"),
    [
        ("pp=4", [0, 1, 2, 3]),
        ("pp=2,dp=2", [1, 3]),
        ("pp=2,fsdp=2", [0, 2]),
        ("pp=2,tp=2", [0, 1, 2, 3]),
    ],
)
@on_ranks(4)
def test_an_exception_reaches_every_rank_and_loses_nothing(parallel, ranks):
    reference = build("gpt2", num_hidden_layers=4)
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), parallel, schedule="zb-h1")
    batch = make_batch(6)
    for path in ("transformer.h.0.mlp", "transformer.h.3.mlp"):
        for where in ("forward", "backward"):
            with (
                blow_in(model, path, where, ranks),
                pytest.raises(Exception, match="fuse has blown"),
            ):
                sw.forward_backward(model, batch, micro_batch=1)
            assert_same_gradients(model, reference)
            sw.forward_backward(model, batch, micro_batch=1)
            reference(**batch).loss.backward()
    assert_same_gradients(model, reference)


@on_ranks(4, breaks_after=1000)
def test_an_exception_on_one_tensor_parallel_rank_ends_the_job():
    model = sw.parallelize(build("llama", num_hidden_layers=4), make_batch(), "pp=2,tp=2")
    blow_in(model, "model.layers.3.mlp", "forward", [3])
    with pytest.raises(Exception, match="fuse has blown"):
        sw.forward_backward(model, make_batch())


class _WithView(nn.Linear):
    def forward(self, rows):
        return (result := super().forward(rows)), result[:, :2]


class _WritesThroughView(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(_WithView(4, 4) for _ in range(2))

    def forward(self, rows):
        for block in self.blocks:
            rows, part = block(rows)
            part.mul_(3)
        return rows


@on_ranks(2)
def test_a_write_through_a_view_at_a_cut_is_refused():
    batch = {"rows": torch.randn(4, 4)}
    model = sw.parallelize(_WritesThroughView(), batch, "pp=2")
    with pytest.raises(RuntimeError, match="shares its memory with another across a cut"):
        sw.forward_backward(model, batch, lambda output, _: output.square().mean())
