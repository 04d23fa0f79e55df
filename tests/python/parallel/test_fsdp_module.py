"""Sharded modules as instances of PyTorch's FSDPModule."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import shardwright as sw
from checks import assert_same, assert_same_gradients, kinds, square, whole
from models import build, make_batch
from ranks import on_ranks
from training import Network, mean_square


def sharded(shard=sw.fully_shard, **options):
    model = Network()
    for block in model.blocks:
        # PyTorch cannot shard a scalar.
        block.scale = nn.Parameter(torch.full((1,), 0.5))
        shard(block, **options)
    return shard(model, **options)


def configure(model, method, *arguments):
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            getattr(module, method)(*arguments)


def sum_gradients(model):
    configure(model, "set_gradient_divide_factor", 1.0)
    configure(model, "set_force_sum_reduction_for_comms", True)
    configure(model, "set_reshard_after_backward", False)
    model.blocks[0].set_modules_to_forward_prefetch(list(model.blocks[1:]))
    model.blocks[2].set_modules_to_backward_prefetch([model.blocks[1]])


@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_requires_all_reduce"])
@on_ranks(4)
def test_a_script_that_configures_them_gets_pytorchs_gradients(switch):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    ours, theirs = sharded(mesh=sw.from_pytorch(mesh)), sharded(fsdp.fully_shard, mesh=mesh)
    batches = torch.randn(4, 2, 3, 4)[dist.get_rank()]
    for model in (ours, theirs):
        sum_gradients(model)
        for index, x in enumerate(batches):
            getattr(model, switch)(index == 1)
            mean_square(model(x)).backward()
            assert (model.head.weight.grad is None) == (index == 0) or model is theirs
        configure(model, "reshard")
    for own, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same(own.grad, expected.grad.full_tensor())


def assert_same_as_pytorch(script, mesh):
    ours, theirs = sharded(mesh=sw.from_pytorch(mesh)), sharded(fsdp.fully_shard, mesh=mesh)
    batches = torch.randn(4, 3, 3, 4)[dist.get_rank()]
    for model in (ours, theirs):
        script(model, batches)
    for own, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same(own.grad, expected.grad.full_tensor())


@on_ranks(4)
def test_a_hook_reduces_over_replicas_of_its_own():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))

    def script(model, batches):
        group = mesh.get_group("replicas")
        configure(model, "set_all_reduce_hook", lambda flat: dist.all_reduce(flat, group=group))
        model.blocks[1].set_all_reduce_hook(lambda flat: flat.clamp_(max=0.01))
        for x in batches:
            mean_square(model(x)).backward()

    assert_same_as_pytorch(script, mesh["shards"])


@on_ranks(2)
def test_a_hook_that_raises_leaves_no_gradient_behind():
    model, reference, x = sharded(), Network(), torch.randn(3, 4)
    model.blocks[0].set_all_reduce_hook(lambda flat: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mean_square(model(x)).backward()
    model.blocks[0].set_all_reduce_hook(lambda flat: None)
    for network in (model, reference):
        network.zero_grad()
        mean_square(network(x)).backward()
    for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(own.grad, expected.grad.view(own.shape))


class OwnCollective:
    """Counts its calls, and hands out memory that is full of NaN."""

    def __init__(self, run):
        self.run, self.calls = run, 0

    def allocate(self, size, *, dtype, device):
        return torch.full(size, torch.nan, dtype=dtype, device=device)

    def __call__(self, group, async_op=False, op=None, **tensors):
        self.calls += 1
        reduction = {} if op is None else {"op": op}
        return self.run(*tensors.values(), group=group, async_op=async_op, **reduction)


@pytest.mark.parametrize("parallel", [None, "dp=2,fsdp=2"])
@on_ranks(4)
def test_own_collectives_train_as_one_process(parallel):
    batch = {"x": torch.randn(8, 4)}
    model, reference = Network(), Network()
    if parallel:
        sw.parallelize(model, batch, parallel)
    else:
        for module in (*model.blocks, model):
            sw.fully_shard(module, mesh=square())
    collectives = {
        "set_custom_all_gather": OwnCollective(dist.all_gather_into_tensor),
        "set_custom_reduce_scatter": OwnCollective(dist.reduce_scatter_tensor),
        "set_custom_all_reduce": OwnCollective(dist.all_reduce),
    }
    for method, collective in collectives.items():
        configure(model, method, collective)
    optimizers = [torch.optim.SGD(network.parameters(), 0.1) for network in (model, reference)]
    for _ in range(3):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with sw.record_collectives() as records:
            sw.forward_backward(model, batch, mean_square, micro_batch=2)
        mean_square(reference(**batch)).backward()
        assert_same_gradients(model, reference)
    assert all(collective.calls for collective in collectives.values())
    assert not {"all_gather", "reduce_scatter"} & set(kinds(records))


@pytest.mark.parametrize("zero_stage", [2, 3])
@on_ranks(2)
def test_a_gather_that_rounds_leaves_the_shards_alone(zero_stage):
    def gather_rounded(output, own, **options):
        dist.all_gather_into_tensor(output, own.bfloat16().float(), **options)

    layer, x = sw.fully_shard(Network().head, zero_stage=zero_stage), torch.eye(4)
    layer.set_custom_all_gather(OwnCollective(gather_rounded))
    output, expected = layer(x), Network().head
    assert 0 < (output - expected(x)).abs().max() < 0.01
    assert_same(layer.weight, expected.weight, rtol=0, atol=0)


@on_ranks(2)
def test_kept_storage_stays_in_its_place_and_is_gathered_anew():
    model, x, seen = sharded(), torch.randn(3, 4), []
    model.set_keep_unsharded_storage(True)
    model.head.register_forward_hook(lambda head, *_: seen.append(head.weight.detach()))
    mean_square(model(x)).backward()
    address = seen[0].data_ptr()
    torch.optim.SGD(model.parameters(), 0.1).step()
    mean_square(model(x)).backward()
    assert seen[1].data_ptr() == address
    assert_same(model.head.weight, seen[1], rtol=0, atol=0)
    model.set_keep_unsharded_storage(False)
    mean_square(model(x)).backward()
    with pytest.raises(RuntimeError, match="not gathered"):
        seen[2].sum()


@pytest.mark.skipif(not hasattr(fsdp.FSDPModule, "finalize_backward"), reason="a later torch")
@on_ranks(2)
def test_backward_passes_are_finalized_by_hand():
    def script(model, batches):
        mean_square(model(batches[0])).backward()
        with pytest.raises(RuntimeError, match="set_manual_backward_finalization"):
            model.finalize_backward()
        model.set_manual_backward_finalization(True)
        for holds_back in (True, False, True):
            model.set_requires_gradient_sync(not holds_back)
            for x in batches:
                mean_square(model(x)).backward()
            model.set_requires_gradient_sync(True)
            model.finalize_backward(async_op=True).wait()

    assert_same_as_pytorch(script, dist.init_device_mesh("cpu", (2,)))
    (model := sharded()).set_manual_backward_finalization(True)
    with pytest.raises(ValueError, match="finalizes its own"):
        sw.forward_backward(model, {"x": torch.randn(4, 4)}, mean_square)


@on_ranks(2)
def test_a_reset_drops_the_iteration_that_raised():
    model, reference = sharded(), Network()
    x = torch.randn(3, 4, requires_grad=True)
    mean_square(model(x)).backward()
    model.set_requires_gradient_sync(False)
    mean_square(model(x)).backward()
    with x.register_hook(lambda gradient: 1 / 0), pytest.raises(ZeroDivisionError):
        mean_square(model(x)).backward()
    model.reset_iter_state()
    assert isinstance(model.head.weight, sw.DTensor)
    model.set_requires_gradient_sync(True)
    mean_square(model(x)).backward()
    (2 * mean_square(reference(x))).backward()
    for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(own.grad, expected.grad.view(own.shape))


@on_ranks(2)
def test_no_method_runs_pytorchs_own_code():
    model = sharded()
    assert sw.FSDPModule is fsdp.FSDPModule
    assert isinstance(model, Network)
    for name, method in vars(fsdp.FSDPModule).items():
        assert not callable(method) or getattr(type(model), name) is not method
    with pytest.raises(NotImplementedError, match="Remove the call"):
        model.set_reduce_scatter_input_fn(print)
    with pytest.raises(ValueError, match="needs replicas"):
        model.set_custom_all_reduce(print)
    model.set_reduce_scatter_input_fn(None)
    assert model.get_all_gather_copy_in_stream() is torch.cpu.current_stream()
    handle = model.unshard(async_op=True)
    assert isinstance(handle, fsdp.UnshardHandle)
    handle.wait()
    with pytest.raises(RuntimeError, match=r"reshard\(\) first"):
        copy.deepcopy(model)
    model.reshard()
    assert isinstance(copy.deepcopy(model).blocks[0], fsdp.FSDPModule)
    layers = sw.fully_shard(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.ReLU()))
    assert type(layers[1:]) is nn.Sequential


@on_ranks(2)
def test_a_registered_method_gathers_as_forward_does():
    model, reference, x = Network(), Network(), torch.randn(3, 4)
    for network in (model, reference):
        network.predict = lambda x, network=network: network.head(x)
    fsdp.register_fsdp_forward_method(sw.fully_shard(model), "predict")
    for network in (model, reference):
        mean_square(network.predict(x)).backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_divide_factor_that_would_be_ignored_is_refused():
    model, batch = sharded(), {"x": torch.randn(4, 4)}
    sum_gradients(model)
    with pytest.raises(ValueError, match="scale the loss"):
        sw.forward_backward(model, batch, mean_square)
    with pytest.raises(ValueError, match="scale the loss"):
        sum_gradients(sw.parallelize(Network(), batch, "fsdp=2"))


@on_ranks(2)
def test_transformers_still_knows_a_sharded_model():
    model, reference, batch = build("llama"), build("llama"), make_batch()
    sw.fully_shard(model.model)
    sw.fully_shard(model)
    ours, theirs = (one(**batch, output_hidden_states=True) for one in (model, reference))
    assert_same(whole(ours.hidden_states[1]), theirs.hidden_states[1])
