"""A Hugging Face folder's weights, matched with a model and read into its shards."""

import functools
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.boxes import Box, whole_box
from shardwright._hf.conversions import Conversion, find_conversions, remember_source
from shardwright._hf.safetensors import are_equal, read_index, spec_of
from shardwright._model.initialize import initialize

_WEIGHTS = "model.safetensors"


class NotSliceableError(ValueError):
    """The safetensors files do not give all of the model's parameters, or there are none."""


def weight_files(source: str, stem: str = _WEIGHTS) -> list[str]:
    """Finds the file `stem` in a folder or on the Hub, or the files that its index lists."""
    from transformers.utils.hub import cached_file

    find = functools.partial(cached_file, source, _raise_exceptions_for_missing_entries=False)
    if path := find(stem):
        return [path]
    if not (index := find(f"{stem}.index.json")):
        return []
    try:
        files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not an index of weight files: {error!r}") from error
    paths = []
    for file in files:
        if not (path := find(file)):
            raise ValueError(f"{index} lists {file}, which is missing")
        paths.append(path)
    return paths


class _Match(NamedTuple):
    tensor: torch.Tensor
    name: str
    conversion: Conversion
    boxes: list[Box] | None


class StoredWeights:
    """Matches stored tensors with a model, and refuses a misfit before any weight is read."""

    def __init__(self, model: Any, source: str) -> None:
        """Also notes in the model which stored tensors it takes, for its export."""
        if not (paths := weight_files(source)):
            raise NotSliceableError(
                f"{source} has no {_WEIGHTS}. Load it with transformers, and call parallelize."
            )
        self._source = source
        self._stored = {name: entry for path in paths for name, entry in read_index(path).items()}
        # By the tensor's id, since wrappers change its name.
        self._matches: dict[int, _Match] = {}
        specs = {name: spec_of(entry) for name, entry in self._stored.items()}
        state = model.state_dict(keep_vars=True)
        conversions = find_conversions(model, state, specs)
        for conversion in conversions:
            try:
                results = conversion.trace(specs)
            except ValueError as error:
                raise NotSliceableError(f"in {source}, {error}") from error
            for name in results.keys() & state.keys():
                shape, boxes = results[name]
                self._add(_Match(state[name], name, conversion, boxes), shape)
        self._expect_all(model)
        remember_source(model, {name: specs[name] for used in conversions for name in used.sources})

    def _add(self, match: _Match, shape: tuple[int, ...]) -> None:
        """Records a match. A tied weight may be stored under any of its names, or several."""
        if shape != match.tensor.shape:
            raise NotSliceableError(
                f"{match.name} has the shape {shape} in {self._source}, but "
                f"{tuple(match.tensor.shape)} by its config"
            )
        earlier = self._matches.setdefault(id(match.tensor), match)
        ours, theirs = (
            [self._stored[name] for name in entry.conversion.sources] for entry in (match, earlier)
        )
        if len(ours) != len(theirs) or not all(map(are_equal, ours, theirs)):
            raise NotSliceableError(
                f"{match.name} is tied by its config, but has values of its own in "
                f"{self._source}. Pass a config with tie_word_embeddings=False."
            )

    def _expect_all(self, model: Any) -> None:
        """Raises if a parameter is missing, unless the model says that it is never stored."""
        optional = model._keys_to_ignore_on_load_missing or ()
        missing = [
            name
            for name, parameter in model.named_parameters()
            if id(parameter) not in self._matches
            and not any(re.search(pattern, name) for pattern in optional)
        ]
        if missing:
            raise NotSliceableError(
                f"{self._source} stores no {missing[:3]}. Load it with transformers, which makes "
                "up such weights, and call parallelize."
            )

    def _read_boxes(self, target: torch.Tensor, boxes: list[Box]) -> None:
        places = []
        for box in boxes:
            entry = self._stored[box.source]
            offset = entry.offset + box.offset * entry.dtype.itemsize
            places.append((entry.path, offset, entry.dtype, box.start, box.size, box.strides))
        _C.read_own_slices(target, places)

    def _read_computed(self, target: torch.Tensor, match: _Match) -> None:
        """Converts this one tensor whole, on each rank that holds some of it."""
        region = [[(0, extent)] for extent in target.shape]
        if not _C.needs_region(target, region):
            return
        tensors = {}
        for name in match.conversion.sources:
            shape = self._stored[name].shape
            tensors[name] = torch.empty(shape, dtype=match.conversion.dtype, device="cpu")
            self._read_boxes(tensors[name], [whole_box(name, shape)])
        value = match.conversion.run(tensors)[match.name]
        _C.fill_from_region(target, region, value.to(target.dtype))

    def reader_for(self, model: nn.Module) -> Callable[[nn.Module, Collection[str]], None]:
        """Returns the function that fills `model`, which may wrap the matched one, once split."""
        # Splitting keeps the names, but may replace a buffer.
        state = model.state_dict(keep_vars=True)
        names = {id(tensor): name for name, tensor in reversed(state.items())}
        matches = {names[key]: match for key, match in self._matches.items() if key in names}
        return functools.partial(self._fill, matches)

    def _fill(self, matches: dict[str, _Match], model: nn.Module, unset: Collection[str]) -> None:
        if unstored := set(unset) - matches.keys():
            initialize(model, unstored)
        state = model.state_dict(keep_vars=True)
        for name, match in matches.items():
            if match.boxes is None:
                self._read_computed(state[name], match)
            elif state[name].numel() > 0:
                self._read_boxes(state[name], match.boxes)
