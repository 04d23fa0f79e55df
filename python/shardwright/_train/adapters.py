"""A model under --lora-rank: its adapters, and its frozen weights in their stored precision."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._hf import quantized
from shardwright._hf.lora import add_lora
from shardwright._job.errors import UsageError
from shardwright._parallel.parallelize import Fill
from shardwright._plan.options import Options
from shardwright._plan.policies import MixedPrecisionPolicy
from shardwright._tensor.parameters import replace_parameter
from shardwright._train.options import LoraOptions

# What --lora-alpha is by default, over the rank.
USUAL_SCALE = 2.0


def check_lora(options: LoraOptions, float8: bool | None, merge: bool = False) -> None:
    given = {"lora-alpha": options.lora_alpha, "lora-targets": options.lora_targets}
    given |= {"quantize": options.quantize, "merge": merge}
    if not options.lora_rank and (key := next(filter(given.get, given), None)):
        raise UsageError(f"--{key} needs --lora-rank, such as --lora-rank 16.")
    if options.quantize and float8:
        raise UsageError("give --quantize or --float8, not both.")
    for flag, value, package in (
        ("--lora-rank", options.lora_rank, "peft"),
        ("--quantize", options.quantize, "bitsandbytes"),
    ):
        if value and find_spec(package) is None:
            raise UsageError(f"{flag} needs {package}: pip install 'shardwright[lora]'")


def adapter_adder(options: LoraOptions) -> Callable[[Any], Any]:
    assert options.lora_rank
    alpha = options.lora_alpha or USUAL_SCALE * options.lora_rank
    return functools.partial(
        add_lora, rank=options.lora_rank, alpha=alpha, targets=options.lora_targets or ()
    )


def frozen_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def cast_frozen(model: nn.Module, dtype_of: Callable[[torch.Tensor], torch.dtype]) -> None:
    """It comes after peft, which would round the adapters' first values to their layers' dtype."""
    for name, weight in frozen_weights(model).items():
        if weight.is_floating_point():
            cast = functools.partial(torch.Tensor.to, dtype=dtype_of(weight))
            replace_parameter(name, weight, cast)


def quantize_layers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Replaces the frozen linear layers, and returns their weights by the layers' paths."""
    if not (layers := quantized.quantizable_layers(model)):
        raise ValueError(
            "--quantize finds no linear layer whose input features are a multiple of "
            f"{quantized.BLOCK}"
        )
    for path, layer in layers.items():
        model.set_submodule(path, quantized.QuantizedLinear(layer))
    return {path: layer.weight for path, layer in layers.items()}


def filling_quantized(
    fill: Fill, weights: dict[str, torch.Tensor], read: Callable[[torch.Tensor], torch.Tensor]
) -> Fill:
    """Extends `fill` to the layers that have replaced `weights`, which `read` gives one by one."""

    def fill_all(model: nn.Module, unset: Collection[str]) -> None:
        fill(
            model, set(unset) - {f"{path}.{key}" for path in weights for key in ("codes", "scales")}
        )
        while weights:
            path, weight = weights.popitem()
            layer: Any = model.get_submodule(path)
            regions = {
                own: [[(0, size)] for size in own.shape] for own in (layer.codes, layer.scales)
            }
            if any(_C.needs_region(own, region) for own, region in regions.items()):
                parts = quantized.quantize(layer.as_linear(read(weight)).to(layer.codes.device))
                for (own, region), values in zip(regions.items(), parts, strict=True):
                    _C.fill_from_region(own, region, values.cpu())

    return fill_all


def round_as_quantized(model: nn.Module) -> None:
    """Gives a plain model's layers the values that their quantized forms have."""
    for layer in quantized.quantizable_layers(model).values():
        matrix = quantized.QuantizedLinear(layer).as_linear(layer.weight.detach())
        matrix.copy_(quantized.dequantize(*quantized.quantize(matrix), torch.float32))


def with_frozen_weights(options: Options, model: nn.Module, in_bf16: bool) -> Options:
    """Has each block's weights cast while it runs, if they are stored in another precision."""
    dtype = torch.bfloat16 if in_bf16 else torch.float32
    stored = {own.dtype for own in frozen_weights(model).values() if own.is_floating_point()}
    policy = options.mp_policy
    # Autocast would keep its casts of the weights for the backward pass.
    if stored - {dtype}:
        policy = MixedPrecisionPolicy(dtype)
    return replace(options, mp_policy=policy, frees_gathered_weights=True)


def describe_lora(model: nn.Module) -> str:
    def size_of(weights: Mapping[str, torch.Tensor]) -> float:
        return sum(weight.nbytes for weight in weights.values()) / 2**20

    frozen, trained = frozen_weights(model), trained_weights(model)
    layers = {name.rpartition(".lora_")[0].replace(".base_layer", "") for name in trained}
    kinds = sorted({path.rpartition(".")[2] for path in layers})
    text = (
        f"LoRA trains {sum(weight.numel() for weight in trained.values()):,} parameters in "
        f"{', '.join(kinds)}. The frozen weights take {size_of(frozen):,.1f} MiB"
    )
    plain = {name: weight for name, weight in frozen.items() if weight.is_floating_point()}
    if len(plain) < len(frozen):
        text += f", of which {size_of(plain):,.1f} MiB are not quantized"
    return text + "."
