"""No silent wait: when ranks disagree or one is gone, all stop and say who was where."""

import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import S0, S1, P, R, assert_same, assert_same_gradients, counting, line, spread, square
from models import build, make_batch
from ranks import on_ranks
from shardwright._job.agreement import agree
from shardwright._job.job import current_job
from training import Network, mean_square

TIMEOUT = 3
# Longer than a test may take, so only a deadlock that is noticed passes.
LONG_TIMEOUT = 1800


def on_both_transports(size, **options):
    on_one = on_ranks(size, transport=lambda transport: transport, **options)
    return lambda test: pytest.mark.parametrize("transport", ["auto", "c10d"])(on_one(test))


@on_both_transports(2, breaks_after=TIMEOUT)
def test_full_tensor_on_one_rank_only(transport):
    tensor = sw.distribute_tensor(counting(4, 2), line(), [S0])
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 1:
        store.wait(["rank 0 has failed"], timedelta(minutes=1))
    with pytest.raises(dist.DistBackendError) as caught:
        tensor.full_tensor() if dist.get_rank() == 0 else tensor.sum().item()
    store.set("rank 0 has failed", "")
    assert "rank 0: in all_gather over tp: [4 over tp, 2] -> [4, 2]" in str(caught.value)
    assert "for full_tensor" in str(caught.value)
    assert "rank 1: not in a Shardwright call" in str(caught.value)
    with pytest.raises(dist.DistBackendError, match="rank 0: in all_gather"):
        tensor.full_tensor()


@on_both_transports(4, breaks_after=TIMEOUT)
def test_ranks_in_different_calls(transport):
    small, large = (spread(counting(rows, 2), line(), [P]) for rows in (4, 400))
    with pytest.raises(dist.DistBackendError) as caught:
        (large if dist.get_rank() == 2 else small).exp()
    assert "ranks [0, 1, 3]: in all_reduce (sum) over tp: [4, 2]" in str(caught.value)
    assert "rank 2: in all_reduce (sum) over tp: [400, 2]" in str(caught.value)
    assert "for aten::exp" in str(caught.value)


@on_both_transports(4, breaks_after=60, dying=3)
def test_a_rank_dies(transport):
    tensor = sw.distribute_tensor(counting(4, 2), square(), [S0, S1])
    dist.barrier()
    if dist.get_rank() == 3:
        os._exit(1)
    with pytest.raises(dist.DistBackendError) as caught:
        tensor.full_tensor()
    assert "ranks [0, 1, 2]: in all_gather over dp*tp" in str(caught.value)
    assert "rank 3: not in a Shardwright call" in str(caught.value)


@on_ranks(3, breaks_after=TIMEOUT)
def test_a_mesh_that_one_member_never_makes():
    line()
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match=r"rank 0: in the making of .*\[0, 2\]"):
            sw.DeviceMesh("cpu", [0, 2])


@pytest.mark.parametrize(
    ("transport", "next_call"),
    [("auto", "step"), ("c10d", "step"), ("auto", "sum"), ("auto", "save")],
)
@on_ranks(2, breaks_after=LONG_TIMEOUT, transport=lambda transport, **_: transport)
def test_a_read_on_one_rank_ends_in_an_error_on_all(transport, next_call, tmp_path):
    batch, pending = {"x": torch.ones(4, 4)}, spread(counting(4), line(), [P]).sum()
    model = sw.parallelize(Network(), batch, "fsdp=2") if next_call == "step" else None
    split = sw.distribute_tensor(counting(4), line(), [S0])
    calls = {
        "step": lambda: sw.forward_backward(model, batch, mean_square),
        "sum": split.full_tensor,
        "save": lambda: sw.save({"split": split}, tmp_path / "saved"),
    }
    with pytest.raises(RuntimeError, match=r"(?s)print on one.*rank 0: in all_reduce.*rank 1: in"):
        pending.item() if dist.get_rank() == 0 else calls[next_call]()


@on_ranks(3, breaks_after=LONG_TIMEOUT)
def test_a_wait_for_a_rank_that_has_finished():
    line()
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match=r"(?s)can never end.*in the making of"):
            sw.DeviceMesh("cpu", [0, 2])
    else:
        current_job("cpu").close()


@on_ranks(4)
def test_a_slow_rank_is_not_accused():
    job, rank = current_job("cpu").communicator, dist.get_rank()
    tensor = sw.distribute_tensor(counting(4, 2), square(), [R, S0])
    agree(job, range(4), "a step")
    # The slow rank has a thread that waits for the others, as a loader's may.
    reader = threading.Thread(target=agree, args=(job, range(4), "the data"))
    if rank == 3:
        reader.start()
        time.sleep(3.5)
    assert_same(tensor, counting(4, 2))
    agree(job, range(4), "a step")
    if rank != 3:
        reader.start()
    reader.join()


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_one_rank_may_read_the_loss_and_the_norm(parallel):
    model, reference, batch = build("llama"), build("llama"), make_batch()
    sw.parallelize(model, batch, parallel)
    expected = reference(**batch).loss
    expected.backward()
    loss = sw.forward_backward(model, batch)
    norm, whole = (
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1) for net in (model, reference)
    )
    with sw.record_collectives() as records:
        found = [loss.item(), norm.item(), float(f"{norm:.6f}"), float(norm), norm.tolist()]
        repr(norm), bool(norm.isfinite()), norm.full_tensor()
    assert not records
    assert found == pytest.approx([expected.item(), *[whole.item()] * 4], rel=1e-4)


SCRIPT = """
import os, torch, shardwright as sw
tensor = sw.distribute_tensor(torch.ones(4), sw.init_device_mesh("cpu", (2,)), [sw.Shard(0)])
if os.environ["RANK"] == "1":
    raise KeyError("no such sample")
tensor.full_tensor()
"""


def test_a_rank_that_raises_tells_the_others_why():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "SHARDWRIGHT_TIMEOUT": "120",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT],
            env=environment | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    errors = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert "rank 1: ended with KeyError: 'no such sample'" in errors[0]


@on_ranks(2, checks=True)
def test_two_tensors_gathered_in_opposite_order():
    first, second = (sw.distribute_tensor(counting(4) * n, line(), [S0]) for n in (1, 2))
    copies = first.clone(), first.clone().zero_()
    for pair in [copies, (first, second), (first.exp(), first.sin()), (first * 2, first * 3)]:
        with pytest.raises(
            RuntimeError, match=r"(?s)different tensors.*rank 0: all_gather.*rank 1: all_gather"
        ):
            pair[dist.get_rank()].full_tensor()
    with pytest.raises(RuntimeError, match=r"(?s)rank 0: all_gather.*rank 1: all_reduce"):
        first.full_tensor() if dist.get_rank() == 0 else first.sum().item()
    assert_same(second, counting(4) * 2)


@on_ranks(2, checks=True)
def test_plain_operands_that_differ():
    rank, mesh = dist.get_rank(), line()
    split, own = sw.distribute_tensor(counting(4), mesh, [S0]), counting(4) + rank
    for call in [
        lambda: split + own,
        lambda: split * rank,
        lambda: split.clone().fill_(rank),
        lambda: torch._foreach_mul([split], [rank + 0.5]),
        lambda: torch.nn.functional.embedding(torch.tensor([rank]), split.view(4, 1)),
        lambda: sw.DTensor.from_local(own, mesh, [R]),
        lambda: sw.distribute_tensor(own, mesh, [S0], src_data_rank=None),
    ]:
        with pytest.raises(RuntimeError, match=r"(?s)counts as replicated.*rank 0: .*rank 1: "):
            call()
    assert_same(own.copy_(split), counting(4))
    assert_same(sw.DTensor.from_local(own + rank, mesh, [R], run_check=True), counting(4))


@on_ranks(4, checks=True)
def test_the_check_accepts_replicas_with_their_own_samples_and_batches_must_be_equal():
    model, reference = build("llama"), build("llama")
    batch = make_batch(5)
    sw.parallelize(model, batch, parallel="dp=2,tp=2")
    sw.forward_backward(model, batch, micro_batch=2)
    reference(**batch).loss.backward()
    assert_same_gradients(model, reference)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.AdamW(model.parameters()).step()
    batch["input_ids"][0, 0] = dist.get_rank() // 3
    with pytest.raises(ValueError, match="different values for the batch's 'input_ids'"):
        sw.forward_backward(model, batch)
