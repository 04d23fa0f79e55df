"""Communication shows by name in torch.profiler."""

import torch

import shardwright as sw
from checks import P, R, counting, line, spread
from models import build, make_batch
from ranks import on_ranks


def names_in_profile_of(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    names = {event.name for event in profile.events() if event.name.startswith("shardwright::")}
    return {name.removeprefix("shardwright::") for name in names}


@on_ranks(2)
def test_a_redistribution_names_its_layouts_and_its_collective():
    pending = spread(counting(4, 2), line(), [P])
    assert names_in_profile_of(lambda: pending.redistribute(line(), [R])) == {
        "redistribute all_reduce (sum) over tp: [4, 2], pending sum over tp -> [4, 2]",
        "all_reduce",
    }


@on_ranks(4)
def test_a_step_names_its_actions_and_transfers():
    model = sw.parallelize(build("llama"), make_batch(), "pp=2,fsdp=2", schedule="1f1b")
    names = names_in_profile_of(lambda: sw.forward_backward(model, make_batch()))
    stage = torch.distributed.get_rank() // 2
    assert {f"pipeline {stage}F0", f"pipeline {stage}B0", "send", "receive", "agreement"} <= names
    assert {"all_gather (start)", "all_gather", "reduce_scatter (start)"} <= names
