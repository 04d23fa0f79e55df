"""Numbers on the command line."""

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def at_least(kind: Callable[[str], Number], least: int) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            value = kind(text)
            if math.isfinite(value) and least <= value < 2**62:
                return value
        except (ValueError, OverflowError):
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} of at least {least}, not '{text}'")

    return parse


def positive(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        if value := at_least(float, 0)(text):
            return value
    raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")
