"""Giving a script that sets no seed the same random numbers on every rank."""

import functools
import random
import secrets
import sys
from contextlib import ExitStack
from typing import Any

import numpy
import torch

from shardwright._run.patches import wrap
from shardwright._run.peers import Peers, wait_until
from shardwright._run.script import Script

_SEED = "the seed"


def _seeded(
    script: Script, seeds: random.Random, usual: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    """Stands in for a function that takes a generator's seed last, and None for any seed."""
    # Above this frame is that of `wrap`.
    if script.owns(sys._getframe(2)):
        own = arguments[:1] if arguments and isinstance(arguments[0], random.Random) else ()
        if all(value is None for value in (*arguments[len(own) :], *keywords.values())):
            return usual(*own, seeds.getrandbits(63))
    return usual(*arguments, **keywords)


def seed_alike(script: Script, peers: Peers, undoing: ExitStack) -> None:
    """Seeds the generators that libraries share, and those that the script makes without a seed.

    The seed is new in each run, as one process's would be.
    """
    if peers.rank == 0:
        peers.post(_SEED, secrets.token_bytes(16))
    wait_until(lambda: peers.outcome(_SEED))
    seeds = random.Random(peers.outcome(_SEED))
    random.seed(seeds.getrandbits(63))
    numpy.random.seed(seeds.getrandbits(32))
    torch.manual_seed(seeds.getrandbits(63))
    for place in ("numpy.random:default_rng", "random:Random.__init__"):
        wrap(place, functools.partial(_seeded, script, seeds), undoing)
