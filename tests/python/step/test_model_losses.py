"""The losses of Hugging Face's models that are more than one cross-entropy."""

import copy

import pytest
import torch
import transformers

import shardwright as sw
from checks import assert_same, assert_same_gradients, may_gather
from models import build, make_batch
from ranks import on_ranks
from shardwright._model.loss_facts import LossKind

SIZES = {
    "vocab_size": 40,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def check(model, reference, batch, micro_batch=None):
    for network in (model, reference):
        network.zero_grad()
    with may_gather():
        loss = sw.forward_backward(model, batch, micro_batch=micro_batch)
    expected = reference(**batch).loss
    expected.backward()
    assert_same(loss, expected.detach())
    # A key's bias has no gradient but for rounding.
    for network in (model, reference):
        for name, parameter in network.named_parameters():
            if name.endswith(("key.bias", "k_proj.bias")):
                parameter.grad = None
    assert_same_gradients(model, reference)


def _tokens():
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(6) < torch.tensor([6, 2, 3, 6, 1, 4, 5, 2])[:, None]
    ids = torch.randint(3, 39, (8, 6), generator=generator)
    return {"input_ids": ids, "attention_mask": mask.long()}


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "pp=2"])
@on_ranks(2)
def test_a_loss_that_a_guessed_example_does_not_show(parallel, tmp_path):
    config = transformers.ElectraConfig(**SIZES, embedding_size=8)
    torch.manual_seed(0)
    reference = transformers.ElectraForPreTraining(config).eval()
    if torch.distributed.get_rank() == 0:
        reference.save_pretrained(tmp_path)
    torch.distributed.barrier()
    model = sw.from_pretrained(tmp_path, None, parallel, model_class=type(reference))
    batch = _tokens() | {"labels": _tokens()["input_ids"] % 2}
    for micro_batch in (None, 3):
        check(model, reference, batch, micro_batch)
    assert sw.plan_of(model).loss.kind is LossKind.ROW_TERMS


@pytest.mark.parametrize("parallel", ["dp=2", "dp=2,ep=2", "fsdp=2,ep=2", "pp=2"])
@on_ranks(2)
def test_an_auxiliary_loss_that_is_asked_for_later_is_the_whole_batchs(parallel):
    reference = build("mixtral")
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), parallel)
    for style in ("plain", "padded"):
        check(model, reference, make_batch(7, style=style) | {"output_router_logits": True})
        assert sw.plan_of(model).loss.kind is LossKind.JOINT


@on_ranks(2)
def test_an_auxiliary_loss_that_the_config_gains_later():
    reference = build("mixtral")
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), "dp=2")
    check(model, reference, make_batch(7))
    model.config.output_router_logits = reference.config.output_router_logits = True
    check(model, reference, make_batch(7))


@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_a_contrastive_model_with_two_towers(parallel):
    vision = {name: size for name, size in SIZES.items() if name != "vocab_size"}
    config = transformers.CLIPConfig(
        text_config=SIZES | {"bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision | {"image_size": 4, "patch_size": 2},
        projection_dim=4,
    )
    torch.manual_seed(0)
    reference = transformers.CLIPModel(config)
    batch = _tokens() | {"pixel_values": torch.randn(8, 3, 4, 4), "return_loss": True}
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
    assert sw.plan_of(model).loss.kind is LossKind.JOINT
    for micro_batch in (None, 1):
        check(model, reference, batch, micro_batch)
        assert sw.plan_of(model).loss.kind is LossKind.JOINT


@pytest.mark.parametrize("head", ["QuestionAnswering", "SequenceClassification"])
@on_ranks(2)
def test_heads_with_two_class_losses_or_none(head):
    torch.manual_seed(0)
    labels = 2 if head == "QuestionAnswering" else 1
    config = transformers.LlamaConfig(**SIZES, num_labels=labels, pad_token_id=0)
    reference = getattr(transformers, f"LlamaFor{head}")(config)
    if head == "QuestionAnswering":
        # Positions beyond the row are ignored, so the two means divide by different counts.
        targets = {"start_positions": torch.arange(8), "end_positions": torch.arange(8) % 4}
        reference.qa_outputs.bias.requires_grad_(False)
    else:
        targets = {"labels": torch.randn(8)}
    batch = _tokens() | targets
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2")
    check(model, reference, batch, 3)
    assert sw.plan_of(model).loss.kind is LossKind.ROW_TERMS
