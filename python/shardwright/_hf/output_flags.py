"""The arguments with which a Hugging Face model is asked for more than its last layer's output."""

from collections.abc import Mapping
from typing import Any


def output_flags(arguments: Mapping[str, Any]) -> set[str]:
    """Returns those that are set. `transformers` documents them all as `output_<name>=True`."""
    return {
        name for name, value in arguments.items() if name.startswith("output_") and value is True
    }
