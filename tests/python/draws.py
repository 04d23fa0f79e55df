"""`make draws`: random models, meshes, schedules, options and losses, against one process.

A draw depends on its seed alone, so `--first N --count 1` repeats one that has failed.
"""

import argparse
import copy
import math
import random
import sys
import time
from dataclasses import dataclass
from itertools import count as count_from
from itertools import islice

import shardwright as sw
from checks import assert_as_exact_as_plain, assert_same, assert_same_gradients, may_gather
from losses import RandomLoss
from models import build, make_batch
from ranks import Job, Pool, on_ranks
from training import check_step

DENSE = ["llama", "qwen3", "mistral", "gpt2"]
# By model, the setting that counts its experts.
ROUTED = {
    "mixtral": "num_local_experts",
    "qwen3-moe": "num_experts",
    "qwen2-moe": "num_experts",
    "deepseek": "n_routed_experts",
}
SCHEDULES = ["gpipe", "1f1b", "zb-h1", "interleaved", "interleaved-zb", "zb-v"]
RANK_COUNTS = [2, 3, 4, 4, 4, 6, 8, 8]


@dataclass
class Draw:
    name: str
    changes: dict
    degrees: dict
    options: dict
    flags: dict
    # Each the arguments of make_batch, and a micro-batch.
    steps: list


def _divisors(number):
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def draw_degrees(generator, rank_count, has_experts):
    degrees = dict.fromkeys(["dp", "fsdp", "tp", "pp", "cp"], 1)
    while rank_count > 1:
        prime = _divisors(rank_count)[1]
        key = generator.choice([key for key in degrees if key != "pp" or degrees[key] < 3])
        degrees[key] *= prime
        rank_count //= prime
    choices = _divisors(degrees["dp"] * degrees["fsdp"] * degrees["cp"]) if has_experts else [1]
    return degrees | {"ep": generator.choice(choices + choices[1:] * 2)}


def draw_changes(generator, name, stage_count):
    blocks = max(generator.randint(1, 3), stage_count - 2, 2 * (name == "deepseek"))
    key_heads, group = generator.choice([1, 2, 3, 4]), generator.choice([1, 2, 3])
    if name == "gpt2":
        return {"n_layer": blocks, "n_head": key_heads, "n_embd": 8 * key_heads}
    group = 1 if name == "deepseek" else group
    changes = {
        "num_hidden_layers": blocks,
        "num_key_value_heads": key_heads,
        "num_attention_heads": key_heads * group,
        "hidden_size": 4 * key_heads * group * generator.choice([1, 2]),
        "intermediate_size": generator.choice([7, 16, 24]),
        "tie_word_embeddings": generator.random() < 0.3,
    }
    if name in ("mistral", "mixtral"):
        changes["sliding_window"] = generator.choice([None, 2, 6])
    if name in ROUTED:
        counts = [4, 6, 8] if name == "deepseek" else [2, 3, 4, 5, 8]
        changes[ROUTED[name]] = generator.choice(counts)
    return changes


def draw_options(generator, degrees):
    cp = degrees["cp"]
    choices = {
        "recompute": [None, None, "full", "selective"],
        "loss_chunk": [None, None, None, 5],
        "offload_activations": [False] * 5 + [True],
        "mixes_samples": [None] * 5 + [True],
        "zero_stage": [1, 2, 3] * (degrees["fsdp"] > 1),
        "sequence_parallel": [False, True] * (degrees["tp"] > 1),
        "schedule": SCHEDULES * (degrees["pp"] > 1),
        "cp_method": ["ulysses", "ring", "hybrid"][: min(len(_divisors(cp)), 3)] * (cp > 1),
    }
    return {name: generator.choice(own) for name, own in choices.items() if own}


def draw(seed):
    generator = random.Random(seed)
    name = generator.choice([*DENSE, *ROUTED])
    degrees = draw_degrees(generator, generator.choice(RANK_COUNTS), name in ROUTED)
    options = draw_options(generator, degrees)
    stage_count = degrees["pp"] * (2 if options.get("schedule") in SCHEDULES[3:] else 1)
    has_auxiliary_loss = name in ROUTED and name != "deepseek" and generator.random() < 0.5
    style = generator.choice(["plain", "packed", "padded"])
    steps = [
        (
            {
                "rows": generator.randint(1, 7),
                "length": generator.randint(8, 30),
                "style": style,
                "seed": seed,
            },
            generator.choice([1, 2, 3]),
        )
        for _ in range(2)
    ]
    flags = {"output_router_logits": True} if has_auxiliary_loss else {}
    return Draw(name, draw_changes(generator, name, stage_count), degrees, options, flags, steps)


def rank_count_of(seed):
    degrees = draw(seed).degrees
    return math.prod(degrees.values()) // degrees["ep"]


def check_random_loss(model, reference, batch, seed, micro_batch):
    def loss_fn(output, batch):
        loss = RandomLoss(seed)(output.logits, batch)
        return loss + 0.1 * output.aux_loss if batch.get("output_router_logits") else loss

    def loss_of(network, batch):
        return loss_fn(network(**batch | {"labels": None}), batch)

    for network in (model, reference):
        network.zero_grad()
    with may_gather():
        loss = sw.forward_backward(model, batch, loss_fn, micro_batch)
    expected = loss_of(reference, batch)
    expected.backward()
    assert_same(loss, expected.detach())
    try:
        assert_same_gradients(model, reference)
    except AssertionError:
        # Where a random loss's terms cancel, plain PyTorch's own gradient is mostly rounding.
        reference.zero_grad()
        assert_as_exact_as_plain(model, reference, batch, loss_of=loss_of)


def run_draw(seed):
    drawn = draw(seed)
    reference = build(drawn.name, **drawn.changes)
    parallel = ",".join(f"{key}={degree}" for key, degree in drawn.degrees.items())
    example = make_batch(**drawn.steps[0][0]) | drawn.flags
    model = sw.parallelize(copy.deepcopy(reference), example, parallel, **drawn.options)
    replicas = drawn.degrees["dp"] * drawn.degrees["fsdp"]
    for arguments, size in drawn.steps:
        together = size * replicas if drawn.flags else None
        check_step(model, reference, make_batch(**arguments) | drawn.flags, size, together)
    arguments, size = drawn.steps[seed % 2]
    batch = make_batch(**arguments) | drawn.flags
    check_random_loss(model, reference, batch, seed, [size, size, None][seed % 3])


on_own_ranks = on_ranks(rank_count_of)(run_draw)


def run_on_pools(description, rank_count_of, describe, request_for, count=300):
    """Runs the seeds that the command line names. `request_for` says what a seed's ranks run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--most-ranks", type=int, default=8, help="passes over larger draws")
    options, started, failed, pools = parser.parse_args(), time.monotonic(), [], {}
    seeds = (
        seed for seed in count_from(options.first) if rank_count_of(seed) <= options.most_ranks
    )
    for seed in islice(seeds, options.count):
        job = Job(rank_count_of(seed))
        pools[job] = pools.get(job) or Pool(job)
        if failures := pools[job].run(request_for(seed)):
            failed.append(seed)
            print(f"seed {seed}: {describe(seed)}\n{next(iter(failures.values()))}", flush=True)
            pools.pop(job).close()
    for pool in pools.values():
        pool.close()
    print(f"{len(failed)} of {options.count} draws failed in {time.monotonic() - started:.0f} s")
    sys.exit(f"Their seeds: {failed}" if failed else 0)


if __name__ == "__main__":
    run_on_pools(
        __doc__, rank_count_of, draw, lambda seed: ("draws", "on_own_ranks", {"seed": seed}), 1000
    )
