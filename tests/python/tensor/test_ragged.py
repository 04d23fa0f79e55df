"""Ragged tensors take pointwise operators, norms and optimizers without being gathered."""

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from checks import S1, R, assert_same, check_function, kinds, line, square
from ranks import on_ranks

CELLS = sw.RaggedShard((0, 1), (3, 0, 4, 2))
ROWS = sw.RaggedShard((0,), (1, 2))


@on_ranks(4)
def test_pointwise_operators_need_no_collective():
    for mesh, placements in [(line(), [CELLS]), (square(), [ROWS, S1])]:
        plain = torch.randn(5, 4, 3)
        ragged = sw.distribute_tensor(plain, mesh, placements)
        for other in [
            torch.randn(shape) for shape in [(5, 4, 3), (3,), (5, 1, 1), (4, 1), (1, 1, 1), ()]
        ]:
            with sw.record_collectives() as records:
                result = torch.where(
                    other > ragged, other * ragged.exp(), ragged.clone().add_(other)
                )
            assert records == []
            assert result.placements == ragged.placements
            assert_same(result, torch.where(other > plain, other * plain.exp(), plain + other))
            check_function(torch.mul, [other, plain], mesh, [None, placements])


@on_ranks(4)
def test_a_memory_format_is_honoured():
    plain = torch.randn(2, 4, 3, 3)
    changed = sw.distribute_tensor(plain, line(), [CELLS]).contiguous(
        memory_format=torch.channels_last
    )
    assert_same(changed.permute(0, 2, 3, 1).view(-1), plain.permute(0, 2, 3, 1).flatten())


@on_ranks(4)
def test_norms_send_one_number():
    plain = torch.randn(5, 4, 3)
    ragged = sw.distribute_tensor(plain, line(), [CELLS])
    norms = [
        lambda x, order=order: torch.linalg.vector_norm(x, order, keepdim=True)
        for order in (0, 1, 2, 3, torch.inf, -torch.inf)
    ]
    for function in [
        *norms,
        torch.sum,
        torch.mean,
        torch.max,
        torch.var,
        lambda x: F.mse_loss(x, x * x),
    ]:
        with sw.record_collectives() as records:
            assert_same(function(ragged), function(plain))
        assert {(record.kind, record.bytes) for record in records} == {("all_reduce", 4)}


@on_ranks(4)
def test_other_operators_move_only_the_ends_of_a_range():
    plain, weight = torch.randn(50, 8), torch.randn(8)
    ragged = sw.distribute_tensor(plain, line(), [CELLS])
    with sw.record_collectives() as records:
        result = F.layer_norm(ragged, (8,), weight)
    assert [record.bytes < 8 * 4 for record in records] == [True]
    assert_same(result, F.layer_norm(plain, (8,), weight))
    check_function(
        lambda x, w: (F.rms_norm(x, (8,), w), x @ w, x.norm(dim=1)),
        [plain, weight],
        line(),
        [[CELLS], [R]],
    )


@pytest.mark.parametrize("mode", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad"])
@on_ranks(4)
def test_optimizers_and_clipping(name, mode):
    plain = [torch.randn(shape).requires_grad_() for shape in [(5, 4, 3), (2, 1)]]
    ragged = [sw.distribute_tensor(tensor, line(), [CELLS]) for tensor in plain]
    options = {"lr": 0.1, "weight_decay": 0.1} | mode | ({"momentum": 0.9} if name == "SGD" else {})
    for parameters in (plain, ragged):
        optimizer = getattr(torch.optim, name)(parameters, **options)
        for _ in range(3):
            optimizer.zero_grad()
            sum(parameter.sin().sum() for parameter in parameters).backward()
            with sw.record_collectives() as records:
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
    assert kinds(records) == ["all_reduce"]
    for ours, theirs in zip(ragged, plain, strict=True):
        assert ours.placements == ours.grad.placements == (CELLS,)
        assert_same(ours, theirs)
