"""Which modules the `recompute` option names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import nn

from shardwright._model.blocks import find_blocks
from shardwright._plan.plan import Plan

Recompute: TypeAlias = str | Sequence[str] | None


def _modules_to_recompute(model: nn.Module, recompute: Recompute) -> list[nn.Module]:
    if recompute in (None, "none"):
        return []
    if recompute in ("full", "selective"):
        if not (blocks := [block for _, block in find_blocks(model)]):
            raise ValueError(
                "the model has no list of layers to recompute; give recompute a list of module "
                "names"
            )
        return blocks
    if isinstance(recompute, str) or not isinstance(recompute, Sequence):
        raise ValueError(
            f"recompute is 'none', 'full', 'selective' or a list of module names, not {recompute!r}"
        )
    chosen: dict[nn.Module, None] = {}
    for pattern in recompute:
        matches = [
            module
            for name, module in model.named_modules()
            if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)
        ]
        if not matches:
            raise ValueError(f"recompute names '{pattern}', which matches no module")
        if any(isinstance(module, nn.ModuleList | nn.ModuleDict) for module in matches):
            raise ValueError(
                f"recompute names '{pattern}', which is never called; try '{pattern}.*'"
            )
        chosen.update(dict.fromkeys(matches))
    return list(chosen)


def asked_to_recompute(
    model: nn.Module, recompute: Recompute, stored: Plan | None
) -> tuple[list[str], bool]:
    """Returns the modules' paths, and whether selectively. The option wins over a stored plan."""
    if recompute is None and stored:
        return list(stored.recomputed), stored.recomputes_selectively
    asked = set(_modules_to_recompute(model, recompute))
    return [
        path for path, module in model.named_modules() if module in asked
    ], recompute == "selective"
