"""Making a distributed tensor from its shape, so that each rank allocates only its own shard."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from shardwright import _C
from shardwright._tensor.layout import Layout
from shardwright._tensor.mesh import DeviceMesh, mesh_or_current
from shardwright._tensor.tensor import DTensor, Placements, layout_request, whole

_DOCSTRING = """Makes a distributed tensor {summary}.

Each rank allocates only its own shard.

Args:
    *size: The shape of the whole tensor.
    dtype: The type of its elements.
    layout: It must be `torch.strided`.
    requires_grad: Whether autograd records what is done with it.
    device_mesh: The mesh. The default is that of the enclosing `with mesh:`.
    placements: How it lies, as placements or a `Layout`. The default is replicated.

Example: docs/reference/tensors.md#making-tensors
"""


class _Factory(Protocol):
    def __call__(
        self,
        *size: int | Sequence[int],
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        device_mesh: DeviceMesh | None = None,
        placements: Placements | None = None,
    ) -> torch.Tensor: ...


def _make(
    like: torch.Tensor,
    fill: Callable[[torch.Tensor], object],
    requires_grad: bool,
    device_mesh: DeviceMesh | None,
    placements: Placements | None,
) -> torch.Tensor:
    """Returns a leaf with the shape and the dtype of `like`, to which `fill` has given values."""
    if like.layout != torch.strided:
        raise ValueError(f"a distributed tensor is strided, and cannot be {like.layout}")
    mesh = mesh_or_current(device_mesh)._handle
    settled = placements or None
    if settled is not None and not isinstance(settled, Layout):
        settled = [_C.Replicate() if entry.is_partial() else entry for entry in settled]
    layout = _C.resolve_layout(layout_request(settled, mesh, like.shape), mesh, like.shape)
    tensor = _C.unset_tensor(layout, mesh, like.dtype, mesh.device)
    fill(tensor)
    if placements and not isinstance(placements, Layout) and settled != list(placements):
        # As in PyTorch, each share of a pending reduction gets the values.
        shard = _C.local_of(tensor, False, None)
        tensor = DTensor.from_local(shard, DeviceMesh._of(mesh), placements, shape=like.shape)
    return tensor.requires_grad_(requires_grad)


def _factory(name: str, fill: Callable[[torch.Tensor], object], summary: str) -> _Factory:
    def make(
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        device_mesh: DeviceMesh | None = None,
        placements: Placements | None = None,
    ) -> torch.Tensor:
        like = torch.empty(*size or [()], dtype=dtype, layout=layout, device="meta")
        return _make(like, fill, requires_grad, device_mesh, placements)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = _DOCSTRING.format(summary=summary)
    return make


empty = _factory("empty", lambda tensor: None, "whose values are yet to be written")
zeros = _factory("zeros", torch.Tensor.zero_, "of zeros")
ones = _factory("ones", lambda tensor: tensor.fill_(1), "of ones")
rand = _factory("rand", torch.Tensor.uniform_, "of uniform numbers from [0, 1)")
randn = _factory("randn", torch.Tensor.normal_, "of standard normal numbers")


def full(
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
) -> torch.Tensor:
    """Makes a distributed tensor of one value. Each rank allocates only its own shard.

    Args:
        size: The shape of the whole tensor.
        fill_value: The value, which gives the tensor its dtype unless one is named.
        dtype, layout, requires_grad, device_mesh, placements: As for `zeros`.

    Example: docs/reference/tensors.md#making-tensors
    """
    dtype = dtype or torch.full((), fill_value, device="cpu").dtype
    like = torch.empty(size, dtype=dtype, layout=layout, device="meta")
    return _make(
        like, lambda tensor: tensor.fill_(fill_value), requires_grad, device_mesh, placements
    )


def _plain_ends(*ends: Any) -> list[Any]:
    return [whole(end).cpu() if torch.is_tensor(end) else end for end in ends]


def linspace(
    start: Any,
    end: Any,
    steps: int,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
) -> torch.Tensor:
    """Distributes what `torch.linspace` gives. Each rank computes all of it first.

    Args:
        start, end: The first and the last value.
        steps: The number of values.
        dtype, layout, requires_grad, device_mesh, placements: As for `zeros`.

    Example: docs/reference/tensors.md#making-tensors
    """
    start, end = _plain_ends(start, end)
    values = torch.linspace(start, end, steps, dtype=dtype, layout=layout, device="cpu")
    return _make(
        values, lambda tensor: tensor.copy_(values), requires_grad, device_mesh, placements
    )


def logspace(
    start: Any,
    end: Any,
    steps: int,
    base: float = 10.0,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
) -> torch.Tensor:
    """Distributes what `torch.logspace` gives. Each rank computes all of it first.

    Args:
        start, end: The exponents of the first and the last value.
        steps: The number of values.
        base: The base of the powers.
        dtype, layout, requires_grad, device_mesh, placements: As for `zeros`.

    Example: docs/reference/tensors.md#making-tensors
    """
    start, end = _plain_ends(start, end)
    values = torch.logspace(start, end, steps, base, dtype=dtype, layout=layout, device="cpu")
    return _make(
        values, lambda tensor: tensor.copy_(values), requires_grad, device_mesh, placements
    )
