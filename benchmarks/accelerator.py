"""A training step of a 1.2B Llama on one accelerator, beside plain PyTorch, eager and compiled.

All compute in bf16 on fp32 weights, clip, and use fused AdamW. The rivals take turns. Each is built
anew in each round, so that only one holds memory at a time.
"""

import argparse
import gc
import random
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

import shardwright as sw
from shardwright._hf.capture import capture
from shardwright._model.initialize import parameters_on_meta
from shardwright._train.time_use import data_sheet_flops

# Llama 3.2 1B's shape.
LARGE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMALL: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# bf16 rounds each logit to three digits, and a loss is a mean over thousands.
LOSS_TOLERANCE = 2e-3

Batch = dict[str, Any]
Step = Callable[[Batch], torch.Tensor]


def packed_batch(rows: int, length: int, vocabulary: int, seed: int, device: str) -> Batch:
    """Documents have log-normal lengths, with a median of a tenth of a row."""
    draw = random.Random(seed)
    positions: list[int] = []
    while len(positions) < rows * length:
        room = length - len(positions) % length
        positions += range(min(room, 1 + int(draw.lognormvariate(0, 1) * length / 10)))
    ids = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(seed))
    places = torch.tensor(positions).view(rows, length)
    tensors = {
        "input_ids": ids,
        "position_ids": places,
        "labels": ids.masked_fill(places == 0, -100),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {"use_cache": False}


def plain_step(model: Any) -> Step:
    def step(batch: Batch) -> torch.Tensor:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss: torch.Tensor = model(**batch).loss
        loss.backward()
        return loss.detach()

    return step


def eager(model: Any, example: Batch) -> Step:
    return plain_step(model)


def compiled(model: Any, example: Batch) -> Step:
    """The blocks and the loss are compiled, and on a GPU flex attention skips other documents."""
    backend = "inductor" if model.device.type == "cuda" else "aot_eager"
    if model.device.type == "cuda":
        model.set_attn_implementation("flex_attention")
    for block in model.model.layers:
        block.compile(backend=backend)
    model.loss_function = torch.compile(model.loss_function, backend=backend)
    return plain_step(model)


def shardwright(model: Any, example: Batch) -> Step:
    """As `shardwright train` sets it up."""
    device, policy = model.device.type, sw.MixedPrecisionPolicy(torch.bfloat16)
    sw.parallelize(model, example, device_type=device, mp_policy=policy)
    sw.attend_by_document(model)

    def step(batch: Batch) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return sw.forward_backward(model, batch)

    return step


@dataclass
class Rival:
    name: str
    prepare: Callable[[Any, Batch], Step]
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    has_failed: bool = False

    def take_turn(self, config: Any, batches: list[Batch], device: str) -> None:
        """The first two batches warm up."""
        torch.manual_seed(0)
        with torch.device(device):
            model = transformers.LlamaForCausalLM(config).train()
        step = self.prepare(model, batches[0])
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        losses, started = [], 0.0
        for index, batch in enumerate(batches):
            if index == 2:
                torch.get_device_module(device).synchronize()
                if device != "cpu":
                    torch.accelerator.reset_peak_memory_stats()
                started = time.perf_counter()
            losses.append(step(batch))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        self.seconds.append((time.perf_counter() - started) / (len(batches) - 2))
        self.losses = [float(loss) for loss in losses]
        if device != "cpu":
            self.peak_bytes = torch.accelerator.max_memory_allocated()


def table_of(rivals: list[Rival], tokens: int, flops: float, peak: float | None) -> list[str]:
    lines = [
        "| Rival | Tokens/s | Spread | MFU | Peak memory | Last loss |",
        "|---|---|---|---|---|---|",
    ]
    for rival in rivals:
        cells = ["failed", "", "", "", ""]
        if not rival.has_failed:
            seconds = statistics.median(rival.seconds)
            cells = [
                f"{tokens / seconds:,.0f}",
                f"{(max(rival.seconds) - min(rival.seconds)) / seconds:.1%}",
                f"{tokens * flops / seconds / peak:.1%}" if peak else "peak unknown",
                f"{rival.peak_bytes / 2**30:.3g} GiB" if rival.peak_bytes else "not counted",
                f"{rival.losses[-1]:.4f}",
            ]
        lines.append(f"| {' | '.join([rival.name, *cells])} |")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    parser.add_argument("--out", type=Path, help="also write the table here")
    options = parser.parse_args()
    device, settings = options.device, SMALL if options.small else LARGE
    rows, length, steps, rounds = (2, 64, 2, 1) if options.small else (4, 4096, 6, 3)
    if not options.small:
        # Eager PyTorch needs about 20 GiB for the model, and 14 for each row.
        gibibytes = torch.get_device_module(device).get_device_properties(0).total_memory / 2**30
        rows = max(1, min(rows, int((gibibytes - 22) // 16)))

    def new_config() -> Any:
        return transformers.LlamaConfig(
            **settings, max_position_embeddings=length, tie_word_embeddings=True
        )

    batches = [
        packed_batch(rows, length, settings["vocab_size"], seed, device)
        for seed in range(2 + steps)
    ]
    rivals = [
        Rival("PyTorch, eager", eager),
        Rival("PyTorch, compiled", compiled),
        Rival("Shardwright", shardwright),
    ]
    for turn in range(rounds):
        for rival in rivals[turn:] + rivals[:turn]:
            try:
                if not rival.has_failed:
                    rival.take_turn(new_config(), batches, device)
            except Exception:
                traceback.print_exc()
                rival.has_failed = True
            gc.collect()

    with parameters_on_meta():
        model = transformers.LlamaForCausalLM(new_config())
    example = {"input_ids": torch.zeros(2, length, dtype=torch.long), "use_cache": False}
    counted = capture(model, example, "cpu").info.flops
    assert counted is not None
    flops, peak = counted.in_row_of(length), data_sheet_flops(torch.device(device), True)
    lines = [
        f"A Llama of {model.num_parameters() / 1e6:,.1f} million parameters, on {rows} packed rows "
        f"of {length:,} tokens. Each figure is the median of {rounds} turns of {steps} steps.",
        "All keep fp32 weights under autocast. Shardwright also casts each block's weights to bf16 "
        "at once, as `train` does.",
        "",
        *table_of(rivals, rows * length, flops, peak),
    ]
    losses = torch.tensor([rival.losses for rival in rivals if not rival.has_failed])
    agree = bool(((losses - losses[:1]).abs() <= LOSS_TOLERANCE * losses[:1]).all())
    lines += [] if agree else ["", f"The rivals' losses differ: {losses.tolist()}."]
    print(text := "\n".join(lines) + "\n")
    if options.out:
        options.out.write_text(text)
    return 0 if agree and not any(rival.has_failed for rival in rivals) else 1


if __name__ == "__main__":
    sys.exit(main())
