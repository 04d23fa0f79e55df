"""The learning rate of each step, which follows from its number, so no schedule is stored."""

import math
from collections.abc import Callable

USUAL_FINAL_FRACTION = 0.1
# The share of the steps after the warm-up in which warmup-stable-decay decays.
_DECAYING = 0.2
# From the progress after the warm-up to the rate, with 1 for its peak and 0 for its end.
_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1,
    "wsd": lambda progress: min((1 - progress) / _DECAYING, 1),
}


def lr_fraction(
    step: int, steps: int, warmup: int, shape: str = "cosine", final: float = USUAL_FINAL_FRACTION
) -> float:
    """Warms up linearly, and reaches `final` in the last step. `step` counts from 0."""
    if step < warmup:
        return (step + 1) / warmup
    return final + (1 - final) * _SHAPES[shape]((step - warmup) / max(steps - warmup - 1, 1))
