import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from checks import S0, S1, R, assert_same, assert_same_gradients, kinds, line, square
from models import build, make_batch
from ranks import on_ranks

COLUMN_THEN_ROW = {"0": sw.ColwiseParallel(), "2": sw.RowwiseParallel()}


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 4))


def check_plan(reference, plan, inputs, mesh=None):
    model = sw.parallelize_module(copy.deepcopy(reference), mesh or line(), plan)
    expected, actual = reference(inputs), model(inputs)
    assert_same(actual, expected)
    expected.sin().sum().backward()
    actual.sin().sum().backward()
    assert_same_gradients(model, reference)
    return model


@on_ranks(2)
def test_sizes_that_do_not_divide():
    model = check_plan(mlp(), COLUMN_THEN_ROW, torch.randn(3, 4))
    assert model[0].weight.to_local().shape == (3 - dist.get_rank(), 4)
    assert model[2].weight.placements == (S1,)


@on_ranks(4)
def test_a_sub_mesh_and_local_outputs():
    plan = {
        "0": sw.ColwiseParallel(use_local_output=True),
        "2": sw.RowwiseParallel(use_local_output=True),
    }
    model = check_plan(mlp(), plan, torch.randn(3, 4), square()["tp"])
    assert not isinstance(model(torch.randn(3, 4)), sw.DTensor)
    with pytest.raises(ValueError, match="one axis"):
        sw.parallelize_module(mlp(), square(), plan)


@pytest.mark.parametrize("style", [sw.RowwiseParallel, sw.ColwiseParallel])
@on_ranks(2)
def test_tied_weights_stay_tied(style):
    reference = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    reference[1].weight = reference[0].weight
    model = check_plan(reference, {"0": style(), "1": sw.ColwiseParallel()}, torch.tensor([1, 5]))
    for module in (model, reference):
        torch.optim.SGD(module.parameters(), 0.1).step()
    assert model[1].weight is model[0].weight
    assert_same(model[1].weight, reference[1].weight)


@on_ranks(2)
def test_an_optimizer_that_was_built_first_keeps_working():
    reference, inputs = mlp(), torch.randn(3, 4)
    model = copy.deepcopy(reference)
    optimizers = [
        torch.optim.Adam(module.parameters(), 0.1, fused=True) for module in (model, reference)
    ]
    for step in range(3):
        if step == 1:
            sw.parallelize_module(model, line(), COLUMN_THEN_ROW)
        for module, optimizer in zip((model, reference), optimizers, strict=True):
            module(inputs).square().sum().backward()
            optimizer.step()
    assert_same(model[0].weight, reference[0].weight)


def llama_plan(sequence_parallel):
    activations = S1 if sequence_parallel else R
    plan = {
        "model.embed_tokens": sw.RowwiseParallel(output_layouts=activations),
        "model.layers.*.self_attn.[qkv]_proj": sw.ColwiseParallel(),
        "model.layers.*.mlp.[gu]*_proj": sw.ColwiseParallel(),
        "model.layers.*.*.[od]*_proj": sw.RowwiseParallel(output_layouts=activations),
        "lm_head": sw.ColwiseParallel(input_layouts=activations),
    }
    if sequence_parallel:
        plan["model.norm"] = plan["model.layers.*.*layernorm"] = sw.SequenceParallel()
        plan["model.layers.*.mlp"] = sw.PrepareModuleInput(
            input_layouts=S1, desired_input_layouts=R
        )
        plan["model.layers.*.self_attn"] = sw.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": S1},
            desired_input_kwarg_layouts={"hidden_states": R},
        )
    return plan


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("name", ["llama", "llama-9-heads", "qwen3"])
@on_ranks(2)
def test_a_hand_written_transformer_plan(name, sequence_parallel):
    reference, batch = build(name), make_batch(length=7)
    model = sw.parallelize_module(copy.deepcopy(reference), line(), llama_plan(sequence_parallel))
    # Qwen3's query norm is replicated, and a gradient that is reduced twice shows only here.
    for _ in range(4):
        reference(**batch).loss.backward()
        with sw.loss_parallel(), sw.record_collectives() as forward:
            loss = model(**batch).loss
        loss.backward()
    assert_same_gradients(model, reference)
    if name == "llama":
        per_sum = ["reduce_scatter", "all_gather"] if sequence_parallel else ["all_reduce"]
        assert kinds(forward) == per_sum * 5 + ["all_gather"]


@on_ranks(2)
def test_prepare_module_output():
    plan = sw.PrepareModuleOutput(
        output_layouts=S0, desired_output_layouts=R, use_local_output=True
    )
    module = sw.parallelize_module(nn.Identity(), line(), plan)
    assert module(torch.full((1 + dist.get_rank(),), dist.get_rank())).tolist() == [0, 1, 1]


@on_ranks(2)
def test_distribute_module():
    def partition(name, module, mesh):
        if name == "0":
            module.weight = nn.Parameter(sw.distribute_tensor(module.weight, mesh, [S0]))

    reference, inputs = mlp(), torch.randn(3, 4)
    model = sw.distribute_module(
        copy.deepcopy(reference),
        line(),
        partition,
        output_fn=lambda _, output, mesh: output.full_tensor(),
    )
    for module in (model, reference):
        F.mse_loss(module(inputs), inputs).backward()
    assert [parameter.placements for parameter in model.parameters()] == [(S0,), (R,), (R,), (R,)]
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_wrong_plans():
    with pytest.warns(UserWarning, match="matches no module"):
        sw.parallelize_module(mlp(), line(), {"missing": sw.ColwiseParallel()})
    with pytest.raises(NotImplementedError, match="not ReLU"):
        sw.parallelize_module(mlp(), line(), {"1": sw.ColwiseParallel()})
    with pytest.raises(TypeError, match="not one of Shardwright's styles"):
        sw.parallelize_module(mlp(), line(), {"0": "colwise"})


@on_ranks(2)
def test_inputs_and_outputs_are_prepared_together():
    seen, x = [], torch.randn(4, 4, requires_grad=True)
    style = sw.PrepareModuleInputOutput(
        input_layouts=sw.Shard(0),
        desired_input_layouts=sw.Replicate(),
        output_layouts=sw.Replicate(),
        desired_output_layouts=sw.Shard(1),
    )
    module = sw.parallelize_module(nn.ReLU(), mesh := line(), style)
    module.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].placements))
    output = module(rows := x.detach().chunk(2)[mesh.get_rank()].requires_grad_())
    assert seen == [sw.Replicate()]
    assert not isinstance(output, sw.DTensor)
    assert_same(output, x.relu().chunk(2, 1)[mesh.get_rank()])
    output.square().sum().backward()
    x.relu().square().sum().backward()
    assert_same(rows.grad, x.grad.chunk(2)[mesh.get_rank()])
