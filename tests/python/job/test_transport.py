"""Ranks on one host talk through shared memory, and get what Gloo would give them."""

import contextlib
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import S0, S1, P, R, assert_same, assert_same_gradients, line
from models import build, make_batch
from ranks import on_ranks
from shardwright._job import job

TYPES = [torch.float32, torch.float64, torch.complex64, torch.int32, torch.int64, torch.int8]
# From less than one element for each rank to many rounds of the shared memory.
SHAPES = [(1, 2), (7, 5), (1031, 257)]


def term_of(rank, shape, dtype):
    """Of such different sizes that another order of adding gives other bits."""
    generator = torch.Generator().manual_seed(rank)
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(-20, 20, shape, generator=generator, dtype=dtype)
    scales = 2.0 ** torch.randint(8, shape, generator=generator)
    kind = dtype if dtype.is_complex else torch.float64
    return (torch.randn(shape, generator=generator, dtype=kind) * scales).to(dtype)


def pending_sum(mesh, shape, dtype):
    return sw.DTensor.from_local(term_of(dist.get_rank(), shape, dtype), mesh, [P])


def sum_of(ranks, shape, dtype):
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return sum(term_of(rank, shape, dtype).to(wide) for rank in ranks).to(dtype)


def check_training(parallel):
    model, reference, batch = build("llama"), build("llama"), make_batch(8)
    sw.parallelize(model, batch, parallel)
    assert_same(sw.forward_backward(model, batch), (loss := reference(**batch).loss).detach())
    loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("size", [2, 3, 4])
@on_ranks(lambda size: size, transport="auto")
def test_sums_are_in_rank_order_and_half_precision_is_rounded_once(size):
    mesh = line()
    assert mesh._handle.shares_memory()
    for shape in SHAPES:
        for dtype in [*TYPES, torch.bfloat16, torch.float16]:
            expected = sum_of(range(size), shape, dtype)
            for target in [R, S0, S1] if dtype.itemsize == 2 else [R, S0]:
                actual = pending_sum(mesh, shape, dtype).redistribute(mesh, [target])
                assert torch.equal(actual.full_tensor(), expected), (shape, dtype, target)


@on_ranks(5, transport="auto", hosts=3)
def test_hosts_add_up_their_own_ranks_first():
    mesh = line()
    assert mesh._handle.shares_memory()
    assert not sw.DeviceMesh(
        "cpu", [0, 2, 4] if dist.get_rank() % 2 == 0 else [1, 3]
    )._handle.shares_memory()
    for shape in SHAPES:
        for dtype in TYPES:
            first, second, third = (sum_of(host, shape, dtype) for host in [(0, 1), (2, 3), (4,)])
            for target in (R, S0):
                actual = pending_sum(mesh, shape, dtype).redistribute(mesh, [target])
                assert torch.equal(actual.full_tensor(), first + second + third), (shape, dtype)
    for parallel in ("dp=5", "fsdp=5"):
        check_training(parallel)


@pytest.mark.parametrize("parallel", ["dp=2,tp=2", "fsdp=4", "pp=2,fsdp=2", "cp=2,dp=2"])
@on_ranks(4, transport="c10d")
def test_it_can_be_turned_off(parallel):
    assert not line()._handle.shares_memory()
    check_training(parallel)


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on_ranks(3, transport="auto", breaks_after=60)
def test_all_fall_back_to_gloo_if_the_memory_is_refused():
    with file_size_limit(4096):
        mesh = line()
    assert not mesh._handle.shares_memory()
    assert_same(pending_sum(mesh, (7, 5), torch.float64), sum_of(range(3), (7, 5), torch.float64))


@on_ranks(2, transport="auto", breaks_after=60)
def test_one_rank_can_turn_it_off_for_all():
    if dist.get_rank() == 1:
        os.environ["SHARDWRIGHT_TRANSPORT"] = "c10d"
    assert not line()._handle.shares_memory()


@on_ranks(2, transport="auto")
def test_the_memory_has_no_name_and_a_forked_child_leaves_it_alone():
    mesh = line()
    ours = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "shardwright-" in line
    ]
    assert ours
    assert all("/memfd:" in line for line in ours)
    if (child := os.fork()) == 0:
        job.current_job("cpu").communicator.close()
        os._exit(0)
    os.waitpid(child, 0)
    assert_same(pending_sum(mesh, (7, 5), torch.float32), sum_of(range(2), (7, 5), torch.float32))


def test_an_unknown_transport_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_TRANSPORT", "shm")
    with pytest.raises(ValueError, match="SHARDWRIGHT_TRANSPORT must be auto or c10d, not 'shm'"):
        job.Job(None)
