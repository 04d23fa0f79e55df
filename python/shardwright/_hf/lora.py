"""LoRA through `peft`: choosing its targets, and the weights that it gives when merged."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright._hf.quantized import QuantizedLinear
from shardwright._model.parameters import find_ties
from shardwright._model.slots import ParameterSlots

ALL_LINEAR = "all-linear"


def _ends_in(path: str, name: str) -> bool:
    return path == name or path.endswith(f".{name}")


def _targets(model: Any, names: Sequence[str]) -> dict[str, Any]:
    """Tells layers from stacks of experts. peft would pass over a name that matches nothing."""
    if list(names) in ([], [ALL_LINEAR]):
        return {"target_modules": ALL_LINEAR}
    matrices = {
        name: weight.dim()
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.dim() > 1
    }
    layers = [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]
    stacks = [name for name in matrices if matrices[name] == 3 and not name.endswith(".weight")]
    found = {
        key: [name for name in names if any(_ends_in(path, name) for path in paths)]
        for key, paths in (("target_modules", layers), ("target_parameters", stacks))
    }
    for name in names:
        if not any(name in own for own in found.values()):
            known = dict.fromkeys(path.rpartition(".")[2] for path in layers + stacks)
            raise ValueError(
                f"--lora-targets has {name}, but the model has only {', '.join(known)}"
            )
    return found


def add_lora(model: Any, rank: int, alpha: float, targets: Sequence[str]) -> Any:
    import peft

    tied = {name.removesuffix(".weight") for names in find_ties(model) for name in names}
    if clash := next((path for path in tied for name in targets if _ends_in(path, name)), None):
        raise ValueError(
            f"--lora-targets has {clash}, whose weight is tied to another layer's, so its adapter "
            "could not be merged. Leave it out"
        )
    settings: dict[str, Any] = {
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
    }
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings, **_targets(model, targets))
    return peft.get_peft_model(model, config)


def _merged(
    stored: Callable[[], torch.Tensor], held: torch.Tensor, adapted: Sequence[Any]
) -> torch.Tensor:
    with torch.no_grad():
        merged = weight = stored().float()
        for layer in adapted:
            # peft rounds what it adds to a stack of experts to that stack's dtype.
            with ParameterSlots([layer.get_base_layer()]).substituted({id(held): weight}):
                merged = merged + layer.get_delta_weight(layer.active_adapters[0])
        return merged


def merged_weights(
    model: Any,
) -> tuple[dict[str, torch.Tensor], dict[str, tuple[torch.Tensor, Callable[[], torch.Tensor]]]]:
    """Returns the base model's state under its own names, and how to compute its weights on meta.

    Each of those comes with a tensor on the mesh that computes it. The model does not change.
    """
    from peft.tuners.lora.layer import LoraLayer

    base, adapted = model.get_base_model(), collections.defaultdict(list)
    for layer in base.modules():
        if isinstance(layer, LoraLayer):
            inner = layer.get_base_layer()
            usual = "codes" if isinstance(inner, QuantizedLinear) else "weight"
            adapted[id(getattr(inner, getattr(layer, "parameter_name", usual)))].append(layer)
    state: dict[str, torch.Tensor] = {}
    computed: dict[str, Any] = {}
    for path, tensor in base.state_dict(keep_vars=True).items():
        name, (owner_path, _, key) = path.replace(".base_layer", ""), path.rpartition(".")
        if ".lora_" in path:
            continue
        owner, shape, stored = base.get_submodule(owner_path), tensor.shape, tensor.detach
        if is_quantized := isinstance(owner, QuantizedLinear) and key != "bias":
            if key == "scales":
                continue
            name = name.removesuffix(key) + "weight"
            shape = (owner.out_features, owner.in_features)[:: -1 if owner.is_transposed else 1]
            stored = functools.partial(getattr, owner, "weight")
        if is_quantized or id(tensor) in adapted:
            state[name] = torch.empty(shape, dtype=torch.float32, device="meta")
            computed[name] = tensor, functools.partial(_merged, stored, tensor, adapted[id(tensor)])
        else:
            state[name] = tensor
    return state, computed
