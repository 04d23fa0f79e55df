"""A model whose weights wait in their files behaves like the one that transformers loads."""

import copy
import io
import os
import shutil
from contextlib import ExitStack

import peft
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

import shardwright as sw
from checks import whole
from models import build, make_batch
from ranks import on_ranks
from shardwright._hf.unread_models import LOADER, load_unread
from shardwright._hosting.trl_trainers import _hash_module
from shardwright._run.patches import wrap
from shardwright._tensor import unread
from training import check_step


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("unread")
    build("llama").save_pretrained(root / "llama", max_shard_size="30KB")
    build("llama", tie_word_embeddings=True).bfloat16().save_pretrained(root / "tied")
    build("mixtral").save_pretrained(root / "mixtral")
    (model := build("gpt2")).config.save_pretrained(root / "pickled")
    torch.save(model.state_dict(), root / "pickled" / "pytorch_model.bin")
    return root


def load(folder, kind=AutoModelForCausalLM, *, lazily, **options):
    torch.manual_seed(1)
    with ExitStack() as undoing:
        if lazily:
            wrap(LOADER, load_unread, undoing)
        return kind.from_pretrained(folder, **{"dtype": torch.float32, **options})


def names_read(model):
    return {name for name, weight in model.named_parameters() if not unread.is_unread(weight)}


def assert_same_weights(model, reference):
    actual, expected = dict(model.named_parameters()), dict(reference.named_parameters())
    assert list(actual) == list(expected)
    for name, weight in actual.items():
        assert weight.requires_grad == expected[name].requires_grad, name
        torch.testing.assert_close(whole(weight), expected[name], rtol=0, atol=0, msg=name)


def freeze(model):
    model.model.layers[0].requires_grad_(False)
    model.model.norm.weight.requires_grad = False


def resize(model):
    model.resize_token_embeddings(110)


def edit(model):
    first, second = (layer.mlp for layer in model.model.layers)
    first.up_proj.weight.data[3] *= 2
    nn.init.normal_(first.down_proj.weight, std=0.1)
    second.up_proj.weight.data = second.gate_proj.weight.data.clone()
    with torch.no_grad():
        second.down_proj.weight.T[0].zero_()
        model.state_dict()["model.norm.weight"].add_(1)


def edit_original_of_copy(model):
    twin = copy.deepcopy(model)
    edit(model)
    return twin


def replace_head(model):
    model.lm_head = nn.Linear(32, 101)


def tie(model):
    model.lm_head.weight = model.model.embed_tokens.weight


def load_changed_state(model):
    state = {name: value.half() for name, value in model.state_dict().items()}
    model.load_state_dict(state | {"model.norm.weight": torch.full((32,), 2.0)})


def pickle_and_load(model):
    torch.save(model.state_dict(), buffer := io.BytesIO())
    buffer.seek(0)
    model.load_state_dict(torch.load(buffer), assign=True)


def generate(model):
    with torch.inference_mode():
        ids = model.generate(make_batch(1)["input_ids"], max_new_tokens=2, do_sample=False)
    model.model.norm.weight.data[:2] = ids[0, -2:] / 100


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(**make_batch()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def lora(model):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def merge_lora(model):
    return lora(model).merge_and_unload().requires_grad_()


# With each, words of which every weight that it reads has one.
CHANGES = {
    "nothing": (lambda model: None, []),
    "rounding": (lambda model: model.to(torch.bfloat16).half().float().to("cpu"), []),
    "freezing": (freeze, []),
    "copy": (copy.deepcopy, []),
    "copy of edited": (edit_original_of_copy, []),
    "resizing": (resize, ["embed_tokens", "lm_head"]),
    "editing": (edit, ["mlp", "model.norm"]),
    "new head": (replace_head, ["lm_head"]),
    "tying": (tie, []),
    "state": (load_changed_state, ["model.norm"]),
    "pickling": (pickle_and_load, ["weight"]),
    "generating": (generate, ["weight"]),
    "a step": (step, ["weight"]),
    "lora": (lora, ["lora_"]),
    "merged lora": (merge_lora, ["q_proj", "v_proj", "embed_tokens"]),
}


def changed(folder, change, lazily):
    model = load(folder, lazily=lazily)
    return CHANGES[change][0](model) or model


@pytest.mark.parametrize("name", ["llama", "tied"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reads_only_what_it_needs(folders, name, change):
    model, reference = (changed(folders / name, change, lazily) for lazily in (True, False))
    assert all(any(word in read for word in CHANGES[change][1]) for read in names_read(model))
    for own in (model, reference):
        own(**make_batch()).loss.backward()
    assert_same_weights(model, reference)
    for weight, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert type(weight) is nn.Parameter
        torch.testing.assert_close(weight.grad, expected.grad, rtol=0, atol=0)


def check_split(model, reference, parallel):
    """Fails if splitting reads a weight whole that nothing had read."""
    sources = [weight.unread_source for weight in model.parameters() if unread.is_unread(weight)]
    sw.parallelize(model, make_batch(), parallel)
    assert all(source.values is None for source in sources)
    assert_same_weights(model, reference)
    check_step(model, reference, make_batch())


@pytest.mark.parametrize(
    ("change", "parallel"),
    [
        ("rounding", "fsdp=2"),
        ("freezing", "dp=2"),
        ("resizing", "tp=2"),
        ("editing", "pp=2"),
        ("generating", "tp=2"),
        ("lora", "fsdp=2"),
        ("copy", "pp=2"),
    ],
)
@on_ranks(2)
def test_a_changed_model_is_split_from_its_files(folders, change, parallel):
    check_split(*(changed(folders / "tied", change, lazily) for lazily in (True, False)), parallel)


@pytest.mark.parametrize(("name", "parallel"), [("mixtral", "dp=2,ep=2"), ("pickled", "tp=2")])
@on_ranks(2)
def test_weights_that_transformers_converts(folders, name, parallel):
    model, reference = (load(folders / name, lazily=lazily) for lazily in (True, False))
    assert len(names_read(model)) <= (name == "pickled")
    check_split(model, reference, parallel)


@on_ranks(2)
def test_a_weight_that_one_rank_has_read(folders):
    model, reference = (load(folders / "llama", lazily=lazily) for lazily in (True, False))
    if torch.distributed.get_rank() == 1:
        assert model.lm_head.weight.sum() == reference.lm_head.weight.sum()
    sw.parallelize(model, make_batch(), "fsdp=2")
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("kind", "options", "new"),
    [
        (AutoModelForTokenClassification, {}, {"score.weight", "score.bias"}),
        (AutoModelForCausalLM, {"dtype": "auto"}, set()),
        (
            AutoModelForCausalLM,
            {"vocab_size": 50, "ignore_mismatched_sizes": True},
            {"model.embed_tokens.weight"},
        ),
    ],
)
def test_transformers_still_initialises_and_picks_dtypes(folders, kind, options, new):
    model, reference = (
        load(folders / "tied", kind, lazily=lazily, **options) for lazily in (True, False)
    )
    assert names_read(model) == new
    assert_same_weights(model, reference)


def test_hashing_a_reference_leaves_it_unread(folders):
    from trl.trainer.utils import hash_module

    lazy, eager = (load(folders / "llama", lazily=lazily) for lazily in (True, False))
    assert _hash_module(hash_module, lazy) == _hash_module(hash_module, eager)
    assert not names_read(lazy)
    eager.model.norm.weight.data[0] += 1
    assert _hash_module(hash_module, lazy) != _hash_module(hash_module, eager)


def test_files_may_be_removed_but_not_written_over(folders, tmp_path):
    first, second = (shutil.copytree(folders / "tied", tmp_path / name) for name in "ab")
    removed, overwritten = (load(folder, lazily=True) for folder in (first, second))
    shutil.rmtree(first)
    assert_same_weights(removed, load(folders / "tied", lazily=False))
    os.truncate(second / "model.safetensors", 100)
    with pytest.raises(RuntimeError, match="has been written to since from_pretrained"):
        overwritten.lm_head.weight.sum()


def test_a_model_saves_over_its_own_files(folders, tmp_path):
    folder = shutil.copytree(folders / "llama", tmp_path / "model")
    load(folder, lazily=True).save_pretrained(folder, max_shard_size="20KB")
    assert_same_weights(load(folder, lazily=False), load(folders / "llama", lazily=False))
