"""One pipelined training step of the same Llamas: 8 sequences in 4 micro-batches, on two ranks."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import shardwright as sw
from steps import SIZES, Step, model_and_batch, with_optimizer
from timing import interleave, say

ROWS, MICRO_BATCHES = 8, 4


class Half(nn.Module):
    """The model cut by hand, as torch.distributed.pipelining needs it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.head = model.model, model.lm_head
        self.is_first = dist.get_rank() == 0
        middle = len(self.body.layers) // 2
        if self.is_first:
            self.body.layers = self.body.layers[:middle]
            self.body.norm = self.head = nn.Identity()
        else:
            self.body.layers = self.body.layers[middle:]
            self.body.embed_tokens = None

    def forward(self, inputs: torch.Tensor) -> Any:
        named = {"input_ids" if self.is_first else "inputs_embeds": inputs}
        return self.head(self.body(**named, use_cache=False).last_hidden_state)


def _by_hand(library: Any, model: Any, batch: dict[str, Any]) -> Step:
    half, loss_of = Half(model), model.loss_function
    stage = library.PipelineStage(half, dist.get_rank(), 2, torch.device("cpu"))
    schedule = library.Schedule1F1B(
        stage, MICRO_BATCHES, lambda logits, labels: loss_of(logits, labels, logits.size(-1))
    )

    def compute() -> object:
        if half.is_first:
            return schedule.step(batch["input_ids"])
        losses: list[torch.Tensor] = []
        schedule.step(target=batch["labels"], losses=losses, return_outputs=False)
        return torch.stack(losses).mean()

    return with_optimizer(half.parameters(), compute, half)


def _automatic(model: Any, batch: dict[str, Any], **options: Any) -> Step:
    sw.parallelize(model, batch, "pp=2", micro_batch=ROWS // MICRO_BATCHES, **options)
    return with_optimizer(model.parameters(), lambda: sw.forward_backward(model, batch), model)


def pipeline_step(size: str) -> dict[str, float]:
    model, batch = model_and_batch(size, ROWS)
    halves = {"schedule": "1f1b", "cuts": ["model.layers.4"]}
    rivals = {
        "PyTorch 1F1B, halves": _by_hand(pipelining, copy.deepcopy(model), batch),
        "our Schedule1F1B, halves": _by_hand(sw, copy.deepcopy(model), batch),
        "pp=2 1f1b, halves": _automatic(copy.deepcopy(model), batch, **halves),
        "pp=2": _automatic(copy.deepcopy(model), batch),
        "pp=2 zb-v": _automatic(copy.deepcopy(model), batch, schedule="zb-v"),
    }
    seconds = interleave(rivals, SIZES[size][2], warmup=2)
    losses: list[Any] = [rival() for rival in rivals.values()]
    for loss in losses[1:] if dist.get_rank() == 1 else ():
        torch.testing.assert_close(loss.item(), losses[0].item(), rtol=1e-3, atol=0)

    theirs, by_hand, same_cuts, *automatic = seconds.values()
    say(f"\n{size + ' pipeline':<26}{'ms':>9}{'speed-up':>10}")
    for name, value in seconds.items():
        say(f"{name:<26}{value * 1e3:>9.1f}{theirs / value:>9.2f}x")
    return {
        f"{size}_stage_1f1b_speedup": theirs / by_hand,
        f"{size}_pp_1f1b_speedup": theirs / same_cuts,
        f"{size}_pp_best_speedup": theirs / min(automatic),
    }
