"""One training step of an 8-block Llama: forward, backward and fused AdamW, in fp32."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig

import shardwright as sw
from timing import interleave, say
from transports import on_gloo

SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
# The model's settings, the tokens in each of the batch's rows, and the rounds to time.
SIZES = {
    "small": ((128, 384, 4, 2, 2048), 64, 60),
    "medium": ((512, 1536, 8, 4, 16384), 256, 15),
}

Step = Callable[[], object]


def with_optimizer(
    parameters: Any, compute: Step, model: Any, max_norm: float | None = None
) -> Step:
    parameters = list(parameters)
    # PyTorch's fused optimizer cannot take plain and distributed tensors in one group.
    groups: dict[type, list[Any]] = {}
    for parameter in parameters:
        groups.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in groups.values()], 1e-4, fused=True
    )

    def step() -> object:
        model.zero_grad()
        loss = compute()
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
        return loss

    return step


def backward_of(model: Any, batch: dict[str, Any], context: Any = contextlib.nullcontext) -> Step:
    def compute() -> object:
        with context():
            loss = model(**batch).loss
            loss.backward()
        return loss

    return compute


def own_rows(batch: dict[str, Any]) -> dict[str, Any]:
    ids = batch["input_ids"].chunk(dist.get_world_size())[dist.get_rank()]
    return {**batch, "input_ids": ids, "labels": ids}


def without_communication(
    model: Any,
    batch: dict[str, Any],
    context: Any = contextlib.nullcontext,
    max_norm: float | None = None,
) -> Step:
    """Half the batch and half the optimizer, with no communication."""
    halves = [torch.nn.Parameter(whole.detach().chunk(2)[0]) for whole in model.parameters()]
    backward = backward_of(model, own_rows(batch), context)

    def compute() -> object:
        for half in halves:
            half.grad = None
        loss = backward()
        for half, whole in zip(halves, model.parameters(), strict=True):
            half.grad = whole.grad[: len(half)]
        return loss

    return with_optimizer(halves, compute, model, max_norm)


def _shardwright(model: Any, batch: dict[str, Any], degrees: str) -> Step:
    sw.parallelize(model, batch, degrees)
    return with_optimizer(model.parameters(), lambda: sw.forward_backward(model, batch), model)


def _shardwright_on_gloo(model: Any, batch: dict[str, Any], degrees: str) -> Step:
    with on_gloo():
        return _shardwright(model, batch, degrees)


def _pytorch_tp(model: Any, batch: dict[str, Any]) -> Step:
    """Megatron's split, with plain tensors between the layers, and loss parallel."""
    plan: dict[str, Any] = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": parallel.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": parallel.RowwiseParallel(),
        "model.layers.*.mlp.[gu]*_proj": parallel.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": parallel.RowwiseParallel(),
        "lm_head": parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    return with_optimizer(
        model.parameters(), backward_of(model, batch, parallel.loss_parallel), model
    )


def _pytorch_ddp(model: Any, batch: dict[str, Any]) -> Step:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return with_optimizer(model.parameters(), backward_of(wrapped, own_rows(batch)), model)


def _fully_sharded(
    shard: Callable[[Any], object], model: Any, batch: dict[str, Any], ends_in_root: bool = False
) -> Step:
    ends = [] if ends_in_root else [model.model.embed_tokens, model.lm_head]
    for module in [*ends, *model.model.layers, model]:
        shard(module)
    return with_optimizer(model.parameters(), backward_of(model, own_rows(batch)), model)


def model_and_batch(size: str, rows: int) -> tuple[Any, dict[str, Any]]:
    values, length, _ = SIZES[size]
    torch.manual_seed(0)
    settings: dict[str, Any] = dict(zip(SETTINGS, values, strict=True))
    model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=8, **settings))
    ids = torch.randint(settings["vocab_size"], (rows, length))
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def training_step(size: str) -> dict[str, float]:
    model, batch = model_and_batch(size, 2)
    rounds = SIZES[size][2]
    ranks = dist.get_world_size()
    theirs: dict[str, Callable[[Any, dict[str, Any]], Step]] = {
        "tp": _pytorch_tp,
        "dp": _pytorch_ddp,
        "fsdp": functools.partial(_fully_sharded, fully_shard),
    }
    rivals = {"limit": without_communication(copy.deepcopy(model), batch)}
    for kind, pytorch in theirs.items():
        degrees = f"{kind}={ranks}"
        rivals[kind] = _shardwright(copy.deepcopy(model), batch, degrees)
        rivals[f"{kind} on Gloo"] = _shardwright_on_gloo(copy.deepcopy(model), batch, degrees)
        rivals[f"PyTorch's {kind}"] = pytorch(copy.deepcopy(model), batch)
    rivals["fully_shard"] = _fully_sharded(sw.fully_shard, copy.deepcopy(model), batch)
    rivals["ends in the root"] = _fully_sharded(sw.fully_shard, copy.deepcopy(model), batch, True)
    seconds = interleave(rivals, rounds, warmup=2)
    # Having taken the same steps, the rivals must have arrived at the same loss.
    for names in [
        (*theirs, *(f"{kind} on Gloo" for kind in theirs), "PyTorch's tp"),
        ("fully_shard", "ends in the root", "PyTorch's fsdp"),
    ]:
        losses: list[Any] = [rivals[name]() for name in names]
        for loss in losses[1:]:
            torch.testing.assert_close(loss.item(), losses[0].item(), rtol=1e-3, atol=0)

    say(f"\n{size + ' step':<18}{'ms':>9}{'over the limit':>16}")
    for name, value in seconds.items():
        say(f"{name:<18}{value * 1e3:>9.1f}{value / seconds['limit']:>15.2f}x")
    return {f"{size} {name}": value / seconds["limit"] for name, value in seconds.items()}
