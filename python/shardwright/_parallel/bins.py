"""A step's batch as the loader gives it: a row for each bin, and each replica's rows its own."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardwright import _C


class Bins(dict[str, Any]):
    """A batch that knows where its padding is, so that forward_backward can leave that out."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        lengths: list[int],
        ends: Mapping[str, list[int]],
        by_token: set[str],
        counterparts: list[int],
        first_row: int,
        joins_rows: bool,
        *,
        most_rows: int,
        pads_left: bool,
        spare: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__(arguments)
        self._tensors = self._current_tensors()
        self._lengths, self._ends = lengths, ends
        self._by_token = by_token
        self._counterparts, self._joins_rows = sorted(counterparts), joins_rows
        self._pads_left, self._spare = pads_left, spare
        self.own_rows = range(first_row, first_row + len(self._lengths))
        self.most_rows = most_rows
        """Of any replica. Where each row is a sample, replicas differ in their numbers of rows."""
        self.expect_fit: Callable[[torch.nn.Module], None] | None = None
        """Raises for a model that the batch does not suit, if the loader was given none."""

    def _current_tensors(self) -> dict[str, torch.Tensor]:
        return {
            name: value
            for name, value in self.items()
            if torch.is_tensor(value) and value.dim() > 0
        }

    def is_dealt_over(self, data_mesh: _C.Mesh) -> bool:
        """Returns whether the bins were dealt over this mesh, and no tensor is new or replaced."""
        current = self._current_tensors()
        return sorted(data_mesh.grid.ranks) == self._counterparts and all(
            tensor is self._tensors.get(name) for name, tensor in current.items()
        )

    def sizes(self) -> tuple[tuple[int, ...], ...]:
        """Returns the lengths of this replica's bins, and where they end in its other fields."""
        return tuple(map(tuple, [self._lengths, *self._ends.values()]))

    def padding(self) -> dict[str, Any]:
        """Returns a row of padding, for a replica that has no bin."""
        tensors = self._current_tensors()
        rows = {name: row for name, row in self._spare.items() if name in tensors}
        return {name: value for name, value in self.items() if name not in tensors} | rows

    def cut(self, piece: slice) -> dict[str, Any]:
        """Returns some of this replica's bins as plain tensors, with the least padding."""
        arguments, lengths = dict(self), self._lengths[piece]
        for name, tensor in self._current_tensors().items():
            local = _C.local_of(tensor, False, None) if _C.is_distributed(tensor) else tensor
            if name not in self._by_token:
                ends = [0, *self._ends.get(name, ())][piece.start : piece.stop + 1] or [0]
                arguments[name] = local[ends[0] : ends[-1]]
                if ends[0] == ends[-1]:
                    del arguments[name]
            elif self._joins_rows and len(lengths) > 1:
                rows = zip(local[piece], lengths, strict=False)
                arguments[name] = torch.cat([row[:length] for row, length in rows])[None]
            else:
                width = max(lengths, default=0)
                start = (local.shape[1] - width) * self._pads_left
                arguments[name] = local[piece][: len(lengths), start : start + width].clone()
        return arguments
