"""Damaged plans and schedules are read as something whole, or refused with a ValueError."""

import contextlib
import json
import random

import shardwright as sw
from fuzzing import mutated

PLAN = {
    "format": "shardwright-plan",
    "version": 3,
    "degrees": {"pp": 2, "dp": 1, "fsdp": 2, "tp": 2},
    "zero_stage": 3,
    "mixes_samples": None,
    "order": ["pp", "dp", "fsdp", "tp"],
    "micro_batch": 2,
    "recomputed": ["a"],
    "pipeline": {
        "schedule": ["0F0 0B0", "1F0 1B0"],
        "stages": [["a"], ["b"]],
    },
    "gathered_by": [["a", ["a.weight"]], ["", []]],
    "parameters": {
        "a.weight": {
            "shape": [4, 6],
            "layout": [[{}], [{"extent": 3}, {"extent": 2, "axes": ["tp"]}]],
        }
    },
}


def test_plans():
    generator, read = random.Random(0), 0
    assert sw.Plan.from_json(json.dumps(PLAN)).parallel == "pp=2,fsdp=2,tp=2"
    for _ in range(3000):
        try:
            plan = sw.Plan.from_json(json.dumps(mutated(PLAN, generator)))
        except ValueError:
            continue
        read += 1
        assert sw.Plan.from_json(plan.to_json()).to_json() == plan.to_json()
    assert 0 < read < 1500


def test_schedules():
    generator, read = random.Random(1), 0
    text = "|".join(sw.PipelineSchedule.named("zb-v", 2, 2).rows)
    for _ in range(3000):
        start = generator.randrange(len(text))
        piece = generator.choice([*"0123FBIW ,|-é", "", "9" * 4, "9" * 9, "9" * 30])
        rows = (text[:start] + piece + text[start + generator.randrange(2) :]).split("|")
        with contextlib.suppress(ValueError):
            schedule = sw.PipelineSchedule(rows)
            read += 1
            assert schedule.simulate().makespan >= 12
            assert sw.PipelineSchedule(schedule.rows) == schedule
    assert 0 < read < 1500
