"""The references to weights that some layers keep privately in torch 2.11 to 2.16."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from shardwright._compat.modules import forward_pre_hooks


def derived_weight_names(module: nn.Module) -> list[str]:
    """Lists the attributes that normalising or pruning hooks compute anew for each call."""
    return [
        hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
        for hook in forward_pre_hooks(module)
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod)
    ]


@contextmanager
def without_recurrent_references(model: nn.Module) -> Iterator[None]:
    """Drops the weak references of recurrent layers to their weights, and makes them anew after."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            layer._flat_weight_refs = [
                None if weight is None else weakref.ref(weight) for weight in layer._flat_weights
            ]
