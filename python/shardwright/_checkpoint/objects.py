"""What the objects in a state are, and what their parameters are called."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardwright._compat.dynamo import uncompiled
from shardwright._compat.operators import dispatches_in_python
from shardwright._hf.conversions import source_of, source_to_text
from shardwright._hf.model_files import config_files

# Among a model's files in a checkpoint: the names, dtypes and shapes that it was loaded from.
SOURCE_FILE = "source_tensors.json"


def expect_dict(state: Any, kind: type) -> None:
    if not isinstance(state, kind):
        raise ValueError(
            f"the state is a dict such as {{'model': model}}, not a {type(state).__name__}"
        )


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def unwrapped(module: nn.Module) -> nn.Module:
    """Takes off torch.compile and DistributedDataParallel, which would change the names."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return module if (inner := uncompiled(module)) is module else unwrapped(inner)


def stored_name(name: str) -> str:
    """Removes from a name what compiling single blocks has added."""
    return name.replace("_orig_mod.", "")


def state_of_module(module: nn.Module) -> dict[str, Any]:
    return {stored_name(name): value for name, value in module.state_dict(keep_vars=True).items()}


def expect_own_memory(tensor: torch.Tensor, path: str) -> None:
    if dispatches_in_python(tensor):
        kind = f"{type(tensor).__module__}.{type(tensor).__name__}"
        raise ValueError(f"{path} is a {kind}; only plain tensors and Shardwright's are supported")


def modules_in(value: Any, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield path, unwrapped(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from modules_in(item, join(path, key))


def parameter_names(
    optimizer: torch.optim.Optimizer, modules: Mapping[str, nn.Module]
) -> list[str]:
    """Names the optimizer's parameters in order, by number unless the state holds their models."""
    ids = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    joint: dict[int, str] = {}
    for path, module in modules.items():
        own = {id(parameter): stored_name(name) for name, parameter in module.named_parameters()}
        if all(key in own for key in ids):
            return [own[key] for key in ids]
        joint = {key: join(path, name) for key, name in own.items()} | joint
    return [joint.get(key, str(index)) for index, key in enumerate(ids)]


def configs_of(module: Any) -> dict[str, str]:
    """Returns the files that a checkpoint keeps of a model, so that it can be exported later."""
    texts = config_files(module)
    if texts and source_of(module):
        texts[SOURCE_FILE] = source_to_text(source_of(module))
    return texts


def generators() -> dict[str, torch.Generator]:
    """Returns PyTorch's default generators, by the type of their device."""
    found = {"cpu": torch.default_generator}
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        module = torch.get_device_module(accelerator)
        if hasattr(module, "default_generators") and module.is_initialized():
            found[accelerator.type] = module.default_generators[module.current_device()]
    return found
