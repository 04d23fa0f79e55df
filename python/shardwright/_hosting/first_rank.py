"""A script's functions that must run once, as in one process: rewards, tools and rollouts.

They may be random, keep state or call a paid service. So the first rank runs them, and the others
take its result or its error, and its random state.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright._compat.modules import intercept_call, override
from shardwright._hf.interface import hugging_face_models_in
from shardwright._hosting.ranks import from_first_rank, is_first_rank
from shardwright._model.distributed_modules import distributed_modules
from shardwright._model.entries import map_nested_tensors
from shardwright._model.isolation import (
    PythonStates,
    python_generator_states,
    set_python_generator_states,
)
from shardwright._tensor.random import generators_of
from shardwright._tensor.tensor import whole

_USE = "the result of the script's function"
Function = Callable[..., Any]


class _Outcome(NamedTuple):
    result: Any
    torch_states: list[Any]
    python_states: PythonStates


def _unchanged(value: Any) -> Any:
    return value


@contextmanager
def _before_calls(models: Sequence[nn.Module], notice: Callable[[], None]) -> Iterator[None]:
    def noticed(usual: Function, /, *arguments: Any, **keywords: Any) -> Any:
        notice()
        return usual(*arguments, **keywords)

    with ExitStack() as undoing:
        for model in {*models, *distributed_modules()}:
            intercept_call(model, noticed, undoing)
        for owner in {owner for model in models for owner in hugging_face_models_in(model)}:
            if "generate" in vars(owner):
                generate = functools.partial(noticed, owner.generate)
                override(vars(owner), "generate", generate, undoing)
        yield


class FirstRank:
    """Wraps functions that all ranks call in the same order."""

    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        """`models` are split, or will be at their first call."""
        self._models, self._generators = models, generators_of(device)
        self._turn = asyncio.Lock()
        # On the first rank, while it runs a function without the others.
        self._is_alone = False

    def _call_others(self) -> None:
        if self._is_alone:
            self._is_alone = False
            from_first_rank(_USE, lambda: None)

    def _outcome(self, work: Callable[[], Any]) -> _Outcome:
        # A tensor would arrive on the first rank's device.
        result = map_nested_tensors(work(), lambda tensor: whole(tensor).detach().cpu())
        states = [generator.get_state().numpy() for generator in self._generators]
        return _Outcome(result, states, python_generator_states())

    def _taken(self, outcome: _Outcome) -> Any:
        if not is_first_rank():
            for generator, state in zip(self._generators, outcome.torch_states, strict=True):
                generator.set_state(torch.tensor(state, device="cpu"))
            set_python_generator_states(outcome.python_states)
        return outcome.result

    def run(self, work: Callable[[], Any]) -> Any:
        """If `work` comes to call a split model, the others begin it too, and so meet it there."""

        def lead() -> _Outcome:
            self._is_alone = True
            try:
                with _before_calls(self._models, self._call_others):
                    return self._outcome(work)
            finally:
                self._is_alone = False

        # One wrapped function may call another.
        self._call_others()
        if (outcome := from_first_rank(_USE, lead)) is None:
            try:
                self._outcome(work)
            finally:
                outcome = from_first_rank(_USE, lead)
        return self._taken(outcome)

    def wrap(self, function: Function, convert: Function = _unchanged) -> Function:
        """`convert` turns a result into what can be pickled."""

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return self.run(lambda: convert(function(*arguments, **keywords)))

        return call

    def wrap_async(self, function: Callable[..., Awaitable[Any]], convert: Function) -> Function:
        """Calls still run side by side, but their results are shared in the order of the calls."""

        async def call(*arguments: Any, **keywords: Any) -> Any:
            async def work() -> Any:
                return convert(await function(*arguments, **keywords)) if is_first_rank() else None

            self._call_others()
            task = asyncio.ensure_future(work())
            async with self._turn:
                await asyncio.wait([task])
                outcome = from_first_rank(f"{_USE}, awaited", lambda: self._outcome(task.result))
                return self._taken(outcome)

        return call
