"""What a language model does with packed samples. Only running it can tell, so all ranks must."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardwright._data.samples import IDS, POSITIONS
from shardwright._tensor import whole


class Probe:
    """Rows that are compared have one shape, so that they round alike."""

    def __init__(self, model: nn.Module, device: torch.device, constants: dict[str, Any]) -> None:
        self._model, self._device, self._constants = model, device, constants

    def _logits(self, samples: Sequence[list[int]], with_positions: bool) -> torch.Tensor:
        rows = {IDS: [token for sample in samples for token in sample]}
        if with_positions:
            rows[POSITIONS] = [place for sample in samples for place in range(len(sample))]
        batch = {name: torch.tensor([row], device=self._device) for name, row in rows.items()}
        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        try:
            # A pipeline draws a seed for each call, and dropout must not depend on the layout.
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                return whole(self._model(**batch, **self._constants).logits)[0]
        finally:
            for module, is_training in modes.items():
                module.training = is_training

    def is_causal(self) -> bool:
        ahead, behind = (self._logits([[3, last]], False)[0] for last in (4, 5))
        return torch.allclose(ahead, behind, rtol=1e-4, atol=1e-5, equal_nan=True)

    def counts_positions_from_zero(self) -> bool:
        given, default = (self._logits([[3, 4]], choice) for choice in (True, False))
        return torch.allclose(given, default, rtol=1e-4, atol=1e-5, equal_nan=True)

    def keeps_samples_apart(self) -> bool:
        """Not every architecture honours positions that restart."""
        first, second = (self._logits([other, [3, 4]], True)[2:] for other in ([5, 6], [7, 8]))
        return torch.allclose(first, second, rtol=1e-5, atol=1e-6)
