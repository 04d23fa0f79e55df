"""Pipelines that are called in other ways than their example was."""

import copy

import pytest
import torch
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients
from models import build, make_batch
from ranks import on_ranks
from shardwright._parallel.pipeline import known_calls
from training import mean_square

ROUTED = {"output_router_logits": True}


def without_labels(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def compare(model, reference, batch, loss_fn=None):
    loss = sw.forward_backward(model, batch, loss_fn, micro_batch=4)
    output = reference(**batch)
    expected = loss_fn(output, batch) if loss_fn else output.loss
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)


def compare_tuples(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs.detach())


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "options",
    [{}, {"schedule": "zb-v"}, {"recompute": "full", "mp_policy": sw.MixedPrecisionPolicy()}],
)
@on_ranks(2)
def test_router_logits_are_asked_for_later(options):
    reference, batch = build("mixtral", num_hidden_layers=4, router_aux_loss_coef=1.0), make_batch()
    model = sw.parallelize(copy.deepcopy(reference), without_labels(batch), "pp=2", **options)
    for flags in (ROUTED, {}, ROUTED):
        compare(model, reference, batch | flags)
    found, expected = (network(**batch, **ROUTED) for network in (model, reference))
    compare_tuples(found.router_logits, expected.router_logits)
    model.config.output_router_logits = reference.config.output_router_logits = True
    compare(model, reference, batch)


@on_ranks(4)
def test_router_logits_cross_split_stages():
    reference, batch = build("mixtral", router_aux_loss_coef=1.0), make_batch()
    model = sw.parallelize(copy.deepcopy(reference), batch, "pp=2,tp=2")
    compare(model, reference, batch | ROUTED)


@on_ranks(2)
def test_hidden_states_and_attentions_are_asked_for_later():
    reference, batch = build("llama", "eager", num_hidden_layers=3), without_labels(make_batch())
    model = sw.parallelize(copy.deepcopy(reference), batch, "pp=2", cuts=["model.layers.2"])
    flags = {"output_hidden_states": True, "output_attentions": True}
    found, expected = (network(batch["input_ids"], **flags) for network in (model, reference))
    compare_tuples(found.hidden_states, expected.hidden_states)
    compare_tuples(found.attentions, expected.attentions)
    compare(
        model,
        reference,
        batch | {"output_hidden_states": True},
        lambda output, _: sum(map(mean_square, output.hidden_states)) + mean_square(output.logits),
    )


class Noting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, notes):
        hidden = self.first(x)
        if notes is not None:
            notes.append(hidden.square())
        return x + self.second(hidden.tanh())


class Optional(nn.Module):
    """Each further argument needs something else from the first stage."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Noting() for _ in range(3))
        self.side, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, gate=None, takes_notes=False, early=None, late=None, backwards=False):
        notes, results = [] if takes_notes else None, []
        x = x if early is None else x + self.side(early)
        for block in self.blocks[:: -1 if backwards else 1]:
            results.append(x := block(x, notes))
        x = x if gate is None else x + gate * results[0]
        return self.head(x + sum(notes or ()) + (0 if late is None else self.side(late)))


@on_ranks(2)
def test_further_inputs_are_passed_later():
    x, other = torch.linspace(-1, 1, 32).view(2, 4, 4)
    model, reference = sw.parallelize(Optional(), {"x": x}, "pp=2", cuts=["blocks.2"]), Optional()
    with pytest.raises(ValueError, match=r"stage 0 computes with side\.bias.*an example with"):
        model(x, early=other)
    with pytest.raises(ValueError, match="called out of turn"):
        model(x, backwards=True)
    for further in ({"gate": other}, {"takes_notes": True}, {"late": other}):
        compare(model, reference, {"x": x} | further, mean_square)
    model(x, takes_notes=True)
    for network in (copy.deepcopy(model), model):
        for arguments in ((x, other), (x, None, True)):
            assert_same(network(*arguments), reference(*arguments).detach())


@on_ranks(2)
def test_each_kind_of_call_is_captured_once():
    x = torch.ones(4, 4)
    model = sw.parallelize(Optional(), {"x": x}, "pp=2")
    capture, captured = known_calls.capture_parallelized, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            known_calls,
            "capture_parallelized",
            lambda *arguments: captured.append(arguments[1]) or capture(*arguments),
        )
        for rows in (x, x[:3]):
            model(rows)
            model(rows, gate=rows)
            sw.forward_backward(model, {"x": rows, "gate": rows}, mean_square)
    assert list(map(set, captured)) == [{"x", "gate"}]


@on_ranks(2)
def test_a_flag_is_refused_where_the_call_cannot_be_captured():
    model = sw.parallelize(build("mixtral"), make_batch(), "pp=2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(known_calls, "capture_parallelized", lambda *_: None)
        model(**without_labels(make_batch()))
        with pytest.raises(ValueError, match="output_router_logits needs tensors from earlier"):
            model(**make_batch(), **ROUTED)
