"""plan --rehearse, and the peaks of memory that a forecast, a rehearsal and a real job have."""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import shardwright as sw
from draws import SCHEDULES, draw_degrees
from ranks import on_ranks
from shardwright._plan.live_bytes import peak_of_second_step


def draw_job(seed):
    """Returns a config, the number of ranks, the batch's shape and the plan's flags."""
    generator = random.Random(seed)
    has_experts, rank_count = generator.random() < 0.25, generator.choice([2, 2, 4])
    degrees = draw_degrees(generator, rank_count, has_experts)
    width = generator.choice([128, 192])
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4}
    sizes |= {"vocab_size": generator.choice([512, 8192])}
    sizes |= {"tie_word_embeddings": generator.random() < 0.3}
    config = transformers.LlamaConfig(**sizes)
    if has_experts:
        # Each token takes all experts, so that the real job's loads are even too.
        sizes |= {"intermediate_size": width, "num_local_experts": 4, "num_experts_per_tok": 4}
        config = transformers.MixtralConfig(**sizes)
    flags = {"--parallel": ",".join(f"{key}={degree}" for key, degree in degrees.items())}
    flags["--micro-batch"] = generator.choice([1, 2])
    flags["--recompute"] = generator.choice(["none", "none", "selective", "full"])
    flags["--dtype"] = generator.choice(["fp32", "fp32", "bf16"])
    if degrees["fsdp"] > 1:
        flags["--zero-stage"] = generator.choice([1, 2, 3])
    if degrees["pp"] > 1:
        flags["--schedule"] = generator.choice(SCHEDULES)
    rows = degrees["dp"] * degrees["fsdp"] * flags["--micro-batch"] * max(degrees["pp"], 2)
    return config, rank_count, (rows, generator.choice([64, 160])), flags


@on_ranks(lambda folder, rank_count, shape, in_bf16: rank_count)
def measure_real_job(folder, rank_count, shape, in_bf16):
    config = transformers.AutoConfig.from_pretrained(folder)
    ids = torch.randint(512, shape, generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    policy = sw.MixedPrecisionPolicy(torch.bfloat16) if in_bf16 else None
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)

    def make_step():
        sw.parallelize(model, batch, sw.Plan.load(folder / "plan.json"), mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, in_bf16):
                sw.forward_backward(model, batch)
            optimizer.step()

        return step

    (folder / f"peak-{dist.get_rank()}").write_text(str(peak_of_second_step(make_step)))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("seed", range(20))
def test_forecast_and_rehearsal_have_a_real_jobs_peak(seed, here, capsys, tmp_path):
    config, rank_count, shape, flags = draw_job(seed)
    config.save_pretrained(tmp_path)
    flags |= {"--model": "config.json", "--cluster": f"cpu:{rank_count}", "--save": "plan.json"}
    flags |= {"--global-batch": shape[0], "--seq-len": shape[1]}
    assert here("plan", *sum(flags.items(), ()), "--rehearse", "--device", "cpu", "--json") == 0
    answer = json.loads(capsys.readouterr().out)
    in_bf16 = flags["--dtype"] == "bf16"
    measure_real_job(folder=tmp_path, rank_count=rank_count, shape=shape, in_bf16=in_bf16)
    peaks = [int(Path(f"peak-{rank}").read_text()) for rank in range(rank_count)]
    assert answer["peak_memory_bytes"] == pytest.approx(max(peaks), rel=0.05)
    assert answer["measured_peak_memory_bytes"] == pytest.approx(max(peaks), rel=0.03)
    for own in answer["rehearsal"]:
        assert own["measured"]["peak_bytes"] == pytest.approx(peaks[own["rank"]], rel=0.03)
    assert answer["measured_compute_seconds"] > 0
