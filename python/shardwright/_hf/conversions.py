"""Between the tensors of a Hugging Face folder and those of its model, by transformers' mapping.

Only the loading direction is ever followed. An export picks names and shapes, asks how transformers
would load them, and puts each element where that says, so it loads to the model's values.
"""

import collections
import copy
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwright._hf.boxes import Box, BoxTracer, whole_box
from shardwright._hf.safetensors import DTYPE_NAMES, DTYPES, TensorSpec, spec_of

_SOURCE_ATTRIBUTE = "_shardwright_source_tensors"


class Converted(NamedTuple):
    """A tensor of the model. It has no boxes if its values are computed, as by dequantizing."""

    shape: tuple[int, ...]
    boxes: list[Box] | None


@dataclass
class Conversion:
    """The stored tensors from which transformers makes the model's `target`, and perhaps more."""

    model: Any
    target: str
    dtype: torch.dtype
    converter: Any
    """None for a tensor that is at most renamed."""
    patterns: dict[str, str] = field(default_factory=dict)
    """By stored name, the converter's pattern that it matched."""

    @property
    def sources(self) -> list[str]:
        return list(self.patterns)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Converts whole tensors, which have `dtype`."""
        if self.converter is None:
            return {self.target: tensors[self.sources[0]]}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.patterns.items():
            converter.add_tensor(self.target, name, pattern, tensors[name])
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {
            name: value[0] if isinstance(value, list) else value for name, value in results.items()
        }

    def trace(self, stored: Mapping[str, TensorSpec]) -> dict[str, Converted]:
        """Returns the tensors that it makes, by name in the model, without reading any data."""
        if self.converter is None:
            name, shape = self.sources[0], stored[self.sources[0]].shape
            return {self.target: Converted(shape, [whole_box(name, shape)])}
        # In inference mode the tracer would see composite operators, and not their parts.
        with torch.inference_mode(False):
            tensors = {
                name: torch.empty(stored[name].shape, dtype=self.dtype, device="meta")
                for name in self.patterns
            }
            tracer = BoxTracer(tensors)
            try:
                with tracer:
                    results = self.run(tensors)
            except (RuntimeError, ValueError, LookupError, AttributeError) as error:
                raise ValueError(f"{self.sources[:3]} make no {self.target}: {error}") from error
        return {
            name: Converted(tuple(tensor.shape), tracer.boxes_of(tensor))
            for name, tensor in results.items()
        }


def find_conversions(
    model: Any,
    state: Mapping[str, torch.Tensor],
    stored: Mapping[str, TensorSpec],
    transforms: list[Any] | None = None,
) -> list[Conversion]:
    """Groups stored tensors by what they become in `state`. Those that it has no use for, such as
    a vision tower's in a text model, are left out. `transforms` replace the model's usual ones."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model) if transforms is None else transforms
    renamings = [entry for entry in transforms if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    known = (model.base_model_prefix, dict(state))
    conversions: dict[str, Conversion] = {}
    # Experts are stacked in this order.
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, *known)
        if target not in state and name in state:
            target, pattern = loading.rename_source_key(name, [], [], *known)
        if target not in state:
            continue
        if target not in conversions:
            converter = None if pattern is None else by_pattern[pattern]
            conversions[target] = Conversion(model, target, state[target].dtype, converter)
        elif pattern is None or conversions[target].converter is None:
            continue
        conversions[target].patterns[name] = pattern or name
    return list(conversions.values())


def remember_source(model: Any, stored: Mapping[str, TensorSpec]) -> None:
    """Notes the stored tensors that a model was loaded from, so that its export has the same."""
    setattr(model, _SOURCE_ATTRIBUTE, dict(stored))


def source_of(model: Any) -> dict[str, TensorSpec]:
    return vars(model).get(_SOURCE_ATTRIBUTE, {})  # type: ignore[no-any-return]


def source_to_text(stored: Mapping[str, TensorSpec]) -> str:
    return json.dumps(
        {name: (DTYPE_NAMES[dtype], shape) for name, (dtype, shape) in stored.items()}
    )


def source_from_text(text: bytes) -> dict[str, TensorSpec]:
    try:
        return {
            name: TensorSpec(DTYPES[dtype], tuple(map(int, shape)))
            for name, (dtype, shape) in json.loads(text).items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the list of the source's tensors is damaged: {error!r}") from error


def main_dtype(tensors: Mapping[str, TensorSpec]) -> torch.dtype:
    """Returns the floating-point dtype that most elements have, and fp32 if there is none."""
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for dtype, shape in tensors.values():
        if dtype.is_floating_point:
            counts[dtype] += math.prod(shape)
    return max(counts, key=counts.__getitem__, default=torch.float32)


@dataclass
class StoredFormat:
    """The tensors of an export, with the dtypes that the model has, and what goes where in them."""

    tensors: dict[str, TensorSpec] = field(default_factory=dict)
    boxes: dict[str, list[Box]] = field(default_factory=dict)
    """By name in the model. A tied weight is here under each name that is stored."""


def _as_transformers_saves(model: Any, state: Mapping[str, torch.Tensor]) -> dict[str, TensorSpec]:
    from transformers.core_model_loading import revert_weight_conversion

    like = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in state.items()
    }
    try:
        reverted = revert_weight_conversion(model, like)
    except (RuntimeError, ValueError, LookupError, AttributeError):
        # Not every conversion has an inverse.
        return {}
    return {name: spec_of(tensor) for name, tensor in reverted.items()}


def _invertible(
    model: Any, state: Mapping[str, torch.Tensor], stored: Mapping[str, TensorSpec]
) -> Iterator[tuple[list[str], dict[str, list[Box]]]]:
    """Yields each group of stored tensors that only rearranges some of `state`, with its boxes."""
    for conversion in find_conversions(model, state, stored):
        try:
            results = conversion.trace(stored)
        except ValueError:
            continue
        boxes = {
            name: result.boxes
            for name, result in results.items()
            if name in state and result.shape == state[name].shape and result.boxes is not None
        }
        # An element that is loaded into two places could not hold both values.
        uses: collections.Counter[str] = collections.Counter()
        for box in (box for own in boxes.values() for box in own):
            uses[box.source] += math.prod(box.size)
        if len(boxes) == len(results) and all(
            count <= math.prod(stored[name].shape) for name, count in uses.items()
        ):
            yield conversion.sources, boxes


def stored_format(
    model: Any, state: Mapping[str, torch.Tensor], source: Mapping[str, TensorSpec]
) -> StoredFormat:
    """Decides how to store `state`: as in `source`, what that lacks as transformers would save it,
    and the rest as it is in memory. `model` is None if transformers' mapping does not apply."""
    result = StoredFormat()
    followers = getattr(model, "all_tied_weights_keys", None) or {}

    def unplaced() -> dict[str, torch.Tensor]:
        """Returns the tensors without boxes so far. A tied weight comes under its main name."""
        names = {id(state[name]): name for name in result.boxes}
        for name in sorted(state, key=followers.__contains__):
            names.setdefault(id(state[name]), name)
        chosen = set(names.values()) - result.boxes.keys()
        return {name: tensor for name, tensor in state.items() if name in chosen}

    def place(stored: Mapping[str, TensorSpec]) -> None:
        for names, boxes in _invertible(model, state, stored) if stored else ():
            if result.tensors.keys().isdisjoint(names) and result.boxes.keys().isdisjoint(boxes):
                dtype = max((state[name].dtype for name in boxes), key=lambda kind: kind.itemsize)
                result.tensors |= {name: TensorSpec(dtype, stored[name].shape) for name in names}
                result.boxes |= boxes

    if model is not None:
        place(source)
        place(_as_transformers_saves(model, unplaced()))
        # A conversion may also apply to the name in memory.
        place({name: spec_of(tensor) for name, tensor in unplaced().items()})
    for name, tensor in unplaced().items():
        if name in result.tensors:
            raise ValueError(f"two different tensors would be stored as {name}")
        result.tensors[name] = spec_of(tensor)
        result.boxes[name] = [whole_box(name, tensor.shape)]
    # In the model's order, so that a file has whole layers.
    order = (box.source for name in state for box in result.boxes.get(name, ()))
    result.tensors = {name: result.tensors[name] for name in (*order, *result.tensors)}
    return result
