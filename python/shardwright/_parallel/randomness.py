"""Seeding the generators that a model and its loss draw from, so that no layout changes a number.

Under a marked seed, a draw on plain tensors is keyed just as one on distributed tensors is.
"""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwright import _C
from shardwright._model.isolation import (
    python_generator_states,
    restoring_generators,
    set_python_generator_states,
)
from shardwright._model.row_facts import RowFacts
from shardwright._tensor.mesh import lone_mesh
from shardwright._tensor.random import generators_of


def draw_seed(mesh: _C.Mesh) -> int:
    """Returns this rank's term of a step's seed, which is that of the mesh's lowest rank."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return seed if mesh.rank == min(mesh.grid.ranks) else 0


@functools.cache
def _key_plain_draws() -> None:
    _C.key_plain_draws(lone_mesh(torch.device("cpu")))


def _seed_torch(device: torch.device, seed: int, seeding: _C.Seeding) -> None:
    _key_plain_draws()
    marked = _C.marked_seed(seed % 2**64, seeding)
    for generator in generators_of(device):
        generator.manual_seed(marked)


def _seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@dataclass(frozen=True)
class MicroBatchSeed:
    """Seeds one micro-batch's forward pass. The caller restores the generators after the step."""

    device: torch.device
    seed: int
    """The step's, on which all ranks have agreed."""
    first_row: int
    facts: RowFacts

    def begin(self) -> None:
        self.reseed(0)
        if self.facts.draws_in_python:
            # Where rows are kept apart, all of them share whatever Python draws.
            _seed_python(self.seed + self.first_row * bool(self.facts.mixes_samples))

    def reseed(self, position: int) -> None:
        """Keeps torch's generators from repeating themselves in another stage of a pipeline."""
        seed = self.seed + self.first_row + (position << 32)
        _seed_torch(self.device, seed, _C.Seeding.MICRO_BATCH)


def seed_plain_call(device: torch.device, rows: int, facts: RowFacts) -> _C.MicroBatchRandomness:
    """Gives a call outside a step the numbers that a step would have, if ranks are seeded alike.

    The caller restores the generators, and keeps the result until the call's backward pass is over.
    """
    seed = draw_seed(lone_mesh(device))
    MicroBatchSeed(device, seed, 0, facts).begin()
    return _C.key_plain_call(seed, rows)


def repeating_python_draws(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that is about to run, so that it draws the same when it is recomputed.

    A checkpoint restores only torch's generators.
    """
    first_states, has_run = python_generator_states(), False

    def run(*arguments: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*arguments)
        states = python_generator_states()
        set_python_generator_states(first_states)
        try:
            return function(*arguments)
        finally:
            set_python_generator_states(states)

    return run


@contextmanager
def loss_randomness(
    device: torch.device, seed: int, restores_python: bool = True
) -> Iterator[None]:
    """Makes each draw in it depend only on the seed and on how many came before.

    A plain tensor gets the same numbers as a distributed one of its shape, and no rank talks to
    another. The generators then get their states back. Saving NumPy's takes a tenth of a
    millisecond, so a caller that restores it and Python's once for a whole step can leave that out.
    """
    with restoring_generators(device, restores_python):
        _seed_torch(device, seed, _C.Seeding.WHOLE)
        _seed_python(seed)
        yield
