"""Peak memory of sharded training on four CPU ranks, beside FSDP2's: `make bench-memory`.

Each library runs in processes of its own. Memory is the resident size that Linux reports.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig
from transformers.utils import logging

import shardwright as sw

RANKS = 4
TOKENS = 256
LARGE: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "vocab_size": 16384,
}
SMALL: dict[str, Any] = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 2048,
}
MEBIBYTE = 1 << 20


def resident(field: str) -> float:
    """VmRSS is the present size in MiB, and VmHWM the peak."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def batch_of(rows: int, length: int, vocabulary: int) -> dict[str, Any]:
    ids = torch.randint(vocabulary, (rows, length))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def load_with_fsdp2(folder: str) -> Any:
    """PyTorch's own way that never holds the whole model."""
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for module in [model.model.embed_tokens, *model.model.layers, model.lm_head, model]:
        fully_shard(module)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    checkpoint.load(model.state_dict(), storage_reader=checkpoint.HuggingFaceStorageReader(folder))
    return model


def train(library: str, folder: str, lengths: list[int]) -> list[float]:
    """The resident size after each step."""
    is_ours = library == "Shardwright"
    model = (
        sw.from_pretrained(folder, parallel=f"fsdp={RANKS}") if is_ours else load_with_fsdp2(folder)
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    sizes = []
    for step, length in enumerate(lengths):
        torch.manual_seed(step)
        batch = batch_of(RANKS if is_ours else 1, length, model.config.vocab_size)
        sw.forward_backward(model, batch) if is_ours else model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        sizes.append(resident("VmRSS"))
    return sizes


def run_rank(library: str, folder: str, lengths: list[int]) -> None:
    dist.init_process_group("gloo")
    # Start-up ends once the code that a step needs has been loaded, which a plain tiny model does.
    tiny = AutoModelForCausalLM.from_config(LlamaConfig(**{**SMALL, "num_hidden_layers": 1}))
    tiny(**batch_of(1, 8, 16)).loss.backward()
    torch.optim.AdamW(tiny.parameters(), fused=True).step()
    del tiny
    start = resident("VmRSS")
    sizes = torch.tensor([*train(library, folder, lengths), resident("VmHWM")]) - start
    dist.all_reduce(sizes, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps(sizes.tolist()))
    dist.destroy_process_group()


def measure(library: str, folder: str, lengths: list[int]) -> list[float]:
    """The largest rank's size above its start-up size after each step, and then its peak."""
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={RANKS}",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(
        [*launch, __file__, library, folder, json.dumps(lengths)], env=environment
    )
    sizes: list[float] = json.loads(output.splitlines()[-1])
    return sizes


def budget_for(model: Any) -> dict[str, float]:
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved[address] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**batch_of(1, TOKENS, model.config.vocab_size))
    unit = max(
        sum(parameter.nbytes for parameter in module.parameters())
        for module in (model.model.layers[0], model.lm_head)
    )
    parts = {
        "share of weights, gradients and AdamW's state": 4
        * sum(parameter.nbytes for parameter in model.parameters())
        / RANKS,
        "two gathered units and one whole gradient": 3 * unit,
        "activations that one process saves": sum(saved.values()),
    }
    return {name: size / MEBIBYTE for name, size in parts.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as small:
        AutoModelForCausalLM.from_config(LlamaConfig(**SMALL)).save_pretrained(small)
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LARGE))
        model.save_pretrained(large)
        print(f"{model.num_parameters():,} parameters, {RANKS} ranks, {TOKENS} tokens each; MiB")
        budget = budget_for(model)
        del model
        peaks = {
            library: measure(library, large, [TOKENS] * 3)[-1]
            for library in ("Shardwright", "FSDP2")
        }
        for name, size in [*budget.items(), *peaks.items()]:
            print(f"{name:<48}{size:>8.0f}{size / sum(budget.values()):>8.2f}")
        sizes = measure("Shardwright", small, [16 + step * 37 % 241 for step in range(200)])
    by_quarter = [max(sizes[first : first + 50]) for first in range(0, 200, 50)]
    print(
        "a small model at changing lengths, most in each 50 of 200 steps:", *map(round, by_quarter)
    )
    ratios = {
        "peak_over_budget": peaks["Shardwright"] / sum(budget.values()),
        "peak_over_fsdp2": peaks["Shardwright"] / peaks["FSDP2"],
        "growth": by_quarter[-1] / by_quarter[1],
    }
    print(json.dumps({name: round(value, 2) for name, value in ratios.items()}))


if __name__ == "__main__":
    logging.disable_progress_bar()
    run_rank(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])) if len(sys.argv) > 1 else main()
