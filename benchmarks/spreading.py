"""Context and expert parallel: their speed on two ranks, and their memory on four.

The first is a section of `make bench`, and the second runs under `make bench-memory`.
"""

from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

import shardwright as sw
from shardwright._plan.live_bytes import peak_of_second_step
from steps import Step, with_optimizer
from timing import interleave, say

LONG_ROW = 8192
_SHAPE: dict[str, Any] = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": LONG_ROW,
}
_ROUTED = {"hidden_size": 512, "intermediate_size": 1024}


def _model(has_experts: bool) -> Any:
    torch.manual_seed(0)
    sizes = {**_SHAPE, **(_ROUTED if has_experts else {})}
    model_class: Any = AutoModelForCausalLM
    return model_class.from_config(MixtralConfig(**sizes) if has_experts else LlamaConfig(**sizes))


def _batch(rows: int, length: int) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(_SHAPE["vocab_size"], (rows, length), generator=generator)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def _step(model: Any, batch: dict[str, Any], parallel: str | None, **options: Any) -> Step:
    """Without `parallel`, the first rank runs plain PyTorch while the others rest."""

    def alone() -> object:
        loss = model(**batch).loss
        loss.backward()
        return loss

    if parallel is None:
        return (
            with_optimizer(model.parameters(), alone, model)
            if dist.get_rank() == 0
            else lambda: None
        )
    sw.parallelize(model, batch, parallel, **options)
    return with_optimizer(model.parameters(), lambda: sw.forward_backward(model, batch), model)


def _speed_ups(title: str, rivals: dict[str, Step]) -> dict[str, float]:
    seconds = interleave(rivals, rounds=5, warmup=1)
    losses: list[Any] = [rival() for rival in rivals.values()]
    for loss in losses[1:] if dist.get_rank() == 0 else ():
        torch.testing.assert_close(loss.item(), losses[0].item(), rtol=1e-3, atol=0)
    alone = seconds["one rank"]
    say(f"\n{title:<26}{'ms':>9}{'speed-up':>10}")
    for name, value in seconds.items():
        say(f"{name:<26}{value * 1e3:>9.0f}{alone / value:>9.2f}x")
    return {f"{name} speed-up": alone / seconds[name] for name in list(seconds)[1:]}


def context_step() -> dict[str, float]:
    batch = _batch(1, LONG_ROW)
    rivals = {"one rank": _step(_model(False), batch, None)}
    for method in ("ulysses", "ring"):
        rivals[f"cp=2 {method}"] = _step(_model(False), batch, "cp=2", cp_method=method)
    return _speed_ups(f"a row of {LONG_ROW:,} tokens", rivals)


def expert_step() -> dict[str, float]:
    batch = _batch(16, 256)
    rivals = {"one rank": _step(_model(True), batch, None)}
    rivals |= {parallel: _step(_model(True), batch, parallel) for parallel in ("dp=2,ep=2", "dp=2")}
    return _speed_ups("8 experts, 4,096 tokens", rivals)


def _on_fullest_rank(size: float) -> float:
    most = torch.tensor(size, dtype=torch.float64)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return most.item()


def _activation_bytes(parallel: str | None, **options: Any) -> float:
    """The peak of a step, less the weights and AdamW's state. Gradients count as part of it."""
    if parallel is None and dist.get_rank() > 0:
        return _on_fullest_rank(0)
    state = 3 * sum(parameter.nbytes for parameter in _model(False).parameters())
    batch = _batch(1, LONG_ROW)
    peak = peak_of_second_step(lambda: _step(_model(False), batch, parallel, **options))
    return _on_fullest_rank(peak - state)


def _expert_bytes(parallel: str) -> float:
    """The storage of the experts' weights, gradients and AdamW's state, over one process's."""
    model, batch = _model(True), _batch(4, LONG_ROW // 4)
    sw.parallelize(model, batch, parallel)
    experts = [parameter for name, parameter in model.named_parameters() if ".experts." in name]
    optimizer = torch.optim.AdamW(experts)
    sw.forward_backward(model, batch)
    optimizer.step()
    tensors = [
        tensor
        for parameter in experts
        for tensor in (
            parameter,
            parameter.grad,
            *map(optimizer.state[parameter].get, ("exp_avg", "exp_avg_sq")),
        )
    ]
    storages = [tensor.to_local().untyped_storage() for tensor in tensors]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return _on_fullest_rank(held / sum(tensor.nbytes for tensor in tensors))


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    count = dist.get_world_size()
    alone = _activation_bytes(None)
    say(f"{f'Activations at {LONG_ROW:,} tokens':<34}{'MiB':>7}{'share':>8}")
    say(f"{'one process':<34}{alone / 2**20:>7.0f}{1:>8.3f}")
    for method in ("ulysses", "ring", "hybrid"):
        own = _activation_bytes(f"cp={count}", cp_method=method)
        say(f"{f'cp={count} {method}':<34}{own / 2**20:>7.0f}{own / alone:>8.3f}")
    for key in ("dp", "fsdp"):
        parallel = f"{key}={count},ep={count}"
        say(f"{f'Experts under {parallel}':<41}{_expert_bytes(parallel):>8.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
