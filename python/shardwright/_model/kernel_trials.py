"""Running a kernel on made-up values, to learn its results' shapes and whether it mixes rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardwright import _C
from shardwright._model.signatures import Term, signature_of
from shardwright._tensor.nested import tensors_in

# A prime, so that no row repeats another.
_PERIOD = 65521
# A kernel may need decays to be negative, or variances positive. Results that are not finite show
# nothing, so these ranges are tried in turn.
_RANGES = ((-1.0, 1.0), (-0.1, 0.0), (0.01, 0.1), (-1e-3, 1e-3))


class RowDim(NamedTuple):
    """Where a tensor counts rows: its dimension `dim` is `outer` x rows x the rest."""

    dim: int
    outer: int


def _made_up(like: torch.Tensor, bounds: tuple[float, float], seed: int) -> torch.Tensor:
    values = torch.empty(_PERIOD, device="cpu")
    values.uniform_(*bounds, generator=torch.Generator("cpu").manual_seed(seed))
    repeated = values.to(like.device, like.dtype).repeat(like.numel() // _PERIOD + 1)
    return repeated[: like.numel()].view(like.shape)


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain tensor in the same memory order, which kernels may insist on."""
    order = torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"))
    return torch.empty_strided(
        tensor.shape, order.stride(), dtype=tensor.dtype, device=tensor.device
    )


@torch.no_grad()
def sample_operands(
    tensors: Sequence[torch.Tensor], bounds: tuple[float, float] = _RANGES[0]
) -> list[torch.Tensor]:
    """Returns plain copies, with made-up values where this rank does not hold them all."""
    samples = []
    for index, tensor in enumerate(tensors):
        sample = _empty_like(tensor)
        local = _C.local_of(tensor, False, None) if _C.is_distributed(tensor) else tensor
        if not _C.is_shape_only(tensor) and local.shape == tensor.shape:
            sample.copy_(local)
        elif tensor.is_floating_point():
            sample.copy_(_made_up(tensor, bounds, index))
        else:
            sample.fill_(tensor.dtype == torch.bool)
        samples.append(sample)
    return samples


def _term(tensor: torch.Tensor, place: RowDim | None, rows: int) -> Term:
    term: list[list[str | int]] = [[extent] for extent in tensor.shape]
    if place:
        factors: list[str | int] = [place.outer, "rows"]
        factors.append(tensor.shape[place.dim] // (place.outer * rows))
        term[place.dim] = [factor for factor in factors if factor != 1]
    return term


class RowTrial:
    """Tests exactly, and with no tolerance, whether a kernel treats each row on its own.

    A row's results must keep every bit when the other rows change, and must give the other rows
    gradients of exactly zero. A kernel that draws random numbers fails, as it should.
    """

    def __init__(
        self,
        run: Callable[[Sequence[torch.Tensor]], Any],
        tensors: Sequence[torch.Tensor],
        places: Sequence[RowDim | None],
        rows: int,
    ) -> None:
        self._run, self._tensors, self._places, self._rows = run, tensors, places, rows

    def _in_row(self, tensor: torch.Tensor, place: RowDim, row: int) -> torch.Tensor:
        """Returns a mask of the row's elements, which broadcasts against the tensor."""
        extent = tensor.shape[place.dim]
        indices = torch.arange(extent, device=tensor.device)
        mask = indices // max(extent // (place.outer * self._rows), 1) % self._rows == row
        return mask.view(-1, *[1] * (tensor.dim() - place.dim - 1))

    def _operands(self, bounds: tuple[float, float], kept: int | None) -> list[torch.Tensor]:
        """Makes up operands. All rows but `kept` get larger values, which a maximum would show."""
        operands = sample_operands(self._tensors, bounds)
        for index, (operand, place) in enumerate(zip(operands, self._places, strict=True)):
            if place and operand.is_floating_point():
                values = _made_up(operand, bounds, index)
                if kept is not None:
                    others = 2 * _made_up(operand, bounds, index + len(operands))
                    values = values.where(self._in_row(operand, place, kept), others)
                operand.copy_(values)
        return operands

    def _candidates(self, result: torch.Tensor) -> list[RowDim]:
        outers = sorted({1, *(place.outer for place in self._places if place)})
        return [
            RowDim(dim, outer)
            for dim, extent in enumerate(result.shape)
            for outer in (*outers, extent // self._rows)
            if extent >= self._rows and extent % (outer * self._rows) == 0
        ]

    def _passes_gradients_across(
        self, bounds: tuple[float, float], places: Sequence[RowDim | None], row: int
    ) -> bool:
        operands = self._operands(bounds, None)
        leaves = []
        for index, (tensor, place) in enumerate(zip(self._tensors, self._places, strict=True)):
            if tensor.requires_grad and place:
                leaves.append((operands[index].requires_grad_(), place))
                # The kernel may write to its operand.
                operands[index] = operands[index].clone()
        results = [
            (result, _made_up(result, _RANGES[0], 0) * self._in_row(result, place, row))
            for result, place in zip(tensors_in(self._run(operands)), places, strict=True)
            if place and result.requires_grad
        ]
        if not leaves or not results:
            return False
        outputs, seeds = zip(*results, strict=True)
        gradients = torch.autograd.grad(
            outputs, [leaf for leaf, _ in leaves], seeds, allow_unused=True
        )
        return any(
            gradient is not None and ((gradient != 0) & ~self._in_row(leaf, place, row)).any()
            for gradient, (leaf, place) in zip(gradients, leaves, strict=True)
        )

    def _result_places(
        self, bounds: tuple[float, float], runs: Sequence[Sequence[torch.Tensor]]
    ) -> list[RowDim | None] | None:
        places: list[RowDim | None] = []
        for base, *variants in zip(*runs, strict=True):
            if any(variant.shape != base.shape for variant in variants):
                return None
            changes = dict(
                zip((0, self._rows - 1), (variant != base for variant in variants), strict=True)
            )
            fitting = (
                place
                for place in self._candidates(base)
                if not any(
                    (changed & self._in_row(base, place, row)).any()
                    for row, changed in changes.items()
                )
            )
            places.append(next(fitting, None))
            if places[-1] is None and any(changed.any() for changed in changes.values()):
                return None
        return None if self._passes_gradients_across(bounds, places, self._rows // 2) else places

    def signature(self) -> _C.Signature | None:
        """Returns a signature that splits only rows, or None if the kernel may mix them."""
        for bounds in _RANGES:
            with torch.no_grad():
                runs = [
                    list(tensors_in(self._run(self._operands(bounds, kept))))
                    for kept in (None, 0, self._rows - 1)
                ]
            if not all(result.isfinite().all() for results in runs for result in results):
                continue
            if (places := self._result_places(bounds, runs)) is None:
                return None
            operands, results = (
                [_term(*pair, self._rows) for pair in zip(tensors, own, strict=True)]
                for tensors, own in ((self._tensors, self._places), (runs[0], places))
            )
            return signature_of({"rows": self._rows}, operands, results)
        return None
