import pytest

import shardwright as sw

# Plans that users have stored must stay readable, so this text never changes.
VERSION_1 = """{
  "format": "shardwright-plan",
  "version": 1,
  "parallel": "tp=4",
  "degrees": {"dp": 1, "tp": 4},
  "mixes_samples": null,
  "parameters": {
    "qkv": {"shape": [8, 24], "layout": [[{}], [{"extent": 3}, {"extent": 8, "axes": ["tp"]}]]},
    "key": {"shape": [8], "layout": [[{"axes": [{"axis": "tp", "size": 2, "stride": 2}]}]]},
    "odd": {"shape": [6], "layout": [[{"extent": 6, "axes": ["tp"], "sizes": [4, 2, 0, 0]}]]}
  }
}
"""


def test_version_1(tmp_path):
    (tmp_path / "plan.json").write_text(VERSION_1, encoding="utf-8-sig")
    plan = sw.Plan.load(tmp_path / "plan.json")
    assert plan.layouts == {
        "qkv": sw.Layout(None, (sw.Factor(3), sw.Factor(8, "tp"))),
        "key": sw.Layout(sw.AxisPart("tp", 2, 2)),
        "odd": sw.Layout(sw.Factor(axes="tp", sizes=(4, 2, 0, 0))),
    }
    assert plan.to_json() == VERSION_1
    assert "at most 56 of 206 parameters" in str(plan)
    assert "[8, 3 x 8 over tp]" in str(plan)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2"),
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
        sw.Plan.from_json(VERSION_1.replace(old, new))
