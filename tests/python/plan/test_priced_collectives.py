"""The recorded collectives of a warm step equal the priced ones. `make draws` runs many more."""

import pytest
import torch

import shardwright as sw
from draws import SCHEDULES
from priced_draws import PricedDraw, arguments_for, compare_with_a_warm_step, draw

SEEDS = [0, 1, 4, 10, 26, 33, 42, 53, 81, 103, 107, 108, 214, 271]


def test_the_seeds_reach_every_kind_of_parallelism():
    draws = [draw(seed) for seed in SEEDS]
    degrees = {key for drawn in draws for key, degree in drawn.degrees.items() if degree > 1}
    assert degrees == {"dp", "fsdp", "tp", "pp", "cp", "ep"}
    assert {drawn.rank_count for drawn in draws} == {2, 4, 8}
    assert {drawn.options.get("zero_stage") for drawn in draws} >= {1, 2, 3}
    assert {drawn.options["recompute"] for drawn in draws} == {None, "full", "selective"}
    assert len({drawn.options.get("schedule") for drawn in draws} & set(SCHEDULES)) >= 3
    assert any(
        drawn.changes.get("tie_word_embeddings") and drawn.degrees["pp"] > 1 for drawn in draws
    )


@pytest.mark.sweep(6)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_plan(seed):
    compare_with_a_warm_step(**arguments_for(draw(seed)))


BF16 = sw.MixedPrecisionPolicy(torch.bfloat16)
OWN_SCHEDULE = ["0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"]
# What no draw has: degrees, options and settings.
CASES = {
    "mixed precision": ({"pp": 2, "fsdp": 2}, {"mp_policy": BF16}, {}),
    "own schedule": ({"pp": 2, "dp": 2}, {"schedule": OWN_SCHEDULE}, {}),
    "given buckets": ({"dp": 2, "tp": 2}, {}, {"all_reduce_fusion_config": [3, 8]}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_chosen_plan(case):
    degrees, options, settings = CASES[case]
    if "schedule" in options:
        options = {"schedule": sw.PipelineSchedule(options["schedule"])}
    # A sharded pipeline follows its program only if its replicas have the same shapes.
    rows = 8 if "fsdp" in degrees else 7
    changes, batch = {"tie_word_embeddings": True}, {"rows": rows, "length": 12}
    drawn = PricedDraw("llama", changes, degrees, options, batch, settings=settings)
    compare_with_a_warm_step(**arguments_for(drawn))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("degrees", [{"fsdp": 2, "ep": 2}, {"dp": 2, "tp": 2, "ep": 2}], ids=str)
def test_adapters_on_experts(degrees):
    # The first layer's tokens need no gradient.
    lora = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    changes, batch = {"num_experts_per_tok": 4}, {"rows": 4, "length": 12}
    drawn = PricedDraw("mixtral", changes, degrees, {}, batch, lora=lora)
    compare_with_a_warm_step(**arguments_for(drawn))


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        *((name, {"cp": 4}) for name in ("qwen3_5_text", "nemotron_h", "gpt_oss")),
        ("mistral", {"cp": 4}),
        ("gpt_oss", {"cp": 2, "tp": 2}),
        ("nemotron_h", {"cp": 2, "fsdp": 2}),
    ],
    ids=str,
)
def test_scans_convolutions_and_windows_under_cp(name, degrees):
    drawn = PricedDraw(name, {}, degrees, {}, {"rows": 2, "length": 14})
    compare_with_a_warm_step(**arguments_for(drawn))
