"""Sources for each replica that overlap are refused, and data that holds duplicates is not."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

import shardwright as sw
from checks import square, whole
from ranks import on_ranks
from shardwright import _C

SAMPLES = [[number, number] for number in range(1, 49)]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def loader_of(samples, mesh=None, **options):
    options = options if "batch_sampler" in options else {"batch_size": 4, **options}
    return sw.BalancedLoader(DataLoader(samples, collate_fn=list, **options), mesh=mesh)


def numbers_from(loader):
    labels = torch.cat([whole(batch["labels"]).flatten() for batch in loader])
    return sorted(labels[labels > 0].tolist())


@on_ranks(4)
def test_a_dataset_without_a_distributed_sampler_is_refused_before_its_first_step():
    torch.manual_seed(rank := dist.get_rank())
    for loader in (
        loader_of(SAMPLES),
        loader_of(SAMPLES, shuffle=True),
        loader_of(SAMPLES, square(), shuffle=True, batch_size=1),
        loader_of(SAMPLES[rank % 3 :: 3], shuffle=True),
    ):
        with pytest.raises(ValueError, match=r"give the same samples.*DistributedSampler"):
            next(iter(loader))


@on_ranks(4)
def test_distributed_samplers_that_are_not_the_parts_of_one_are_refused():
    for mesh, sampler, message in [
        (square(), DistributedSampler(SAMPLES), "makes 4 parts, but the 4 ranks form 2 replicas"),
        (None, DistributedSampler(SAMPLES, seed=dist.get_rank()), "shuffle differently"),
        (None, DistributedSampler(SAMPLES, 2, dist.get_rank() % 2), "replicas 0 and 2 give"),
        (None, DistributedSampler(SAMPLES, 4, 0), "replicas 0 and 1 give"),
    ]:
        with pytest.raises(ValueError, match=message):
            next(iter(loader_of(SAMPLES, mesh, batch_sampler=BatchSampler(sampler, 8, False))))


@on_ranks(4)
def test_streams_that_overlap_are_refused():
    rank, steps = dist.get_rank(), iter(loader_of(Stream(SAMPLES)))
    next(steps)
    with pytest.raises(ValueError, match="give the same samples"):
        next(steps)
    for samples in (SAMPLES[:2], random.Random(rank).sample(SAMPLES, 48), SAMPLES[rank * 4 :][:24]):
        with pytest.raises(ValueError, match="give the same samples"):
            list(loader_of(Stream(samples)))


@on_ranks(4)
def test_data_that_holds_duplicates_is_not_refused():
    rank, draw = dist.get_rank(), random.Random(0)
    repeated = [sample for sample in SAMPLES for _ in range(4)]
    sampler = DistributedSampler(repeated, shuffle=False)
    assert numbers_from(loader_of(repeated, sampler=sampler)) == sorted(4 * list(range(1, 49)))
    for samples in (
        [[7, 7]] * 32,
        SAMPLES[:33] * 8,
        draw.choices(SAMPLES, k=96),
        repeated[:16] + SAMPLES,
    ):
        for own in (samples[rank::4], Stream(samples[rank::4])):
            assert numbers_from(loader_of(own)) == sorted(ids[0] for ids in samples)
    # The same questions are asked about other images.
    images = [{"input_ids": ids, "image": torch.full((1, 2), rank)} for ids in SAMPLES[:12]]
    assert len(numbers_from(loader_of(images))) == 48


@on_ranks(4)
def test_replicas_that_have_differed_once_are_not_compared_in_each_step():
    source = DataLoader(Stream(SAMPLES[dist.get_rank() :: 4]), 2, collate_fn=list)
    # A group of one replica makes no agreement in the background.
    steps = iter(sw.BalancedLoader(source, balance_group_size=1))
    next(steps)
    count = _C.agreement_count()
    next(steps), next(steps)
    assert _C.agreement_count() == count + 2
