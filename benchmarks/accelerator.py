"""A Llama's training step on one accelerator, beside plain PyTorch, eager and compiled.

One job trains all of a 1.2B model, and the other adapters on an 8B model that is held in bf16. All
compute in bf16, train fp32 weights, clip, and use fused AdamW. The rivals take turns. Each is built
anew in each round, so that only one holds memory at a time.
"""

import argparse
import functools
import gc
import importlib.util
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
LLAMA_8B: dict[str, Any] = LARGE | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
}
LORA_RANK = 16
PUBLISHED_LORA = "NeMo Automodel has published 12,473 tokens/s for this job on one H100."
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
FLOAT8_LOSS_TOLERANCE = 2e-2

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


class Adapted(torch.nn.Module):
    """A frozen layer with LoRA. peft may not be at hand where the GPU is."""

    def __init__(self, base: torch.nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, LORA_RANK, bias=False)
        self.up = torch.nn.Linear(LORA_RANK, base.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, rows: torch.Tensor) -> Any:
        return self.base(rows) + self.up(self.down(rows))


def build(config: Any, has_adapters: bool) -> Any:
    dtype = torch.bfloat16 if has_adapters else torch.float32
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if has_adapters:
        for parent in list(model.requires_grad_(False).model.layers.modules()):
            for name, layer in parent.named_children():
                if isinstance(layer, torch.nn.Linear):
                    setattr(parent, name, Adapted(layer))
    return model


def backend_for(model: Any) -> str:
    return "inductor" if model.device.type == "cuda" else "aot_eager"


def has_float8(device: str) -> bool:
    is_old = device == "cuda" and torch.cuda.get_device_capability() < (8, 9)
    return not is_old and importlib.util.find_spec("torchao") is not None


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
    backend = backend_for(model)
    if model.device.type == "cuda":
        model.set_attn_implementation("flex_attention")
    for block in model.model.layers:
        block.compile(backend=backend)
    model.loss_function = torch.compile(model.loss_function, backend=backend)
    return plain_step(model)


def shardwright(model: Any, example: Batch, compiles: bool = False, float8: bool = False) -> Step:
    """As `shardwright train` sets it up."""
    device, policy = model.device.type, sw.MixedPrecisionPolicy(torch.bfloat16)
    options: dict[str, Any] = {"compile": compiles and backend_for(model), "float8": float8}
    sw.parallelize(model, example, device_type=device, mp_policy=policy, **options)
    sw.attend_by_document(model)

    def step(batch: Batch) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return sw.forward_backward(model, batch)

    return step


@dataclass
class Rival:
    name: str
    prepare: Callable[[Any, Batch], Step]
    tolerance: float = LOSS_TOLERANCE
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    has_failed: bool = False

    def take_turn(self, new_model: Callable[[], Any], batches: list[Batch], device: str) -> None:
        """The first two batches warm up."""
        torch.manual_seed(0)
        with torch.device(device):
            model = new_model()
        step = self.prepare(model, batches[0])
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
        losses, started = [], 0.0
        for index, batch in enumerate(batches):
            if index == 2:
                torch.get_device_module(device).synchronize()
                if device != "cpu":
                    torch.accelerator.reset_peak_memory_stats()
                started = time.perf_counter()
            losses.append(step(batch))
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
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
    parser.add_argument("--job", choices=["full", "lora"], default="full")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    parser.add_argument("--out", type=Path, help="also write the table here")
    options = parser.parse_args()
    device, is_lora = options.device, options.job == "lora"
    settings = SMALL if options.small else LLAMA_8B if is_lora else LARGE
    rows, length, steps, rounds = (2, 64, 2, 1) if options.small else (4, 4096, 6, 3)
    if not options.small:
        # Eager PyTorch needs about 20 GiB for the model, and 14 for each row.
        gibibytes = torch.get_device_module(device).get_device_properties(0).total_memory / 2**30
        rows = 1 if is_lora else max(1, min(rows, int((gibibytes - 22) // 16)))

    def new_model() -> Any:
        config = transformers.LlamaConfig(
            **settings, max_position_embeddings=length, tie_word_embeddings=not is_lora
        )
        return build(config, is_lora)

    batches = [
        packed_batch(rows, length, settings["vocab_size"], seed, device)
        for seed in range(2 + steps)
    ]
    rivals = [
        Rival("PyTorch, eager", eager),
        Rival("PyTorch, compiled", compiled),
        Rival("Shardwright", shardwright),
        Rival("Shardwright, compiled", functools.partial(shardwright, compiles=True)),
    ]
    if has_float8(device):
        in_float8 = functools.partial(shardwright, compiles=True, float8=True)
        rivals.append(Rival("Shardwright, compiled, in FP8", in_float8, FLOAT8_LOSS_TOLERANCE))
    for turn in range(rounds):
        for rival in rivals[turn:] + rivals[:turn]:
            try:
                if not rival.has_failed:
                    rival.take_turn(new_model, batches, device)
            except Exception:
                traceback.print_exc()
                rival.has_failed = True
            gc.collect()

    with parameters_on_meta():
        model = new_model().float()
    example = {"input_ids": torch.zeros(2, length, dtype=torch.long), "use_cache": False}
    counted = capture(model, example, "cpu").info.flops
    assert counted is not None
    flops, peak = counted.in_row_of(length), data_sheet_flops(torch.device(device), True)
    lines = [
        f"A Llama of {model.num_parameters() / 1e6:,.1f} million parameters, on {rows} packed rows "
        f"of {length:,} tokens. Each figure is the median of {rounds} turns of {steps} steps.",
        f"Adapters of rank {LORA_RANK} train on all of the blocks' layers. {PUBLISHED_LORA}"
        if is_lora
        else "All keep fp32 weights under autocast. Shardwright also casts each block's weights to "
        "bf16 at once, as `train` does.",
        "",
        *table_of(rivals, rows * length, flops, peak),
    ]
    losses = torch.tensor([rival.losses for rival in rivals if not rival.has_failed])
    bounds = torch.tensor([[rival.tolerance] for rival in rivals if not rival.has_failed])
    agree = bool(((losses - losses[:1]).abs() <= bounds * losses[:1]).all())
    lines += [] if agree else ["", f"The rivals' losses differ: {losses.tolist()}."]
    print(text := "\n".join(lines) + "\n")
    if options.out:
        options.out.write_text(text)
    return 0 if agree and not any(rival.has_failed for rival in rivals) else 1


if __name__ == "__main__":
    sys.exit(main())
