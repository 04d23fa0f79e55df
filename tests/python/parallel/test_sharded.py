"""fsdp in parallelize: every stage gives the gradients and the weights of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds, square
from models import build, make_batch
from ranks import on_ranks
from training import Network, mean_square, train_side_by_side


def ranks_of(parallel, **_):
    return torch.tensor([int(item.split("=")[1]) for item in parallel.split(",")]).prod().item()


def sharded(name, parallel, **options):
    return sw.parallelize(build(name), make_batch(), parallel, **options), build(name)


@pytest.mark.parametrize(
    ("name", "parallel", "stage"),
    [
        ("llama", "fsdp=2", 1),
        ("gpt2", "fsdp=2", 2),
        ("gpt2", "fsdp=4", 3),
        ("qwen3", "fsdp=3", 3),
        ("llama", "dp=2,fsdp=2", 3),
        ("gpt2", "dp=2,fsdp=2", 1),
        ("qwen3", "fsdp=2,tp=2", 3),
        ("gpt2-3-heads", "fsdp=2,tp=2", 2),
        ("llama-9-heads", "fsdp=2,tp=2", 3),
    ],
)
@on_ranks(ranks_of)
def test_five_clipped_steps_match_one_process(name, parallel, stage):
    model, reference = sharded(name, parallel, zero_stage=stage)
    train_side_by_side(model, reference)
    batch = make_batch(3)
    for network in (model, reference):
        network.zero_grad()
        network(**batch).loss.backward()
    assert_same_gradients(model, reference, 1e-3)
    with torch.inference_mode():
        assert_same(model(**batch).logits, reference(**batch).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("stage", "gathers", "reductions"), [(1, 1, 1), (2, 1, 2), (3, 4, 2)])
@on_ranks(2)
def test_what_each_stage_sends_for_a_block_in_two_micro_batches(stage, gathers, reductions):
    model, _ = sharded("llama", "fsdp=2", zero_stage=stage)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        with sw.record_collectives() as records:
            sw.forward_backward(model, make_batch(), micro_batch=1)
        optimizer.step()
    block_bytes = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
    for_blocks = kinds(record for record in records if record.bytes == block_bytes)
    assert for_blocks.count("all_gather") == 2 * gathers
    assert for_blocks.count("reduce_scatter") == 2 * reductions


@on_ranks(4)
def test_a_block_is_one_flat_buffer_and_its_gradients_another():
    model, _ = sharded("llama", "fsdp=4")
    sw.forward_backward(model, make_batch())
    parameters = list(model.model.layers[0].parameters())
    for shards in (
        [parameter.to_local() for parameter in parameters],
        [parameter.grad.to_local() for parameter in parameters],
    ):
        assert len({shard.untyped_storage().data_ptr() for shard in shards}) == 1
        assert (
            shards[0].untyped_storage().nbytes()
            == sum(parameter.nbytes for parameter in parameters) // 4
        )
        held = [shard for shard in shards if shard.numel()]
        assert [shard.storage_offset() for shard in held[1:]] == [
            shard.storage_offset() + shard.numel() for shard in held[:-1]
        ]
    assert all(isinstance(parameter.placements[0], sw.RaggedShard) for parameter in parameters)


def has_memory(weight):
    try:
        return weight.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


@on_ranks(2)
def test_the_next_block_is_fetched_ahead_and_the_last_is_freed():
    model = sw.parallelize(build("llama", num_hidden_layers=5), make_batch(), "fsdp=2")
    gathered, seen = {}, []

    def note(index):
        seen.append((index, [other for other, weight in gathered.items() if has_memory(weight)]))

    for index, layer in enumerate(model.model.layers):

        def hook(module, inputs, output, index=index):
            gathered[index] = module.up_proj.weight.to_local()
            note(index)
            output.register_hook(lambda _: note(index))

        layer.mlp.register_forward_hook(hook)
    for _ in range(2):
        seen.clear()
        sw.forward_backward(model, make_batch())
    assert seen[:5] == [(0, [0, 1]), (1, [1, 2]), (2, [2, 3]), (3, [3, 4]), (4, [4])]
    assert seen[5:] == [(4, [3, 4]), (3, [2, 3]), (2, [1, 2]), (1, [0, 1]), (0, [0])]


class Routed(Network):
    """Each sample says which blocks it takes."""

    def forward(self, x, paths):
        return torch.cat(
            [
                super(Routed, self).forward(row[None], [index for index in path if index >= 0])
                for row, path in zip(x, paths.tolist(), strict=True)
            ]
        )


@pytest.mark.parametrize("parallel", ["fsdp=4", "dp=2,fsdp=2", "dp=4"])
@on_ranks(4)
def test_ranks_use_different_blocks_in_different_orders(parallel):
    model, reference = Routed(), Routed()
    batch = {
        "x": torch.randn(5, 4),
        "paths": torch.tensor([[0, 1, 0], [1, -1, -1], [1, 0, -1], [-1, -1, -1], [0, 0, 0]]),
    }
    sw.parallelize(model, batch, parallel, mixes_samples=False)
    for _ in range(2):
        sw.forward_backward(model, batch, mean_square, micro_batch=1)
        mean_square(reference(**batch)).backward()
        assert_same_gradients(model, reference)
    assert model.blocks[2].up.weight.grad is None


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise KeyError("in backward")


@pytest.mark.parametrize("where", ["forward", "backward"])
@on_ranks(4)
def test_a_failure_on_one_rank_ends_the_step_on_all(where):
    model, reference = sharded("llama", "dp=2,fsdp=2")

    def fail(module, inputs, output):
        if dist.get_rank() == 2 and where == "forward":
            raise KeyError("in forward")
        return Fails.apply(output) if dist.get_rank() == 2 else None

    with (
        model.model.layers[1].mlp.register_forward_hook(fail),
        pytest.raises((KeyError, RuntimeError), match=f"in {where}|failed on"),
    ):
        sw.forward_backward(model, make_batch())
    assert all(parameter.grad is None for parameter in model.parameters())
    train_side_by_side(model, reference, steps=1)


@pytest.mark.parametrize("by_hand", [False, True])
@on_ranks(4, breaks_after=3600)
def test_a_failure_on_one_rank_of_a_replica_ends_the_job(by_hand):
    model, batch = Network(), {"x": torch.ones(4, 4)}
    if by_hand:
        mesh = square()
        styles = {"up": sw.ColwiseParallel(), "down": sw.RowwiseParallel()}
        for block in model.blocks:
            sw.fully_shard(sw.parallelize_module(block, mesh["tp"], styles), mesh=mesh["dp"])
        sw.fully_shard(model, mesh=mesh["dp"])
    else:
        sw.parallelize(model, batch, "fsdp=2,tp=2")
    sw.forward_backward(model, batch, mean_square)

    def fail(*_):
        raise KeyError("alone")

    if dist.get_rank() == 3:
        model.blocks[0].up.register_forward_hook(fail)
    with pytest.raises((KeyError, dist.DistError), match="alone"):
        sw.forward_backward(model, batch, mean_square)


@on_ranks(2)
def test_frozen_parameters_and_lora():
    import peft

    def adapted():
        return peft.get_peft_model(
            build("llama"),
            peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False),
        )

    model = sw.parallelize(adapted(), make_batch(), "fsdp=2", recompute="full", loss_chunk=7)
    with sw.record_collectives() as records:
        train_side_by_side(model, reference := adapted(), steps=2)
    trained = sum(
        parameter.nbytes
        for parameter in model.base_model.model.model.layers[0].parameters()
        if parameter.requires_grad
    )
    assert {record.bytes for record in records if record.kind == "reduce_scatter"} == {trained}
    prompt = make_batch(1)["input_ids"]
    assert_same(
        model.generate(prompt, max_new_tokens=3), reference.generate(prompt, max_new_tokens=3)
    )
    for network in (model, reference):
        network.zero_grad()
        network.base_model.model.model.norm.requires_grad_(True)
    train_side_by_side(model, reference, steps=1)


class ReadsAChildsWeight(Network):
    def forward(self, x):
        return super().forward(x) * self.blocks[1].up.weight.sum()


@on_ranks(2)
def test_a_weight_that_is_read_outside_its_module_is_gathered_for_that():
    model, reference, batch = ReadsAChildsWeight(), ReadsAChildsWeight(), {"x": torch.randn(4, 4)}
    sw.parallelize(model, batch, "fsdp=2")
    sw.forward_backward(model, batch, mean_square)
    mean_square(reference(**batch)).backward()
    assert_same_gradients(model, reference)
    assert sw.plan_of(model).gathered_by[""] == ["blocks.1.up.weight"]
    assert sw.Plan.from_json(sw.plan_of(model).to_json()) == sw.plan_of(model)

    def decayed(network, output):
        return output.mean() + network.head.weight.square().sum()

    sw.forward_backward(model, batch, lambda output, _: decayed(model, output))
    decayed(reference, reference(**batch)).backward()
    assert_same_gradients(model, reference)
    with pytest.raises(RuntimeError, match="outside the call of the module"):
        sw.forward_backward(model, batch, lambda output, _: (decayed(model, output), len(output)))


@on_ranks(2)
def test_batch_norm_sees_the_whole_batch():
    reference = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 2))
    batch = {"input": torch.randn(5, 4)}
    model = sw.parallelize(copy.deepcopy(reference), batch, "fsdp=2")
    sw.forward_backward(model, batch, mean_square)
    mean_square(reference(**batch)).backward()
    assert_same_gradients(model, reference)
    assert_same(model[1].running_var, reference[1].running_var)


@on_ranks(4)
def test_dropout_does_not_depend_on_the_sharding():
    def gradients(parallel, **options):
        model = sw.parallelize(
            build("gpt2", resid_pdrop=0.2, attn_pdrop=0.2), make_batch(), parallel, **options
        )
        sw.manual_seed(1)
        sw.forward_backward(model.train(), make_batch(8), micro_batch=1)
        return [parameter.grad.full_tensor() for parameter in model.parameters()]

    torch.testing.assert_close(gradients("fsdp=2,tp=2", recompute="full"), gradients("dp=4"))


@on_ranks(4, checks=True)
def test_the_check_accepts_sharded_training():
    train_side_by_side(*sharded("llama", "fsdp=2,tp=2"), steps=2)
