"""What users add: rules, local regions and autograd functions."""

import itertools

import pytest
import torch

import shardwright as sw
from checks import S0, S1, P, R, assert_same, check_function, counting, line, square
from ranks import on_ranks


def custom_operator(name, function, schema):
    """Its kernel reads memory, as an extension's would, so it cannot take a distributed tensor."""

    def kernel(*arguments):
        assert not any(isinstance(argument, sw.DTensor) for argument in arguments)
        return function(*arguments)

    return torch.library.custom_op(f"extensions::{name}", kernel, mutates_args=(), schema=schema)


@on_ranks(4)
def test_a_rule_splits_a_custom_operator_forward_and_backward():
    scale = custom_operator("scale", lambda x, w: x * w, "(Tensor x, Tensor w) -> Tensor")
    gradients = custom_operator(
        "scale_backward",
        lambda g, x, w: (g * w, (g * x).sum(0)),
        "(Tensor g, Tensor x, Tensor w) -> (Tensor, Tensor)",
    )
    scale.register_autograd(
        lambda context, gradient: gradients(gradient, *context.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    sw.register_rule(scale, "rc,c->rc")
    sw.register_rule(torch.ops.extensions.scale_backward, "rc,rc,c->rc,c")
    for placements in itertools.product([R, S0, S1, P], repeat=2):
        check_function(scale, [torch.randn(3, 5), torch.randn(5)], square(), [placements, [R, S0]])
    rows = sw.distribute_tensor(counting(4, 2), line(), [S0])
    with sw.record_collectives() as records:
        results = gradients(rows, rows, torch.ones(2))
    assert records == []
    assert [result.placements for result in results] == [(S0,), (P,)]


@on_ranks(2)
def test_a_rule_that_depends_on_the_call_and_replaces_the_last():
    peak = custom_operator("peak", lambda x, dim: x.amax(dim), "(Tensor x, int dim) -> Tensor")
    rows = sw.distribute_tensor(counting(4, 2), line(), [S0])
    seen = []

    def rule(shape, dim):
        seen.append((shape, dim))
        return {0: "ab->b", 1: "ab->a"}.get(dim)

    sw.register_rule("extensions::peak", rule, reduce="max")
    assert [peak(rows, dim).placements for dim in (0, 1, 0)] == [
        (sw.Partial("max"),),
        (S0,),
        (sw.Partial("max"),),
    ]
    assert seen == [((4, 2), 0), ((4, 2), 1)]
    assert_same(peak(rows, 0), counting(4, 2).amax(0))

    # In torch 2.11, torch.ops by itself prints C++'s warnings, and does not raise them.
    class Peak(torch.autograd.Function):
        forward = staticmethod(lambda _, x: peak(x, -1))

    with pytest.warns(UserWarning, match="no rule for this call of extensions::peak"):
        assert_same(Peak.apply(rows), counting(4, 2).amax(-1))

    peak.register_fake(lambda x, dim: x.amax(dim))
    sw.register_rule(peak, "*->*")
    assert peak(rows, 0).placements == (R,)


@on_ranks(2)
def test_a_rule_for_an_operator_that_only_writes():
    @torch.library.custom_op("extensions::shift", mutates_args=("x",))
    def shift(x: torch.Tensor, by: torch.Tensor) -> None:
        x.numpy()[:] += by.numpy()

    sw.register_rule(shift, "rc,c->")
    columns = sw.distribute_tensor(counting(2, 4), line(), [S1])
    shift(columns, counting(4))
    assert_same(columns, counting(2, 4) + counting(4))


@on_ranks(2)
def test_a_rule_for_one_of_pytorchs_operators():
    sw.register_rule("aten::linalg_ldl_factor_ex", "...NN->...NN,...N,...")
    matrices = torch.randn(4, 3, 3)
    factors = torch.linalg.ldl_factor(sw.distribute_tensor(matrices, line(), [S0]))
    assert factors.LD.placements == (S0,)
    assert_same(factors.LD, torch.linalg.ldl_factor(matrices).LD)


@pytest.mark.parametrize(
    ("operator", "rule", "error", "message"),
    [
        ("aten::nothing", "a->a", ValueError, "no operator named"),
        ("aten::trace", "ab", ValueError, "needs an arrow"),
        ("aten::trace", "ab,c->", ValueError, "needs 1 and 1"),
        ("aten::trace", "ab->c", ValueError, "no operand"),
        ("aten::trace", 3, TypeError, "a string or a function"),
        ("aten::t", "ab->ba", ValueError, "is a view"),
        ("aten::poisson", "a->a", ValueError, "draws random numbers"),
        ("aten::linear", "mk,nk,n->mn", ValueError, "made of other operators"),
        ("aten::equal", "a,a->", ValueError, "other than single tensors"),
        (torch.trace, "ab->", TypeError, "use local_map"),
    ],
)
@on_ranks(2)
def test_wrong_rules(operator, rule, error, message):
    with pytest.raises(error, match=message):
        sw.register_rule(operator, rule)


def on_shards(function):
    def checked(*arguments):
        assert not any(isinstance(argument, sw.DTensor) for argument in arguments)
        return function(*arguments)

    return checked


@on_ranks(4)
def test_local_map_sums_the_gradients_of_replicated_inputs():
    def layer(x, w, scale):
        return (x @ w).tanh() * scale, (x @ w).sum(), w.sin(), "note"

    mapped = sw.local_map(
        on_shards(layer),
        ([S0, S1], [P, P], [R, S1], None),
        ([S0, R], [R, S1], None),
        redistribute_inputs=True,
    )
    tensors = [torch.randn(5, 3), torch.randn(3, 7), torch.randn(())]
    for layouts in ([[S0, R], [R, S1], [R, R]], [[P, S1], [S0, S0], None]):
        check_function(lambda *inputs: mapped(*inputs)[:3], tensors, square(), layouts)


@on_ranks(2)
def test_local_map_with_a_collective_of_its_own():
    mesh = line()

    @sw.local_map(out_placements=[R], in_placements=([S0],), in_grad_placements=([S0],))
    def total(shard, *, factor):
        others = shard.detach().sum()
        torch.distributed.all_reduce(others, group=mesh.get_group())
        return (others + shard.sum() - shard.sum().detach()) * factor

    leaf = sw.distribute_tensor(counting(5).requires_grad_(), mesh, [S0])
    result = total(leaf, factor=2)
    result.backward()
    assert result.item() == 30
    assert_same(leaf.grad, torch.full((5,), 2.0))


@on_ranks(2)
def test_local_map_refuses_what_does_not_fit():
    rows = sw.distribute_tensor(counting(4, 2), line(), [S0])
    for arguments, message in [
        (([S0], ([S1],)), "redistribute_inputs=True"),
        (([S0], ([S0], [S0])), "has 2 entries, but the function got 1"),
        ((([S0], [S0]),), "has 2 entries, but the function gave 1"),
        (([S0, R],), "one placement for each axis"),
        ((None,), "None for a Tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.local_map(torch.exp, *arguments)(rows)


class ScaledSwish(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * x.sigmoid() * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        gate = x.sigmoid()
        return gradient * weight * gate * (1 + x * (1 - gate)), (gradient * x * gate).sum(0)


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


@on_ranks(2)
def test_users_autograd_functions():
    def function(x, weight):
        return DoubleInPlace.apply(ScaledSwish.apply(x, weight * 3))

    for layouts in itertools.product([[S0], [S1], [P], None], [[R], [S0], None]):
        check_function(function, [torch.randn(5, 3), torch.randn(3)], line(), layouts)


@on_ranks(2)
def test_local_map_refuses_a_weight_that_would_get_only_a_share_of_its_gradient():
    x, plain = sw.distribute_tensor(torch.randn(4, 3), line(), [S0]), torch.ones(3).requires_grad_()
    replicated, split = (
        sw.distribute_tensor(torch.ones(shape).requires_grad_(), line(), [placement])
        for shape, placement in [((3,), R), ((4, 3), S0)]
    )
    for function in (lambda rows: rows * plain.exp(), lambda rows: rows * replicated.to_local()):
        with pytest.raises(ValueError, match="Pass it by position"):
            sw.local_map(function, [S0])(x)
    sw.local_map(lambda rows: rows * split.to_local(), [S0])(x).sum().backward()
    assert_same(split.grad, x.full_tensor())
