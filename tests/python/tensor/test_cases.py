"""Small inputs that distributed tensor libraries are known to get wrong, each with its right
answer.

Ranks that disagree are in test_failures.py.
"""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardwright as sw
from checks import S0, S1, P, R, assert_same, check_function, counting, line, may_gather, square
from ranks import on_ranks


def rows_of(*shape):
    return sw.distribute_tensor(counting(*shape), line(), [S0])


@on_ranks(2)
def test_a_scalar_read_from_a_pending_value():
    assert rows_of(4).sum().item() == 10
    assert bool((rows_of(4) > 3).any())


@on_ranks(2)
def test_a_write_to_a_pending_value():
    def pending():
        shares = torch.tensor([[1.0, 5, -2], [4, -3, 1]])
        return sw.DTensor.from_local(shares[dist.get_rank()], line(), [P])

    assert rows_of(4, 2).sum(0).fill_(7).tolist() == [7, 7]
    assert pending().add_(10).tolist() == [15, 12, 9]
    assert pending().clamp_(max=3).tolist() == [3, 2, -1]


@on_ranks(2)
def test_a_write_through_a_view():
    sliced, row, column = (rows_of(4, 2) for _ in range(3))
    sliced[1:3].zero_()
    row[1] = 0
    column[:, 0] = 0
    assert sliced.tolist() == [[1, 2], [0, 0], [0, 0], [7, 8]]
    assert row.tolist() == [[1, 2], [0, 0], [5, 6], [7, 8]]
    assert column.tolist() == [[0, 2], [0, 4], [0, 6], [0, 8]]


@on_ranks(2)
def test_a_mean_divides_by_the_global_count():
    assert F.mse_loss(rows_of(5, 3), torch.zeros(5, 3)).item() == pytest.approx(1240 / 15)
    check_function(F.mse_loss, [counting(5, 3), torch.zeros(5, 3)], line(), [[S0], [S0]])


@on_ranks(2)
def test_uneven_reshape():
    check_function(lambda x: (x.reshape(15), x.reshape(3, 5)), [counting(5, 3)], line(), [[S0]])


@on_ranks(4)
def test_empty_shards():
    assert (rows_of(2, 3).max().item(), rows_of(2, 3).argmax().item()) == (6, 5)


@on_ranks(2)
def test_shards_of_the_users_own_sizes():
    own = counting(5, 2).split([3, 2])[dist.get_rank()]
    assert sw.DTensor.from_local(own, line(), [S0]).mean().item() == 5.5


@on_ranks(2)
def test_shapes_that_depend_on_data():
    with may_gather():
        check_function(lambda x: (x[x > 7], x.nonzero()), [counting(5, 3)], line(), [[S0]])


@on_ranks(2)
def test_plain_operands():
    check_function(torch.add, [counting(4, 2), torch.randn(4, 2)], line(), [[S0], None])
    assert torch.equal(torch.empty(4, 2).copy_(rows_of(4, 2)), counting(4, 2))


@on_ranks(2)
def test_neighbours_across_a_shards_edge():
    tensors = [torch.randn(2, 1, 4, 8), torch.randn(1, 1, 3, 3)]
    check_function(lambda x, w: F.conv2d(x, w, padding=1), tensors, line(), [[sw.Shard(2)], [R]])


@on_ranks(4)
def test_another_mesh():
    low, high = sw.DeviceMesh("cpu", [0, 1]), sw.DeviceMesh("cpu", [2, 3])
    moved = sw.distribute_tensor(counting(4, 2), low, [S0]).redistribute(high, [S0])
    assert (
        moved.to_local().flatten().tolist() == [[], [], [1, 2, 3, 4], [5, 6, 7, 8]][dist.get_rank()]
    )
    reshaped = rows_of(4, 2).redistribute(square(), [S0, S1])
    assert (
        reshaped.to_local().flatten().tolist() == [[1, 3], [2, 4], [5, 7], [6, 8]][dist.get_rank()]
    )


@on_ranks(4)
def test_rank_order():
    mesh = sw.DeviceMesh("cpu", [3, 1, 2, 0])
    split = sw.distribute_tensor(counting(4), mesh, [R]).redistribute(mesh, [S0])
    assert split.to_local().item() == [4, 2, 3, 1][dist.get_rank()]
    assert split.full_tensor().tolist() == [1, 2, 3, 4]


@on_ranks(2)
def test_random_numbers():
    def draw(mesh, placement):
        sw.manual_seed(3)
        ones = sw.distribute_tensor(torch.ones(4, 8), mesh, [placement])
        return torch.stack([ones.clone().normal_(), F.dropout(ones)]).full_tensor()

    expected = draw(sw.DeviceMesh("cpu", [dist.get_rank()]), R)
    assert expected[0].unique().numel() == 32
    for placement in (S0, S1):
        assert_same(draw(line(), placement), expected, rtol=0, atol=0)


@on_ranks(2)
def test_an_index_out_of_range():
    for ids in (torch.tensor([1, 9]), sw.distribute_tensor(torch.tensor([1, 9]), line(), [S0])):
        with pytest.raises(IndexError, match="embedding index 9 is out of bounds"):
            F.embedding(ids, rows_of(6, 2))
