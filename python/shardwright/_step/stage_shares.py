"""How much each micro-batch's loss counts, in stages that the user has cut.

PyTorch counts all alike. That is the whole batch's mean only if all divide by the same number, so a
loss that is seen to divide by its labels or its rows counts in proportion to those instead.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from shardwright._model.batch import IGNORED_LABEL
from shardwright._tensor.nested import tensors_in

_Number: TypeAlias = Any  # A Python number, or a tensor that has one.

_LABELS, _SHIFTED_LABELS, _ROWS, _ALIKE = "labels", "labels after the first", "rows", "alike"
_COPIES = {"to", "float", "double", "clone", "squeeze", "view", "reshape", "neg", "sum", "mean"}


class _Term(NamedTuple):
    """A sum over a micro-batch, times `scale` and over each of `divisors`."""

    divisors: tuple[_Number, ...] = ()
    scale: _Number = 1


def _is_constant(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.requires_grad
    return isinstance(value, int | float)


class _TermWatcher(TorchFunctionMode):
    """Follows the single numbers of a loss, from its reductions through sums and scalings."""

    def __init__(self) -> None:
        super().__init__()
        # The tensor is kept, so that no other gets its id.
        self._known: dict[int, tuple[torch.Tensor, list[_Term] | None]] = {}
        self.label_positions: set[int] = set()

    def terms_of(self, value: Any) -> list[_Term] | None:
        return self._known[id(value)][1] if id(value) in self._known else None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **(keywords := keywords or {}))
        if function in (F.cross_entropy, F.nll_loss):
            self.label_positions.add(arguments[1].numel())
        if arguments and isinstance(result, torch.Tensor) and result.numel() == 1:
            name = getattr(function, "__name__", "").strip("_")
            if "reduction" in keywords:
                terms = _reduced(function, arguments, keywords)
            else:
                terms = self._combined(name, *arguments[:2]) if "alpha" not in keywords else None
            self._known[id(result)] = result, terms
        return result

    def _combined(self, name: str, first: Any, second: Any = None) -> list[_Term] | None:
        is_symmetric = name in ("mul", "add", "sub")
        if is_symmetric and self.terms_of(first) is None:
            first, second = second, first
        if (terms := self.terms_of(first)) is None:
            if name in ("sum", "mean"):
                return [_Term((first.numel(),) * (name == "mean"))]
            return None
        if name in ("add", "sub") and not _is_constant(second):
            others = self.terms_of(second)
            return others and terms + others
        if name in ("mul", "rmul") and _is_constant(second):
            return [_Term(divisors, scale * second) for divisors, scale in terms]
        if name in ("div", "truediv", "true_divide") and _is_constant(second):
            return [_Term((*divisors, second), scale) for divisors, scale in terms]
        return terms if name in (*_COPIES, "add", "radd", "sub", "rsub") else None


def _reduced(function: Any, arguments: Any, keywords: Mapping[str, Any]) -> list[_Term] | None:
    """Returns the term of one of PyTorch's own losses."""
    scores, reduction = arguments[0], keywords["reduction"]
    if any(keywords.get(name) is not None for name in ("weight", "size_average", "reduce")):
        return None
    if reduction != "mean":
        return [_Term((len(scores),) if reduction == "batchmean" else ())]
    if function in (F.cross_entropy, F.nll_loss) and not arguments[1].is_floating_point():
        return [_Term(((arguments[1] != keywords["ignore_index"]).sum(),))]
    return [_Term((scores.numel(),))]


def _counts_in(targets: Sequence[torch.Tensor]) -> dict[str, list[int]]:
    """Returns by name what a mean might divide by, for each micro-batch."""
    counts = {}
    if targets[0].dtype == torch.long:
        starts = {_LABELS: 0, _SHIFTED_LABELS: 1} if targets[0].dim() > 1 else {_LABELS: 0}
        live = [
            (target[..., start:] != IGNORED_LABEL).sum()
            for start in starts.values()
            for target in targets
        ]
        counts = dict(zip(starts, torch.stack(live).view(len(starts), -1).tolist(), strict=True))
    return counts | {_ROWS: list(map(len, targets))}


class Shares:
    """Weighs the losses of one schedule. The first step with unequal targets decides by what."""

    def __init__(self) -> None:
        self._counted: str | None = None
        self.begin_step([None])

    def begin_step(self, targets: Sequence[Any]) -> None:
        firsts = [next(tensors_in(target), None) for target in targets]
        self._targets = [first for first in firsts if first is not None and first.dim()]
        is_open = self._targets and self._counted != _ALIKE
        self._counts = _counts_in(self._targets) if is_open else {}
        self._size = self._remaining = len(targets)
        self._first: tuple[list[_Term], int] | None = None
        self._checks: list[bool | torch.Tensor] = []

    def loss_and_share(
        self, loss_of: Callable[[], torch.Tensor], index: int
    ) -> tuple[torch.Tensor, float]:
        """Runs one micro-batch's loss, and returns it with the factor for its gradient."""
        counts = self._counts
        possible = [counts[self._counted]] if self._counted in counts else counts.values()
        if all(len(set(own)) == 1 for own in possible):
            return loss_of(), 1 / self._size
        with _TermWatcher() as watcher:
            loss = loss_of()
        terms = watcher.terms_of(loss) or []
        if self._counted not in counts:
            self._counted = self._what_is_counted(terms, watcher.label_positions, index)
        if self._counted == _ALIKE:
            self._counts = {}
            return loss, 1 / self._size
        own = counts[self._counted]
        self._check(terms, own[index])
        return loss, own[index] / (sum(own) or 1)

    def _what_is_counted(self, terms: list[_Term], label_positions: set[int], index: int) -> str:
        def fits(name: str, divisor: float) -> bool:
            count = self._counts[name][index]
            if name == _ROWS:
                return divisor >= count and divisor % count == 0
            return divisor in (count, max(count, 1))

        is_shifted = self._targets[index][..., 1:].numel() in label_positions
        for name in sorted(self._counts, key=lambda name: is_shifted and name != _SHIFTED_LABELS):
            if terms and all(
                any(fits(name, float(divisor)) for divisor in term.divisors) for term in terms
            ):
                return name
        return _ALIKE

    def _check(self, terms: list[_Term], count: int) -> None:
        """Makes sure that all micro-batches divide in proportion, with one read after the last."""
        if count == 0:
            self._checks += [
                functools.reduce(operator.or_, (divisor <= 1 for divisor in term.divisors), False)
                for term in terms
            ]
        else:
            first_terms, first_count = self._first = self._first or (terms, count)
            self._checks.append(0 < len(terms) == len(first_terms))
            for term, first in zip(terms, first_terms, strict=False):
                own = term.scale * count * math.prod(first.divisors)
                expected = first.scale * first_count * math.prod(term.divisors)
                self._checks.append(abs(own - expected) <= 1e-5 * abs(expected))
        self._remaining -= 1
        if self._remaining == 0 and not functools.reduce(operator.and_, self._checks, True):
            raise ValueError(
                f"the loss was a mean over the target's {self._counted} at first, but is not in "
                "every micro-batch of this step, so its gradient would be wrong. Pass "
                "scale_grads=False, and have loss_fn divide its sum by the whole batch's count, "
                "which loss_kwargs can give it."
            )
