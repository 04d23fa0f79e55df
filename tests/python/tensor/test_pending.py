"""Pending reductions where shares and their sum do not behave alike."""

import torch
import torch.nn.functional as F

import shardwright as sw
from checks import S0, S1, P, R, assert_same, check_function, counting, line, spread
from ranks import on_ranks


def summed(shares, dtype=torch.float32):
    return sw.DTensor.from_local(
        torch.tensor([shares[line().get_local_rank()]], dtype=dtype), line(), [P]
    )


@on_ranks(2)
def test_shares_are_not_narrowed_or_scaled_in_half_precision():
    assert summed([70000, -69999]).half().item() == 1
    assert summed([1001, -1000]).bfloat16().item() == 1
    assert summed([0, 0], torch.bfloat16).copy_(summed([1001, -1000])).item() == 1
    assert (summed([100, -99], torch.half) * 1000).item() == 1000
    assert summed([1, 2], torch.bfloat16).float().placements == (P,)


@on_ranks(2)
def test_integers_wrap_around_before_they_are_promoted():
    for function in [
        lambda x: x / 1,
        torch.sum,
        lambda x: x + x.long(),
        lambda x: torch.cat([x, x.long()]),
    ]:
        assert_same(
            function(summed([200, 100], torch.uint8)),
            function(torch.tensor([44], dtype=torch.uint8)),
        )


@on_ranks(2)
def test_a_remembered_sum_serves_no_view_of_another_dtype():
    tensor = spread(counting(3, 2), line(), [P])
    tensor.exp()
    assert_same(torch.view_as_complex(tensor).abs(), counting(3, 2).norm(dim=1))


@on_ranks(2)
def test_second_derivatives_through_a_pending_result():
    ids = torch.tensor([0, 3, 1, 3])
    product = sw.local_map(lambda x: x @ x.T, [P], ([S1],), redistribute_inputs=True)
    both = sw.local_map(
        lambda x, y: (x @ y.T, y.sin()), ([S0], [R]), ([S0], [R]), redistribute_inputs=True
    )
    for inner, layouts in [
        (lambda x: F.embedding(ids, x), [S0, S1]),
        (lambda x: F.cross_entropy(x, ids), [S0]),
        (lambda x: F.nll_loss(x, ids), [S0, S1]),
        (product, [R, S1]),
        (lambda x: sum(part.sum() for part in both(x[:2], x[2:])), [R]),
    ]:

        def slope(x, inner=inner):
            return torch.autograd.grad(inner(x).sum() ** 2, x, create_graph=True)

        for layout in layouts:
            check_function(slope, [torch.randn(4, 6, dtype=torch.float64)], line(), [[layout]])
