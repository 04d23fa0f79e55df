"""The layers whose products run in FP8, if that is asked for."""

from torch import nn

from shardwright._model.blocks import find_blocks

# A layer with one side so many times the other, as a router or an adapter has, gains no time.
_THIN = 16


def _suits(module: nn.Module) -> bool:
    # A subclass or a replaced `forward` may do more than the product.
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    narrow, wide = sorted(module.weight.shape)
    return wide < _THIN * narrow


def float8_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks' linear layers, but for the thin ones."""
    within = (module for _, block in find_blocks(model) for module in block.modules())
    if layers := list(dict.fromkeys(filter(_suits, within))):
        return layers
    raise ValueError(
        "FP8 is for the nn.Linear layers in a model's repeated blocks, and this model has none. "
        "Leave float8 out."
    )
