"""What any model makes of padding and of neighbours in its row, found by running it.

As in `packing_facts`, the model has made-up weights and no parallelism, and an output depends on a
token if the autograd graph carries a gradient from the one to the other's embedding.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardwright._data.samples import IDS, LABELS, MASK, POSITIONS
from shardwright._hf.packing_facts import on_made_up_weights, pattern
from shardwright._model.batch import IGNORED_LABEL
from shardwright._tensor.nested import tensors_in

# A row is a sample, and perhaps other tokens beside it.
_LENGTH, _OTHERS = 5, 3
# A change of position moves an output by far more than this part of it, and rounding by far less.
_ROUNDING = 1e-3


class RowProbe:
    """Answers questions about a model, and raises if it cannot be run on tokens alone."""

    def __init__(
        self, model: nn.Module, device: torch.device, constants: Mapping[str, Any], pad_token: int
    ) -> None:
        self._model, self._device, self._constants = model, device, constants
        self._pad_token = pad_token
        self._token, *self._other_tokens = (token for token in (1, 2, 3, 0) if token != pad_token)
        labels = inspect.signature(model.forward).parameters.get(LABELS)
        self._needs_labels = labels is not None and labels.default is labels.empty

    def _run(
        self, fields: list[str], other: int | None = None, on_left: bool = False
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Returns the outputs, and two zeros that were added to the embeddings: one to those of the
        sample, and one to those of the `other` token."""
        own = [(self._token, 1, place) for place in range(_LENGTH)]
        others = [] if other is None else [(other, 0, place) for place in range(_OTHERS)]
        columns = torch.tensor([others + own if on_left else own + others], device=self._device)
        ids, mask, positions = (column.contiguous() for column in columns.unbind(2))
        labels = ids.where((mask > 0) & (positions > 0), IGNORED_LABEL)
        row = {IDS: ids, MASK: mask, POSITIONS: positions, LABELS: labels}
        shifts = torch.zeros(2, device=self._device, requires_grad=True)

        def shift(_: nn.Module, arguments: Any, embedded: torch.Tensor) -> torch.Tensor:
            if not arguments or arguments[0].flatten().tolist() != ids[0].tolist():
                return embedded
            own = shifts[(arguments[0] != self._token).long()]
            return embedded + (own[..., None] * pattern(embedded.shape[-1:], own)).to(embedded)

        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(shift))
            names = [IDS, *fields, *[LABELS] * self._needs_labels]
            output = self._model(**{name: row[name] for name in names}, **self._constants)
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        # Beside other outputs, a single number is a loss, whose labels are not the probe's concern.
        return [tensor for tensor in outputs if tensor.dim()] or outputs, shifts

    def _beside(
        self, alone: list[torch.Tensor], fields: list[str], other: int, on_left: bool
    ) -> tuple[list[torch.Tensor], bool]:
        """Returns the sample's outputs beside other tokens, and whether they depend on those."""
        outputs, shifts = self._run(fields, other, on_left)
        own = [
            tensor[tuple(slice(-size, None) if on_left else slice(size) for size in short.shape)]
            for tensor, short in zip(outputs, alone, strict=True)
        ]
        (gradient,) = torch.autograd.grad(own, shifts, [pattern(part.shape, part) for part in own])
        if gradient[0] == 0:
            raise RuntimeError("no output depends on the tokens' embeddings")
        return own, bool(gradient[1] != 0)

    def ignores_padding(self, fields: list[str], on_left: bool) -> bool:
        """Returns whether a padded sample gives what it gives alone, if the model gets `fields`."""
        alone, _ = self._run(fields)
        padded, depends = self._beside(alone, fields, self._pad_token, on_left)
        # Padding on the left also moves the sample, which no gradient shows.
        is_moved = on_left and any(
            (first - second).abs().max() > _ROUNDING * first.abs().max()
            for first, second in zip(alone, padded, strict=True)
        )
        return not depends and not is_moved

    def counts_positions_from_zero(self) -> bool:
        """Returns whether it does, in which case giving it those positions changes no bit."""
        return all(map(torch.equal, self._run([])[0], self._run([POSITIONS])[0]))

    def keeps_samples_apart(self) -> bool:
        """Returns whether a sample sees no neighbour in a row whose positions restart."""
        alone, _ = self._run([POSITIONS])
        longer, _ = self._run([POSITIONS], self._other_tokens[0])
        # An output that does not grow with the row has one result for the whole of it.
        if any(
            first.dim() and first.shape == second.shape
            for first, second in zip(alone, longer, strict=True)
        ):
            return False
        for on_left in (True, False):
            (first, depends), (second, _) = (
                self._beside(alone, [POSITIONS], other, on_left) for other in self._other_tokens[:2]
            )
            # Ids may also get past the embedding, as n-grams do.
            if depends or not all(map(torch.equal, first, second)):
                return False
        return True


def ask(
    model: nn.Module,
    device: torch.device,
    constants: Mapping[str, Any],
    pad_token: int,
    question: Callable[[RowProbe], bool],
) -> bool | None:
    """Returns the answer, or None for a model that cannot be run on tokens alone."""
    # Many kernels take only half precision.
    for dtype in (torch.float32, torch.bfloat16):
        with (
            contextlib.suppress(Exception),
            on_made_up_weights(model, device, dtype),
            torch.enable_grad(),
        ):
            return question(RowProbe(model, device, constants, pad_token))
    return None
