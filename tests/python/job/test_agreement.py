"""`agree` on real ranks: what it joins, whom it connects, and how it fails."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from ranks import on_ranks
from shardwright import _C
from shardwright._job.agreement import agree, expect_same, from_first, gather_json
from shardwright._job.job import current_job

both_transports = pytest.mark.parametrize("transport", ["auto", "c10d"])


def everyone():
    return current_job("cpu").communicator, list(range(dist.get_world_size()))


@both_transports
@on_ranks(5, hosts=3, transport=lambda transport: transport)
def test_votes_are_joined_over_hosts(transport):
    (job, ranks), rank = everyone(), dist.get_rank()
    long_text, count = bytes(range(256)) * 9000, _C.agreement_count()
    outcome = agree(
        job,
        ranks[::-1] if rank % 2 else ranks,
        "a test",
        flags=[1 << rank, rank == 4],
        sums=[rank, 2**62, 7][: 2 + (rank == 3)],
        maxima=[-1 - rank, rank],
        text={1: long_text, 4: b"later"}.get(rank, b""),
        failure={3: "no file \udcff", 4: "later"}.get(rank),
        gathered=[b"\xff" * rank] * (rank % 3),
    )
    assert (outcome.flags, outcome.sums, outcome.maxima) == ([31, 1], [10, 2**62, 7], [-1, 4])
    assert outcome.sums_before[::2] == [sum(range(rank)), 7 * (rank > 3)]
    assert outcome.text == long_text
    assert (outcome.failure, outcome.failed_rank) == ("no file \\udcff", 3)
    assert outcome.failure_count == 2
    assert outcome.gathered == [b"\xff", b"\xff\xff", b"\xff\xff", b"\xff" * 4]
    assert agree(job, [rank], "alone", sums=[3]).sums == [3]
    assert _C.agreement_count() == count + 1
    # Around the size at which a message takes a second transfer.
    for size in range(400, 460):
        assert agree(job, ranks, "a test", text=b"x" * size).text == b"x" * size
    with pytest.raises(ValueError, match="include this one"):
        agree(job, [(rank + 1) % 5], "a test")


@on_ranks(5, hosts=3, breaks_after=60)
def test_a_rank_connects_only_to_its_branches():
    agree(*everyone(), "a test")
    made = {ranks for ranks, _ in current_job("cpu").made_groups()}
    assert made == {ranks for ranks in [(0, 1), (2, 3), (0, 2, 4)] if dist.get_rank() in ranks}


@both_transports
@on_ranks(5, hosts=3, transport=lambda transport: transport)
def test_threads_agree_side_by_side(transport):
    job, ranks = everyone()
    agree(job, ranks, "the first")

    def count_up(scale):
        for turn in range(30):
            outcome = agree(job, ranks, f"thread {scale}", sums=[scale * turn] * (4 * turn + 1))
            assert outcome.sums == [5 * scale * turn] * (4 * turn + 1)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(count_up, [1, 2, 3]))


@on_ranks(5, hosts=3)
def test_the_forms_built_on_it():
    (job, ranks), rank = everyone(), dist.get_rank()
    assert from_first(job, ranks, "a test", lambda: {"rank": rank}) == {"rank": 0}
    with pytest.raises(KeyError, match="missing"):
        from_first(job, ranks, "a test", lambda: {}["missing"])
    with pytest.raises((TypeError, pickle.PicklingError), match="pickle"):
        from_first(job, ranks, "a test", threading.Lock)
    assert gather_json(job, ranks, "a test", [[rank]] * (rank % 2)) == [[1], [3]]
    compared = [b"same", b"%d" % (rank == 4), None if rank % 2 else b"even", None][
        : 4 - (rank == 0)
    ]
    assert agree(job, ranks, "a test", compared=compared).differs == [False, True, False, False]
    expect_same(job, ranks, "a test", "same" * (rank > 0), str)
    with pytest.raises(ValueError, match=r"^3 is not 2$"):
        expect_same(job, ranks, "a test", str(max(rank, 2)), lambda first: f"{rank} is not {first}")


@both_transports
@on_ranks(4, hosts=2, breaks_after=4, transport=lambda transport: transport)
def test_ranks_in_different_agreements_are_reported(transport):
    agree(*everyone(), "the first")
    with pytest.raises(dist.DistBackendError) as caught:
        agree(*everyone(), "saving" if dist.get_rank() == 3 else "a step", sums=[1])
    assert "ranks [0, 1, 2]: in the agreement on a step" in str(caught.value)
    assert "rank 3: in the agreement on saving" in str(caught.value)


@both_transports
@on_ranks(4, hosts=2, breaks_after=1000, dying=3, transport=lambda transport: transport)
def test_a_death_reaches_ranks_that_were_not_connected_to_it(transport):
    agree(*everyone(), "the first")
    dist.barrier()
    if dist.get_rank() == 3:
        os._exit(1)
    with pytest.raises(dist.DistBackendError, match="no answer from rank 3") as caught:
        agree(*everyone(), "a step")
    assert "rank 3: not in a Shardwright call" in str(caught.value)


@on_ranks(4, hosts=2, breaks_after=60)
def test_ranks_learn_whether_all_have_failed():
    job, ranks = everyone()
    job.join_host_group(ranks)
    assert job.end_job_unless_all_fail(ranks, "all have raised")
    if dist.get_rank() == 3:
        assert not job.end_job_unless_all_fail(ranks, "raised alone")
        return
    with pytest.raises(dist.DistBackendError, match="rank 3: raised alone"):
        agree(job, ranks, "a step")


def test_ranks_far_from_the_first_learn_the_prefix_of_each_attempt():
    store, count, limit = dist.HashStore(), 70, timedelta(minutes=1)

    def attempt():
        with ThreadPoolExecutor(count) as threads:
            return set(
                threads.map(
                    lambda rank: _C.agree_on_prefix(store, rank, count, limit), range(count)
                )
            )

    first, second = attempt(), attempt()
    assert len(first) == len(second) == 1
    assert first != second


@on_ranks(5, hosts=3)
def test_a_pipeline_in_two_orders_is_refused():
    ranks = [0, 1, 2, 4, 3] if dist.get_rank() == 0 else list(range(5))
    stage = sw.PipelineStage(torch.nn.Identity(), dist.get_rank(), 5, "cpu", group=ranks)
    with pytest.raises(ValueError, match=r"different orders:\n  rank 0: \[0, 1, 2, 4, 3\]"):
        sw.ScheduleGPipe(stage, 1, transport="edges").eval(torch.ones(1))
