"""Where a tensor's elements come from, found by following the operators that rearrange them.

A conversion runs on meta tensors, and each view, split or concatenation is applied to a list of
boxes instead of to data. The boxes then serve both directions: they say which bytes of a file a
shard needs, and where in an export its values go.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardwright._compat.operators import TorchDispatchMode

aten = torch.ops.aten
# They keep the elements in their order, so the result's shape says all.
_RESHAPES = (
    aten.view,
    aten._unsafe_view,
    aten.squeeze,
    aten.unsqueeze,
    aten.clone,
    aten.alias,
    aten.detach,
)


class Span(NamedTuple):
    """`size` indices of one dim from `start`, which lie `stride` elements apart where stored."""

    start: int
    size: int
    stride: int


class Box(NamedTuple):
    """Part of a tensor. Its first element is number `offset` of the stored tensor `source`."""

    source: str
    offset: int
    spans: tuple[Span, ...]

    @property
    def start(self) -> list[int]:
        return [span.start for span in self.spans]

    @property
    def size(self) -> list[int]:
        return [span.size for span in self.spans]

    @property
    def strides(self) -> list[int]:
        return [span.stride for span in self.spans]

    def with_spans(self, dim: int, count: int, spans: Sequence[Span], shift: int = 0) -> "Box":
        """Returns the box with `spans` for `count` dims from `dim`, and its offset plus `shift`."""
        changed = (*self.spans[:dim], *spans, *self.spans[dim + count :])
        return Box(self.source, self.offset + shift, changed)


def whole_box(source: str, shape: Sequence[int]) -> Box:
    spans = (Span(0, size, math.prod(shape[dim + 1 :])) for dim, size in enumerate(shape))
    return Box(source, 0, tuple(spans))


def narrowed(boxes: Sequence[Box], dim: int, start: int, size: int, step: int = 1) -> list[Box]:
    """Returns the boxes of a slice that takes `size` indices of `dim`."""
    result = []
    for box in boxes:
        span = box.spans[dim]
        first = max(0, -((start - span.start) // step))
        end = min(size, -((start - span.start - span.size) // step))
        if first < end:
            shift = (start + first * step - span.start) * span.stride
            kept = Span(first, end - first, span.stride * step)
            result.append(box.with_spans(dim, 1, [kept], shift))
    return result


def _merged(box: Box, dim: int, inner_extent: int) -> Iterator[Box]:
    """Joins `dim` and the next. Rows that do not follow each other become boxes of their own."""
    outer, inner = box.spans[dim : dim + 2]
    start = outer.start * inner_extent + inner.start
    if inner.size == inner_extent and outer.stride == inner.size * inner.stride:
        yield box.with_spans(dim, 2, [Span(start, outer.size * inner.size, inner.stride)])
        return
    for row in range(outer.size):
        span = inner._replace(start=start + row * inner_extent)
        yield box.with_spans(dim, 2, [span], row * outer.stride)


def _unflattened(box: Box, dim: int, inner_extent: int) -> Iterator[Box]:
    """Makes two dims of `dim`. A first and a last row that are not whole become boxes too."""
    start, size, stride = box.spans[dim]
    done = 0
    while done < size:
        row, column = divmod(start + done, inner_extent)
        columns = min(inner_extent - column, size - done)
        rows = (size - done) // columns if columns == inner_extent else 1
        spans = [Span(row, rows, stride * inner_extent), Span(column, columns, stride)]
        yield box.with_spans(dim, 1, spans, done * stride)
        done += rows * columns


def _reshaped(boxes: Sequence[Box], old: Sequence[int], new: Sequence[int]) -> list[Box]:
    if 0 in old:
        return []
    kept = [dim for dim, extent in enumerate(old) if extent > 1]
    shape = [old[dim] for dim in kept]
    result = [box._replace(spans=tuple(box.spans[dim] for dim in kept)) for box in boxes]
    for dim, extent in enumerate(new):
        if extent == 1:
            shape.insert(dim, 1)
            result = [box.with_spans(dim, 0, [Span(0, 1, 1)]) for box in result]
        while shape[dim] % extent:
            result = [part for box in result for part in _merged(box, dim, shape[dim + 1])]
            shape[dim : dim + 2] = [shape[dim] * shape[dim + 1]]
        if (inner := shape[dim] // extent) > 1:
            result = [part for box in result for part in _unflattened(box, dim, inner)]
            shape[dim : dim + 1] = [extent, inner]
    return result


class BoxTracer(TorchDispatchMode):
    """Follows meta tensors through operators that only move elements."""

    def __init__(self, sources: dict[str, torch.Tensor]) -> None:
        super().__init__()
        # A tensor is kept with its boxes, so that no other takes its id.
        self._known = {
            id(tensor): (tensor, [whole_box(name, tensor.shape)])
            for name, tensor in sources.items()
        }

    def boxes_of(self, tensor: torch.Tensor) -> list[Box] | None:
        """Returns where the tensor's elements come from, or None if they were computed."""
        return self._known[id(tensor)][1] if id(tensor) in self._known else None

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = operator(*arguments, **(keywords or {}))
        if operator._schema.is_mutable:
            # The write may reach any tensor through a view.
            self._known.clear()
        elif arguments and not (keywords or {}).keys() - {"memory_format"}:
            outputs = list(result) if isinstance(result, list | tuple) else [result]
            found = self._follow(operator.overloadpacket, outputs, *arguments)
            for output, boxes in zip(outputs, found or (), strict=False):
                self._known[id(output)] = output, boxes
        return result

    def _joined(self, tensors: Sequence[torch.Tensor], dim: int, stacks: bool) -> list[Box] | None:
        joined, end = [], 0
        for tensor in tensors:
            if (boxes := self.boxes_of(tensor)) is None:
                return None
            for box in boxes:
                span = Span(0, 1, 1) if stacks else box.spans[dim]
                moved = span._replace(start=end + span.start)
                joined.append(box.with_spans(dim, 0 if stacks else 1, [moved]))
            end += 1 if stacks else tensor.shape[dim]
        return joined

    def _follow(
        self, operator: Any, outputs: list[torch.Tensor], first: Any, *rest: Any
    ) -> list[list[Box]] | None:
        """Returns each output's boxes. PyTorch leaves out trailing arguments that are defaults."""
        if operator in (aten.cat, aten.stack):
            joined = self._joined(first, (*rest, 0)[0] % outputs[0].dim(), operator is aten.stack)
            return None if joined is None else [joined]
        if (boxes := self.boxes_of(first)) is None:
            return None
        if operator in _RESHAPES and outputs[0].dtype == first.dtype:
            return [_reshaped(boxes, first.shape, outputs[0].shape)]
        if operator in (aten.permute, aten.transpose, aten.t):
            order = list(rest[0] if operator is aten.permute else range(first.dim()))
            if operator is not aten.permute and order:
                left, right = rest or (0, -1)
                order[left], order[right] = order[right], order[left]
            return [[box._replace(spans=tuple(box.spans[dim] for dim in order)) for box in boxes]]
        if operator is aten.slice:
            defaults: tuple[Any, ...] = (0, None, None, 1)
            dim, start, end, step = rest + defaults[len(rest) :]
            start, _, step = slice(start, end, step).indices(first.shape[dim])
            return [narrowed(boxes, dim % first.dim(), start, outputs[0].shape[dim], step)]
        if operator in (aten.select, aten.unbind):
            dim = (*rest, 0)[0] % first.dim()
            indices = [rest[1] % first.shape[dim]] if rest[1:] else range(len(outputs))
            rows = (narrowed(boxes, dim, index, 1) for index in indices)
            return [[box.with_spans(dim, 1, []) for box in row] for row in rows]
        if operator in (aten.split, aten.split_with_sizes):
            dim = (*rest, 0)[1] % first.dim()
            sizes = [output.shape[dim] for output in outputs]
            return [
                narrowed(boxes, dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)
            ]
        return None
