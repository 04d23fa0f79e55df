"""The control traffic of Llama-3.1-405B on the busiest of many ranks: python benchmarks/scale.py

One process runs the product's code as the first rank of the job. The rest is simulated:

- Process groups are PyTorch's fake ones, so Gloo's and NCCL's own handshakes are not counted.
- An agreement runs for all ranks in one thread, with the real tree and the real messages.
- The store answers at once, so a rank never has to ask twice.
- checkpoint_scale.py says how a save is simulated.

Times are CPU times, and leave the network out. No weight or activation is computed or sent.
"""

import collections
import contextlib
import os
import pickle
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
import transformers

import shardwright as sw
from checkpoint_scale import LAYOUTS, save_cost
from shardwright import _C
from shardwright._compat.process_groups import new_named_group
from shardwright._data import step_agreement
from shardwright._job import job as jobs
from shardwright._job.agreement import agree, make_vote
from shardwright._parallel.pipeline.pipeline import stage_meshes
from shardwright._plan.clusters import find_cluster
from shardwright._plan.decision import decide
from shardwright._plan.options import Options
from shardwright._plan.plan import layouts_on, ranks_of
from shardwright._plan.planner import Planned
from shardwright._plan.task import Task

RANK_COUNTS = (1024, 16384)
RANKS_PER_HOST, TP, PP = 8, 8, 16
ROWS_PER_REPLICA, ROW_TOKENS, SAMPLES_PER_REPLICA = 16, 8192, 64
LLAMA_405B: dict[str, Any] = {
    "num_hidden_layers": 126,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "use_cache": False,
}


@dataclass
class Cost:
    bytes: int = 0
    """Sent and received."""
    cpu_seconds: float = 0
    remark: str = ""


@dataclass
class SimulatedRanks:
    """Replaces `_C.agree`, and adds up what each rank would do in it."""

    votes_for: Callable[[_C.Vote], list[_C.Vote]]
    """Gives all ranks' votes, from the first one's."""
    loads: dict[int, Cost] = field(default_factory=lambda: collections.defaultdict(Cost))
    own_seconds: float = 0

    def __call__(self, job: Any, ranks: Any, vote: _C.Vote, use: str) -> _C.Outcome:
        start = time.process_time()
        outcome, loads = _C.simulate_agreement(self.votes_for(vote), RANKS_PER_HOST, 0)
        for rank, load in enumerate(loads):
            self.loads[rank].bytes += load.bytes
            self.loads[rank].cpu_seconds += load.cpu_seconds
        del loads
        self.own_seconds += time.process_time() - start
        return outcome


@contextlib.contextmanager
def measured(votes_for: Callable[[_C.Vote], list[_C.Vote]] = lambda vote: []) -> Iterator[Cost]:
    """Counts the first rank's own work, and the agreements of the rank with the most bytes."""
    cost, others, start = Cost(), SimulatedRanks(votes_for), time.process_time()
    with mock.patch.object(_C, "agree", others):
        yield cost
    seconds = time.process_time() - start - others.own_seconds
    busiest = max(others.loads.values(), key=lambda load: load.bytes, default=Cost())
    cost.bytes, cost.cpu_seconds = busiest.bytes, seconds + busiest.cpu_seconds


class AnsweringStore(dist.Store):
    """Plays a rank's parent and children in the rendezvous, and counts the keys and values."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.requests = self._answered = 0

    def _count(self, *texts: str | bytes) -> None:
        self.requests += 1
        self.bytes += sum(map(len, texts))

    def set(self, key: str, value: Any) -> None:
        self._count(key, value)
        self._answered += "/answers/" in key

    def get(self, key: str) -> bytes:
        self._count(key, name := b"0123456789abcdef")
        return name

    def check(self, keys: list[str]) -> bool:
        self._count(*keys)
        return "/asks/" in keys[0] or self._answered > 0


def rendezvous(rank_count: int) -> Cost:
    costs, requests = [], 0
    for rank in range(rank_count):
        store, start = AnsweringStore(), time.process_time()
        _C.agree_on_prefix(store, rank, rank_count, timedelta(minutes=1))
        costs.append(Cost(store.bytes, time.process_time() - start))
        requests += store.requests
    busiest, total = max(costs, key=lambda cost: cost.bytes), sum(cost.bytes for cost in costs)
    busiest.remark = f"the store serves {requests:,} requests, of {total:,} bytes"
    return busiest


@contextlib.contextmanager
def first_rank_of(rank_count: int) -> Iterator[None]:
    def fake_group(world: Any, ranks: list[int], name: str, backend: str, device: Any) -> Any:
        return new_named_group(world, ranks, name, "fake", device)

    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=rank_count)
    with (
        mock.patch.dict(os.environ, GROUP_WORLD_SIZE=str(rank_count // RANKS_PER_HOST)),
        mock.patch.object(jobs, "new_named_group", fake_group),
    ):
        yield
    dist.destroy_process_group()


def planning(model: Any, rank_count: int) -> tuple[Planned, Cost]:
    replicas = rank_count // (TP * PP)
    cluster, rows = find_cluster(f"h100:{rank_count}"), ROWS_PER_REPLICA * replicas
    parallel, tokens = f"pp={PP},fsdp={replicas},tp={TP}", torch.zeros(2, ROW_TOKENS).long()
    task = Task(
        parallel,
        None,
        Options(),
        _C.Settings(),
        cluster,
        rank_count,
        "cpu",
        rows,
        only_estimates=True,
    )
    everyone = sw.init_device_mesh("cpu", (rank_count,))._handle
    with measured(lambda vote: [vote] + [make_vote()] * (rank_count - 1)) as cost:
        planned = decide(model, {"input_ids": tokens, "labels": tokens}, task, everyone)
    start = time.process_time()
    pickle.loads(text := pickle.dumps(planned))
    seconds = time.process_time() - start
    cost.remark = f"the plan has {len(text):,} bytes, and is written and read in {seconds:.2f} s"
    return planned, cost


def groups(planned: Planned) -> Cost:
    job, plan = jobs.current_job("cpu"), planned.plan
    with measured() as cost:
        mesh = stage_meshes("cpu", plan)[0]
        layouts_on(plan, mesh.grid)
        # The trees over the job, the stage, the shards, the ranks in step and the pipeline.
        ranks = ranks_of(plan)
        for voters in (ranks, ranks[0], ranks[0, :, 0], ranks[0, 0], ranks[:, 0, 0]):
            job.communicator.join_host_group(voters.flatten().tolist())
    branches = [ranks for ranks, backend in job.made_groups() if backend == "gloo"]
    peers = len({rank for ranks in branches for rank in ranks}) - 1
    cost.remark = f"{len(branches)} host groups, with {peers} other ranks"
    return cost


class Documents:
    def __init__(self, count: int) -> None:
        draw = random.Random(0)
        self.lengths = [min(int(draw.lognormvariate(7, 1)) + 1, ROW_TOKENS) for _ in range(count)]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.ones(self.lengths[index], dtype=torch.long)


def loader_step(planned: Planned, rank_count: int) -> tuple[Cost, Cost]:
    """Measures the balancing, which is in the background, and then the agreement."""
    ranks = ranks_of(planned.plan)
    mesh = sw.DeviceMesh("cpu", ranks, mesh_dim_names=("pp", "dp", "tp"))
    source = Documents(SAMPLES_PER_REPLICA * mesh.size("dp"))
    options = {"batch_size": len(source), "lengths": source.lengths, "max_tokens": ROW_TOKENS}
    with measured(lambda vote: [vote]):
        loader = sw.BalancedLoader(source, mesh=mesh, **options)  # type: ignore[arg-type]
    with measured() as balancing:
        prepared = step_agreement.prepare(loader._dealer, loader._feed.steps(0, 0), loader._pack)
    # All replicas vote as the first does.
    other = make_vote(**step_agreement.step_vote(prepared, 0, TP * PP, is_reader=False))
    readers = set(ranks[0, :, 0].tolist())
    with measured(
        lambda own: [own if rank in readers else other for rank in range(rank_count)]
    ) as agreement:
        step_agreement.agree_on_step(loader._places, prepared)
    balancing.remark = f"{len(source):,} samples of known lengths"
    return balancing, agreement


def training_step(model: Any, rank_count: int) -> Cost:
    """Measures made-up votes of about the size of a step's two agreements."""
    mesh = sw.init_device_mesh("cpu", (rank_count,))._handle
    units = [1] * (LLAMA_405B["num_hidden_layers"] + 2)
    gradients = [1] * (3 * len(list(model.parameters())))
    with measured(lambda vote: [vote] * rank_count) as cost:
        agree(mesh.communicator, mesh.grid, "the start", flags=units, sums=[1] * 3, maxima=[1] * 3)
        agree(mesh.communicator, mesh.grid, "the end", flags=gradients)
    return cost


def checkpoint_save(rank_count: int, tp: int, pp: int) -> Cost:
    cost = save_cost(rank_count, tp, pp)
    remark = f"it holds {cost.held_bytes:,} bytes, and writes {cost.written_bytes:,}"
    return Cost(cost.message_bytes, cost.cpu_seconds, remark)


def costs_on(model: Any, rank_count: int) -> dict[str, Cost]:
    costs = {"Start-up: rendezvous": rendezvous(rank_count)}
    with first_rank_of(rank_count):
        planned, costs["Start-up: making and sharing the plan"] = planning(model, rank_count)
        costs["Start-up: meshes, groups and layouts"] = groups(planned)
        balancing, agreement = loader_step(planned, rank_count)
        costs["Step: the loader's balancing"] = balancing
        costs["Step: the loader's agreement"] = agreement
        costs["Step: its own two agreements"] = training_step(model, rank_count)
    for name, (tp, pp) in LAYOUTS.items():
        costs[f"Save: metadata, {name}"] = checkpoint_save(rank_count, tp, pp)
    return costs


def main() -> None:
    torch.set_num_threads(1)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_405B))
    for rank_count in RANK_COUNTS:
        print(f"{f'The busiest of {rank_count:,} ranks':<40}{'bytes':>12}{'CPU, ms':>11}")
        for name, cost in costs_on(model, rank_count).items():
            milliseconds = 1000 * cost.cpu_seconds
            print(f"  {name:<38}{cost.bytes:>12,}{milliseconds:>11.2f}  {cost.remark}".rstrip())


if __name__ == "__main__":
    main()
