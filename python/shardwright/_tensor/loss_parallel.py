"""The loss_parallel context. It lives in a ContextVar, so each thread and task has its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from shardwright import _C
from shardwright._tensor.mesh import DeviceMesh, mesh_or_current

# (mesh, strict, count)
_state: ContextVar[tuple[_C.Mesh | None, bool, int]] = ContextVar(
    "shardwright_loss_parallel", default=(None, True, 0)
)
_C.set_loss_parallel_variable(_state)


@contextmanager
def loss_parallel(mesh: DeviceMesh | None = None, strict: bool = True) -> Iterator[None]:
    """States that the logits of `cross_entropy` and `nll_loss` have their classes split.

    Such logits are never gathered, inside this context or outside it. The context only checks that
    they do lie so.

    Args:
        mesh: The mesh over which the classes must be split. The default is the logits' own.
        strict: Whether distributed logits that lie otherwise raise `ValueError`, or only warn and
            take the general path.

    Example: docs/reference/tensors.md#loss-parallel
    """
    handle = None if mesh is None else mesh_or_current(mesh)._handle
    token = _state.set((handle, bool(strict), get_loss_parallel_count() + 1))
    try:
        yield
    finally:
        _state.reset(token)


def get_loss_parallel_count() -> int:
    """Returns how many `loss_parallel` contexts this thread or asyncio task is in.

    Example: docs/reference/tensors.md#loss-parallel
    """
    return _state.get()[2]


def is_loss_parallel_active() -> bool:
    """Returns whether this thread or asyncio task is in a `loss_parallel` context.

    Example: docs/reference/tensors.md#loss-parallel
    """
    return get_loss_parallel_count() > 0
