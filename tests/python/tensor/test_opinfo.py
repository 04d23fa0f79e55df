"""A seeded sample of PyTorch's operator database. `make opinfo` runs all of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checks import line
from ranks import on_ranks

ROOT = Path(__file__).parents[3]
SHARES = 4


@pytest.mark.sweep(1)
@pytest.mark.parametrize("share", range(SHARES))
@on_ranks(2)
def test_one_sample_of_every_entry(share):
    # Importing the database takes seconds, so only these ranks do it.
    import opinfo

    listed = re.findall(
        r"^\| `(\S+)` \|",
        (ROOT / "docs/operators.md").read_text().split("## Refused")[1].split("##")[0],
        re.M,
    )
    problems = {}
    for name in list(opinfo.ENTRIES)[share::SHARES]:
        outcome = opinfo.check_entry(name, line(), sample_limit=1)
        if outcome and (outcome.wrong or (outcome.refusals and name not in listed)):
            problems[name] = outcome
    assert not problems, problems


@on_ranks(2)
def test_the_sweep_notices_a_wrong_result():
    import opinfo
    import shardwright as sw

    # The trace of a shard is not a share of the trace.
    sw.register_rule("aten::trace", "ab->")
    try:
        assert opinfo.check_entry("trace", line(), sample_limit=1).wrong
    finally:
        sw.register_rule("aten::trace", lambda shape: None)


@pytest.mark.skipif(
    f"torch=={torch.__version__.split('+')[0]}" not in (ROOT / "requirements-dev.txt").read_text(),
    reason="the table lists the operators of the torch that CI runs",
)
def test_the_manuals_table_is_that_of_the_rules():
    subprocess.run([sys.executable, ROOT / "tools/operator_table.py", "--check"], check=True)
