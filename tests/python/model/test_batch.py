"""Which entries of a batch have the samples, and how they are cut."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients
from ranks import on_ranks
from shardwright._hf.capture import capture
from shardwright._model.batch import (
    count_rows,
    find_samples,
    map_samples,
    per_sample_inputs,
    shared_inputs,
    with_samples_first,
)
from training import Network, mean_square, settings

Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


def test_every_kind_of_entry_is_cut():
    x = torch.arange(2)
    batch = {
        "x": x,
        "names": ("a", "b"),
        "array": np.array([[1, 2], [3, 4]]),
        "targets": [{"boxes": torch.ones(2, 4)}, {"boxes": torch.zeros(3, 4)}],
        "layers": [x, x, x],
        "pair": Pair(x, 0.5),
        "deep": collections.UserDict(record=Record([5, 6])),
        "sizes": [7, 8, 9],
    }
    cut = map_samples(batch, 2, lambda tensor: tensor[1:])
    assert (cut["names"], cut["array"].tolist(), cut["sizes"]) == (("b",), [[3, 4]], [7, 8, 9])
    assert cut["targets"] == [batch["targets"][1]]
    assert [layer.tolist() for layer in cut["layers"]] == [[1]] * 3
    assert (cut["pair"].first.tolist(), cut["pair"].second) == ([1], 0.5)
    assert (cut["deep"]["record"], batch["deep"]["record"]) == (Record([6]), Record([5, 6]))
    assert shared_inputs(batch) == {"sizes"}


def test_the_example_decides_where_both_readings_fit():
    def batch(items, length, rows):
        return {"x": torch.ones(rows), "more": [torch.ones(length)] * items}

    def read(example):
        return find_samples(batch(3, 3, 3), per_sample_inputs(example), shared_inputs(example))

    assert read(batch(3, 5, 5)).names == {"x", "more[0]", "more[1]", "more[2]"}
    assert read(batch(5, 3, 5)).names == {"x", "more"}
    assert read(batch(3, 3, 5)).names == {"x"}
    for example in (batch(3, 3, 3), {"x": torch.ones(5)}):
        with pytest.raises(ValueError, match=r"^more has 3 items"):
            read(example).expect_unambiguous()


def test_a_table_is_not_taken_for_the_batch():
    class Model(nn.Module):
        def forward(self, x, table):
            pass

    table, x = torch.ones(7, 2), torch.ones(4, 2)
    assert count_rows({"table": table, "x": x, "labels": x}) == 4
    assert count_rows({"table": table, "x": x[:1], "labels": x[:1]}) == 1
    assert count_rows(with_samples_first(Model(), {"table": table, "x": x})) == 4
    assert find_samples({"new": table, "x": x}, {"x"}).rows == 4
    assert count_rows({"path": (0, 1), "layers": [x, x, x]}) == 4
    assert count_rows({"images": [torch.ones(3, 2)] * 5, "captions": list("abcde")}) == 5


class Weighted(Network):
    def forward(self, x, table, weights=None, names=None, targets=None, layers=(), later=None):
        x = x + table.mean(0) + sum(layers)
        for factors in (weights, names and list(map(len, names)), later):
            x = x if factors is None else x * torch.tensor(factors, dtype=x.dtype)[:, None]
        if targets is not None:
            x = x + torch.stack([target["boxes"].sum(0) for target in targets])
        return super().forward(x)


def mixed_batch(rows, own=slice(None)):
    torch.manual_seed(rows)
    samples = {
        "x": torch.randn(rows, 4),
        "weights": np.linspace(0.5, 2, rows),
        "names": tuple("n" * (1 + row % 3) for row in range(rows)),
        "targets": [{"boxes": torch.randn(row, 4)} for row in range(rows)],
    }
    layers = [torch.randn(rows, 4)[own] for _ in range(2)]
    cut = {name: entry[own] for name, entry in samples.items()}
    return {"table": torch.randn(3, 4), **cut, "layers": layers}


def check(model, given, batch, micro_batch):
    reference = Weighted()
    model.zero_grad()
    expected = mean_square(reference(**batch))
    expected.backward()
    assert_same(sw.forward_backward(model, given, mean_square, micro_batch), expected.detach())
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_samples_outside_tensors_give_one_processs_gradients(parallel):
    model = sw.parallelize(Weighted(), mixed_batch(5), parallel)
    # The table is as long as a replica's share, or as the batch, and so is the list of layers.
    for rows, micro_batch in [(6, 2), (3, None), (2, 1)]:
        batch = mixed_batch(rows) | {"later": [row + 1.0 for row in range(rows)]}
        check(model, batch, batch, micro_batch)


@on_ranks(2)
def test_a_table_that_the_example_lacked_stays_whole():
    class Optional(Weighted):
        def forward(self, x, table=None):
            return super().forward(x, torch.zeros(1, 4) if table is None else table)

    model = sw.parallelize(Optional(), {"x": torch.ones(6, 4)}, "dp=2")
    batch = {"table": torch.randn(3, 4), "x": torch.randn(6, 4)}
    check(model, batch, batch, 1)
    check(sw.fully_shard(Optional()), batch, batch, 1)


class Detector(Network):
    def forward(self, images, names):
        return super().forward(torch.stack([image.mean(0) for image in images]))


@pytest.mark.parametrize("parallel", ["dp=2", "pp=2"])
@on_ranks(2)
def test_a_batch_of_lists_alone(parallel):
    batch = {"images": [torch.randn(1 + row, 4) for row in range(6)], "names": list("abcdef")}
    model, reference = sw.parallelize(Detector(), batch, parallel), Detector()
    mean_square(reference(**batch)).backward()
    sw.forward_backward(model, batch, mean_square, 2)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("reduce", [max, sum, lambda weights: weights[0], None])
def test_a_list_that_python_reduces_mixes_samples(reduce):
    class Scaled(Network):
        def forward(self, x, weights):
            return super().forward(x / reduce(weights) if reduce else x)

    facts = capture(Scaled(), {"x": torch.ones(3, 4), "weights": [3.0, 1.0, 2.0]}, "cpu").info.rows
    assert bool(facts.mixes_samples) == bool(reduce)


@on_ranks(2)
def test_each_rank_may_pass_its_own_lists():
    own = slice(4, 9) if dist.get_rank() else slice(4)
    with settings(full_batch=False):
        model = sw.parallelize(Weighted(), mixed_batch(9, own), "dp=2")
    check(model, mixed_batch(9, own), mixed_batch(9), 2)
