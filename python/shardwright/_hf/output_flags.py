"""The arguments with which a Hugging Face model is asked for more than its last layer's output."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn


def output_flags(arguments: Mapping[str, Any]) -> set[str]:
    """Returns those that are set. `transformers` documents them all as `output_<name>=True`."""
    return {
        name for name, value in arguments.items() if name.startswith("output_") and value is True
    }


def find_configs(model: nn.Module) -> list[tuple[str, str]]:
    """Returns a module's path and an attribute for each config, which may set these flags too."""
    kind = getattr(sys.modules.get("transformers.configuration_utils"), "PreTrainedConfig", ())
    places: dict[int, tuple[str, str]] = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, kind):
                places.setdefault(id(value), (path, name))
    return list(places.values())
