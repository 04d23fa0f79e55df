"""What the planner makes of frozen models, and of generating between steps."""

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright._model.initialize import initialize
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._plan.options import Options
from training import settings

WIDTH, BLOCKS, ROWS, RANKS = 8192, 16, 4096, 4
WEIGHT_BYTES = 4 * WIDTH * WIDTH * BLOCKS


def planned(parallel, cluster="h100:4", **options):
    with torch.device("meta"):
        layers = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(BLOCKS))
        model = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))
    batch = {"input": torch.ones(1, WIDTH).expand(ROWS, WIDTH)}
    with settings(device_num=RANKS, global_rank=0):
        parallelize_and_fill(
            model, batch, parallel, Options(cluster=cluster, **options), initialize
        )
    return model


def memory_of(model):
    return sw.dry_run_of(model).memory


@pytest.mark.parametrize(
    ("parallel", "options", "share"),
    [
        ("dp=4", {}, 1),
        ("fsdp=4", {"zero_stage": 1}, 1 / 4),
        ("dp=2,fsdp=2", {}, 1 / 2),
        ("pp=2,fsdp=2", {}, 1 / 4),
    ],
)
def test_a_frozen_model_is_split_like_the_trained_one(parallel, options, share):
    alone = memory_of(planned(parallel, **options))
    model = planned(parallel, frozen_bytes=WEIGHT_BYTES // 2, **options)
    memory = dict(memory_of(model))
    assert memory.pop("frozen models") == pytest.approx(share * WEIGHT_BYTES / 2, rel=1e-6)
    assert memory.pop("reserved") >= alone.pop("reserved")
    assert memory == pytest.approx(alone, abs=1)
    assert "frozen models" in str(sw.explain(model))


def test_the_search_makes_room_for_a_frozen_model():
    limit = 1.01 * sw.explain(planned("dp=4")).peak_memory_bytes
    assert sw.explain(planned("dp=4", memory_limit=limit)).fits
    options = {"memory_limit": limit, "frozen_bytes": WEIGHT_BYTES}
    assert sw.plan_of(planned("dp=4", **options)).offload
    assert sw.explain(model := planned("auto", **options)).fits
    assert not sw.plan_of(model).offload


def test_generating_reuses_the_memory_of_activations():
    alone = memory_of(planned("dp=4"))
    passing = alone["activations"] + alone["scratch"]
    assert memory_of(planned("dp=4", generation_bytes=passing // 2)) == alone
    model = planned("dp=4", generation_bytes=passing + 3 * 2**30)
    assert memory_of(model)["generation"] == pytest.approx(3 * 2**30, abs=2)
    assert "generation 3.00 GiB" in str(sw.explain(model))
    assert "on each rank between steps" in str(sw.explain(model))


def test_auto_leaves_out_pipelines_unless_asked(tmp_path):
    slow_links = tmp_path / "cluster.toml"
    network = "[[network]]\nlatency_seconds = 0\nbytes_per_second = 1e7"
    slow_links.write_text(f'version = 1\npreset = "cpu"\n{network}')
    options = {"cluster": slow_links, "memory_limit": 2**40}
    assert sw.plan_of(planned("auto", **options)).degrees["pp"] > 1
    assert sw.plan_of(planned("auto", generation_bytes=1, **options)).degrees["pp"] == 1
    asked = planned("auto,pp=2", generation_bytes=1)
    assert sw.plan_of(asked).degrees["pp"] == 2
    assert "slow under pp" in str(sw.explain(asked))


def test_auto_keeps_the_weights_gathered_if_they_fit():
    def searched(memory_limit):
        explanation = sw.explain(
            planned("auto,tp=1", memory_limit=memory_limit, generation_bytes=WEIGHT_BYTES)
        )
        assert explanation.fits
        return explanation

    gathered = sw.explain(planned("fsdp=4", zero_stage=2, generation_bytes=WEIGHT_BYTES))
    assert searched(1.01 * gathered.peak_memory_bytes)._plan.zero_stage < 3
    tight = searched(gathered.peak_memory_bytes - WEIGHT_BYTES / 2)
    assert tight._plan.zero_stage == 3
    assert "gathered again for each token" in str(tight)
