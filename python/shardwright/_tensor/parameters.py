"""Turning a parameter into a distributed one without changing which object it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.autograd import keeping_gradient_hooks, make_leaf
from shardwright._compat.weight_references import derived_weight_names, without_recurrent_references
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.tensor import Placements, distribute_tensor
from shardwright._tensor.unread import read_now


@contextmanager
def swappable_parameters(model: nn.Module) -> Iterator[None]:
    """Removes the references that would block `replace_parameter`.

    Recurrent layers keep weak references to their weights, and normalised or pruned ones keep a
    graph that leads to them.
    """
    for module in model.modules():
        for name in derived_weight_names(module):
            setattr(module, name, getattr(module, name).detach())
    with without_recurrent_references(model):
        yield


def distribute_parameter(
    name: str,
    parameter: nn.Parameter,
    mesh: DeviceMesh,
    placements: Placements | None,
    src_data_rank: int | None,
) -> None:
    if _C.is_distributed(parameter):
        # A tied weight keeps its first layout, and operators move it if another suits them better.
        if _C.mesh_of(parameter).same_as(mesh._handle):
            return
        raise ValueError(f"the parameter {name} is already distributed over another mesh")

    replace_parameter(
        name,
        parameter,
        lambda tensor: distribute_tensor(tensor, mesh, placements, src_data_rank=src_data_rank),
    )


def place_tensor(
    mesh: _C.Mesh, layout: _C.ShapedLayout, device: torch.device, tensor: torch.Tensor
) -> torch.Tensor:
    """Gives a tensor this layout and device.

    A plain tensor takes the values of the mesh's first rank, and one on meta becomes NaN.
    """
    if tensor.is_meta:
        return _C.unset_tensor(layout, mesh, tensor.dtype, device)
    if _C.is_distributed(tensor):
        return _C.redistribute(tensor, mesh, layout).to(device)
    return _C.distribute(tensor, mesh, layout, 0).to(device)


def replace_parameter(
    name: str, parameter: nn.Parameter, convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Converts a parameter and its gradient in place, so ties and optimizers keep working."""
    read_now(parameter)
    replacement = make_leaf(type(parameter), convert(parameter.detach()), parameter.requires_grad)
    replacement.__dict__.update(parameter.__dict__)
    if parameter.grad is not None:
        replacement.grad = convert(parameter.grad.detach())
    try:
        with keeping_gradient_hooks(parameter):
            torch.utils.swap_tensors(parameter, replacement)
    except RuntimeError as error:
        raise RuntimeError(
            f"cannot distribute the parameter {name} while something else refers to it. Delete "
            "views of it, weak references, and outputs of earlier forward passes first."
        ) from error
