"""What the planner makes of a loss's case, and of models whose micro-batches change the result."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright._model.loss_facts import LossFacts, LossKind
from shardwright._plan import planner
from training import settings

JOINT = LossFacts(LossKind.JOINT, "aten::mm joins rows", 64)
WHOLE = LossFacts(LossKind.WHOLE, "it reads its rows on the host")
ROWS = 4096


def stack(norm=nn.Identity):
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), norm(256)) for _ in range(4)))


@pytest.fixture
def planned(monkeypatch):
    """Returns a function that plans for two ranks, as if the capture had found a given loss."""
    capture_for = planner.capture_for

    def plan(parallel, loss=None, norm=nn.Identity, **options):
        def with_loss(*arguments, **keywords):
            captured = capture_for(*arguments, **keywords)
            return replace(captured, info=replace(captured.info, loss=loss or LossFacts()))

        monkeypatch.setattr(planner, "capture_for", with_loss)
        with settings(device_num=2, global_rank=1):
            batch = {"input": torch.ones(ROWS, 256)}
            return sw.parallelize(stack(norm), batch, parallel, cluster="cpu", **options)

    return plan


def forecast_of(model):
    return sw.explain(model)._forecasts[0]


def test_the_printed_plan_names_the_case_and_its_cost(planned, tmp_path):
    plan = sw.plan_of(planned("dp=2"))
    assert "a weighted sum of terms for each row. It takes one pass." in str(plan)
    joint = replace(plan, loss=JOINT)
    assert "aten::mm joins rows. It takes one pass, with the replicas as one program" in str(joint)
    assert "it costs one more forward pass, and 64 bytes kept for each row" in str(
        replace(joint, micro_batch=2)
    )
    assert "all the model's outputs" in str(replace(plan, loss=LossFacts(LossKind.OPAQUE)))
    whole = str(replace(plan, loss=WHOLE, micro_batch=2))
    assert "one micro-batch, since the loss needs all rows" in whole
    assert "Micro-batches have" not in whole
    assert (joint, joint.to_json()) == (plan, plan.to_json())

    explanation = sw.explain(planned("pp=2", JOINT))
    explanation.save_report(tmp_path / "plan.html")
    for text in (str(explanation), (tmp_path / "plan.html").read_text()):
        assert "aten::mm joins rows. It takes one more forward pass" in text
        assert "keeps 256.0 KiB between the two" in text


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "pp=2"])
def test_only_several_micro_batches_pay_for_a_first_pass(planned, parallel):
    plain, joint = (planned(parallel, loss, micro_batch=256) for loss in (None, JOINT))
    before, after = forecast_of(plain), forecast_of(joint)
    forward = after.micro_batch_count * max(cost[0] for cost in after.stage_costs)
    assert forward <= after.step_seconds - before.step_seconds < 1.3 * forward
    kept = after.memory[-1]["activations"] - before.memory[-1]["activations"]
    assert kept == pytest.approx(64 * ROWS)
    plain, joint = (planned(parallel, loss, micro_batch=ROWS) for loss in (None, JOINT))
    assert forecast_of(plain) == forecast_of(joint)


def test_a_dry_run_lists_the_first_pass(planned):
    def counts(loss):
        found = Counter()
        for collective in sw.dry_run_of(planned("fsdp=2", loss, micro_batch=1024)).collectives:
            found[collective.kind, collective.degree] += collective.times
        return found

    # Two micro-batches pass four blocks.
    assert counts(JOINT) - counts(None) == {("all_gather", "fsdp"): 8, ("all_gather", "dp"): 1}


def test_the_search_recomputes_rather_than_keep_large_outputs(planned):
    limit = forecast_of(planned("dp=2", micro_batch=ROWS)).peak_bytes - 2**20
    assert forecast_of(planned("dp=2", memory_limit=limit)).micro_batch_count > 1
    opaque = LossFacts(LossKind.OPAQUE, "it leaves torch", 2**14)
    assert forecast_of(planned("dp=2", opaque, memory_limit=limit)).micro_batch_count == 1


@pytest.mark.parametrize("parallel", ["pp=2", "auto,pp=2"])
@pytest.mark.parametrize("cause", [{"norm": nn.BatchNorm1d}, {"loss": WHOLE}])
def test_no_micro_batch_is_chosen_that_changes_the_result(planned, parallel, cause):
    assert forecast_of(planned(parallel)).micro_batch_count > 1
    model = planned(parallel, **cause)
    assert forecast_of(model).micro_batch_count == 1
    assert "share runs as one micro-batch" in str(sw.plan_of(model))
    advice = str(sw.explain(planned(parallel, **cause, memory_limit=2**20)))
    assert "micro_batch= would cut it, but means gradient accumulation" in advice


def test_only_the_users_own_micro_batches_stand(planned):
    for options in ({"micro_batch": 1024}, {"schedule": sw.PipelineSchedule.named("1f1b", 2, 4)}):
        model = planned("pp=2", norm=nn.BatchNorm1d, **options)
        assert forecast_of(model).micro_batch_count == 4
        assert "accumulating the given micro-batches" in str(sw.plan_of(model))
    stored = replace(sw.plan_of(planned("pp=2", norm=nn.BatchNorm1d)), micro_batch=1024)
    for plan in (stored, replace(stored, mixes_samples=None)):
        model = planned(plan, norm=nn.BatchNorm1d)
        assert (sw.plan_of(model).micro_batch, forecast_of(model).micro_batch_count) == (None, 1)
        assert "batch_norm" in sw.plan_of(model).mixes_samples
    stored = replace(sw.plan_of(planned("pp=2")), micro_batch=1024)
    assert sw.plan_of(planned(stored)).micro_batch == 1024
