"""`torch.sim`: what every accelerator's module has, and the simulation's controls."""

import contextlib
import datetime
import types
from dataclasses import dataclass

import _simulator
import torch

Stream, Event = torch.Stream, torch.Event
default_generators = tuple(map(_simulator.default_generator, range(_simulator.DEVICE_COUNT)))
_initialized = False


def _lazy_init():
    global _initialized
    _initialized = True


def is_initialized():
    return _initialized


def is_available():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return _simulator.DEVICE_COUNT


def current_device():
    return torch.accelerator.current_device_index()


def set_device(index):
    torch.accelerator.set_device_index(index)


def device(given):
    return torch.accelerator.device_index(_index_of(given))


def current_stream(given=None):
    return torch.accelerator.current_stream(given)


def synchronize(given=None):
    torch.accelerator.synchronize(given)


def get_device_properties(given=None):
    return types.SimpleNamespace(name="Simulated device", total_memory=8 << 30)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _index_of(given):
    index = given if isinstance(given, int) else torch.device(given).index
    return current_device() if index is None else index


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def get_rng_state(given="sim"):
    return default_generators[_index_of(given)].get_state()


def set_rng_state(state, given="sim"):
    default_generators[_index_of(given)].set_state(state)


@dataclass
class HostWaits:
    reads: int = 0
    """Of values on the device, and of shapes that depend on them."""
    uploads: int = 0
    """Blocking copies from the host."""
    synchronizations: int = 0


@contextlib.contextmanager
def counting_host_waits():
    """The counts are filled in when the block ends."""
    waits, before = HostWaits(), _simulator.host_waits()
    yield waits
    waits.reads, waits.uploads, waits.synchronizations = (
        now - then for now, then in zip(_simulator.host_waits(), before, strict=True)
    )


@contextlib.contextmanager
def standing_still():
    """Streams run only what is waited for."""
    usual = _simulator.set_lag(datetime.timedelta(hours=1))
    try:
        yield
    finally:
        _simulator.set_lag(usual)
        synchronize()


@contextlib.contextmanager
def omitting(calls):
    """Plants a fault: all "waits" for collectives, or all calls of "record_stream", do nothing."""
    _simulator.omit(getattr(_simulator.Omission, calls))
    try:
        yield
    finally:
        _simulator.omit(_simulator.Omission.nothing)
