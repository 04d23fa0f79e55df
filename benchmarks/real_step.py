"""A real training step: bf16 with fp32 weights, clipping and fused AdamW, beside compiled PyTorch.

PyTorch's rivals compile each block and the loss. On a processor without bf16 instructions they also
get the widened products of our steps, without which nothing else would show.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, Qwen3MoeConfig

import shardwright as sw
from shardwright import _C
from shardwright._plan.live_bytes import peak_of_second_step
from steps import Step, backward_of, own_rows, with_optimizer, without_communication
from timing import interleave, say

# SmolLM2-135M's shape with 10 of its blocks, and GPT-2's with 4.
MODELS: dict[str, tuple[Any, dict[str, Any]]] = {
    "llama": (
        LlamaConfig,
        {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 10,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "vocab_size": 49152,
            "tie_word_embeddings": True,
        },
    ),
    "gpt2": (GPT2Config, {"n_layer": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
}
# Each token chooses 4 of 16 experts, which have four fifths of the weights.
MIXTURES: dict[str, tuple[Any, dict[str, Any]]] = {
    "qwen3-moe": (
        Qwen3MoeConfig,
        {
            "hidden_size": 512,
            "moe_intermediate_size": 384,
            "num_experts": 16,
            "num_experts_per_tok": 4,
            "num_hidden_layers": 4,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "vocab_size": 8192,
        },
    ),
}
TOKENS = 512
MAX_NORM = 1.0
ROUNDS = 7

Batch = dict[str, Any]
_in_bf16 = functools.partial(torch.autocast, "cpu", torch.bfloat16)


def _blocks_of(model: Any) -> Any:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def _compiled(model: Any) -> Any:
    for block in _blocks_of(model):
        block.compile()
    model.loss_function = torch.compile(model.loss_function)
    return model


class _ProductLog(TorchDispatchMode):
    """Keeps operands like those of each matrix product. Products of one shape share theirs."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[Any] = []
        self._known: dict[object, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            key = tuple((factor.shape, factor.stride()) for factor in args[-2:])
            if key not in self._known:
                self._known[key] = [tensor.detach().clone() for tensor in (*args[-2:], result)]
            self.products.append(self._known[key])
        return result


def _products(model: Any, batch: Batch) -> Step:
    with _ProductLog() as log:
        backward_of(model, own_rows(batch), _in_bf16)()
    return lambda: [torch.mm(left, right, out=out).shape for left, right, out in log.products]


def _alone(model: Any, batch: Batch) -> Step:
    return without_communication(model, batch, _in_bf16, MAX_NORM)


def _ddp(model: Any, batch: Batch) -> Step:
    wrapped = DistributedDataParallel(_compiled(model), gradient_as_bucket_view=True)
    compute = backward_of(wrapped, own_rows(batch), _in_bf16)
    return with_optimizer(model.parameters(), compute, model, MAX_NORM)


def _fsdp2(model: Any, batch: Batch) -> Step:
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in [*_blocks_of(_compiled(model)), model]:
        fsdp.fully_shard(module, mp_policy=policy)
    return with_optimizer(model.parameters(), backward_of(model, own_rows(batch)), model, MAX_NORM)


def _shardwright(kind: str, model: Any, batch: Batch, **options: Any) -> Step:
    policy = sw.MixedPrecisionPolicy(torch.bfloat16)
    parallel = ",".join(f"{degree}={dist.get_world_size()}" for degree in kind.split(","))
    sw.parallelize(model, batch, parallel, mp_policy=policy, **options)
    compute = functools.partial(sw.forward_backward, model, batch)
    return with_optimizer(model.parameters(), compute, model, MAX_NORM)


# These do only a part of the work, and so reach other losses.
_LIMITS: dict[str, Callable[[Any, Batch], Step]] = {
    "products": _products,
    "alone": _alone,
    "compiled-alone": lambda model, batch: _alone(_compiled(model), batch),
}
CASES: dict[str, Callable[[Any, Batch], Step]] = {
    **_LIMITS,
    "compiled-ddp": _ddp,
    "compiled-fsdp2": _fsdp2,
    "fsdp": functools.partial(_shardwright, "fsdp"),
    "tp": functools.partial(_shardwright, "tp"),
    "compiled-fsdp": functools.partial(_shardwright, "fsdp", compile=True),
    "compiled-tp": functools.partial(_shardwright, "tp", compile=True),
}
EXPERT_CASES: dict[str, Callable[[Any, Batch], Step]] = {
    "compiled-fsdp2": _fsdp2,
    "fsdp": CASES["fsdp"],
    "ep": functools.partial(_shardwright, "fsdp,ep"),
    "compiled-ep": functools.partial(_shardwright, "fsdp,ep", compile=True),
}


def model_and_batch(name: str) -> tuple[Any, Batch]:
    config, settings = (MODELS | MIXTURES)[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config(**settings))
    ids = torch.randint(model.config.vocab_size, (dist.get_world_size(), TOKENS))
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def _report(title: str, unit: str, values: dict[str, float], baseline: str) -> dict[str, float]:
    baseline = baseline if baseline in values else next(iter(values))
    ratios = {case: value / values[baseline] for case, value in values.items()}
    say(f"\n{title:<18}{unit:>9}{'over ' + baseline:>22}")
    for case, value in values.items():
        say(f"{case:<18}{value:>9.0f}{ratios[case]:>21.2f}x")
    return {f"{title} {case}": ratio for case, ratio in ratios.items()}


def _wide_products(are_shared: bool) -> Any:
    sw.init_device_mesh("cpu", (dist.get_world_size(),))
    return _C.WideProductsEverywhere() if are_shared else contextlib.nullcontext()


def step_times(
    name: str, cases: Sequence[str], rounds: int, shares_products: bool
) -> dict[str, float]:
    with _wide_products(shares_products):
        return _step_times(name, cases, rounds)


def expert_times(rounds: int, shares_products: bool) -> dict[str, float]:
    return step_times("qwen3-moe", list(EXPERT_CASES), rounds, shares_products)


def _step_times(name: str, cases: Sequence[str], rounds: int) -> dict[str, float]:
    model, batch = model_and_batch(name)
    steps = {case: (CASES | EXPERT_CASES)[case](copy.deepcopy(model), batch) for case in cases}
    del model
    last: dict[str, Any] = {}
    seconds = interleave(
        {case: lambda case=case: last.update({case: steps[case]()}) for case in cases},
        rounds,
        warmup=2,
    )
    ratios = _report(
        f"{name} step", "ms", {case: 1e3 * seconds[case] for case in cases}, "compiled-ddp"
    )
    # Having taken the same steps, the rivals must have arrived at the same loss, up to bf16's 1%.
    losses = torch.tensor([last[case].item() for case in cases if case not in _LIMITS])
    dist.all_reduce(losses)
    torch.testing.assert_close(losses, losses[:1].expand_as(losses), rtol=1e-2, atol=0)
    return ratios


def peak_memory(name: str, cases: Sequence[str]) -> dict[str, float]:
    """Counts live tensor bytes on the fuller rank, in a step that has the optimizer's state."""
    model, batch = model_and_batch(name)
    cases = [case for case in cases if case not in _LIMITS]

    def peak_of(case: str) -> int:
        with _wide_products(True):
            return peak_of_second_step(lambda: CASES[case](copy.deepcopy(model), batch))

    peaks = torch.tensor([peak_of(case) / 2**20 for case in cases])
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    by_case = dict(zip(cases, peaks.tolist(), strict=True))
    return _report(f"{name} memory", "MiB", by_case, "compiled-fsdp2") if cases else {}
