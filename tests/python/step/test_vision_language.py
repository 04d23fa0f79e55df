"""Images follow their rows to replicas and micro-batches, with the gradients of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from checks import assert_same, assert_same_gradients, may_gather, whole
from ranks import on_ranks
from shardwright._hf.media import find_media
from shardwright._model.batch import take_rows
from shardwright._model.media import locate_items
from training import settings
from vision_models import (
    FAMILIES,
    IMAGE,
    PICTURES,
    build_vision_model,
    vision_batch,
    vision_case,
    vision_samples,
)

SQUARE = [(2, 2)]
FIRST_HALF_WITHOUT = ([], [], [(1, 2), (2, 1)], [(3, 1)])
AS_MANY_AS_ROWS = (SQUARE * 2, [], SQUARE, [(1, 3)])
WITH_VIDEOS = ([(2, 1, 2)], [], [(1, 2), (3, 2, 1), (2, 1, 1)], [(2, 2)])


def ranks_for(parallel, **_):
    return 2 if "," not in parallel or "ep" in parallel else 4


def check(model, reference, batch, micro_batch=None, loss_fn=None):
    """Compares a step with one process's, and returns the rows that the text tower ran at once."""
    for network in (model, reference):
        network.zero_grad()
    rows = []

    def note_rows(_, inputs):
        rows.extend([len(inputs[0])] * (sw._C.step_owner() is not None))

    with may_gather(), model.get_input_embeddings().register_forward_pre_hook(note_rows):
        loss = sw.forward_backward(model, batch, loss_fn, micro_batch)
    batch = {name: whole(value) for name, value in batch.items()}
    output = reference(**batch)
    (expected := loss_fn(output, batch) if loss_fn else output.loss).backward()
    assert_same(loss, expected.detach())
    # A key's bias has no gradient but for rounding.
    for network in (model, reference):
        for name, parameter in network.named_parameters():
            if name.endswith("k_proj.bias"):
                parameter.grad = None
    assert_same_gradients(model, reference)
    return rows


def parallel_case(family, parallel, **options):
    reference, batch = vision_case(family)
    return sw.parallelize(copy.deepcopy(reference), batch, parallel, **options), reference, batch


def check_family(family, parallel):
    model, reference, batch = parallel_case(family, parallel)
    assert sw.plan_of(model).mixes_samples is None
    assert max(check(model, reference, batch)) <= 2
    assert max(check(model, reference, vision_batch(family, FIRST_HALF_WITHOUT))) <= 2
    assert max(check(model, reference, vision_batch(family, AS_MANY_AS_ROWS), 1)) == 1


@pytest.mark.parametrize("parallel", ["fsdp=2", "pp=2", "fsdp=2,tp=2"])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@on_ranks(ranks_for)
def test_images_of_unequal_number_and_size(family, parallel):
    check_family(family, parallel)


@pytest.mark.sweep(0)
@pytest.mark.parametrize("parallel", ["dp=2", "pp=2", "fsdp=2,pp=2"])
@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(ranks_for)
def test_other_families_and_layouts(family, parallel):
    check_family(family, parallel)


@on_ranks(2)
def test_a_model_without_its_weights_is_captured():
    with torch.device("meta"):
        model = build_vision_model("qwen3_vl")
    sw.parallelize(model, vision_batch("qwen3_vl"), "fsdp=2")
    assert sw.plan_of(model).mixes_samples is None


@on_ranks(2)
def test_a_replica_without_images_serves_the_gathers_before_it_waits_for_experts():
    check_family("qwen3_vl_moe", "fsdp=2,ep=2")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "pp=2", "dp=2,ep=2", "fsdp=2,ep=2"])
@on_ranks(2)
def test_rows_without_images_when_only_the_encoder_trains(parallel):
    reference, batch = vision_case("qwen3_vl_moe")
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_("visual" in name)
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
    rows = check(model, reference, vision_batch("qwen3_vl_moe", FIRST_HALF_WITHOUT), 1)
    assert max(rows) == (2 if "ep" in parallel else 1)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@on_ranks(2)
def test_a_replica_does_its_share_of_the_arithmetic(family):
    model, reference, batch = parallel_case(family, "fsdp=2")
    with FlopCounterMode(display=False) as ours:
        sw.forward_backward(model, batch)
    with FlopCounterMode(display=False) as alone:
        reference(**batch).loss.backward()
    assert 0.4 <= ours.get_total_flops() / alone.get_total_flops() <= 0.6


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@on_ranks(2)
def test_each_rank_of_a_pipeline_has_a_part_of_both_towers(family):
    deep = {"num_hidden_layers": 4, "depth": 4}
    model = build_vision_model(family, vision_config=deep)
    plan = sw.plan_of(sw.parallelize(model, vision_batch(family), "pp=2"))
    stages = [" ".join(modules) for modules in plan.stages.modules]
    has_encoder = ["visual.blocks" in own or "encoder.layers" in own for own in stages]
    assert plan.stages.schedule.startswith("interleaved")
    assert has_encoder == [True, True, False, False]
    assert ["language_model.layers" in own for own in stages] == [False, False, True, True]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("parallel", ["fsdp=2", "pp=2"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
@on_ranks(2)
def test_videos_beside_images(family, parallel):
    reference, batch = build_vision_model(family), vision_batch(family, WITH_VIDEOS)
    model = sw.parallelize(copy.deepcopy(reference), batch, parallel)
    assert max(check(model, reference, batch, 1)) == 1


def smoothed_loss(output, batch):
    logits, labels = output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    return F.cross_entropy(logits, labels) + output.logits.square().mean()


def loss_on_features(output, batch):
    return smoothed_loss(output, batch) + output.image_outputs.pooler_output.square().mean()


def loss_on_pixels(output, batch):
    return smoothed_loss(output, batch) * batch["pixel_values"].square().mean()


@on_ranks(2)
def test_a_loss_that_reads_the_images_gets_all_of_them():
    reference, batch = vision_case("gemma3")
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2", loss_fn=smoothed_loss)
    assert check(model, reference, batch, loss_fn=smoothed_loss) == [2]
    for loss_fn in (loss_on_features, loss_on_pixels):
        assert check(model, reference, batch, loss_fn=loss_fn)[-1] == 4


class Mixing(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, features):
        return self.function(self.inner(features))


MIXINGS = {
    "a little of the mean": lambda x: x + 1e-4 * x.mean(0),
    "the number of images": lambda x: x / len(x),
    "an image's place": lambda x: x + torch.arange(len(x))[:, None, None],
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("mixing", MIXINGS)
@on_ranks(2)
def test_an_encoder_that_mixes_images_gets_the_whole_batch(mixing):
    reference, batch = vision_case("llava")
    inner = reference.model
    inner.multi_modal_projector = Mixing(inner.multi_modal_projector, MIXINGS[mixing])
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2")
    assert sw.plan_of(model).mixes_samples
    assert check(model, reference, batch) == [4]


@on_ranks(2)
def test_mixing_that_shows_only_in_training_or_between_sizes():
    reference = build_vision_model("llava", text_config={"attention_dropout": 1e-9}).train()
    inner, batch = reference.model, vision_batch("llava")
    mixing = inner.multi_modal_projector = Mixing(inner.multi_modal_projector, None)
    mixing.register_forward_hook(lambda own, _, x: x - x.mean(0) if own.training else x)
    mixing.function = torch.Tensor.clone
    assert sw.plan_of(sw.parallelize(copy.deepcopy(reference), batch, "dp=2")).mixes_samples
    inner.multi_modal_projector = mixing.inner
    assert not sw.plan_of(sw.parallelize(reference, batch, "dp=2")).mixes_samples

    def by_largest(_, arguments, keywords):
        return (arguments[0] / keywords["grid_thw"].max(), *arguments[1:]), keywords

    reference = build_vision_model("qwen3_vl")
    reference.model.visual.register_forward_pre_hook(by_largest, with_kwargs=True)
    model = sw.parallelize(copy.deepcopy(reference), vision_batch("qwen3_vl", [SQUARE] * 4), "dp=2")
    check(model, reference, vision_batch("qwen3_vl", ([(1, 1)], [(1, 2)], [(3, 3)], SQUARE)))


@pytest.mark.sweep(0)
@on_ranks(4)
def test_a_pipeline_with_experts_and_rows_without_images():
    reference, batch = vision_case("qwen3_vl_moe")
    check(sw.parallelize(copy.deepcopy(reference), batch, "pp=2,dp=2,ep=2"), reference, batch)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@on_ranks(2)
def test_each_rank_brings_its_own_rows_and_images(family):
    reference, batch = vision_case(family)
    first = 2 * dist.get_rank()
    own = take_rows(batch, [first, first + 1], find_media(reference, batch))
    with settings(full_batch=False), may_gather():
        loss = sw.forward_backward(
            model := sw.parallelize(copy.deepcopy(reference), own, "fsdp=2"), own
        )
    (expected := reference(**batch).loss).backward()
    assert_same(loss, expected.detach())
    name = "model.language_model.norm.weight"
    assert_same(model.get_parameter(name).grad, reference.get_parameter(name).grad)


@on_ranks(2)
def test_an_image_that_runs_on_into_the_next_row_keeps_the_batch_whole():
    model, reference, batch = parallel_case("llava", "dp=2")
    batch["input_ids"][1, 2], batch["input_ids"][2, 1] = 9, IMAGE
    assert check(model, reference, batch) == [4]


def offsets_for(rows, **entries):
    marks = torch.tensor([[sign == "x" for sign in row] for row in rows])
    located = locate_items(entries, marks)
    return located and {name: list(own) for name, own in located.offsets.items()}


def test_items_are_told_by_their_runs_their_grids_or_their_number():
    pixels, rows = torch.ones(3, 3, 2, 2), ["xx.xxx", "......", ".x...."]
    assert offsets_for(rows, pixels=pixels) == {"pixels": [0, 2, 2, 3]}
    assert offsets_for(["xxxx..", "xx...."], pixels=pixels) == {"pixels": [0, 2, 3]}
    grid = torch.tensor([[1, 2, 2], [1, 2, 2], [2, 2, 4]])
    expected = {"patches": [0, 8, 24], "grid": [0, 2, 3]}
    assert offsets_for(["x.x..", "xx.xx"], patches=torch.ones(24, 5), grid=grid) == expected
    assert offsets_for(["xxx...", "xxx..."], pixels=pixels) is None
    assert offsets_for(rows, pixels=pixels, other=torch.ones(4, 2)) is None


def test_a_padded_stack_of_images_belongs_to_its_row():
    stacks = torch.tensor([[0.0, 0], [1, 0], [1, 1]])[..., None, None, None]
    assert offsets_for(["...", "x..", "x.x"], pixels=stacks) == {"pixels": [0, 1, 2, 3]}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@on_ranks(2)
def test_the_loader_balances_both_towers(family):
    pictures = (SQUARE * 3, SQUARE * 3, [], [])
    samples = vision_samples(family, pictures)
    # By their tokens alone, the samples cost the same.
    for sample in samples:
        missing = 24 - len(sample["input_ids"])
        for name in (name for name, value in sample.items() if value.dim() == 1):
            sample[name] = torch.cat([sample[name], sample[name][-1:].expand(missing)])
    reference = build_vision_model(family)
    # The first is priced by its graph, and the second by its config.
    if family == "qwen3_vl":
        model = sw.parallelize(copy.deepcopy(reference), vision_batch(family, PICTURES), "fsdp=2")
    else:
        model = sw.fully_shard(copy.deepcopy(reference))
    pixels = [len(sample.get("pixel_values", ())) for sample in samples]
    lengths = {"input_ids": [24] * 4, "pixel_values": pixels}
    for source, options in (
        (samples, {}),
        (samples, {"lengths": lengths}),
        (iter(samples), {}),
    ):
        loader = sw.BalancedLoader(source, model, batch_size=4, **options)
        batch = next(iter(loader))
        assert len(batch["pixel_values"].to_local()) * dist.get_world_size() == sum(pixels)
        assert loader.report.imbalance_after == pytest.approx(1)
        assert loader.report.imbalance_before > 1.2
    assert check(model, reference, batch) == [2]
    assert check(model, reference, {**batch}, 1) == [1, 1]
