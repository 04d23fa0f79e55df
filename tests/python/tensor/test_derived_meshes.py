"""Meshes that are made from process groups, or from other meshes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import S0, assert_same, assert_same_gradients, counting
from ranks import on_ranks
from training import Network, mean_square

NAMES = ("dp", "cp", "tp")


def derived(root):
    flat = root["dp", "cp"]._flatten()
    again = flat._unflatten("dp_cp", (1, flat.size()), ("one", "all"))
    return [
        flat,
        root["dp_cp"],
        root["dp_cp", "tp"],
        root["dp", "tp"]._flatten("outer"),
        root._flatten(),
        again,
        again["all"],
        root._unflatten(0, (root.size(0), 1), ("big", "small"))["big", "tp"],
        type(root)._concatenate([flat, root["tp"]]),
    ]


@pytest.mark.filterwarnings("ignore:Slicing a flattened")
@on_ranks(4)
def test_they_have_pytorchs_ranks_and_names():
    for shape in [(2, 2, 1), (2, 1, 2)]:
        root = sw.init_device_mesh("cpu", shape, mesh_dim_names=NAMES)
        theirs = dist.init_device_mesh("cpu", shape, mesh_dim_names=NAMES)
        for mesh, expected in zip(derived(root), derived(theirs), strict=True):
            assert mesh.mesh.tolist() == expected.mesh.tolist()
            assert mesh.mesh_dim_names == expected.mesh_dim_names
            assert mesh.get_coordinate() == tuple(expected.get_coordinate())
            assert mesh._get_root_mesh() == root
            assert list(map(dist.get_process_group_ranks, mesh.get_all_groups())) == list(
                map(dist.get_process_group_ranks, expected.get_all_groups())
            )
            x = sw.distribute_tensor(counting(5, 2), mesh, [S0] * mesh.ndim)
            assert_same(x.redistribute(root["tp"], [sw.Shard(1)]), counting(5, 2))
            assert_same(sw.to_pytorch(x).full_tensor(), counting(5, 2))
        assert root.get_group("dp_cp") is root["dp_cp"].get_group()


@on_ranks(4)
def test_mistakes_are_refused():
    root = sw.init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=NAMES)
    assert root["dp", "cp"]._flatten("data") == root["dp", "cp"]._flatten("data", "fake")
    assert root._flatten("all", "gloo") == root._flatten("all", ("gloo", None))
    for error, call in [
        (ValueError, lambda: root["dp", "tp"]._flatten("data")),
        (ValueError, lambda: root["dp", "cp"]._flatten("tp")),
        (RuntimeError, lambda: sw.init_device_mesh("cpu", (2, 2))._flatten()),
        (RuntimeError, lambda: root["data", "cp"]),
        (KeyError, lambda: root["dp"]["data"]),
        (ValueError, lambda: root._unflatten("dp", (2, 2), ("a", "b"))),
        (ValueError, lambda: root._unflatten("dp", (2, 1), ("a", "tp"))),
        (RuntimeError, lambda: root._unflatten("dp", (2, 1), ("a",))),
        (NotImplementedError, lambda: root._flatten(backend_override="nccl")),
        (ValueError, lambda: sw.DeviceMesh.from_group(dist.group.WORLD, "cpu", [0, 1])),
        (ValueError, lambda: sw.DeviceMesh.from_group([dist.group.WORLD], "cpu")),
    ]:
        with pytest.raises(error):
            call()


@on_ranks(4)
def test_meshes_of_process_groups():
    theirs = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    groups, options = theirs.get_all_groups(), {"mesh_dim_names": ("dp", "tp")}
    line = sw.DeviceMesh.from_group(groups[0], "cpu")
    assert line.mesh.tolist() == theirs["dp"].mesh.tolist()
    assert line.get_group() is groups[0]
    assert_same(sw.distribute_tensor(counting(3), line, [S0]).sum(), torch.tensor(6.0))
    mesh = sw.DeviceMesh.from_group(groups, "cpu", [[0, 1], [2, 3]], **options)
    assert mesh == sw.from_pytorch(theirs)
    assert mesh["tp"].get_group() is groups[1]
    parts = [sw.from_pytorch(part) for part in (theirs["dp"]._flatten("data"), theirs["tp"])]
    assert sw.DeviceMesh._concatenate(parts).mesh.tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="does not have the groups"):
        sw.DeviceMesh.from_group(groups[::-1], "cpu", theirs.mesh, **options)


@pytest.mark.parametrize("shape", [(1, 2, 1, 2), (2, 1, 1, 2), (2, 1, 2, 1)])
@on_ranks(4)
def test_sharding_over_a_flattened_axis_beside_tensor_parallel(shape):
    world = sw.init_device_mesh("cpu", (4,), mesh_dim_names=("world",))
    root = world._unflatten(0, shape, ("pp", *NAMES))
    # Each place on the first axis has weights of its own, which must not mix.
    model, reference = (Network(root.get_local_rank("pp")) for _ in range(2))
    data = root["dp", "cp"]._flatten()
    plan = {"up": sw.ColwiseParallel(), "down": sw.RowwiseParallel(use_local_output=True)}
    for block in model.blocks:
        sw.fully_shard(sw.parallelize_module(block, root["tp"], plan), mesh=data)
    sw.fully_shard(model, mesh=data)
    x = torch.randn(4, 4)
    mean_square(model(x.chunk(data.size())[data.get_local_rank()])).backward()
    sw.forward_backward(model, {"x": x}, mean_square)
    (2 * mean_square(reference(x))).backward()
    assert_same_gradients(model, reference)
    norms = [nn.utils.clip_grad_norm_(network.parameters(), 0.1) for network in (model, reference)]
    assert_same(*norms)
    assert_same_gradients(model, reference)


@on_ranks(4)
def test_sharding_over_process_groups_and_resuming_on_a_flattened_mesh(tmp_path):
    theirs = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    grid = sw.DeviceMesh.from_group(
        theirs.get_all_groups(), "cpu", theirs.mesh, mesh_dim_names=theirs.mesh_dim_names
    )
    model, resumed, reference = Network(1), Network(2), Network(1)
    sw.fully_shard(model, mesh=grid)
    plan = {"up": sw.ColwiseParallel(), "down": sw.RowwiseParallel(use_local_output=True)}
    sw.parallelize_module(resumed.blocks[0], grid["shards"], plan)
    sw.fully_shard(resumed, mesh=grid["replicas"]._flatten("data"))
    for name, source, target in [("first", model, resumed), ("second", resumed, model)]:
        sw.save({"model": source}, tmp_path / name)
        sw.load({"model": target}, tmp_path / name)
    x = torch.randn(4, 4)
    mean_square(reference(x)).backward()
    for network in (model, resumed):
        sw.forward_backward(network, {"x": x}, mean_square)
        assert_same_gradients(network, reference)
