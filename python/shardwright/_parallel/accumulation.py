"""Adding up the gradients of several plain backward passes before they are reduced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from shardwright import _C
from shardwright._parallel.fsdp.sites import sites_below
from shardwright._parallel.fsdp.units import Unit
from shardwright._parallel.state import make_reducer, state_of


def _units_with_whole_gradients(model: nn.Module) -> list[Unit]:
    units = (unit for site in sites_below(model) for unit in site.units)
    return [unit for unit in dict.fromkeys(units) if unit.policy.zero_stage == 1]


@contextmanager
def holding_gradients_back(model: nn.Module) -> Iterator[None]:
    """Leaves a backward pass's gradients to the next one's reduction, where that takes no more
    memory than the plan has counted. Until then they are not in `.grad`."""
    sync = state_of(model).gradient_sync
    with ExitStack() as undoing:
        if isinstance(sync, _C.GradientReducer):
            sync.hold_back(True)
            undoing.callback(sync.hold_back, False)
        for unit in _units_with_whole_gradients(model):
            undoing.callback(setattr, unit.handle, "synchronises", unit.handle.synchronises)
            unit.handle.synchronises = False
        yield


def drop_held_gradients(model: nn.Module) -> None:
    state = state_of(model)
    if isinstance(state.gradient_sync, _C.ShardingEngine):
        state.gradient_sync.forget_iteration(
            [unit.handle for unit in _units_with_whole_gradients(model)]
        )
    elif state.settings is not None:
        state.gradient_sync = make_reducer(state.replicas, state.settings)
