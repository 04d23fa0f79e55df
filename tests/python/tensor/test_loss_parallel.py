import asyncio
import itertools
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardwright as sw
from checks import S0, S1, S2, P, R, assert_same, check_function, kinds, line, square
from ranks import on_ranks

TARGET = torch.tensor([0, 5, 2, 3])


def check_loss(shape, mesh, placements, target, target_layout=None, **options):
    check_function(
        lambda logits, target: F.cross_entropy(logits, target, **options),
        [torch.randn(shape) * 3, target],
        mesh,
        [placements, target_layout],
    )


def split_logits(placement=S1):
    return sw.distribute_tensor(torch.randn(4, 6, requires_grad=True), line(), [placement])


@pytest.mark.parametrize("shape", [(7,), (4, 6), (3, 5, 2), (2, 7, 3, 2)])
@on_ranks(2)
def test_every_option(shape):
    dim = min(1, len(shape) - 1)
    indices = torch.randint(shape[dim], shape[:dim] + shape[dim + 1 :])
    targets = [(indices, {}), (indices, {"ignore_index": 1}), (torch.rand(shape).softmax(dim), {})]
    for (target, options), weight, smoothing, reduction in itertools.product(
        targets, [None, torch.rand(shape[dim])], [0.0, 0.1], ["mean", "sum", "none"]
    ):
        options = {
            **options,
            "weight": weight,
            "label_smoothing": smoothing,
            "reduction": reduction,
        }
        with sw.loss_parallel():
            check_loss(shape, line(), [sw.Shard(dim)], target, **options)
        check_loss(shape, line(), [S0], target, **options)


@on_ranks(4)
def test_two_axes():
    target = torch.tensor([[0, 5], [-100, 1], [2, 2]])
    for placements in itertools.product([R, S0, S1, S2, P], repeat=2):
        check_loss(
            (3, 6, 2), square(), placements, target, label_smoothing=0.2, weight=torch.rand(6)
        )
    with sw.loss_parallel(square()["tp"]):
        check_loss((4, 6), square(), [S0, S1], TARGET)
        check_loss((4, 6), square(), [S0, S1], TARGET, [S0, R])
        check_loss((4, 6), square(), [S0, S1], torch.rand(4, 6), [S1, S0])


@on_ranks(2)
def test_ignored_targets():
    for placement, target in itertools.product([S0, S1], [[-100, -100, 2, 3], [-100] * 4]):
        check_loss((4, 6), line(), [placement], torch.tensor(target))
        check_loss((4, 6), line(), [placement], torch.tensor(target), [S0])


@on_ranks(4)
def test_a_rank_with_no_classes():
    with sw.loss_parallel():
        check_loss((4, 5), line(), [S1], TARGET % 5)
        check_loss((4, 5), line(), [S1], TARGET % 5, label_smoothing=0.1, weight=torch.rand(5))
        check_loss((4, 5), line(), [S1], torch.rand(4, 5))


@on_ranks(2)
def test_a_target_out_of_range_stops_every_rank():
    for placement, bad in itertools.product([S0, S1], [9, -1]):
        target = torch.tensor([0, bad, 2, 3])
        for given in (target, sw.distribute_tensor(target, line(), [S0])):
            with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
                F.cross_entropy(split_logits(placement), given)


@on_ranks(2)
def test_extreme_logits():
    logits = torch.randn(4, 6) + 1e4
    logits[0, 3:] = -torch.inf
    logits[1, 0] = -torch.inf
    check_function(F.cross_entropy, [logits, TARGET], line(), [[S1], None])


@pytest.mark.parametrize("peak", [5, 30001])
@on_ranks(4)
def test_a_large_vocabulary_rounds_as_in_one_process(peak):
    # One process loses about 1e-4 of this sum, and a more exact result would not match it.
    logits = torch.randn(4, 50257) / 4 - 17.2
    logits[:, peak] = 0
    split = sw.distribute_tensor(logits.requires_grad_(), line(), [S1])
    with sw.record_collectives() as records:
        for tensor in (logits, split):
            F.cross_entropy(tensor, TARGET, reduction="sum").backward()
    assert kinds(records) == ["all_gather", "all_reduce"]
    assert_same(split.grad, logits.grad, rtol=0, atol=2e-6)


@on_ranks(2)
def test_half_precision_is_summed_in_fp32():
    logits, target = torch.randn(4, 3000).bfloat16(), TARGET * 500
    loss = F.cross_entropy(sw.distribute_tensor(logits, line(), [S1]), target)
    assert_same(loss, F.cross_entropy(logits.float(), target).bfloat16())


@pytest.mark.parametrize("probabilities", [False, True])
@on_ranks(2)
def test_one_small_collective_forward_and_none_backward(probabilities):
    logits = sw.distribute_tensor(torch.randn(4, 600, requires_grad=True), line(), [S1])
    target = torch.rand(4, 600) if probabilities else TARGET
    with sw.loss_parallel(line()), sw.record_collectives() as records:
        loss = F.cross_entropy(logits, target, label_smoothing=0.1)
        loss.item()
        loss.backward()
    assert records == [("all_gather", (0, 1), 2 * 4 * 4 * 4)]
    assert logits.grad.placements == (S1,)


@on_ranks(4)
def test_log_softmax_with_nll_loss():
    weight = torch.rand(5)
    for placements, reduction in itertools.product([[S1, S1], [S0, S1], [S0, R]], ["mean", "none"]):

        def loss(logits, reduction=reduction):
            return F.nll_loss(
                logits.log_softmax(1), TARGET % 5, weight, ignore_index=2, reduction=reduction
            )

        check_function(loss, [torch.randn(4, 5)], square(), [placements])
    logits = split_logits()
    with sw.loss_parallel(), sw.record_collectives() as records:
        F.nll_loss(F.log_softmax(logits, 1), TARGET).item()
    assert kinds(records) == ["all_gather", "all_reduce"]


@on_ranks(4)
def test_logits_that_are_not_split_as_expected():
    mesh = square()
    for placements, expected in [([R, R], None), ([R, S0], mesh["tp"]), ([S1, R], mesh["tp"])]:
        # The same call outside the context comes first, so a stale decision would show.
        check_loss((4, 6), mesh, placements, TARGET)
        with sw.loss_parallel(expected), pytest.raises(ValueError, match="expects the classes"):
            check_loss((4, 6), mesh, placements, TARGET)
        with (
            sw.loss_parallel(expected, strict=False),
            pytest.warns(UserWarning, match="general path"),
        ):
            check_loss((4, 6), mesh, placements, TARGET)
        check_loss((4, 6), mesh, placements, TARGET)


def test_the_context_nests_and_is_restored_after_an_exception():
    assert not sw.is_loss_parallel_active()
    with sw.loss_parallel():
        with pytest.raises(KeyError), sw.loss_parallel():
            raise KeyError(sw.get_loss_parallel_count())
        with sw.loss_parallel():
            assert sw.get_loss_parallel_count() == 2
        assert sw.get_loss_parallel_count() == 1
        assert sw.is_loss_parallel_active()
    assert sw.get_loss_parallel_count() == 0


@on_ranks(2)
def test_the_context_is_local_to_the_thread_and_the_task():
    logits, seen = split_logits(R), []

    def elsewhere():
        F.cross_entropy(logits, TARGET)
        seen.append(sw.get_loss_parallel_count())

    with sw.loss_parallel():
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    async def inside():
        with sw.loss_parallel():
            await asyncio.sleep(0)
            with pytest.raises(ValueError, match="expects the classes"):
                F.cross_entropy(logits, TARGET)

    async def outside():
        elsewhere()

    async def both():
        await asyncio.gather(inside(), outside())

    asyncio.run(both())
    assert seen == [0, 0], dist.get_rank()
