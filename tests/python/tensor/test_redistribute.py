import itertools
import random

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import S0, S1, P, R, assert_same, check_function, counting, kinds, line, spread, square
from layouts import random_layout
from ranks import on_ranks

MAJOR, MINOR = sw.AxisPart("tp", 2, 2), sw.AxisPart("tp", 2, 1)


@on_ranks(4)
def test_every_pair_of_placements_forward_and_backward():
    mesh = square()
    layouts = [*itertools.product([R, S0, S1, P], repeat=2), sw.Layout(("tp", "dp"), None)]
    tensor = counting(5, 3)
    for source, target in itertools.product(layouts, repeat=2):

        def move(value, target=target):
            return value.redistribute(mesh, target) if isinstance(value, sw.DTensor) else value

        check_function(move, [tensor], mesh, [source])


@on_ranks(4)
def test_strided_uneven_partial_axis_and_ragged_layouts():
    mesh, tensor = line(), counting(6, 8)
    layouts = [
        sw.Layout(None, (sw.Factor(2), sw.Factor(4, "tp"))),
        sw.Layout(sw.Factor(axes="tp", sizes=(0, 4, 0, 2)), None),
        sw.Layout(MAJOR, None),
        sw.Layout(MINOR, MAJOR),
        sw.Layout(None, MAJOR, pending=[("sum", MINOR)]),
        sw.Layout(None, None, ragged=("tp", sw.RaggedShard((0, 1), (2, 0, 3, 1)))),
        sw.Layout(None, MAJOR, ragged=(MINOR, sw.RaggedShard((0,), (1, 2)))),
    ]
    for source, target in itertools.product(layouts, repeat=2):
        moved = sw.distribute_tensor(tensor, mesh, source).redistribute(mesh, target)
        assert sw.layout_of(moved) == target, sw.layout_of(moved)
        assert_same(moved, tensor)
    strided = sw.distribute_tensor(tensor, mesh, layouts[0])
    assert_same(strided.to_local(), tensor[:, dist.get_rank() :: 4])
    with pytest.raises(ValueError, match="layout_of"):
        _ = strided.placements


@on_ranks(2)
def test_ragged_shards_are_flat_ranges():
    tensor = counting(6, 4, 8)
    ragged = sw.distribute_tensor(tensor, line(), [sw.RaggedShard((0, 1), (1, 2))])
    assert_same(ragged.to_local(), tensor.flatten().split([64, 128])[dist.get_rank()])
    with sw.record_collectives() as records:
        moved = ragged.redistribute(placements=[sw.RaggedShard((0, 1), (2, 1))])
    assert records == [("permute", (0, 1), 64 * 4)]
    assert (moved * 2 + ragged).placements == moved.placements
    assert_same(moved * 2 + ragged, tensor * 3)
    check_function(lambda x: (x.sin(), x.sum(1), x[1:]), [tensor], line(), [moved.placements])


@on_ranks(2)
def test_each_move_takes_the_expected_collective():
    moves = [
        (R, S0, []),
        (R, P, []),
        (S1, P, []),
        (S0, R, ["all_gather"]),
        (S0, S1, ["all_to_all"]),
        (P, R, ["all_reduce"]),
        (P, S1, ["reduce_scatter"]),
    ]
    for source, target, expected in moves:
        tensor = spread(counting(4, 6), line(), [source])
        with sw.record_collectives() as records:
            assert tensor.redistribute(placements=[target]).placements == (target,)
        assert kinds(records) == expected


@on_ranks(4)
def test_pending_reductions_apply_in_axis_order():
    mesh = square()
    shares = torch.randn(2, 2, 3)
    shares[1, 0, 0] = float("nan")
    own = shares[mesh.get_coordinate()]
    reductions = {
        "sum": torch.sum,
        "avg": torch.mean,
        "max": torch.amax,
        "min": torch.amin,
        "product": torch.prod,
    }
    for first, second in itertools.product(reductions, repeat=2):
        tensor = sw.DTensor.from_local(own, mesh, [sw.Partial(first), sw.Partial(second)])
        expected = reductions[second](reductions[first](shares, 0), 0)
        assert_same(tensor, expected)
        assert_same(tensor.redistribute(mesh, [S0, S0]), expected)
        assert_same(tensor.redistribute(mesh, [R, sw.Partial(second)]), expected)
        assert_same(tensor.redistribute(mesh, [sw.Partial(first), R]), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.complex64])
@on_ranks(2)
def test_any_dtype_moves(dtype):
    tensor = (counting(3, 5) % 3).to(dtype)
    for source, target in itertools.product([S0, S1, P, R], repeat=2):
        assert_same(
            sw.distribute_tensor(tensor, line(), [source]).redistribute(None, [target]), tensor
        )


@on_ranks(4)
def test_other_meshes_and_rank_orders():
    tensor = counting(4, 2)
    shuffled = sw.DeviceMesh("cpu", [3, 1, 2, 0])
    split = sw.distribute_tensor(tensor, shuffled, [R]).redistribute(shuffled, [S0])
    assert_same(split.to_local()[0], tensor[[3, 1, 2, 0].index(dist.get_rank())])
    assert_same(split, tensor)
    assert_same(split.redistribute(square(), [S1, S0]), tensor)

    low, high = sw.DeviceMesh("cpu", [0, 1]), sw.DeviceMesh("cpu", [2, 3])
    source = sw.distribute_tensor(tensor.requires_grad_(), low, [S0])
    moved = (source * 2).redistribute(high, [S0]) + 1
    moved.square().sum().backward()
    if dist.get_rank() < 2:
        assert moved.to_local().numel() == 0
        assert_same(source.grad, 4 * (2 * tensor + 1))
    else:
        assert_same(moved, 2 * tensor + 1)


@on_ranks(4)
def test_random_layouts_and_meshes_forward_and_backward():
    generator = random.Random(5)
    meshes = [
        line(),
        square(),
        square()["tp", "dp"],
        *(sw.DeviceMesh("cpu", ranks) for ranks in ([3, 1, 2, 0], [2, 0, 1], [3], [1, 3])),
    ]
    for _ in range(300):
        source = generator.choice(meshes)
        target = generator.choice([source, generator.choice(meshes)])
        shape = generator.choice([(6, 5), (4, 2, 6), (7,), (), (2, 0)])
        layouts = [random_layout(generator, mesh, shape) for mesh in (source, target)]
        tensor, weights = torch.randn(shape), torch.randn(shape)
        leaf = sw.distribute_tensor(tensor.requires_grad_(), source, layouts[0])
        moved = leaf.redistribute(target, layouts[1])
        moved.backward(
            sw.distribute_tensor(weights, target, random_layout(generator, target, shape))
        )
        if target.get_coordinate() is not None:
            assert_same(moved, tensor, msg=str(layouts))
        if source.get_coordinate() is not None:
            assert_same(leaf.grad, weights, msg=str(layouts))


@on_ranks(4)
def test_tensors_large_enough_for_plans_and_reductions_of_several_rounds():
    mesh = square()
    shares = torch.randn(2, 2, 1023, 700)
    for name, reduction in {"sum": torch.sum, "avg": torch.mean, "max": torch.amax}.items():
        pending = sw.DTensor.from_local(shares[mesh.get_coordinate()], mesh, [sw.Partial(name)] * 2)
        for target in ([R, R], [S1, S0], [R, S1], [sw.RaggedShard((0,), (1, 3)), R]):
            assert_same(pending.clone().redistribute(mesh, target), reduction(shares, (0, 1)))
    tensor = shares.flatten(0, 2)
    alone = sw.distribute_tensor(tensor, sw.DeviceMesh("cpu", [2]))
    assert "all_gather" in sw.describe_redistribution(alone, mesh, [R, R])
    assert_same(alone.redistribute(mesh, [R, R]), tensor)


@on_ranks(4)
def test_moves_between_slices_of_one_mesh():
    mesh = square()
    for source, target in itertools.permutations([mesh["tp"], mesh["dp"], mesh], 2):

        def move(value, target=target):
            return (
                value.redistribute(target, [S1] * target.ndim)
                if isinstance(value, sw.DTensor)
                else value
            )

        check_function(move, [counting(5, 3)], source, [[P, S0][-source.ndim :]])


@on_ranks(4)
def test_a_move_from_one_rank_reaches_every_slice():
    alone = sw.distribute_tensor(counting(4), sw.DeviceMesh("cpu", [1]))
    assert_same(alone.redistribute(square()["dp"], [S0]), counting(4))


@on_ranks(4)
def test_pending_all_and_any():
    mesh, shares = square(), torch.rand(2, 2, 50) < 0.6
    placements = [sw.Partial("all"), sw.Partial("any")]
    tensor = sw.DTensor.from_local(shares[mesh.get_coordinate()], mesh, placements)
    assert_same(tensor.redistribute(mesh, [S0, S0]), shares.all(0).any(0))
    with pytest.raises(RuntimeError, match="only for one of Bool"):
        sw.distribute_tensor(counting(2), mesh, placements)


@on_ranks(4)
def test_a_plan_prints_its_steps():
    tensor = spread(counting(8, 4), square(), [P, P])
    with sw.record_collectives() as records:
        steps = sw.describe_redistribution(tensor, placements=[R, S0]).splitlines()
    assert records == []
    assert [step.split(" (about")[0] for step in steps] == [
        "reduce_scatter (sum) over tp: [8, 4], pending sum over dp*tp -> [8 over tp, 4], pending "
        "sum over dp",
        "all_reduce (sum) over dp: [8 over tp, 4], pending sum over dp -> [8 over tp, 4]",
    ]


@on_ranks(2)
def test_distribute_tensor_takes_the_source_ranks_data():
    own = counting(3) * (dist.get_rank() + 1)
    assert_same(sw.distribute_tensor(own, line(), [S0]), counting(3))
    assert_same(sw.distribute_tensor(own, line(), src_data_rank=1), counting(3) * 2)
    assert_same(sw.distribute_tensor(own[0], line()), torch.tensor(1.0))
    assert_same(sw.DTensor.from_local(own, line(), [R], run_check=True), counting(3))


@on_ranks(2)
def test_from_local_asks_for_extents_and_is_differentiable():
    rows = counting(5, 2).split([2, 3])[dist.get_rank()].clone().requires_grad_()
    tensor = sw.DTensor.from_local(rows, line(), [S0])
    assert tensor.shape == (5, 2)
    assert tensor.mean().item() == 5.5
    tensor.square().mean().backward()
    assert_same(rows.grad, rows / 5)
    with pytest.raises(ValueError, match=r"rank 0 holds \[2, 2\] and rank 1 holds \[3, 2\]"):
        sw.DTensor.from_local(rows, line(), [S1])


@on_ranks(2)
def test_to_local_is_differentiable():
    tensor = sw.distribute_tensor(counting(3).requires_grad_(), line(), [R])
    (tensor.to_local(grad_placements=[P]) * (dist.get_rank() + 1)).sum().backward()
    assert tensor.grad.placements == (R,)
    assert_same(tensor.grad, torch.full((3,), 3.0))


@on_ranks(4)
def test_meshes():
    mesh, rank = square(), dist.get_rank()
    assert mesh["tp"].mesh.tolist() == [rank // 2 * 2, rank // 2 * 2 + 1]
    assert mesh["dp"].get_local_rank() == rank // 2
    assert mesh["tp", "dp"].mesh.tolist() == [[0, 2], [1, 3]]
    assert mesh == square()
    total = torch.tensor(rank)
    dist.all_reduce(total, group=mesh.get_group("dp"))
    assert total == 2 + 2 * (rank % 2)
    with mesh["tp"]:
        assert sw.distribute_tensor(counting(2)).device_mesh == mesh["tp"]
    with pytest.raises(RuntimeError, match="redistribute one"):
        sw.distribute_tensor(counting(2), mesh["tp"]) + sw.distribute_tensor(
            counting(2), mesh["dp"]
        )


@pytest.mark.parametrize(
    ("placements", "error", "message"),
    [
        ([S0, S0], ValueError, "needs that many placements"),
        ([sw.Shard(2)], ValueError, "does not fit a tensor of 2 dimensions"),
        (["S0"], TypeError, "expected Shardwright's Shard"),
        (sw.Layout("tp", "tp"), ValueError, "twice"),
        (sw.Layout("ep", None), ValueError, "no axis named 'ep'"),
        (sw.Layout("tp"), ValueError, "one entry for each dimension"),
        (sw.Layout(sw.Factor(axes="tp", sizes=(1, 1)), None), ValueError, "do not make up"),
        (sw.Layout(sw.AxisPart("tp", 3), None), ValueError, "does not have"),
        ([sw.RaggedShard((0,), (0, 0))], ValueError, "not all zero"),
    ],
)
@on_ranks(2)
def test_wrong_layouts(placements, error, message):
    with pytest.raises(error, match=message):
        sw.distribute_tensor(counting(4, 2), line(), placements)


@pytest.mark.parametrize(
    ("ranks", "message"), [([0, 0], "twice"), ([0, 5], "job of 2 ranks"), ([], "shape")]
)
@on_ranks(2)
def test_wrong_meshes(ranks, message):
    with pytest.raises(ValueError, match=message):
        sw.DeviceMesh("cpu", ranks)
