"""Ranks that pass different batches all raise, and can go on."""

import dataclasses
import textwrap

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from checks import S0, R, assert_same, assert_same_gradients
from models import build, make_batch
from ranks import on_ranks
from shardwright import _C
from training import Network, check_step, mean_square, own_rows, settings


class Tolerant(Network):
    def forward(self, x, **_):
        return super().forward(x)


@dataclasses.dataclass
class Record:
    value: object


def rows_of(count=4):
    return torch.arange(4.0 * count).view(count, 4).sin()


def prepare(parallel):
    if parallel == "fully_shard":
        return sw.fully_shard(Tolerant())
    return sw.parallelize(Tolerant(), {"x": rows_of()}, parallel)


def step_beside_one_process(model, batch):
    reference = Tolerant()
    model.zero_grad()
    mean_square(reference(rows_of())).backward()
    sw.forward_backward(model, batch, mean_square)
    assert_same_gradients(model, reference)
    return reference


def differences(rank):
    """Yields what to add to the batch, and what the error must say."""
    yield {"x": rows_of() + rank * 1e-6}, "values for the batch's 'x'"
    yield {"x": rows_of().roll(rank, 0)}, "values for the batch's 'x'"
    yield {"x": rows_of().double() * (-1) ** rank}, "values for the batch's 'x'"
    yield {"x": rows_of(4 + rank)}, r"shape \(4, 4\) on rank 0, and .* \(5, 4\) on rank 1"
    yield {"x": rows_of().view(torch.int32) if rank else rows_of()}, "torch.int32 tensor"
    yield {"more": 1} if rank else {}, "'more' is missing on rank 0, and 1 on rank 1"
    yield {"flag": bool(rank)}, "'flag' is False on rank 0, and True on rank 1"
    yield {"names": ["a" * 500, "b", "c", "de"[rank]]}, r"'names' is \.\.\.a+', 'b', 'c', 'd'"
    yield {"weights": np.arange(4.0) + rank}, "values for the batch's 'weights'"
    yield {"words": np.array(["a", None, 1, rank], dtype=object)}, "'words'"
    yield {"deep": {"a": [Record(torch.tensor(rank))]}}, "values for the batch's 'deep'"
    yield {"sparse": torch.eye(3).roll(rank, 0).to_sparse()}, "values for the batch's 'sparse'"
    yield {"kinds": {"a", rank}}, "'kinds'"


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2", "pp=2", "fully_shard"])
@on_ranks(2)
def test_any_difference_raises_on_all_ranks(parallel):
    model, rank, batch = prepare(parallel), dist.get_rank(), {"x": rows_of()}
    reference = step_beside_one_process(model, batch)
    for change, complaint in differences(rank):
        with pytest.raises(ValueError, match=f"(?s){complaint}.*from_local.*BalancedLoader"):
            sw.forward_backward(model, batch | change, mean_square)
    with pytest.raises(ValueError, match="micro_batch is 1 on rank 0, and 2 on rank 1"):
        sw.forward_backward(model, batch, mean_square, micro_batch=1 + rank)
    with torch.set_grad_enabled(rank == 0), pytest.raises(ValueError, match="is_grad_enabled"):
        sw.forward_backward(model, batch, mean_square)
    assert_same_gradients(model, reference)
    step_beside_one_process(model, batch)


@on_ranks(2)
def test_equal_batches_may_be_made_differently():
    rank = dist.get_rank()
    padded = np.full(3 * 16, rank, np.uint8).view(np.dtype([("a", "i1"), ("b", "f8")], align=True))
    padded["a"], padded["b"] = 1, 2
    entries = {
        "x": rows_of().t().contiguous().t() if rank else rows_of(),
        "gaps": torch.tensor([1.0, rank, torch.nan])[::2],
        "array": np.asarray(np.arange(6).reshape(2, 3), order="CF"[rank]),
        "padded": padded,
        "opaque": [object(), lambda: rank, torch.Generator().manual_seed(rank)],
        "device": torch.device("cuda", rank),
        "kinds": set([0, 8][:: 1 - 2 * rank]),
    }
    step_beside_one_process(prepare("dp=2"), dict([*entries.items()][:: 1 - 2 * rank]))


@pytest.mark.parametrize(
    ("parallel", "values"), [("tp=2", {}), ("pp=2", {}), ("dp=2", {"full_batch": False})]
)
@on_ranks(2)
def test_a_batch_that_one_rank_refuses(parallel, values):
    batch, rank = make_batch(4), dist.get_rank()
    own = own_rows(batch) if values else batch
    with settings(**values):
        model = sw.parallelize(build("gpt2"), own, parallel)
    with pytest.raises((TypeError, ValueError), match="a batch is a dict"):
        sw.forward_backward(model, own if rank else [own])
    with pytest.raises(ValueError, match="same keys" if values else "at least one row"):
        sw.forward_backward(model, {} if rank else own)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_same(sw.forward_backward(model, own), build("gpt2")(**batch).loss.detach())


@pytest.mark.parametrize("parallel", ["dp=4", "fsdp=2,tp=2", "pp=2,dp=2", "cp=2,tp=2"])
@on_ranks(4)
def test_the_remedies_that_the_error_shows_work(parallel):
    batch, reference = make_batch(7), build("llama")
    expected = reference(**batch)
    expected.loss.backward()
    model = sw.parallelize(build("llama"), batch, parallel)
    with pytest.raises(ValueError, match="whole batch") as caught:
        sw.forward_backward(model, own_rows(batch))
    *joining, setting = [line for line in str(caught.value).splitlines() if line.startswith("  ")]
    names = {"sw": sw, "batch": own_rows(batch)}
    exec(textwrap.dedent("\n".join(joining)), names)
    assert_same(sw.forward_backward(model, names["batch"]), expected.loss.detach())
    assert_same_gradients(model, reference)
    assert_same(model(**names["batch"]).logits, expected.logits)
    with settings():
        exec(setting.strip(), names)
        model = sw.parallelize(build("llama"), own_rows(batch), parallel)
    sw.forward_backward(model, own_rows(batch))
    assert_same_gradients(model, reference)


@on_ranks(4)
def test_the_copies_of_a_distributed_tensor_must_be_equal():
    model, rank = prepare("dp=2,tp=2"), dist.get_rank()
    mesh, half = model.head.weight.device_mesh, rows_of().chunk(2)[rank // 2]
    for local, place, placements in [
        (half, mesh, [S0, R]),
        (half, mesh["dp"], [S0]),
        (rows_of(), mesh, [R, R]),
    ]:
        step_beside_one_process(model, {"x": sw.DTensor.from_local(local, place, placements)})
        wrong = sw.DTensor.from_local(local + (rank == 3), place, placements)
        with pytest.raises(ValueError, match="different values for the batch's 'x'"):
            sw.forward_backward(model, {"x": wrong}, mean_square)
    with settings(dataset_strategy=((2, 1),)):
        model = sw.parallelize(Tolerant(), {"x": half}, "dp=2,tp=2")
    step_beside_one_process(model, {"x": half})
    with pytest.raises(ValueError, match="different values for the batch's 'x'"):
        sw.forward_backward(model, {"x": rows_of(8).chunk(4)[rank]}, mean_square)


@on_ranks(2)
def test_ranks_with_batches_of_their_own_compare_only_the_gradient_mode():
    rank = dist.get_rank()
    with settings(parallel_mode="data_parallel"):
        model = prepare("dp=2")
    sw.forward_backward(model, {"x": rows_of(2 + rank)}, mean_square, micro_batch=1 + rank)
    model(rows_of(2 + rank))
    with torch.set_grad_enabled(rank == 0), pytest.raises(ValueError, match="is_grad_enabled"):
        sw.forward_backward(model, {"x": rows_of()}, mean_square)


@pytest.mark.parametrize("parallel", ["dp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_a_call_outside_a_step_is_checked(parallel):
    batch = make_batch(4)
    model, own = sw.parallelize(build("llama"), batch, parallel), own_rows(batch)
    with pytest.raises(ValueError, match=r"(?s)different values.*from_local"):
        model(**own)
    with pytest.raises(ValueError, match="different values"):
        model(own["input_ids"])
    with pytest.raises(ValueError, match="different values"):
        model.generate(own["input_ids"][:1], max_new_tokens=2, use_cache=False)
    check_step(model, build("llama"), batch)


@pytest.mark.parametrize(("parallel", "count"), [("dp=2", 2), ("tp=2", 1), ("pp=2", 2)])
@on_ranks(2)
def test_the_comparison_takes_no_agreement_of_its_own(parallel, count):
    model = prepare(parallel)
    before = _C.agreement_count()
    sw.forward_backward(model, {"x": rows_of()}, mean_square)
    assert _C.agreement_count() - before == count
