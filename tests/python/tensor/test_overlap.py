"""Products that run while their rows are gathered, or while their result is scattered."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import S1, R, assert_same, assert_same_gradients, kinds, line
from models import build, make_batch
from ranks import on_ranks
from training import check_step, overlapping_from


def split_layers(bias):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(6, 12, bias), nn.Tanh(), nn.Linear(12, 6, False))
    styles = {"0": sw.ColwiseParallel(input_layouts=S1), "2": sw.RowwiseParallel(output_layouts=S1)}
    return sw.parallelize_module(copy.deepcopy(reference), line(), styles), reference


def order_of_events(run):
    """Products as "x", the starts of transfers as ">" and the waits for them as "<"."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    letters = ""
    for event in sorted(profile.events(), key=lambda recorded: recorded.time_range.start):
        if event.name.startswith(("shardwright::all_gather", "shardwright::reduce_scatter")):
            letters += ">" if event.name.endswith("(start)") else "<"
        letters += "x" * (event.name == "aten::bmm")
    return letters


@on_ranks(3)
def test_each_product_has_a_transfer_beside_it():
    model, _ = split_layers(bias=True)
    rows = sw.distribute_tensor(torch.randn(2, 9, 6), line(), [S1])
    with overlapping_from(1), sw.record_collectives() as records:
        assert order_of_events(lambda: model(rows)) == ">>x<x<x" + "x>x>x<<"
    assert kinds(records) == ["all_gather", "reduce_scatter"]
    assert order_of_events(lambda: model(rows)) == "<<"


@pytest.mark.parametrize("transport", ["auto", "c10d"])
@on_ranks(4, transport=lambda transport: transport)
def test_styles_at_any_shape_and_type(transport):
    for shape in [(1, 8, 6), (3, 10, 6), (2, 7, 2, 6), (2, 3, 6)]:
        for dtype, tolerance in [(torch.float64, 1e-12), (torch.bfloat16, 3e-2)]:
            model, reference = (network.to(dtype) for network in split_layers(bias=len(shape) == 3))
            plain = torch.randn(shape, dtype=dtype).requires_grad_()
            rows = sw.distribute_tensor(plain, line(), [S1])
            with overlapping_from(1):
                result = model(rows)
                (result * rows).sum().backward()
            ((expected := reference(plain)) * plain).sum().backward()
            assert_same(result, expected, atol=tolerance, rtol=tolerance)
            assert_same(rows.grad, plain.grad, atol=tolerance, rtol=tolerance)
            assert_same_gradients(model, reference, tolerance)


@on_ranks(2)
def test_any_other_reader_waits_for_all_rows():
    plain, gather = torch.randn(2, 8, 6), nn.Identity()
    style = sw.PrepareModuleInput(input_layouts=S1, desired_input_layouts=R)
    sw.parallelize_module(gather, line(), style)
    readers = [
        lambda rows: rows.to_local() if isinstance(rows, sw.DTensor) else rows,
        lambda rows: rows.detach()[:, 5:].sum(),
        lambda rows: torch.ones(3, 16) @ rows.view(16, 6),
        lambda rows: rows.view(8, 12) @ torch.ones(12, 2),
        lambda rows: rows.transpose(0, 1).mul_(2),
    ]
    with overlapping_from(1):
        for read in readers:
            source = sw.distribute_tensor(plain, line(), [S1])
            rows = gather(source)
            source.zero_()
            assert_same(read(rows), read(plain.clone()))
        gather(source)
    dist.barrier()


@pytest.mark.parametrize(
    ("name", "parallel", "options"),
    [
        ("llama", "tp=4", {}),
        ("gpt2", "tp=4", {}),
        ("qwen3", "fsdp=2,tp=2", {"recompute": "selective"}),
        ("llama", "pp=2,tp=2", {"schedule": "zb-h1", "micro_batch": 2}),
        ("llama", "cp=2,tp=2", {}),
    ],
)
@on_ranks(4)
def test_sequence_parallel(name, parallel, options):
    reference, batch = build(name), make_batch(4, 14)
    model = sw.parallelize(
        copy.deepcopy(reference), batch, parallel, sequence_parallel=True, **options
    )
    with overlapping_from(1):
        check_step(model, reference, batch)
        events = order_of_events(lambda: sw.forward_backward(model, batch))
    assert ("x>" in events) == (name == "llama" and "cp" not in parallel)
