"""What a model's folder held beside the model, such as a vision tower, for the model's export."""

from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright._hf.safetensors import TensorSpec

_ATTRIBUTE = "_shardwright_untrained"


@dataclass
class Untrained:
    """Each tensor is in one rank's host memory, so an export does not need the folder again."""

    tensors: dict[str, TensorSpec] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """They take the place of the model's own, as the whole config does that of its text part."""
    held: dict[str, torch.Tensor] = field(default_factory=dict)
    """The values of this rank's share of `tensors`."""

    def share_of(self, rank: int, rank_count: int) -> list[str]:
        by_size = sorted(self.tensors, key=lambda name: (-self.tensors[name].nbytes, name))
        return by_size[rank::rank_count]

    def attach_to(self, model: Any) -> None:
        setattr(model, _ATTRIBUTE, self)


def untrained_of(model: Any) -> Untrained:
    return vars(model).get(_ATTRIBUTE) or Untrained()
