"""Gradient caching (Gao et al. 2021), for a loss that needs several micro-batches at once.

A first pass keeps each micro-batch's pieces of what the loss reads. The ranks join those, and
compute the loss and its gradient for them. A second pass backpropagates from each piece.
"""

import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardwright import _C
from shardwright._job.agreement import agree
from shardwright._parallel.state import ParallelState
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.tensor import whole


class Piece(NamedTuple):
    """One micro-batch's part of a value that all of them make together."""

    tensor: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int | None
    """It is the `ranges` along this dim, or without one a term of a sum."""
    ranges: Sequence[tuple[int, int]] = ()

    def add_to(self, total: torch.Tensor) -> None:
        values = whole(self.tensor.detach()).to(total.device)
        if self.dim is None:
            total.add_(values)
        if self.dim is None or not self.ranges:
            return
        parts = values.split([end - begin for begin, end in self.ranges], self.dim)
        for (begin, end), part in zip(self.ranges, parts, strict=True):
            total.narrow(self.dim, begin, end - begin).copy_(part)

    def part_of(self, total: torch.Tensor) -> torch.Tensor:
        if (dim := self.dim) is None:
            return total
        parts = [total.narrow(dim, begin, end - begin) for begin, end in self.ranges or [(0, 0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class _Value(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_sum: bool
    requires_grad: bool

    def zeros(self, device: torch.device) -> torch.Tensor:
        """Returns a total to add pieces to, in a type that ranks can sum without loss."""
        is_narrow = self.is_sum and self.dtype.is_floating_point
        dtype = torch.promote_types(self.dtype, torch.float32 if is_narrow else torch.uint8)
        return torch.zeros(self.shape, dtype=dtype, device=device)


def _values_of(pieces: Sequence[Piece]) -> list[_Value]:
    return [
        _Value(piece.shape, piece.dtype, piece.dim is None, piece.tensor.requires_grad)
        for piece in pieces
    ]


def _summed(tensors: Sequence[torch.Tensor], mesh: _C.Mesh) -> list[torch.Tensor]:
    """Sums each tensor over the mesh, with one collective for each type."""
    sums: dict[int, torch.Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        own = {index: tensor for index, tensor in enumerate(tensors) if tensor.dtype == dtype}
        flat = [tensor.flatten() for tensor in own.values()]
        joined = flat[0] if len(flat) == 1 else torch.cat(flat)
        pending = [_C.Partial()] * len(mesh.grid.shape)
        total = whole(_C.from_local(joined, mesh, pending, joined.shape, False, ()))
        parts = total.split([math.prod(tensor.shape) for tensor in own.values()])
        sums |= {index: part.view(own[index].shape) for index, part in zip(own, parts, strict=True)}
    return [sums[index] for index in range(len(tensors))]


class CachedGradients:
    """Joins the pieces of a first pass, and gives the second pass their gradients."""

    def __init__(self, state: ParallelState) -> None:
        self._state, self._device = state, state.replicas.mesh.device
        self._is_counted = state.loss_group[0]
        self._has_first_row = False
        self._values: list[_Value] | None = None
        self._note: Any = None
        self._totals: list[torch.Tensor] = []
        self._gradients: Sequence[torch.Tensor | None] = ()
        self.is_alike = True
        """Whether all micro-batches so far have had pieces of the same values."""

    def keep(self, pieces: Sequence[Piece], note: Any, has_first_row: bool) -> None:
        """Takes one micro-batch's pieces. `note` is whatever else all must have alike."""
        values = _values_of(pieces)
        if self._values is None:
            self._values, self._note = values, note
            self._totals = [value.zeros(self._device) for value in values]
        self._has_first_row |= has_first_row
        self.is_alike &= (values, note) == (self._values, self._note)
        if self.is_alike:
            for piece, total in zip(pieces, self._totals, strict=True):
                piece.add_to(total)

    def _sum_over_ranks(self, tensors: list[torch.Tensor], is_counted: bool) -> list[torch.Tensor]:
        state = self._state
        if state.pipeline is None and state.replicas.share_rows:
            return tensors
        terms = tensors if is_counted else [tensor.zero_() for tensor in tensors]
        return _summed(terms, state.pipeline.job if state.pipeline else state.replicas.data_mesh)

    def join(self) -> tuple[list[torch.Tensor], Any]:
        """Returns the whole values as leaves, and the note. All ranks call it."""
        job, ranks = self._state.job_mesh.communicator, self._state.loss_group[1]
        is_first = self._has_first_row and self._is_counted
        own = [pickle.dumps((self._values, self._note))] * is_first
        values, note = pickle.loads(
            agree(job, ranks, "the loss's inputs", gathered=own).gathered[0]
        )
        self.is_alike &= self._values is None or (values, note) == (self._values, self._note)
        if self._values != values:
            self._totals = [value.zeros(self._device) for value in values]
        totals, self._totals = self._sum_over_ranks(self._totals, self._is_counted), []
        self._values = values
        return [
            total.to(value.dtype).detach().requires_grad_(value.requires_grad)
            for total, value in zip(totals, values, strict=True)
        ], note

    def shared(self, loss: torch.Tensor | None) -> torch.Tensor:
        """Gives all ranks the loss, which those that have no micro-batch could not compute."""
        own = torch.zeros((), dtype=torch.float64, device=self._device)
        own = own if loss is None else own + whole(loss.detach()).reshape(())
        return self._sum_over_ranks([own], self._has_first_row and self._is_counted)[0]

    def solve(self, loss: torch.Tensor, leaves: Sequence[torch.Tensor], keeps_graph: bool) -> None:
        """Caches the gradients of the leaves."""
        if not loss.requires_grad:
            raise RuntimeError("the loss does not depend on any parameter that requires a gradient")
        if wanted := [leaf for leaf in leaves if leaf.requires_grad]:
            loss.backward(inputs=wanted, retain_graph=keeps_graph)
        self._gradients = [leaf.grad for leaf in leaves]

    def surrogate(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """Returns a number whose gradient for each piece is that of the loss."""
        if _values_of(pieces) != self._values:
            raise RuntimeError(
                "the loss has taken another path in the step's second pass than in its first. Let "
                "it depend only on the model's output and the batch."
            )
        terms = (
            torch.real(piece.tensor * piece.part_of(gradient).to(piece.tensor.device).conj()).sum()
            for piece, gradient in zip(pieces, self._gradients, strict=True)
            if gradient is not None
        )
        return sum(terms, torch.zeros((), device=self._device))


def pieces_on(tape: _C.LossTape) -> list[Piece]:
    return [
        Piece(own.piece, tuple(own.shape), own.dtype, own.dim, own.ranges) for own in tape.inputs()
    ]


def pieces_of_outputs(
    output: Any, row_dims: Sequence[int | None], rows: range, total_rows: int
) -> list[Piece]:
    """Returns a piece for each tensor of the model's output. One without rows is averaged."""

    def piece_of(tensor: torch.Tensor, dim: int | None) -> Piece:
        shape = list(tensor.shape)
        if dim is None:
            is_real = tensor.is_floating_point()
            term = tensor.double() * (len(rows) / total_rows) if is_real else tensor * (0 in rows)
            return Piece(term, tuple(shape), tensor.dtype, None)
        each = shape[dim] // len(rows)
        shape[dim] = each * total_rows
        return Piece(
            tensor, tuple(shape), tensor.dtype, dim, [(each * rows.start, each * rows.stop)]
        )

    return list(map(piece_of, tensors_in(output), row_dims))
