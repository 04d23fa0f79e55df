"""`make draws`: on random plans, every rank's recorded collectives equal the priced ones.

It compares the kind, the group and the bytes of every record of a step that follows an update. Each
token chooses all experts, so that the routing is exactly even.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

import shardwright as sw
from draws import DENSE, ROUTED, SCHEDULES, draw_changes, draw_degrees, draw_options, run_on_pools
from hybrid_models import FIELDS, build_hybrid
from models import build, make_batch
from ranks import on_ranks
from training import settings


@dataclass
class PricedDraw:
    name: str
    changes: dict
    degrees: dict
    options: dict
    batch: dict
    frozen: str | None = None
    """A part of the names of the parameters that are not trained."""
    settings: dict = field(default_factory=dict)
    lora: dict | None = None

    @property
    def rank_count(self):
        return math.prod(self.degrees.values()) // self.degrees.get("ep", 1)

    def parallelize(self, **dry_run):
        builder = build_hybrid if self.name in FIELDS else build
        model, batch = builder(self.name, **self.changes), make_batch(**self.batch)
        batch["use_cache"] = False
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not self.frozen or self.frozen not in name)
        if self.lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(**self.lora))
        parallel = ",".join(f"{key}={degree}" for key, degree in self.degrees.items())
        with settings(**self.settings, **dry_run):
            return sw.parallelize(model, batch, parallel, cluster="cpu", **self.options), batch


def draw(seed):
    generator = random.Random(seed)
    name = generator.choice([*DENSE, *DENSE, *ROUTED])
    degrees = draw_degrees(generator, generator.choice([2, 2, 4, 4, 4, 4, 4, 8]), name in ROUTED)
    # The manual lists the cases that are priced only roughly, and the draws avoid those.
    if degrees["tp"] > 1 and (name == "deepseek" or (name == "qwen2-moe" and degrees["cp"] > 1)):
        name = "mixtral"
    options = draw_options(generator, degrees) | {"micro_batch": generator.choice([None, 1, 2])}
    del options["mixes_samples"], options["loss_chunk"]
    stage_count = degrees["pp"] * (2 if options.get("schedule") in SCHEDULES[3:] else 1)
    changes = draw_changes(generator, name, stage_count)
    while changes["n_head" if name == "gpt2" else "num_key_value_heads"] < min(degrees["tp"], 4):
        changes = draw_changes(generator, name, stage_count)
    # The larger one fills the first bucket, and has the loss follow the CPU's rounding.
    changes["vocab_size"] = generator.choice([101, 101, 101, 20011])
    if name in ROUTED:
        changes["num_experts_per_tok"] = changes[ROUTED[name]]
        changes |= {"topk_group": 2} if name == "deepseek" else {}
    batch = {
        "rows": generator.randint(1, 7),
        "length": generator.randint(8, 30),
        "style": generator.choice(["plain", "plain", "packed", "padded"]),
    }
    replicas = degrees["dp"] * degrees["fsdp"]
    while degrees["fsdp"] > 1 and (replicas - 1) * -(-batch["rows"] // replicas) >= batch["rows"]:
        batch["rows"] += 1
    if degrees["fsdp"] > 1 and degrees["pp"] * degrees["ep"] > 1:
        batch["rows"] += -batch["rows"] % replicas
    frozen = generator.choice([None] * 4 + ["norm", "embed_tokens"])
    return PricedDraw(name, changes, degrees, options, batch, frozen)


def priced_by_rank(drawn):
    """Returns each rank's plan and records from a dry run, which cannot run inside a job."""
    priced = []
    for rank in range(drawn.rank_count):
        model, batch = drawn.parallelize(device_num=drawn.rank_count, global_rank=rank)
        with sw.record_collectives() as records:
            sw.forward_backward(model, batch)
        priced.append((sw.plan_of(model).to_json(), Counter(records)))
    return priced


@on_ranks(lambda fields, priced: len(priced))
def compare_with_a_warm_step(fields, priced):
    model, batch = PricedDraw(**fields).parallelize()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sw.forward_backward(model, batch)
    optimizer.step()
    optimizer.zero_grad()
    with sw.record_collectives() as records:
        sw.forward_backward(model, batch)
    recorded, (plan, expected) = Counter(records), priced[dist.get_rank()]
    assert sw.plan_of(model).to_json() == plan
    assert recorded == expected, (
        f"only recorded: {dict(recorded - expected)}\nonly priced: {dict(expected - recorded)}"
    )


def arguments_for(drawn):
    return {"fields": vars(drawn), "priced": priced_by_rank(drawn)}


if __name__ == "__main__":
    run_on_pools(
        __doc__,
        lambda seed: draw(seed).rank_count,
        draw,
        lambda seed: ("priced_draws", "compare_with_a_warm_step", arguments_for(draw(seed))),
    )
