import pytest

import shardwright as sw

FACTORS = """{
  "format": "shardwright-plan",
  "version": 3,
  "parallel": "tp=4",
  "degrees": {"dp": 1, "tp": 4},
  "order": ["pp", "dp", "fsdp", "tp"],
  "micro_batch": null,
  "mixes_samples": null,
  "parameters": {
    "qkv": {"shape": [8, 24], "layout": [[{}], [{"extent": 3}, {"extent": 8, "axes": ["tp"]}]]},
    "key": {"shape": [8], "layout": [[{"axes": [{"axis": "tp", "size": 2, "stride": 2}]}]]},
    "odd": {"shape": [6], "layout": [[{"extent": 6, "axes": ["tp"], "sizes": [4, 2, 0, 0]}]]}
  }
}
"""


PIPELINE = """{
  "format": "shardwright-plan",
  "version": 3,
  "parallel": "pp=2,fsdp=2,tp=2",
  "degrees": {"pp": 2, "dp": 1, "fsdp": 2, "tp": 2},
  "order": ["dp", "fsdp", "pp", "tp"],
  "zero_stage": 1,
  "micro_batch": 3,
  "mixes_samples": null,
  "recompute": "selective",
  "recomputed": [
    "first"
  ],
  "pipeline": {
    "schedule": "1f1b",
    "stages": [
      ["first"],
      ["second"]
    ]
  },
  "gathered_by": [
    ["first", ["first.weight"]]
  ],
  "activations": [
    {"module": "first", "output": 0, "layout": [[{}], [{"axes": ["tp"]}]]},
    {"module": "second", "input": 1, "layout": [[{}]]}
  ],
  "operators": [
    "first: mul of [2, 4 over tp] and [4 over tp] gives [2, 4 over tp]"
  ],
  "parameters": {
    "first.weight": {"shape": [4], "layout": [[{"axes": ["tp"]}]]}
  }
}
"""
CONTEXT_AND_EXPERTS = """{
  "format": "shardwright-plan",
  "version": 3,
  "parallel": "dp=3,cp=4,ep=6",
  "degrees": {"dp": 3, "cp": 4, "tp": 1, "ep": 6},
  "order": ["pp", "dp", "fsdp", "tp"],
  "head_ways": 2,
  "micro_batch": null,
  "mixes_samples": null,
  "experts": [
    "down_proj"
  ],
  "parameters": {
    "down_proj": {"shape": [8, 10], "layout": [[{}], [{}]]}
  }
}
"""


def test_a_plan_with_cp_and_ep():
    plan = sw.Plan.from_json(CONTEXT_AND_EXPERTS)
    assert (plan.to_json(), plan.rank_count) == (CONTEXT_AND_EXPERTS, 12)
    assert "at most 20 of 80 parameters" in str(plan)
    assert "Ulysses 2 x ring 2" in str(plan)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"head_ways": 2', '"head_ways": 3', "must divide cp=4"),
        ('"ep": 6', '"ep": 5', "ep must divide"),
        ('"ep": 6', '"ep": 1', "go together"),
        ('"down_proj"\n', '"other"\n', "needs other to be a parameter"),
        ("[[{}], [{}]]", '[[{"axes": ["tp"]}], [{}]]', "first dimension is whole"),
    ],
)
def test_damaged_plans_with_cp_and_ep_are_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        sw.Plan.from_json(CONTEXT_AND_EXPERTS.replace(old, new))


def test_a_plan_with_a_pipeline():
    plan = sw.Plan.from_json(PIPELINE)
    assert plan.to_json() == PIPELINE
    assert (plan.micro_batch, plan.recomputed) == (3, ("first",))
    assert (plan.stages.schedule, plan.stages.modules) == ("1f1b", (("first",), ("second",)))
    assert plan.activations[0] == ("first", True, 0, sw.Layout(None, "tp"))
    assert "Ranks are ordered fsdp, pp, tp." in str(plan)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["dp", "fsdp", "pp", "tp"]', '["dp", "tp"]', "order must name"),
        ('"micro_batch": 3', '"micro_batch": 0', "positive number"),
        ('"selective"', '"some"', "its recompute is"),
        ('"input": 1', '"input": "x"', "no index"),
        ('[[{}], [{"axes": ["tp"]}]]', '[[{"axes": ["dp"]}], [{}]]', "only be split over tp"),
    ],
)
def test_damaged_plans_with_a_pipeline_are_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        sw.Plan.from_json(PIPELINE.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_with_factors(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(FACTORS, encoding=encoding)
    plan = sw.Plan.load(tmp_path / "plan.json")
    assert plan.layouts == {
        "qkv": sw.Layout(None, (sw.Factor(3), sw.Factor(8, "tp"))),
        "key": sw.Layout(sw.AxisPart("tp", 2, 2)),
        "odd": sw.Layout(sw.Factor(axes="tp", sizes=(4, 2, 0, 0))),
    }
    assert sw.Plan.from_json(plan.to_json()) == plan
    assert "at most 56 of 206 parameters" in str(plan)
    assert "[8, 3 x 8 over tp]" in str(plan)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 3', '"version": 4', "format version 4"),
        ('"version": 3', '"version": 2', "format version 2, and this Shardwright reads only 3"),
        ('"version": 3', '"version": 1', "format version 1, and this Shardwright reads only 3"),
        ("shardwright-plan", "other", "does not say"),
        ('"tp": 4', '"tp": -4', "not rank counts"),
        ('"degrees"', '"sizes"', "lacks 'degrees'"),
        ("[8, 24]", "[8, 25]", "do not make up"),
        ('8, "axes": ["tp"]', '8, "axes": ["ep"]', "no axis named"),
        ("  }\n}", "", "not a valid plan"),
    ],
)
def test_damaged_plans_are_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        sw.Plan.from_json(FACTORS.replace(old, new))
