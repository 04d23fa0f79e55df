"""Balanced, packed steps give the gradients of one document at a time in one process."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    BertConfig,
    LlamaConfig,
)

import shardwright as sw
from checks import assert_same, assert_same_gradients, square
from models import SMALL, VOCABULARY, build, make_batch
from ranks import on_ranks
from shardwright._data.balance import cost_from
from training import settings


def make_documents(count, seed=0):
    draw = random.Random(seed)
    lengths = [min(2 + int(draw.lognormvariate(1.5, 1)), 30) for _ in range(count)]
    return [torch.tensor([draw.randrange(VOCABULARY) for _ in range(length)]) for length in lengths]


def backward_one_by_one(model, documents):
    total = sum(len(ids) - 1 for ids in documents)
    loss = sum(model(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in documents)
    (loss / total).backward()
    return loss.detach() / total


def check_steps(model, reference, documents, batch_size, micro_batch=None, **options):
    loader = sw.BalancedLoader(documents, model, batch_size=batch_size, **options)
    for start, batch in zip(range(0, len(documents), batch_size), loader, strict=True):
        for network in (model, reference):
            network.zero_grad()
        loss = sw.forward_backward(model, batch, micro_batch=micro_batch)
        assert_same(loss, backward_one_by_one(reference, documents[start : start + batch_size]))
        assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("name", "parallel", "options"),
    [
        ("llama", "dp=4", {}),
        ("llama-9-heads", "dp=2,tp=2", {"recompute": "full"}),
        ("gpt2", "fsdp=4", {"loss_chunk": 7}),
        ("llama", "dp=2,pp=2", {}),
        ("qwen3", "tp=2,pp=2", {}),
        ("llama", "dp=4", {"mixes_samples": True}),
    ],
)
@on_ranks(4)
def test_gradients_equal_those_without_balancing(name, parallel, options):
    model = sw.parallelize(build(name), make_batch(style="packed"), parallel, **options)
    # The last step has one document, so most replicas have none.
    documents = make_documents(15)
    check_steps(model, build(name), documents, 14, max_tokens=30, micro_batch=2)
    check_steps(model, build(name), documents[:9], 9, lengths=list(map(len, documents[:9])))


@on_ranks(4)
def test_models_that_compute_on_plain_tensors():
    check_steps(sw.fully_shard(build("llama")), build("llama"), make_documents(9), 9)
    styles = {"model.layers.*.mlp.up_proj": sw.ColwiseParallel()}
    styled = sw.parallelize_module(build("llama"), square()["tp"], styles)
    check_steps(sw.fully_shard(styled, mesh=square()["dp"]), build("llama"), make_documents(9), 9)
    with settings(parallel_mode="data_parallel", gradients_mean=True):
        model = sw.parallelize(build("llama"), make_batch())
        check_steps(model, build("llama"), make_documents(9), 9)


@on_ranks(4)
def test_a_batch_works_changed_or_passed_to_the_model():
    documents, reference, model = make_documents(10), build("llama"), build("llama")
    expected = backward_one_by_one(reference, documents)
    (batch,) = sw.BalancedLoader(documents, model, batch_size=10, max_tokens=30)
    # The model already attends by document here, which planning must not take for mixing samples.
    sw.parallelize(model, batch, "dp=2,tp=2")
    assert sw.plan_of(model).mixes_samples is None
    (batch,) = sw.BalancedLoader(documents, model, batch_size=10, max_tokens=30)
    assert_same(sw.forward_backward(model, {**batch}), expected)
    assert_same_gradients(model, reference)
    model.zero_grad()
    model(**batch).loss.backward()
    assert_same_gradients(model, reference)


class WithImages(nn.Module):
    """As in Hugging Face's models, patches come in one list, and take the places of token 8."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.images = nn.Embedding(9, 9), nn.Linear(3, 9)

    def forward(self, input_ids, position_ids, patches=None):
        hidden = self.words(input_ids)
        if patches is not None:
            hidden = hidden.masked_scatter((input_ids == 8)[..., None], self.images(patches))
        return hidden * (1 + position_ids[..., None])


def mean_loss(logits, batch):
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


@on_ranks(4)
def test_micro_batches_get_their_own_patches():
    samples = [
        {"input_ids": torch.tensor([1 + index % 7] * 2 + [8] * (index % 3))} for index in range(11)
    ]
    for number, sample in enumerate(samples):
        sample |= {"patches": torch.randn(number % 3, 3)} if number % 3 else {}
    reference, model = WithImages(), sw.fully_shard(WithImages())
    logits = [
        reference(ids, torch.arange(len(ids)), sample.get("patches"))[1:]
        for sample in samples
        for ids in [sample["input_ids"]]
    ]
    labels = torch.cat([sample["input_ids"][1:] for sample in samples])
    nn.functional.cross_entropy(torch.cat(logits), labels).backward()
    (batch,) = sw.BalancedLoader(samples, model, batch_size=11, budgets={"patches": 2})
    sw.forward_backward(model, batch, mean_loss, micro_batch=1)
    assert_same_gradients(model, reference)


class Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.attended, self.largest = [], 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if "scaled_dot_product" in function.name():
            self.attended.append(arguments[0].shape[2])
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_a_bin_costs_its_documents_squares_and_has_no_dense_mask():
    documents, model = make_documents(60), build("llama", num_hidden_layers=1)
    (batch,) = sw.BalancedLoader(documents, model, batch_size=60)
    with Sizes() as sizes:
        model(**batch)
    assert sizes.attended == list(map(len, documents))
    assert sizes.largest < batch["input_ids"].numel() ** 2 / 2


WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("name", "attention", "changes", "applies"),
    [("qwen3", "sdpa", WINDOW, True), ("phi3", "sdpa", {}, True), ("gpt2", "eager", {}, False)],
)
def test_attention_by_document_changes_no_result(name, attention, changes, applies):
    model, reference = (build(name, attention, **changes) for _ in range(2))
    assert sw.attend_by_document(model) == applies
    for style in ("packed", "padded", "plain"):
        batch = make_batch(6, 20, style=style)
        losses = [network(**batch).loss for network in (model, reference)]
        sum(losses).backward()
        assert_same(*losses)
        assert_same_gradients(model, reference)
    assert "by_document" not in model.config.to_json_string()


CHUNKED = {"attention_chunk_size": 6, "head_dim": 8, "num_key_value_heads": 2, "moe_layers": []}


def without_key_biases(model):
    """Their gradients are zero but for rounding."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("key.bias"))
    return model


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bloom", {}),
        ("mamba", {"state_size": 4}),
        ("roberta", {"is_decoder": True}),
        ("llama4_text", CHUNKED | {"intermediate_size_mlp": 24}),
    ],
    ids=["no positions", "a scan", "positions from 1", "chunks"],
)
@pytest.mark.parametrize("budgets", [None, {"samples": 1}])
def test_a_model_that_packing_would_change_gets_one_document_a_bin(kind, changes, budgets):
    config = AutoConfig.for_model(kind, **SMALL, **changes, initializer_range=0.2)
    reference = without_key_biases(AutoModelForCausalLM.from_config(config).eval())
    model, documents = copy.deepcopy(reference), make_documents(5, 1)
    (batch,) = sw.BalancedLoader(documents, model, batch_size=5, budgets=budgets)
    assert len(batch["input_ids"]) == 5
    (loss := model(**batch).loss).backward()
    assert_same(loss, backward_one_by_one(reference, documents))
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("task", [AutoModelForMaskedLM, AutoModelForSequenceClassification])
@on_ranks(4)
def test_an_encoder_keeps_its_labels_and_does_not_see_padding(task):
    config = BertConfig(**SMALL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    reference = without_key_biases(task.from_config(config))
    samples = [
        {"input_ids": ids, "labels": ids if task is AutoModelForMaskedLM else ids[0] % 2}
        for ids in make_documents(11)
    ]
    total = sum(sample["labels"].numel() for sample in samples)
    model = sw.fully_shard(copy.deepcopy(reference))
    for sample in samples:
        loss = reference(**{name: tensor[None] for name, tensor in sample.items()}).loss
        (loss * sample["labels"].numel() / total).backward()
    (batch,) = sw.BalancedLoader(samples, model, batch_size=11)
    sw.forward_backward(model, batch, micro_batch=2)
    assert_same_gradients(model, reference)


def test_a_wrapper_gets_only_what_it_takes_and_keeps_its_modes():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = build("llama")

        def forward(self, input_ids, labels):
            return self.inner(input_ids, labels=labels)

    model, documents = Wrapper(), make_documents(5)
    (batch,) = sw.BalancedLoader(documents, model, batch_size=5)
    assert_same(model(**batch).loss, backward_one_by_one(model.inner, documents))
    model.inner.lm_head.eval()
    sw.BalancedLoader(documents, model.inner, batch_size=5)
    assert [module for module in model.modules() if not module.training] == [model.inner.lm_head]


def test_the_cost_follows_the_config():
    config = LlamaConfig(num_key_value_heads=8)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    products = sum(
        module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear)
    )
    for given in (None, config, config.to_dict()):
        assert cost_from(given, model) == (1, pytest.approx(32 * 4096 / products))
