"""What each case of a loss costs, beside the model's own token mean. A section of `make bench`."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright as sw
from timing import interleave, say

_CONFIG: dict[str, Any] = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
_ROWS, _LENGTH = 16, 128


def _token_losses(output: Any, batch: Any, reduction: str = "none") -> torch.Tensor:
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return F.cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction=reduction)


def _token_mean(output: Any, batch: Any) -> torch.Tensor:
    return _token_losses(output, batch, "mean")


def _with_divisor(output: Any, batch: Any) -> tuple[torch.Tensor, int]:
    return _token_mean(output, batch), batch["labels"][:, 1:].numel()


def _preference(output: Any, batch: Any) -> torch.Tensor:
    chosen, rejected = _token_losses(output, batch).view(_ROWS, -1).mean(1).chunk(2)
    return -F.logsigmoid(rejected - chosen).mean()


def _logging(output: Any, batch: Any) -> torch.Tensor:
    loss = _token_mean(output, batch)
    loss.item()
    return loss


_LOSSES = {
    "the model's own": None,
    "token mean": _token_mean,
    "with its divisor": _with_divisor,
    "preference": _preference,
    "read on the host": _logging,
}


def loss_cases() -> dict[str, float]:
    torch.manual_seed(0)
    ids = torch.randint(_CONFIG["vocab_size"], (_ROWS, _LENGTH))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    parallel = f"dp={dist.get_world_size()}"
    model = sw.parallelize(LlamaForCausalLM(LlamaConfig(**_CONFIG)), batch, parallel)

    def step(loss_fn: Any, micro_batch: int) -> None:
        sw.forward_backward(model, batch, loss_fn, micro_batch)
        model.zero_grad()

    ratios = {}
    for title, micro_batch in (("one micro-batch", _ROWS), ("micro-batches of 2", 2)):
        rivals = {name: partial(step, loss_fn, micro_batch) for name, loss_fn in _LOSSES.items()}
        seconds = interleave(rivals, rounds=15, warmup=2)
        say(f"\n{title:<26}{'ms':>9}{'ratio':>10}")
        for name, value in seconds.items():
            ratios[f"{name}, {title}"] = ratio = value / seconds["the model's own"]
            say(f"{name:<26}{value * 1e3:>9.1f}{ratio:>10.2f}")
    return ratios
