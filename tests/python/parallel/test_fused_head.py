"""Logits that go only to a loss are never computed whole, and any other reader still gets them."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from checks import assert_as_exact_as_plain, assert_same, assert_same_gradients, whole
from models import SMALL
from ranks import on_ranks
from shardwright import _C

CLASSES, ROWS, LENGTH = 4099, 4, 160


class Tagger(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(CLASSES, 16), nn.Linear(16, CLASSES, bias)

    def forward(self, input_ids):
        return self.head(self.embedding(input_ids).tanh() * 4)


def tokens(rows=ROWS, length=LENGTH):
    ids = torch.randint(CLASSES, (rows, length), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": ids.roll(1, 1).masked_fill(ids % 5 == 0, -100)}


def class_loss(logits, batch, **options):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), **options)


def preference(scores):
    sums = scores.flatten(1).mean(1)
    return -F.logsigmoid(sums[::2] - sums[1::2]).mean()


def chosen(values, batch):
    return values.gather(-1, batch["input_ids"].roll(1, 1)[..., None])


FUSED = {
    "mean": class_loss,
    "shifted": lambda logits, batch: F.cross_entropy(
        logits[:, :-1].contiguous().float().view(-1, CLASSES), batch["labels"][:, 1:].flatten()
    ),
    "transposed": lambda logits, batch: F.cross_entropy(logits.transpose(1, 2), batch["labels"]),
    "capped": lambda logits, batch: (
        class_loss((logits / 3).tanh() * 3, batch, reduction="sum") / 99
    ),
    "smoothed": lambda logits, batch: class_loss(logits, batch, label_smoothing=0.2),
    "weighted": lambda logits, batch: class_loss(logits, batch, weight=torch.arange(CLASSES) / 9),
    "nll": lambda logits, batch: F.nll_loss(
        logits.log_softmax(-1).flatten(0, 1), batch["labels"].flatten()
    ),
    "log-probabilities": lambda logits, batch: preference(chosen(logits.log_softmax(-1), batch)),
    "logsumexp": lambda logits, batch: preference(
        chosen(logits, batch) - logits.logsumexp(-1, keepdim=True)
    ),
    "with a z-loss": lambda logits, batch: (
        class_loss(logits * 2, batch) + logits.logsumexp(-1).square().mean() / 50
    ),
}


def written(logits, batch):
    scaled = logits * 2
    logits[..., :7] = -3
    return class_loss(logits, batch) + class_loss(scaled, batch)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return logits.view_as(logits)

    @staticmethod
    def backward(context, gradient):
        return -gradient


READING = {
    "afterwards": lambda logits, batch: class_loss(logits, batch) + logits.square().mean(),
    "before": lambda logits, batch: logits.mean() + class_loss(logits, batch),
    "written": written,
    "last tokens": lambda logits, batch: logits[:, -1].clone().square().mean(),
    "fewer classes": lambda logits, batch: logits[..., :9].log_softmax(-1)[..., 0].mean(),
    "entropy": lambda logits, batch: (logits.log_softmax(-1) * logits.softmax(-1)).sum(-1).mean(),
    "reversed": lambda logits, batch: class_loss(Reversed.apply(logits), batch),
}


def largest_allocation(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        result = run()
    events = profile.profiler.kineto_results.events()
    return result, max(event.nbytes() for event in events if event.name() == "[memory]")


def split(model, parallel, **options):
    return sw.parallelize(model, {"input_ids": tokens()["input_ids"]}, parallel, **options)


@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2"])
@on_ranks(2)
def test_a_loss_needs_no_whole_logits(parallel):
    model, reference, batch = split(Tagger(), parallel), Tagger(), tokens()
    for name, loss_fn in FUSED.items():
        sw.forward_backward(model, batch, loss_fn)
        for network in (model, reference):
            network.zero_grad()
        loss, largest = largest_allocation(
            lambda own=loss_fn: sw.forward_backward(model, batch, own)
        )
        (expected := loss_fn(reference(batch["input_ids"]), batch)).backward()
        assert_same(loss, expected.detach(), msg=lambda text, name=name: f"{name}: {text}")
        assert_same_gradients(model, reference)
        # Half of a rank's logits.
        assert largest < ROWS * LENGTH * CLASSES, name


@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2"])
@on_ranks(2)
def test_any_other_reader_gets_them(parallel):
    model, reference, batch = split(Tagger(False), parallel), Tagger(False), tokens()
    for loss_fn in READING.values():
        for network in (model, reference):
            network.zero_grad()
        loss = sw.forward_backward(model, batch, loss_fn)
        (expected := loss_fn(reference(batch["input_ids"]), batch)).backward()
        assert_same(loss, expected.detach())
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("name", ["mean", "capped", "log-probabilities"])
@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2"])
@on_ranks(2)
def test_their_gradient_can_be_seen(parallel, name):
    batch, seen = tokens(), []
    networks = split(Tagger(), parallel), Tagger()
    for network in networks:
        logits = network(batch["input_ids"])
        assert _C.is_deferred(logits) == (network is networks[0])
        loss = FUSED[name](logits, batch)
        (returned,) = torch.autograd.grad(loss, logits, retain_graph=True)
        loss.backward(retain_graph=True)
        logits.retain_grad()
        loss.backward()
        seen.append((returned, logits.grad))
    for ours, theirs in zip(*seen, strict=True):
        assert_same(ours, theirs, rtol=1e-4, atol=1e-7)
    assert_same_gradients(*networks)


def after_a_metric(logits, batch):
    with torch.inference_mode():
        class_loss(logits, batch)
    return class_loss(logits, batch)


def read_after_a_checkpoint(logits, batch):
    loss = checkpoint(class_loss, logits, batch, use_reentrant=False)
    logits.argmax(-1)
    return loss


def written_unseen(logits, batch):
    (logits.to_local() if isinstance(logits, sw.DTensor) else logits).data.mul_(2)
    return class_loss(logits, batch)


def on_bytes(logits, batch):
    return class_loss(logits, {"labels": (batch["input_ids"] % 4 + 154).to(torch.uint8)})


@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2"])
@on_ranks(2)
def test_what_else_may_happen_around_a_loss(parallel):
    batch, networks = tokens(), (split(Tagger(), parallel), Tagger())
    for loss_fn in (after_a_metric, read_after_a_checkpoint, written_unseen, on_bytes):
        for network in networks:
            network.zero_grad()
            loss_fn(network(batch["input_ids"]), batch).backward()
        assert_same_gradients(*networks)
    logits = networks[0](batch["input_ids"])
    assert not _C.is_deferred(logits[:, -1].clone())
    logits.retain_grad()
    loss = class_loss(logits, batch)
    logits.data.mul_(2)
    with pytest.raises(RuntimeError, match="written to after their loss"):
        loss.backward()


@pytest.mark.parametrize("parallel", ["dp=2", "tp=2"])
@on_ranks(2)
def test_a_certain_token_has_no_loss(parallel):
    reference, ids = Tagger(), tokens()["input_ids"]
    with torch.no_grad():
        reference.head.weight.mul_(300)
    expected, best = reference(ids).detach().log_softmax(-1).max(-1, keepdim=True)
    scores = whole(split(reference, parallel)(ids).log_softmax(-1).gather(-1, best))
    assert (expected == 0).sum() > 100
    assert (scores <= 0).all()
    assert (scores[expected == 0] > -1e-6).all()


@on_ranks(2)
def test_a_second_derivative():
    batch, networks = tokens(), (split(Tagger(), "dp=2"), Tagger())
    for network in networks:
        loss = class_loss(network(batch["input_ids"]), batch)
        (first,) = torch.autograd.grad(loss, network.embedding.weight, create_graph=True)
        first.square().sum().backward()
    assert_same_gradients(*networks)


@pytest.mark.parametrize(
    ("parallel", "options"), [("fsdp=2", {}), ("fsdp=2", {"zero_stage": 1}), ("tp=2", {})]
)
@on_ranks(2)
def test_logits_that_are_read_late_are_those_of_the_old_weights(parallel, options):
    model, batch, kept = split(Tagger(), parallel, **options), tokens(), []
    expected = Tagger()(batch["input_ids"]).detach()
    model.register_forward_hook(lambda _, __, logits: kept.append(logits.detach()))
    sw.forward_backward(model, batch, class_loss)
    in_step = kept[-1]
    model(batch["input_ids"])
    assert _C.is_deferred(in_step)
    assert _C.is_deferred(kept[-1])
    torch.optim.SGD(model.parameters(), 100).step()
    sw.forward_backward(model, batch, class_loss)
    own = expected if len(in_step) == ROWS else expected.chunk(2)[dist.get_rank()]
    assert_same(in_step, own)
    assert_same(kept[-2], expected)


@on_ranks(2)
def test_one_rank_may_look_at_its_shard():
    model, reference, batch = split(Tagger(), "tp=2"), Tagger(), tokens()
    logits = model(batch["input_ids"])
    if dist.get_rank() == 0:
        assert "DTensor" in repr(logits)
    for own in (logits, reference(batch["input_ids"])):
        FUSED["log-probabilities"](own / 2, batch).backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_label_that_is_no_class_is_refused():
    model, batch = split(Tagger(), "tp=2"), tokens()
    logits = model(batch["input_ids"])
    with pytest.raises(IndexError, match="out of bounds"):
        class_loss(logits, {"labels": batch["input_ids"] + CLASSES})
    with pytest.raises(IndexError, match="out of bounds"):
        chosen(logits, {"input_ids": -1 - batch["input_ids"]})


def language_model(name):
    sizes = SMALL | {"vocab_size": CLASSES, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "initializer_range": 0.3}
    config = {
        "capped": lambda: transformers.Gemma2Config(
            **sizes, head_dim=8, final_logit_softcapping=2.0
        ),
        "scaled": lambda: transformers.GraniteConfig(**sizes, logits_scaling=4.0),
    }[name]()
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("name", "parallel", "options"),
    [
        ("capped", "tp=2", {"sequence_parallel": True}),
        ("capped", "pp=2", {"schedule": "zb-h1"}),
        ("scaled", "cp=2", {}),
        ("scaled", "pp=2,fsdp=2", {"schedule": "gpipe"}),
    ],
)
@on_ranks(lambda parallel, **_: 2 * parallel.count("="))
def test_a_models_own_loss(name, parallel, options):
    reference, batch = language_model(name), tokens(length=2 * LENGTH) | {"use_cache": False}
    model = sw.parallelize(
        copy.deepcopy(reference), batch, parallel, micro_batch=1 + (parallel == "cp=2"), **options
    )
    loss, largest = largest_allocation(lambda: sw.forward_backward(model, batch))
    (expected := reference(**batch).loss).backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)
    assert largest < 2.5 * 2**20


@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2"])
@on_ranks(2)
def test_bf16(parallel):
    reference, batch = language_model("capped"), tokens() | {"use_cache": False}
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
    with torch.autocast("cpu", torch.bfloat16):
        sw.forward_backward(model, batch)
    assert_as_exact_as_plain(model, reference, batch, "cpu")


@pytest.mark.parametrize("parallel", ["dp=2", "tp=2"])
@on_ranks(2)
def test_a_long_sum_is_rounded_as_in_one_process(parallel):
    """PyTorch's CPU kernel drops the terms that are too small for the lane with the peak."""
    reference, batch = Tagger(), tokens()
    with torch.no_grad():
        reference.head.weight.mul_(0.01)
        reference.head.bias.zero_()[3] = 17
    model = split(copy.deepcopy(reference), parallel)
    batch["labels"] = torch.full_like(batch["labels"], 3)
    expected = class_loss(reference(batch["input_ids"]), batch).detach()
    loss = whole(sw.forward_backward(model, batch, class_loss))
    assert_same(loss, expected, rtol=5e-3, atol=0)
