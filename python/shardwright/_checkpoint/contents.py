"""What a checkpoint of any format holds, apart from its tensors' values."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright._hf.safetensors import TensorSpec


@dataclass(frozen=True)
class Contents:
    path: Path
    """The file that lists them."""
    state: dict[Any, Any]
    tensors: Mapping[str, TensorSpec]
    about: Mapping[str, Mapping[str, Any]]
    """By the path of an object in the state, what else is known of it."""
    rank_count: int | None
    """How many ranks wrote it. PyTorch's format does not say."""
