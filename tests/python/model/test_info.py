"""What one capture finds out about a model."""

import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from kernel_models import use_attention
from models import build, make_batch
from ranks import on_ranks
from shardwright import parallelize, plan_of
from shardwright._hf.capture import capture
from shardwright._parallel.state import state_of


def info_of(model, batch):
    return capture(model, batch, "cpu").info


@pytest.mark.sweep(6)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "mistral", "mixtral", "qwen3-moe"])
def test_language_models_have_a_fixed_path(name, attention):
    model = build(name, attention)
    batches = [make_batch(style=style) for style in ("plain", "packed", "padded")]
    batches.append(batches[1] | batches[2])
    batches.append(batches[0] | {"position_ids": torch.arange(10)[None], "use_cache": False})
    if hasattr(model.config, "output_router_logits"):
        batches.append(batches[2] | {"output_router_logits": True})
    for batch in batches:
        info = info_of(model, batch)
        assert not info.path_depends_on_data, list(batch)
        assert not info.draws_random_numbers
        assert not info.updates_buffers
        assert info.main_input == "input_ids"


class Layers(nn.Module):
    """Runs each layer if `takes` says so, which is given the inputs and the features."""

    def __init__(self, takes=lambda *_: True, call=lambda layer, hidden: layer(hidden)):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.takes, self.call = takes, call

    def forward(self, x, shared):
        hidden = x
        for layer in self.layers:
            if self.takes(x, shared, hidden):
                hidden = self.call(layer, hidden)
        return hidden.sum()


BATCH = {"x": torch.ones(3, 4), "shared": torch.ones(5)}
BRANCHES = {
    "input": lambda x, shared, hidden: x.sum() > 0,
    "list": lambda x, shared, hidden: x.tolist(),
    "array": lambda x, shared, hidden: x.numpy().any(),
    "count": lambda x, shared, hidden: len(x[x > 0]),
    "shared input": lambda x, shared, hidden: shared[0] > 0,
    "weights": lambda x, shared, hidden: hidden.abs().max() > 0,
}
DRAWS = {
    "layer drop": lambda *_: torch.rand(()) > 0.1,
    "unread": lambda *_: torch.rand(()) is not None,
    "own generator": lambda *_: torch.rand((), generator=torch.Generator()) is not None,
    "python": lambda *_: random.random() < 2,
    "numpy": lambda *_: np.random.rand() < 2,
}


@pytest.mark.parametrize("name", [*BRANCHES, *DRAWS])
def test_a_path_that_may_change_is_noticed(name):
    def generator_states():
        states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()
        return pickle.dumps(states)

    model = Layers((BRANCHES | DRAWS)[name])
    before = generator_states()
    info = info_of(model, BATCH)
    assert info.path_depends_on_data
    assert info.draws_random_numbers == (name in DRAWS)
    assert info.draws_in_python == (name in ("python", "numpy"))
    assert generator_states() == before


def test_a_read_after_the_masks_still_counts():
    model = build("llama")
    model.register_forward_hook(
        lambda module, arguments, keywords, output: keywords["labels"].max().item() and None,
        with_kwargs=True,
    )
    assert info_of(model, make_batch(style="padded")).path_depends_on_data


def test_randomness_is_seen_whatever_it_is_called():
    noisy = Layers(call=lambda layer, hidden: F.dropout(layer(hidden), 0.5))
    quiet = Layers()
    quiet.dropout_rate = 0.5
    in_kernel = build("llama", attention_dropout=0.1)
    use_attention(in_kernel, "varlen")
    for model, batch, is_random in (
        (noisy, BATCH, True),
        (quiet, BATCH, False),
        (build("llama", attention_dropout=0.1).eval(), make_batch(), True),
        (in_kernel, make_batch(), True),
    ):
        info = info_of(model, batch)
        assert (info.draws_random_numbers, info.path_depends_on_data) == (is_random, False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_are_found(reentrant):
    def checkpointed_blocks(model, batch):
        return [
            call.is_checkpointed for call in capture(model, batch, "cpu").calls if call.is_block
        ]

    own = Layers(call=lambda layer, hidden: checkpoint(layer, hidden, use_reentrant=reentrant))
    assert checkpointed_blocks(own, BATCH) == [True, True]
    llama = build("llama")
    assert checkpointed_blocks(llama, make_batch()) == [False, False]
    llama.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert checkpointed_blocks(llama, make_batch()) == [True, True]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.table.weight

    def forward(self, visible, words, scale):
        return self.head(visible @ self.table(words)).sum() * scale.sum()


def test_the_main_input_is_the_one_that_is_embedded():
    batch = {
        "visible": torch.ones(3, 5, 5),
        "words": torch.ones(3, 5).long(),
        "scale": torch.ones(2),
    }
    info = info_of(Masked(), batch)
    assert info.main_input == "words"
    assert (info.per_sample_inputs, info.shared_inputs) == ({"visible", "words"}, {"scale"})
    assert info.ties == (("table.weight", "head.weight"),)


@pytest.mark.parametrize(
    ("name", "attention"),
    [("gpt2", "eager"), ("gpt2", "sdpa"), ("mixtral", "eager"), ("deepseek", "sdpa")],
)
def test_flops_are_those_that_pytorch_counts_at_any_length(name, attention):
    model, batch = build(name, "eager"), make_batch(rows=2, length=24)
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    flops = info_of(build(name, attention), make_batch()).flops
    assert flops.in_row_of(24) == pytest.approx(counter.get_total_flops() / 48, rel=1e-3)


@on_ranks(2)
def test_every_rank_gets_the_facts_also_under_a_stored_plan():
    batch = make_batch(style="padded")
    expected = info_of(build("llama"), batch)
    assert expected.blocks == ("model.layers.0", "model.layers.1")
    for parallel in ("tp=2", "dp=2"):
        planned = parallelize(build("llama"), batch, parallel)
        stored = parallelize(build("llama"), batch, plan_of(planned))
        assert state_of(planned).info == state_of(stored).info == expected
