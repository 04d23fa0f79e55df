"""How a model treats the rows of a batch: what mixes them, its own loss, and its body."""

import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import shardwright as sw
from checks import line
from ranks import on_ranks
from shardwright._hf.capture import capture, row_facts_for
from shardwright._model.row_facts import BodyCall, OwnLoss, call_signature

ROWS, LENGTH, WIDTH = 8, 5, 6
WHOLE = (BodyCall("", (0,)),)


class Middle(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.inner = change, nn.Linear(WIDTH, WIDTH)
        self.table = nn.Parameter(torch.randn(ROWS, 1, WIDTH))
        self.register_buffer("total", torch.zeros(()))
        self.plain = torch.zeros(())

    def forward(self, x, ids):
        return self.change(self, self.inner(x), ids)


class Net(nn.Module):
    """Runs `change` between its layers, and `finish` after them."""

    def __init__(self, change=lambda _, x, ids: x, finish=lambda _, logits, ids: logits):
        super().__init__()
        self.embed, self.middle = nn.Embedding(9, WIDTH), Middle(change)
        self.head, self.finish = nn.Linear(WIDTH, 9), finish
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, ids, **others):
        return self.finish(self, self.head(self.middle(self.embed(ids), ids)), ids, **others)


def example(rows=ROWS):
    return {"ids": torch.randint(1, 9, (rows, LENGTH), generator=torch.Generator().manual_seed(0))}


def facts_of(model, batch=None):
    return capture(model, batch or example(), "cpu").info.rows


def fill_by_step(_, x, ids):
    result = torch.zeros(len(x), LENGTH, WIDTH)
    for step in range(LENGTH):
        result[:, step] = x[:, step]
    return result.tanh()


def shift_through_view(_, x, ids):
    shifted = ids.clone()
    shifted[:, 1:].copy_(ids.flip(0)[:, 1:])
    return x * shifted[..., None]


def write_own_rows(_, x, ids):
    x = x.clone()
    x[torch.arange(len(x)), ids[:, 0] % LENGTH] = 0
    return x


def slope(x, reduce):
    return torch.autograd.grad(reduce(x.tanh()), x, create_graph=True)[0]


def check_ids(_, x, ids):
    if (ids < 0).any():
        raise ValueError("an id is negative")
    assert ids.max() < 9
    return x


def store_mean(module, x, ids):
    module.auxiliary = x.mean()
    return x


def add_to_buffer(module, x, ids):
    module.total += x.detach().sum()
    return x


def add_to_attribute(module, x, ids):
    module.plain += ids.sum()
    return x


APART = {
    "view": lambda _, x, ids: x.view(len(x), -1).view(x.size(0), LENGTH, WIDTH),
    "flat": lambda _, x, ids: x.reshape(len(x) * LENGTH, -1).softmax(-1).view_as(x),
    "tokens first": lambda _, x, ids: (
        x.transpose(0, 1).flatten(0, 1).tanh().view(LENGTH, -1, WIDTH).transpose(0, 1)
    ),
    "zeros": lambda _, x, ids: x + torch.zeros(len(x), 1, WIDTH) + x.new_ones(len(x), 1, 1),
    "full": lambda _, x, ids: x * torch.full((len(x), 1, 1), 2.0),
    "expand": lambda own, x, ids: x + own.inner.bias.expand(len(x), LENGTH, -1),
    "positions": lambda _, x, ids: x + torch.arange(LENGTH).repeat(len(x), 1)[..., None],
    "row mean": lambda _, x, ids: x / (ids > 3).sum(1)[:, None, None],
    "rolled tokens": lambda _, x, ids: x * ids.roll(1, 1)[..., None],
    "own row": lambda _, x, ids: x + x[torch.arange(len(x)), ids[:, 0] % LENGTH][:, None],
    "own row written": write_own_rows,
    "lookup": lambda own, x, ids: x + own.inner.weight[ids % WIDTH],
    "one hot": lambda _, x, ids: x + F.one_hot(ids % WIDTH, WIDTH),
    "twins": lambda _, x, ids: (both := torch.cat([x, -x]).tanh())[: len(x)] * both[len(x) :],
    "view in place": lambda _, x, ids: x * ids.clone().t_().unsqueeze_(2).transpose_(0, 1),
    "slope of a sum": lambda _, x, ids: slope(x, torch.sum),
    "vmap": lambda _, x, ids: torch.func.vmap(lambda row: row - row.mean(0))(x),
    "filled": fill_by_step,
    "checks": check_ids,
    "data": lambda _, x, ids: x - x.data.mT.mT,
    "dropout": lambda _, x, ids: F.dropout(x, 0.5),
    "drop path": lambda _, x, ids: x * (torch.rand(len(x), 1, 1) < 0.5),
    "new draw": lambda _, x, ids: x * x.new_empty(len(x), 1, 1).bernoulli_(0.5),
    "layer drop": lambda _, x, ids: x + torch.randn(x.shape) if torch.rand(()) < 2 else x,
    "python": lambda _, x, ids: x * random.random() * np.random.rand(),
}
MIXING = {
    "count": lambda _, x, ids: x / len(x),
    "count in a tensor": lambda _, x, ids: x / torch.tensor(float(x.shape[0])),
    "count from NumPy": lambda _, x, ids: x / torch.from_numpy(np.array([len(x)], "f")),
    "count of ones": lambda _, x, ids: x / torch.ones(len(x)).sum(),
    "count as a filling": lambda _, x, ids: x * torch.full((len(x), 1, 1), len(x)),
    "count of copies": lambda own, x, ids: x + own.inner.bias.expand(len(x), -1).sum(0),
    "row numbers": lambda _, x, ids: x + torch.arange(len(x))[:, None, None],
    "running count": lambda _, x, ids: x + torch.ones(len(x), 1, 1).cumsum(0),
    "rolled ids": lambda _, x, ids: x * ids.roll(1, 0)[..., None],
    "flipped ids": shift_through_view,
    "first ids": lambda _, x, ids: x * ids[:1, :, None],
    "other row": lambda _, x, ids: x[torch.arange(len(x)).flip(0)],
    "row by id": lambda _, x, ids: x[ids[:, 0] % 1],
    "live count": lambda _, x, ids: x / (ids > 0).sum(),
    "largest id": lambda _, x, ids: x / ids.max(),
    "largest id in Python": lambda _, x, ids: x / ids.max().item(),
    "ids in Python": lambda _, x, ids: x / max(ids[:, 0].tolist()),
    "trimmed": lambda _, x, ids: x + x[:, : (ids > 0).sum(1).max()].mean(1, keepdim=True),
    "distinct ids": lambda _, x, ids: x / len(ids.unique()),
    "slope of a mean": lambda _, x, ids: slope(x, torch.mean),
    "torch.func": lambda _, x, ids: torch.func.grad(lambda y: y.tanh().mean())(x),
    "branch on ids": lambda _, x, ids: x * 2 if (ids == 3).any() else x,
    "table": lambda own, x, ids: x + own.table,
    "sliced table": lambda own, x, ids: x + own.table[: len(x)],
    "one row": lambda _, x, ids: x * 2 if len(x) == 1 else x,
    "these rows": lambda _, x, ids: x.tanh() if len(x) == ROWS else x,
    "many rows": lambda _, x, ids: x.tanh() if len(x) > 20 else x,
    "other operand": lambda _, x, ids: (x.tanh(), x)[len(x) > 1],
    "mean": lambda _, x, ids: x - x.mean(0),
    "mean of data": lambda _, x, ids: x - x.data.mean(0),
    "stored mean": store_mean,
    "buffer": add_to_buffer,
    "attribute": add_to_attribute,
    "shared noise": lambda _, x, ids: x + torch.randn(WIDTH),
    "dropout with tokens first": lambda _, x, ids: F.dropout(x.transpose(0, 1)).transpose(0, 1),
    "own generator": lambda _, x, ids: x * torch.rand((), generator=torch.Generator()),
    "NumPy for each row": lambda _, x, ids: x * torch.tensor(np.random.rand(len(x), 1, 1)).float(),
    "Python for each row": lambda _, x, ids: x * random.choices([1, 1], k=len(x)).pop(),
}


@pytest.mark.parametrize("name", APART)
def test_what_keeps_rows_apart(name):
    facts = facts_of(Net(APART[name]))
    assert (facts.mixes_samples, facts.own_loss, facts.body) == (None, OwnLoss.NONE, WHOLE)
    assert facts.draws_in_python == (name == "python")


@pytest.mark.parametrize("name", MIXING)
def test_what_mixes_rows(name):
    facts = facts_of(Net(MIXING[name]))
    assert facts.mixes_samples
    assert facts.body or name == "table"


@pytest.mark.parametrize("name", ["count", "rolled ids", "row numbers", "live count", "one row"])
def test_one_row_is_example_enough(name):
    assert facts_of(Net(MIXING[name]), example(1)).mixes_samples


def class_loss(logits, ids, **options):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten(), **options)


def pairs(logits, ids):
    chosen, rejected = logits.mean((1, 2)).view(2, -1)
    return (chosen - rejected).sigmoid().mean()


def doubled_in_place(logits, ids):
    loss = class_loss(logits, ids)
    loss.view(1).mul_(loss.detach().clone())
    return loss


LOSSES = {
    "mean": (class_loss, OwnLoss.CLASS_MEAN),
    "scaled": (lambda *given: 2 * class_loss(*given).double() / 3, OwnLoss.CLASS_MEAN),
    "sum": (lambda *given: class_loss(*given, reduction="sum") / 7, OwnLoss.CLASS_SUM),
    "nll": (lambda logits, ids: F.nll_loss(logits.log_softmax(-1).mT, ids), OwnLoss.CLASS_MEAN),
    "over rows": (lambda logits, ids: class_loss(logits, ids) / len(ids), OwnLoss.OTHER),
    "over labels": (lambda logits, ids: class_loss(logits, ids) / ids.sum(), OwnLoss.OTHER),
    "rolled": (lambda logits, ids: class_loss(logits, ids.roll(1, 0)), OwnLoss.OTHER),
    "centered": (lambda logits, ids: class_loss(logits - logits.mean(0), ids), OwnLoss.OTHER),
    "inverse": (lambda *given: 1 / class_loss(*given), OwnLoss.OTHER),
    "square": (lambda *given: (loss := class_loss(*given)) * loss, OwnLoss.OTHER),
    "in place": (doubled_in_place, OwnLoss.OTHER),
    "two": (lambda *given: class_loss(*given) + class_loss(*given), OwnLoss.OTHER),
    "soft": (lambda logits, _: F.cross_entropy(logits, logits.softmax(1)), OwnLoss.OTHER),
    "selected": (lambda logits, ids: F.cross_entropy(logits[ids > 2], ids[ids > 2]), OwnLoss.OTHER),
    "pairs": (pairs, OwnLoss.OTHER),
}
LAYERS = tuple(BodyCall(path, (0,)) for path in ("embed", "middle", "head"))


def with_loss(loss, **options):
    return Net(
        finish=lambda _, logits, ids: {"loss": loss(logits, ids), "logits": logits}, **options
    )


@pytest.mark.parametrize("name", LOSSES)
def test_own_losses_lie_in_the_tail(name):
    loss, kind = LOSSES[name]
    facts = facts_of(with_loss(loss))
    assert (facts.mixes_samples, facts.own_loss, facts.body) == (None, kind, LAYERS)


def test_a_wrapper_is_looked_through():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = with_loss(pairs)

        def forward(self, ids):
            return {"loss": self.inner(ids)["loss"]}

    body = facts_of(Wrapper()).body
    assert [call.path for call in body] == ["inner.embed", "inner.middle", "inner.head"]


def test_a_tail_that_cannot_run_again_leaves_no_cut():
    def count(model, logits, ids):
        model.steps += 1
        return {"loss": pairs(logits, ids)}

    def keep(module, x, ids):
        module.kept = x.square()
        return x

    for model in (
        Net(finish=count),
        with_loss(lambda logits, ids: pairs(F.dropout(logits), ids)),
        Net(keep, lambda model, logits, ids: {"loss": model.middle.kept.mean()}),
    ):
        facts = facts_of(model)
        assert facts.body is None
        assert facts.mixes_samples
    facts = facts_of(with_loss(lambda logits, ids: class_loss(F.dropout(logits), ids)))
    assert (facts.mixes_samples, facts.own_loss) == (None, OwnLoss.CLASS_MEAN)
    assert facts_of(Net(keep)).stores_rows


def test_an_input_that_happens_to_be_as_long_as_the_batch_is_shared():
    def finish(_, logits, ids, table, weights):
        return (logits[..., :ROWS] @ table) * weights

    batch = example() | {"table": torch.eye(ROWS), "weights": torch.ones(ROWS, 1, 1)}
    info = capture(Net(finish=finish), batch, "cpu").info
    assert (info.rows.mixes_samples, info.rows.body) == (None, WHOLE)
    assert (info.shared_inputs, info.per_sample_inputs) == ({"table"}, {"ids", "weights"})


def test_modes_are_kept_and_no_trace_is_left():
    model = with_loss(class_loss, change=lambda own, x, ids: own.norm(x))
    model.middle.norm = nn.BatchNorm1d(LENGTH)
    batch, state = example(1), torch.get_rng_state()
    facts = row_facts_for(model, batch, "cpu")
    assert "batch_norm" in facts.mixes_samples
    assert facts.body == LAYERS
    model.middle.norm.eval()
    assert row_facts_for(model, batch, "cpu").mixes_samples is None
    assert model.middle.norm.num_batches_tracked == 0
    assert not model.head.weight.is_meta
    assert torch.get_rng_state().equal(state)
    assert row_facts_for(model, {"unknown": batch["ids"]}, "cpu") is None


def test_rows_that_must_fit_another_input_mix_and_still_have_a_body():
    def expect_patches(_, x, ids):
        assert ids.sum() == example()["ids"].sum()
        return x

    facts = facts_of(with_loss(class_loss, change=expect_patches))
    assert facts.mixes_samples
    assert (facts.own_loss, facts.body) == (OwnLoss.CLASS_MEAN, LAYERS)


@pytest.mark.parametrize("loss", [class_loss, pairs])
def test_an_estimate_of_the_usual_facts_takes_one_run(loss):
    runs = []
    model = with_loss(loss, change=lambda _, x, ids: runs.append(len(x)) or x)
    estimate = capture(model, example(), "cpu", only_estimates=True).info.rows
    assert (len(runs) == 1) == (loss is class_loss)
    assert estimate == facts_of(model)


HUGGING_FACE = {
    "llama": ("CausalLM", {}, OwnLoss.CLASS_MEAN, ["model", "lm_head"]),
    "mixtral": ("CausalLM", {"output_router_logits": True}, OwnLoss.OTHER, ["model", "lm_head"]),
    "gpt2": ("SequenceClassification", {}, OwnLoss.CLASS_MEAN, ["transformer", "score"]),
    "bert": ("MaskedLM", {}, OwnLoss.CLASS_MEAN, ["bert", "cls"]),
    "electra": ("PreTraining", {}, OwnLoss.OTHER, ["electra", "discriminator_predictions"]),
}


def hugging_face_model(name):
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    kind, flags = HUGGING_FACE[name][:2]
    config = transformers.AutoConfig.for_model(name, **sizes)
    ids = example(4)["ids"]
    labels = ids[:, 0] % 2 if kind == "SequenceClassification" else ids % 2
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids).triu(-1), "labels": labels}
    batch["attention_mask"][0, -1] = 0
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config), batch | flags


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face_models_keep_rows_apart(name):
    facts = facts_of(*hugging_face_model(name))
    found = facts.mixes_samples, facts.own_loss, [call.path for call in facts.body]
    assert found == (None, *HUGGING_FACE[name][2:])


@on_ranks(2)
def test_one_rank_finds_the_facts_of_a_parallelized_model():
    def by_hand(model):
        styles = {"model.layers.*.mlp.up_proj": sw.ColwiseParallel(use_local_output=True)}
        return sw.parallelize_module(model, line(), styles)

    ways = [sw.fully_shard, by_hand] + [
        functools.partial(sw.parallelize, example_batch=hugging_face_model("llama")[1], **options)
        for options in (
            {"parallel": "tp=2", "loss_chunk": 4},
            {"parallel": "fsdp=2", "recompute": "full", "offload_activations": True},
            {"parallel": "pp=2"},
            {"parallel": "cp=2"},
        )
    ]
    cases = [("llama", way) for way in ways]
    guessed = {"input_ids": example(4)["ids"]}
    cases.append(("mixtral", lambda model: sw.parallelize(model, guessed, "dp=2,ep=2")))
    for name, way in cases:
        model, batch = hugging_face_model(name)
        expected = facts_of(model, batch) if dist.get_rank() == 1 else None
        way(model)
        if expected:
            with sw.record_collectives() as records:
                assert row_facts_for(model, batch, "cpu") == expected, way
            assert not records


def test_signatures_leave_out_sizes_and_numbers():
    def signature(rows=2, dtype=torch.long, **others):
        return call_signature({"ids": torch.zeros(rows, 3, dtype=dtype), **others})

    assert signature(2, scale=1.0, texts=["a"]) == signature(5, scale=2.0, texts=["b", "c"])
    assert signature(dtype=torch.int) == signature()
    kinds = [{}, {"dtype": torch.float}, {"flag": True}, {"flag": False}, {"flag": None}]
    assert len({signature(**kind) for kind in kinds}) == len(kinds)
