"""To and from PyTorch's own meshes and distributed tensors."""

import itertools

import pytest
import torch
from torch.distributed import tensor as pytorch

import shardwright as sw
from checks import S0, S1, P, R, assert_same, counting, line, spread, square
from ranks import on_ranks

PLACEMENTS = {R: pytorch.Replicate(), S0: pytorch.Shard(0), S1: pytorch.Shard(1)}


def their_square():
    return pytorch.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


@on_ranks(4)
def test_meshes_and_their_slices():
    theirs = their_square()
    assert sw.from_pytorch(theirs) == square()
    assert sw.from_pytorch(theirs["tp"])._handle.root is square()._handle
    assert sw.to_pytorch(square()["tp"]) == theirs["tp"]
    ours = sw.init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    for mesh in (ours, ours["rows"], line(), sw.init_device_mesh("cpu", (1, 4))):
        converted = sw.to_pytorch(mesh)
        assert converted.mesh.tolist() == mesh.mesh.tolist()
        split = pytorch.distribute_tensor(counting(5, 3), converted, [pytorch.Shard(0)] * mesh.ndim)
        assert_same(split.full_tensor(), counting(5, 3))
    with pytest.raises(ValueError, match="ascend"):
        sw.to_pytorch(sw.DeviceMesh("cpu", [3, 1, 2, 0]))


@on_ranks(4)
def test_tensors_share_memory_and_gradients():
    mesh, values, weights = their_square(), counting(5, 3), counting(5, 3).cos()
    for ours in itertools.product(PLACEMENTS, repeat=2):
        theirs = pytorch.distribute_tensor(
            values, mesh, [PLACEMENTS[placement] for placement in ours]
        )
        converted = sw.from_pytorch(theirs.requires_grad_())
        assert converted.placements == ours
        assert converted.to_local().data_ptr() == theirs.to_local().data_ptr()
        back = sw.to_pytorch(converted * converted)
        assert back.placements == theirs.placements
        (back.full_tensor() * weights).sum().backward()
        assert_same(theirs.grad.full_tensor(), 2 * values * weights)


@on_ranks(4)
def test_pending_and_ragged_tensors():
    mesh, values = sw.to_pytorch(line()), counting(5, 3)
    for reduction, factor in (("sum", 4), ("avg", 1)):
        local = values.clone().requires_grad_()
        theirs = pytorch.DTensor.from_local(local, mesh, [pytorch.Partial(reduction)])
        ours = sw.from_pytorch(theirs)
        assert_same(ours, factor * values)
        expected, actual = (
            torch.autograd.grad(tensor.full_tensor().square().sum(), local, retain_graph=True)
            for tensor in (theirs, ours)
        )
        torch.testing.assert_close(actual, expected)
    for placement in (P, sw.RaggedShard(dims=(0, 1), local_units=(2, 0, 3, 1))):
        assert_same(sw.to_pytorch(spread(values, line(), [placement])).full_tensor(), values)
    for convert in (sw.from_pytorch, sw.to_pytorch):
        with pytest.raises(TypeError, match="not a Tensor"):
            convert(values)
