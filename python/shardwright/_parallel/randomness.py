"""Seeding the generators that a model's plain operators and its Python code draw from in a step."""

import random
from dataclasses import dataclass

import numpy as np
import torch

from shardwright import _C
from shardwright._tensor.random import generators_of


def draw_seed(mesh: _C.Mesh) -> int:
    """Returns this rank's term of a step's seed, which is that of the mesh's lowest rank."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return seed if mesh.rank == min(mesh.grid.ranks) else 0


@dataclass(frozen=True)
class MicroBatchSeed:
    """Seeds plain random operators, so that the ranks of a replica take the same branches."""

    device: torch.device
    seed: int
    with_python: bool

    def reseed(self, position: int) -> None:
        """Gives the same numbers from this position in a pass on, whatever ran before."""
        # Some generators read only 32 bits, so the position must change those.
        seed = self.seed + position * 0x9E3779B1
        for generator in generators_of(self.device):
            generator.manual_seed(seed)
        if self.with_python:
            random.seed(seed)
            np.random.seed(seed % 2**32)
