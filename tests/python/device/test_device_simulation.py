"""The simulated device is as strict as it claims, and planted faults fail the usual checks."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from accelerator import needs_simulation, on_device, on_ranks, rank_count
from checks import assert_same_gradients
from models import build, make_batch
from shardwright import _C
from training import check_step, mean_square

pytestmark = needs_simulation
# These tests leave their ranks out of step.
on_own_ranks = on_ranks(2, breaks_after=30)


def test_memory_is_its_own():
    ones = torch.ones(3, device="sim")
    for other in (torch.ones(3), torch.ones(3, device="sim:1")):
        with pytest.raises(RuntimeError, match="on the same device"):
            ones + other
    assert (ones * torch.tensor(2)).tolist() == [2, 2, 2]
    assert torch.empty(3, device="sim").isnan().all()


def test_streams_run_late():
    target = torch.zeros(3, pin_memory=True)
    with torch.sim.standing_still():
        target.copy_(torch.ones(3, device="sim"), non_blocking=True)
        event = torch.sim.current_stream().record_event()
        assert not event.query()
        assert target.tolist() == [0, 0, 0]
        event.synchronize()
        assert target.tolist() == [1, 1, 1]


def test_streams_need_ordering():
    side, ones = torch.Stream("sim"), torch.ones(3, device="sim")
    with side, pytest.raises(RuntimeError, match="reads memory without waiting"):
        ones.neg()
    side.wait_stream(torch.sim.current_stream())
    with side:
        assert ones.neg().tolist() == [-1, -1, -1]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_memory_that_is_freed_early_is_poisoned(is_recorded):
    side, target = torch.Stream("sim"), torch.zeros(3, pin_memory=True)
    with torch.sim.standing_still():
        ones = torch.ones(3, device="sim")
        side.wait_stream(torch.sim.current_stream())
        with side:
            target.copy_(ones, non_blocking=True)
        if is_recorded:
            ones.record_stream(side)
        del ones
        refusal = pytest.raises(RuntimeError, match="freed while a copy on another stream")
        with contextlib.nullcontext() if is_recorded else refusal:
            side.synchronize()
    assert (target == 1).all() if is_recorded else target.isnan().all()


def test_the_backward_pass_has_a_thread_of_its_own():
    threads, leaf = [], torch.ones(3, device="sim", requires_grad=True)
    leaf.register_hook(lambda _: threads.append(threading.get_ident()))
    leaf.sum().backward()
    assert len(threads) == 1
    assert threads[0] != threading.get_ident()


def test_host_waits_are_counted():
    with torch.sim.counting_host_waits() as waits:
        values = torch.ones(3).to("sim") * torch.ones(3).to("sim", non_blocking=True)
        values.sum().item(), values.nonzero(), values.cpu()
        torch.sim.synchronize()
    assert (waits.reads, waits.uploads, waits.synchronizations) == (3, 1, 1)


@on_own_ranks
def test_the_backend_has_nccls_limits():
    ones = torch.ones(4, device="sim")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(4))
    with pytest.raises(RuntimeError, match="cannot reduce Short"):
        dist.all_reduce(ones.short())
    with pytest.raises(RuntimeError, match="must be even"):
        dist.group.WORLD._allgather_base(torch.ones(7, device="sim"), ones)
    dist.all_reduce(torch.ones(1 + dist.get_rank(), device="sim"))
    with pytest.raises(RuntimeError, match="has met another collective"):
        torch.sim.synchronize()
    # Both send first, so neither gets to its receive.
    work = dist.isend(ones, 1 - dist.get_rank())
    dist.irecv(torch.empty_like(ones), 1 - dist.get_rank())
    torch.sim.current_stream().synchronize()
    time.sleep(0.5)
    assert not work.is_completed()


@on_own_ranks
def test_a_missing_wait_fails():
    model = sw.parallelize(build("llama"), make_batch(), "fsdp=2")
    check_step(model, build("llama"), make_batch())
    with torch.sim.omitting("waits"), pytest.raises(RuntimeError, match="without waiting for"):
        check_step(model, build("llama"), make_batch())


@on_own_ranks
def test_a_buffer_that_is_freed_early_fails():
    model = sw.parallelize(
        build("llama"), make_batch(), "fsdp=2", offload_policy=sw.CPUOffloadPolicy()
    )
    check_step(model, build("llama"), make_batch())
    with torch.sim.omitting("record_stream"), pytest.raises(RuntimeError, match="was freed while"):
        check_step(model, build("llama"), make_batch())


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x, is_swapped=False):
        names = ["second", "first"] if is_swapped else ["first", "second"]
        results = {name: getattr(self, name)(x).tanh() for name in names}
        return results["first"] + 2 * results["second"]


@pytest.mark.parametrize("swaps", [False, True])
@on_ranks(2)
def test_collectives_that_are_swapped_on_one_rank_fail(swaps):
    style = sw.RowwiseParallel(input_layouts=sw.Replicate())
    mesh = sw.init_device_mesh("sim", (2,))
    model = sw.parallelize_module(TwoBranches().to("sim"), mesh, {"first": style, "second": style})
    reference, rows = TwoBranches(), torch.randn(5, 4)
    mean_square(model(rows.to("sim"), swaps and dist.get_rank() == 1)).backward()
    mean_square(reference(rows)).backward()
    with pytest.raises(AssertionError, match="is off by") if swaps else contextlib.nullcontext():
        assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_tensor_that_is_left_on_the_cpu_fails():
    model = sw.parallelize(build("gpt2"), make_batch(), "tp=2")
    check_step(model, build("gpt2"), make_batch())
    model.transformer.ln_f.register_forward_hook(lambda _, __, output: output * torch.ones(32))
    with pytest.raises(RuntimeError, match="on the same device"):
        check_step(model, build("gpt2"), make_batch())


@pytest.mark.sweep(6)
@pytest.mark.parametrize("blocks", [4, 12])
@pytest.mark.parametrize(
    "parallel",
    ["dp=2", "fsdp=2", "tp=2", "pp=2", "cp=2", "fsdp=2,ep=2", "pp=2,fsdp=2", "fsdp=2,tp=2"],
)
@on_ranks(rank_count)
def test_a_warm_step_lets_the_host_run_ahead(parallel, blocks):
    has_experts = "ep" in parallel
    model = build("mixtral" if has_experts else "llama", num_hidden_layers=blocks)
    sw.parallelize(model, make_batch(), parallel)
    sw.attend_by_document(model)
    micro_batch = 1 if "dp" in parallel else 2
    sw.forward_backward(model, make_batch(), micro_batch=micro_batch)
    # Two micro-batches each read every layer's counts of tokens.
    counts = 2 * blocks * has_experts
    for style in ("plain", "padded", "packed"):
        batch = make_batch(style=style)
        # The first step with a new kind of arguments captures the model, and so is not warm.
        sw.forward_backward(model, batch, micro_batch=micro_batch)
        # A mask or positions that are on the device come to the host in one read.
        for given, reads in ((batch, 0), (on_device(batch), style != "plain")):
            before = _C.agreement_count()
            with torch.sim.counting_host_waits() as waits:
                sw.forward_backward(model, given, micro_batch=micro_batch)
            found = waits.reads - counts, waits.uploads, waits.synchronizations
            assert found == (reads, 0, 0), (style, waits)
            assert _C.agreement_count() - before <= 2


def host_waits_of_a_step(model, length):
    batch = on_device(make_batch(length=length))
    with torch.sim.counting_host_waits() as waits:
        sw.forward_backward(model, batch, micro_batch=1)
    return waits


@on_ranks(2)
def test_a_payload_that_grows_stays_on_the_device():
    model = sw.parallelize(build("llama"), make_batch(), "pp=2")
    _, usual, grown = (host_waits_of_a_step(model, length) for length in (8, 8, 16))
    assert grown == usual


@on_ranks(2)
def test_offload_makes_no_blocking_copies():
    def waits_with(**options):
        model = sw.parallelize(build("llama"), make_batch(), "fsdp=2", **options)
        waits = [host_waits_of_a_step(model, 8) for _ in range(2)][-1]
        return waits.reads, waits.uploads

    offloads = {"offload_policy": sw.CPUOffloadPolicy(), "offload_activations": True}
    # The host scales the gradients that it holds, and reads the factor.
    assert waits_with() == (0, 0)
    assert waits_with(**offloads) == (1, 0)


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_batches_on_the_device_are_compared(parallel):
    model, batch = sw.parallelize(build("llama"), make_batch(), parallel), make_batch()
    reference = build("llama")
    check_step(model, reference, batch)
    for style in ("plain", "padded"):
        other = make_batch(style=style)
        other["input_ids"][-1, -1] = 3 + dist.get_rank()
        with pytest.raises(ValueError, match="different values for the batch's 'input_ids'"):
            sw.forward_backward(model, on_device(other))
    with pytest.raises(ValueError, match="different values"):
        model(**on_device(other))
    assert_same_gradients(model, reference)
    reference(**batch).loss.backward()
    sw.forward_backward(model, on_device(batch) if dist.get_rank() else batch)
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_the_device_digests_any_tensor_as_the_host_does():
    job = sw.init_device_mesh("sim", (2,))._handle
    whole = [torch.randn(5, 3), torch.rand(13) < 0.5, torch.arange(9).short(), torch.tensor(2j)]

    def differs(tensors):
        moved = [
            tensor.to("sim") if dist.get_rank() and index != 2 else tensor
            for index, tensor in enumerate(tensors)
        ]
        views = [moved[0].t(), moved[1][3:11], moved[2], moved[3].conj(), moved[0][:0]]
        return _C.BatchDigest(job, b"", views).differs_between_ranks("a test")

    assert not differs(whole)
    assert differs([whole[0].flip(0) if dist.get_rank() else whole[0], *whole[1:]])
