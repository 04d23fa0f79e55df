"""A sample of `make models`, the architectures that must split well, and the plan's notes."""

import random
import warnings
from contextlib import nullcontext

import pytest
import torch.distributed as dist
from torch import nn

import shardwright as sw
from architecture_check import Outcome
from architecture_page import render_page
from architectures import GROUPS, LAYOUTS, ROOT, reference_for
from models import build, make_batch
from ranks import on_ranks

NAMED = ["qwen3_5_text", "qwen3_next", "gemma4_text", "deepseek_v3", "phi3", "nemotron_h"]
NAMED += ["mamba", "mamba2", "jamba", "bamba", "falcon_h1"]


def _sample(count):
    """Draws from the architectures that docs/models.md lists as checked."""
    page = (ROOT / "docs/models.md").read_text()
    generator, kinds = random.Random(0), [kind for kind in LAYOUTS if kind != "ep"]
    listed = {
        group: [name for name in names if f"\n| {name} |" in page]
        for group, (names, _) in GROUPS.items()
    }
    groups = [*GROUPS, *["text"] * (count - len(GROUPS))]
    return [(group, generator.choice(listed[group]), generator.choice(kinds)) for group in groups]


@pytest.mark.parametrize(("group", "name", "kind"), _sample(10))
@on_ranks(2)
def test_a_drawn_architecture_is_right(group, name, kind):
    outcome = reference_for(group, name).check(LAYOUTS[kind])
    assert outcome.verdict == "right", outcome.reason


@pytest.mark.sweep(6)
@pytest.mark.parametrize("name", NAMED)
@on_ranks(2)
def test_current_architectures_split_well(name):
    outcome = reference_for("text", name).check("tp=2")
    assert outcome.splits_well, outcome
    # Only its blocks of attention make up for the norms of its Mamba blocks.
    assert bool(outcome.reason) == (name == "bamba"), outcome.reason


@on_ranks(2)
def test_gemma_3n_shards():
    outcome = reference_for("text", "gemma3n_text").check("fsdp=2")
    assert outcome.verdict == "right", outcome.reason
    assert outcome.weights < 0.55


@on_ranks(2)
def test_the_check_finds_a_wrong_gradient():
    reference = reference_for.__wrapped__("text", "llama")
    reference.trained.model.norm.weight.grad *= 1.001
    outcome = reference.check("tp=2")
    assert (outcome.verdict, outcome.splits_well) == ("wrong", False)
    assert "model.norm.weight" in outcome.reason


class _Sorting(nn.Module):
    def forward(self, features):
        return features.sort(-1).values


@on_ranks(2)
def test_the_plan_names_a_module_that_splits_badly():
    model, batch = build("llama"), make_batch()
    for block in model.model.layers:
        block.mlp.act_fn = _Sorting()
    warns = pytest.warns(UserWarning, match=r"layers\.\*\.mlp\.gate_proj splits badly.* sort in")
    with warns if dist.get_rank() == 0 else nullcontext():
        sw.parallelize(model, batch, "tp=2")
    assert "sort in model.layers.*.mlp.act_fn needs those features whole" in str(sw.plan_of(model))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not sw.plan_of(sw.parallelize(build("llama"), batch, "tp=2")).poor_splits


def test_the_page_counts_and_keeps_errors_as_text():
    good, whole = Outcome("right", "", 0.5, 0.6, 20, 4), Outcome("right", "why", 1, 1, 4, 4)
    text = {
        "first": {"tp": good, "pp": Outcome("refused", "a | b\n<c>")},
        "second": {"tp": whole},
        "third": {"tp": Outcome("not shrunk")},
    }
    page = render_page({"text": text})
    assert "1 of the 2 causal language models (50%)" in " ".join(page.split())
    assert "| first |  |  | 0.50, 0.60, 5.0 | refused |  |  |" in page
    assert r"| first | `pp` | a \| b \<c\> |" in page
    assert "are not checked: third." in page
