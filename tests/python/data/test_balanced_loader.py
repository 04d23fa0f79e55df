"""BalancedLoader: which samples it gives to whom, and how it resumes and ends."""

import itertools
import os
import random
import tempfile
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import shardwright as sw
from checks import square, whole
from ranks import on_ranks
from shardwright import _C
from shardwright._data import locality

KINDS = ["lengths", "dataset", "stream", "loader"]


def make_samples(count=37, seed=0):
    """All tokens of a sample are its number, and so are its image patches."""
    draw, samples = random.Random(seed), []
    for number in range(count):
        length = min(1 + int(draw.lognormvariate(2, 1)), 40)
        samples.append({"input_ids": torch.full((length,), number), "text": "left out"})
        if number % 5 == 0:
            samples[-1]["patches"] = torch.full((draw.randint(1, 6), 2), number, dtype=torch.half)
    return samples


def make_loader(kind, samples, mesh, batch_size=12, **options):
    if kind == "loader":
        replicas, index = mesh.size("dp"), mesh.get_local_rank("dp")
        own = DataLoader(samples[index::replicas], batch_size // replicas, collate_fn=list)
        return sw.BalancedLoader(own, mesh=mesh, **options)
    if kind == "lengths":
        names = ["input_ids", "patches"]
        options["lengths"] = {
            name: [len(sample.get(name, ())) for sample in samples] for name in names
        }
    source = iter(samples) if kind == "stream" else samples
    return sw.BalancedLoader(source, batch_size=batch_size, mesh=mesh, **options)


def rows_of(batch, view=whole):
    """The numbers of the samples in each row. Sample 0 looks like padding, and has no part here."""
    ids, positions = view(batch["input_ids"]), view(batch["position_ids"])
    return [
        row[(row_positions == 0) & (row > 0)].tolist()
        for row, row_positions in zip(ids, positions, strict=True)
    ]


def numbers_in(batch, view=whole):
    return sorted(number for row in rows_of(batch, view) for number in row)


def data_mesh(count=None):
    return sw.init_device_mesh("cpu", (count or dist.get_world_size(),), mesh_dim_names=("dp",))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(4)
def test_each_sample_is_in_its_step_once_and_budgets_hold(kind):
    for seed, mesh in enumerate([data_mesh(), square(), data_mesh()]):
        samples = make_samples(seed=seed)
        budgets = {"patches": 6, "samples": 2 + seed}
        loader = make_loader(kind, samples, mesh, max_tokens=40, budgets=budgets, cost=(1, 0.1))
        batches = list(loader)
        expected = [
            [index for index in range(37)[start : start + 12] if index]
            for start in range(0, 37, 12)
        ]
        assert list(map(numbers_in, batches)) == expected
        for batch in batches:
            assert batch["input_ids"].placements[0] == sw.Shard(0)
            assert batch["input_ids"].shape[1] <= 40
            ids, labels = whole(batch["input_ids"]), whole(batch["labels"])
            for number in numbers_in(batch):
                length = len(samples[number]["input_ids"])
                assert ((ids == number).sum(), (labels == number).sum()) == (length, length - 1)
            patches = []
            for row in rows_of(batch):
                own = [samples[index]["patches"] for index in row if "patches" in samples[index]]
                assert len(row) <= 2 + seed
                assert sum(map(len, own)) <= 6
                patches += own
            if patches:
                given = whole(batch["patches"])
                assert torch.equal(given[given[:, 0] > 0], torch.cat(patches))
        assert loader.report.imbalance_after < loader.report.imbalance_before
        assert (loader.report.moved_bytes > 0) == (kind in ("dataset", "loader"))


@on_ranks(4)
def test_with_known_lengths_each_rank_reads_only_its_own():
    class Watched(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    read = []
    with sw.record_collectives() as records:
        batches = list(make_loader("lengths", Watched(make_samples()), data_mesh()))
    own = [number for batch in batches for number in numbers_in(batch, sw.DTensor.to_local)]
    assert sorted(filter(None, read)) == own
    assert not records


@pytest.mark.parametrize(
    ("options", "groups"),
    [({"balance_group_size": 2}, [(0, 1), (2, 3)]), ({"locality": "host"}, [(0, 2, 3), (1,)])],
)
@on_ranks(4)
def test_a_group_keeps_its_samples_and_messages(options, groups):
    group = next(group for group in groups if dist.get_rank() in group)
    with mock.patch.dict(os.environ, GROUP_RANK=str(groups.index(group))):
        loader = make_loader("loader", make_samples(48), data_mesh(), **options)
    with sw.record_collectives() as records:
        own = [number for batch in loader for number in numbers_in(batch, sw.DTensor.to_local)]
    assert {number % 4 for number in own} <= set(group)
    assert {record.ranks for record in records} == ({group} if len(group) > 1 else set())
    assert loader.report.moved_bytes > 0


@on_ranks(4)
def test_a_loaders_step_is_one_agreement_and_a_large_job_balances_in_groups():
    samples = [[1] * (1 + number % 5) for number in range(24)]
    loader = sw.BalancedLoader(samples, batch_size=8, lengths=list(map(len, samples)))
    count = _C.agreement_count()
    assert len(list(loader)) == 3
    assert _C.agreement_count() == count + 4
    with mock.patch.multiple(locality, _MOST_EXCHANGING_RANKS=3, _FEWEST_BALANCING_REPLICAS=1):
        loader = sw.BalancedLoader(samples, batch_size=8)
    with sw.record_collectives() as records:
        assert len(list(loader)) == 3
    assert {record.ranks for record in records} == {(0, 1) if dist.get_rank() < 2 else (2, 3)}


@on_ranks(4)
def test_replicas_whose_samples_have_other_fields_are_refused():
    sample = {"input_ids": [1, 2]} | ({"token_type_ids": [0, 0]} if dist.get_rank() == 2 else {})
    with pytest.raises(ValueError, match=r"for each token, and others .*token_type_ids"):
        list(sw.BalancedLoader([[sample]] * (dist.get_rank() > 0), balance_group_size=1))


@on_ranks(4)
def test_named_data_axes_and_one_reader_for_each_replica():
    mesh = sw.DeviceMesh("cpu", [[3, 1], [0, 2]], mesh_dim_names=("model", "data"))
    noisy = [torch.full((5 + 9 * (index < 3),), 1 + dist.get_rank()) for index in range(8)]
    (batch,) = sw.BalancedLoader(noisy, batch_size=8, mesh=mesh, dp_dim_names="data")
    assert batch["input_ids"].placements == (sw.Replicate(), sw.Shard(0))
    assert numbers_in(batch) == [2] * 4 + [4] * 4
    options = {"mesh": mesh, "dp_dim_names": "data", "lengths": list(map(len, noisy))}
    with pytest.raises(RuntimeError, match="form one replica, but the source gave them different"):
        list(sw.BalancedLoader(noisy, batch_size=8, **options))


@on_ranks(4)
def test_a_data_loader_leaves_the_generators_of_a_replica_alike():
    torch.manual_seed(0)
    own = DataLoader(make_samples()[dist.get_rank() // 2 :: 2], 6, shuffle=True, collate_fn=list)
    loader = sw.BalancedLoader(own, mesh=square())
    assert list(map(numbers_in, loader)) != list(map(numbers_in, loader))
    dist.all_gather_object(drawn := [None] * 4, torch.rand(()).item())
    assert len(set(drawn)) == 1


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(4)
def test_resuming_on_another_rank_count(kind):
    samples, options = make_samples(60), {"shuffle": True, "seed": 3} if kind in KINDS[:2] else {}
    straight = list(map(numbers_in, make_loader(kind, samples, data_mesh(), **options)))
    assert (straight[0] == list(range(1, 12))) == (not options)
    first = make_loader(kind, samples, data_mesh(), **options)
    begun = [numbers_in(batch) for _, batch in zip(range(2), first, strict=False)]
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        sw.save({"data": first}, f"{folders[0]}/saved")
        second = make_loader(kind, samples, square(), **options)
        sw.load({"data": second}, f"{folders[0]}/saved")
        dist.barrier()
    assert begun + list(map(numbers_in, second)) == straight
    if options:
        next_pass = list(map(numbers_in, second))
        assert next_pass != straight
        assert sorted(number for step in next_pass for number in step) == list(range(1, 60))


@on_ranks(4)
def test_a_loader_whose_steps_have_changed_is_not_resumed():
    first = make_loader("loader", make_samples(), data_mesh())
    next(iter(first))
    second = make_loader("loader", make_samples(), square(), batch_size=6)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="cannot resume on 2 replicas what 4 began"):
        list(second)


@pytest.mark.parametrize("group_size", [4, 2, 1])
@on_ranks(4)
def test_ranks_that_run_out_early_or_raise(group_size):
    rank, options = dist.get_rank(), {"mesh": data_mesh(), "balance_group_size": group_size}
    own = [[[10 * rank + step] * 3] for step in range(rank)]
    assert list(map(numbers_in, sw.BalancedLoader(own, **options))) == [
        [10, 20, 30],
        [21, 31],
        [32],
    ]

    def failing():
        yield [[1, 1]]
        if rank == 2:
            raise OSError("the disk is gone")
        yield [[2, 2]]

    batches = iter(sw.BalancedLoader(failing(), **options))
    assert numbers_in(next(batches)) == [1] * 4
    with pytest.raises(RuntimeError, match="failed on rank 2: OSError: the disk is gone"):
        next(batches)


@on_ranks(4)
def test_a_sample_that_cannot_be_sent_fails_on_every_rank():
    for extra in ({3: 4}, {"graph": torch.eye(2).to_sparse()}):
        sample = {"input_ids": [1, 2]} | (extra if dist.get_rank() == 1 else {})
        with pytest.raises(RuntimeError, match="failed on rank 1: ValueError: a sample's"):
            list(sw.BalancedLoader([[sample]], mesh=data_mesh()))


@on_ranks(4)
def test_what_does_not_fit_the_job_is_refused():
    samples, mesh = make_samples(), data_mesh()
    for options, message in [
        ({"balance_group_size": 3}, "does not divide the mesh's 4"),
        ({"backend": "nccl"}, "'nccl' does not fit this job on cpu"),
        ({"dp_dim_names": "data"}, "data"),
        ({"shuffle": True, "seed": dist.get_rank()}, "every rank must make the same loader"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_loader("dataset", samples, mesh, **options)
    with pytest.raises(RuntimeError, match="ranks have read different samples"):
        list(make_loader("stream", samples[dist.get_rank() :], mesh))
    shard_of_one_length = [[number] * 4 for number in range(dist.get_rank(), 16, 4)]
    with pytest.raises(RuntimeError, match="ranks have read different samples"):
        list(make_loader("stream", shard_of_one_length, mesh))


def test_a_stream_that_has_changed_or_moved_on_does_not_resume_silently():
    first = sw.BalancedLoader(iter(make_samples()), batch_size=4)
    next(iter(first))
    for second in (sw.BalancedLoader(reversed(make_samples()), batch_size=4), first):
        second.load_state_dict(first.state_dict())
        with pytest.raises(ValueError, match="first 4 samples are not those that were trained on"):
            next(iter(second))


def test_one_process_takes_collated_batches_and_sets_the_epoch():
    rows = [
        {"input_ids": torch.tensor([0, number, number]), "attention_mask": torch.tensor([0, 1, 1])}
        for number in range(1, 9)
    ]
    loader = sw.BalancedLoader(DataLoader(rows, 4, sampler=DistributedSampler(rows, 1, 0)))
    first, second = ([batch["input_ids"].tolist() for batch in loader] for _ in range(2))
    assert sorted(first[0][0] + first[1][0]) == sorted(2 * list(range(1, 9)))
    assert first != second


@pytest.mark.parametrize("as_sample", [list, lambda ids: {"input_ids": ids, "text": "left out"}])
def test_lists_of_tokens_survive_the_default_collation(as_sample):
    (batch,) = sw.BalancedLoader(DataLoader([as_sample([1, 2, 3]), as_sample([4, 5, 6])], 2))
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, 5, 6]]


def test_the_epoch_reaches_a_batch_sampler_and_a_dataset():
    rows = type("Rows", (list,), {"set_epoch": mock.Mock()})([[1, 2]])
    sampler = DistributedSampler(rows, 1, 0)
    loader = sw.BalancedLoader(DataLoader(rows, batch_sampler=BatchSampler(sampler, 1, False)))
    assert len(list(loader)) == len(list(loader)) == 1
    assert sampler.epoch == 1
    rows.set_epoch.assert_called_with(1)


def test_an_empty_batch_does_not_end_the_pass():
    source = [[[1, 1]], [], [], [[2, 2]], [[3, 3]], []]
    first, second = sw.BalancedLoader(source), sw.BalancedLoader(source)
    assert [numbers_in(next(iter(first))) for _ in range(2)] == [[1], [2]]
    second.load_state_dict(first.state_dict())
    assert list(map(numbers_in, second)) == [[3]]


def test_a_step_of_empty_samples_is_skipped():
    loader = sw.BalancedLoader([[1, 1], [], [2, 2], []], batch_size=1)
    assert list(map(numbers_in, loader)) == [[1], [2]]


@pytest.mark.parametrize("kind", ["dataset", "stream", "loader"])
def test_a_loop_after_a_passs_last_step_is_a_new_pass(kind):
    def make():
        samples = [[number, number] for number in range(1, 5)]
        if kind == "loader":
            return sw.BalancedLoader(DataLoader(samples, 2, collate_fn=list))
        source = samples if kind == "dataset" else dict(enumerate(samples)).values()
        return sw.BalancedLoader(source, batch_size=2)

    first, resumed, whole_pass = make(), make(), [[1, 2], [3, 4]]
    assert list(map(numbers_in, itertools.islice(first, 2))) == whole_pass
    resumed.load_state_dict(first.state_dict())
    for loader in (first, resumed):
        assert list(map(numbers_in, loader)) == list(map(numbers_in, loader)) == whole_pass
        assert loader.state_dict()["epoch"] == 3
        assert [numbers_in(next(iter(loader))) for _ in range(3)] == [*whole_pass, [1, 2]]
        assert list(map(numbers_in, loader)) == [[3, 4]]


def test_a_misspelt_budget_is_refused_at_once_and_a_rare_field_is_not():
    samples = [{"input_ids": [1, 2]}] * 5 + [{"input_ids": [1], "patches": torch.ones(2, 2)}]
    assert len(list(sw.BalancedLoader(samples, batch_size=2, budgets={"patches": 2}))) == 3
    for name, meant in (("patchs", "patches"), ("sample", "samples"), ("max_token", "max_tokens")):
        with pytest.raises(ValueError, match=f"budgets names '{name}'.*Did you mean '{meant}'"):
            next(iter(sw.BalancedLoader(samples, batch_size=6, budgets={name: 2})))
    endless = sw.BalancedLoader(itertools.repeat([1]), batch_size=5001, budgets={"images": 2})
    with pytest.raises(ValueError, match="none of 10002 samples"):
        list(itertools.islice(endless, 3))


def test_steps_of_so_many_tokens():
    lengths = [1 + index % 3 for index in range(1000)] + [900]
    samples = [[7] * length for length in lengths]
    loader = sw.BalancedLoader(samples, batch_tokens=800, lengths=lengths)
    assert [batch["input_ids"].numel() for batch in loader] == [799, 800, 400, 900]


def test_the_next_step_is_read_in_the_background():
    def steps():
        for step in range(3):
            read.append(step)
            yield [[1, 2]]

    read, deadline = [], time.monotonic() + 60
    loader = sw.BalancedLoader(steps())
    next(iter(loader))
    while read != [0, 1]:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert loader.state_dict()["position"] == 1


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([[1, 2, 3]], {"max_tokens": 2}, "a sample has 3 input_ids, but a bin holds from 0 to 2"),
        ([[1, 2, 3]], {"lengths": [2]}, "sample 0 has 3 of 'input_ids', but lengths says 2"),
        ([[1]], {"lengths": [1, 1]}, "1 samples, but 2 lengths"),
        (["words"], {}, "sample 0: a sample is a sequence of tokens"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "2 tokens, but 1 of 'labels'"),
        ([{"input_ids": [1], "labels": [1]}, [2]], {}, "some samples have 'labels'"),
        (
            [{"input_ids": [1], "position_ids": [position]} for position in (0, 1)],
            {},
            "must begin at 0",
        ),
        ([[1]], {"max_tokens": 1, "budgets": {"input_ids": 2}}, "is max_tokens"),
        ([{"input_ids": [1], "position_ids": [[0], [0], [0]]}], {}, "can only be a vector"),
        ([[1]], {"budgets": {"images": 2}}, "budgets names 'images', but none of 1 samples"),
        ([[1]], {"padding": {"label": -1}}, "padding names 'label'.*Did you mean 'labels'"),
        ([[1]], {"padding": {"attention_mask": 1}}, "padding takes a number"),
        ([[1]], {"cost": (1, -1)}, "neither negative"),
        ([[1]], {"max_tokens": 0}, "positive whole number"),
        ([[1]], {"batch_tokens": 5}, "needs the dataset's `lengths`"),
    ],
)
def test_wrong_samples_and_options(samples, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        list(sw.BalancedLoader(samples, batch_size=2, **options))


def test_a_state_of_another_order_or_version_is_refused():
    loader = sw.BalancedLoader([[1]] * 3, batch_size=2)
    assert len(loader) == 2
    other = sw.BalancedLoader([[1]] * 3, batch_size=2, shuffle=True).state_dict()
    with pytest.raises(ValueError, match="shuffled by seed 0, not for"):
        loader.load_state_dict(other)
    with pytest.raises(ValueError, match="version 1 of a loader's state, not 2"):
        loader.load_state_dict({**other, "version": 2})


def test_balance():
    assert sw.balance([], 3) == []
    # Longest-first greedy gives 7 and 5.
    costs = torch.tensor([3.0, 3, 2, 2, 2])
    assert torch.bincount(torch.tensor(sw.balance(costs, 2)), costs).tolist() == [6, 6]
    moved = sw.balance([2, 2, 2, 2], 2, current=[0, 0, 0, 1], sizes=[5, 1, 5, 5])
    assert moved == [0, 1, 0, 1]
    with pytest.raises(ValueError, match="sample 1 costs nan"):
        sw.balance([1, float("nan")], 2)
