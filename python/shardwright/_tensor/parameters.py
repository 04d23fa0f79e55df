"""Turning a parameter into a distributed one without changing which object it is."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from shardwright import _C
from shardwright._compat.autograd import keeping_gradient_hooks, make_leaf
from shardwright._tensor.mesh import DeviceMesh
from shardwright._tensor.tensor import Placements, distribute_tensor


def _detach_derived_weights(module: nn.Module) -> None:
    """These hooks compute them anew for each call."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
            name = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
            setattr(module, name, getattr(module, name).detach())


@contextmanager
def swappable_parameters(model: nn.Module) -> Iterator[None]:
    """Recurrent layers keep weak references to their weights, and normalised or pruned ones keep a
    graph that leads to them. Either would block the swap."""
    for module in model.modules():
        _detach_derived_weights(module)
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            weights = layer._flat_weights
            layer._flat_weight_refs = [
                None if each is None else weakref.ref(each) for each in weights
            ]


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
    """With the values of the mesh's first rank if it is plain, and with NaN if it is on meta."""
    if tensor.is_meta:
        return _C.unset_tensor(layout, mesh, tensor.dtype, device)
    if _C.is_distributed(tensor):
        return _C.redistribute(tensor, mesh, layout).to(device)
    return _C.distribute(tensor, mesh, layout, 0).to(device)


def replace_parameter(
    name: str, parameter: nn.Parameter, convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Ties, and optimizers that were built earlier, keep working because the object stays."""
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
