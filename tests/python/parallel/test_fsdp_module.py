"""Sharded modules as instances of PyTorch's FSDPModule."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import shardwright as sw
from checks import assert_same, assert_same_gradients, whole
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
    for name in ("set_custom_all_gather", "set_custom_reduce_scatter", "set_custom_all_reduce"):
        with pytest.raises(NotImplementedError, match=f"{name} needs PyTorch's own"):
            getattr(model, name)(print)
    with pytest.raises(NotImplementedError):
        model.set_keep_unsharded_storage(True)
    model.set_keep_unsharded_storage(False, recurse=False)
    model.set_reduce_scatter_input_fn(None)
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
