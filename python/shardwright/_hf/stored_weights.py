"""A Hugging Face folder's weights, matched with a model, accounted for and read into its shards."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright._hf import weight_folder
from shardwright._hf.boxes import Box
from shardwright._hf.conversions import Conversion, find_conversions, remember_source
from shardwright._hf.model_files import processor_files
from shardwright._hf.new_weights import never_stored
from shardwright._hf.safetensors import DEQUANTIZE, spec_of
from shardwright._hf.untrained import Untrained
from shardwright._hf.weight_reader import WeightReader
from shardwright._job.job import place_in_job
from shardwright._model.initialize import initialize
from shardwright._tensor.unread import Source, is_unread, unread_tensor


class PackedWeightsError(ValueError):
    """The config names a quantizer, which alone can make the model's weights of the stored ones."""


class _Match(NamedTuple):
    name: str
    conversion: Conversion
    boxes: list[Box] | None
    stored_names: set[str]
    """The conversion's sources, and their equal copies under a tied weight's other names."""


def listed(names: Iterable[str], most: int | None = None) -> str:
    """Joins tensors' names. Of many that differ only in numbers, as layers' do, it gives one."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[re.sub(r"\d+", "", name)].append(name)
    texts = [
        f"{group[0]} and {len(group) - 1} like it" if len(group) > 4 else ", ".join(group)
        for group in groups.values()
    ]
    return ", ".join(texts[:most]) + " and more" * (len(texts[:most]) < len(texts))


def _saved_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the parameters and the buffers that are saved. A tied one comes once."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in named if id(tensor) in saved}


class StoredWeights:
    """Matches stored tensors with a model's, and refuses a misfit before any weight is read.

    The model's tensors go by their ids, since a wrapper that is added later changes their names.
    """

    def __init__(self, model: Any, source: str) -> None:
        """Also notes in the model which stored tensors it takes, for its export."""
        if not (paths := weight_folder.weight_files(source)):
            raise ValueError(f"{source} has no {' and no '.join(weight_folder.WEIGHT_FILES)}")
        self._model, self._source = model, source
        self._stored = weight_folder.stored_tensors(paths)
        self._unread_files = weight_folder.unread_files(source, paths)
        self._specs = {name: spec_of(entry) for name, entry in self._stored.items()}
        self._own = _saved_tensors(model)
        self._matches: dict[int, _Match] = {}
        self._misfits: dict[int, str] = {}
        self._untrained = Untrained()

        state = model.state_dict(keep_vars=True)
        conversions = find_conversions(model, state, self._specs)
        for conversion in conversions:
            self._match(conversion, state)
        used = {name: self._specs[name] for entry in conversions for name in entry.sources}
        self.unused = [name for name in self._stored if name not in used]
        self._refuse_quantized(used)
        self._refuse_second_names(state)
        remember_source(model, used)
        # The names of the tensors that are not loaded on purpose. Callers may add to them.
        self.new: set[str] = never_stored(model, self.missing)

    @property
    def missing(self) -> list[str]:
        """The names of the model's tensors for which nothing is stored."""
        known = self._matches.keys() | self._misfits.keys()
        return [name for name, tensor in self._own.items() if id(tensor) not in known]

    def _match(self, conversion: Conversion, state: dict[str, torch.Tensor]) -> None:
        try:
            results = conversion.trace(self._specs)
        except ValueError as error:
            self._misfits[id(state[conversion.target])] = f"in {self._source}, {error}"
            return
        for name in filter(state.__contains__, results):
            tensor, (shape, boxes) = state[name], results[name]
            if shape != tensor.shape:
                self._misfits[id(tensor)] = (
                    f"{name} has the shape {shape} in {self._source}, but {tuple(tensor.shape)} by "
                    "its config. Use the config that these weights were saved with"
                )
                continue
            # A tied weight may be stored under any of its names, or several.
            earlier = self._matches.setdefault(id(tensor), _Match(name, conversion, boxes, set()))
            earlier.stored_names.update(conversion.sources)
            if not self._are_equal(conversion.sources, earlier.conversion.sources):
                raise ValueError(
                    f"{name} is tied to {earlier.name} by its config, but has values of its own in "
                    f"{self._source}. Set tie_word_embeddings to false in the config"
                )

    def _are_equal(self, first: list[str], second: list[str]) -> bool:
        return len(first) == len(second) and all(
            weight_folder.are_equal(self._stored[ours], self._stored[theirs])
            for ours, theirs in zip(first, second, strict=True)
        )

    def _refuse_quantized(self, used: Collection[str]) -> None:
        """Raises if stored numbers are not the weights themselves, but need scales or unpacking."""
        for parameter in self._model.parameters():
            match = self._matches.get(id(parameter)) if parameter.is_floating_point() else None
            for name in match.conversion.sources if match else ():
                if not (dtype := self._specs[name].dtype).is_floating_point:
                    raise ValueError(
                        f"{name} is stored as {dtype} in {self._source}, so it is quantized. "
                        + DEQUANTIZE
                    )
        is_odd = self.missing or self._misfits or self.unused
        if is_odd and getattr(self._model.config, "quantization_config", None):
            raise PackedWeightsError(f"{self._source} is quantized. {DEQUANTIZE}")
        for name in self.unused:
            if (weight := re.match(r"(.*\.weight)[._]", name)) and weight[1] in used:
                raise ValueError(
                    f"{self._source} stores {name} beside {weight[1]}, which it would have to be "
                    f"applied to, as a quantizer's scale is. {DEQUANTIZE}"
                )
        # The weights are plain, and an export must not say otherwise.
        vars(self._model.config).pop("quantization_config", None)

    def _refuse_second_names(self, state: dict[str, torch.Tensor]) -> None:
        """Raises if a tensor was passed over only because another gives the same weight."""
        unused = {name: self._specs[name] for name in self.unused}
        for second in find_conversions(self._model, state, unused):
            first = self._matches.get(id(state[second.target]))
            if first and not self._are_equal(first.conversion.sources, second.sources):
                raise ValueError(
                    f"{self._source} stores {second.target} twice with different values, as "
                    f"{first.conversion.sources[0]} and {second.sources[0]}. Remove the stale one"
                )

    def keep_untrained(self, config: Any) -> None:
        """Makes the model's export have all that it has no use for. `config` is the folder's."""
        files = processor_files(self._source) if config.sub_configs else {}
        if type(config) is not type(self._model.config):
            vars(config).pop("quantization_config", None)
            files["config.json"] = config.to_json_string()
        self._untrained = Untrained({name: self._specs[name] for name in self.unused}, files)
        self._untrained.attach_to(self._model)

    def leave_as_it_is(self, tensor: torch.Tensor) -> None:
        """Takes a tensor of the model as new, because it has been given values of its own."""
        self._matches.pop(id(tensor), None)
        self._misfits.pop(id(tensor), None)
        self.new |= {name for name, own in self._own.items() if own is tensor}

    def follow(self, old: torch.Tensor, cast: torch.Tensor) -> None:
        """Lets a buffer's cast or moved copy take its place."""
        self._own = {name: cast if own is old else own for name, own in self._own.items()}
        if id(old) in self._matches:
            self._matches[id(cast)] = self._matches.pop(id(old))
        if id(old) in self._misfits:
            self._misfits[id(cast)] = self._misfits.pop(id(old))

    def dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        """Returns the dtype that holds all of a tensor's stored values."""
        match = self._matches.get(id(tensor))
        stored = [self._specs[name].dtype for name in match.conversion.sources] if match else []
        return functools.reduce(torch.promote_types, stored or [tensor.dtype])

    def values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Reads the whole of one of the model's tensors."""
        match, values = self._matches[id(tensor)], torch.empty_like(tensor, device="cpu")
        WeightReader(self._stored).read(values, match.name, match.conversion, match.boxes)
        return values

    def account_for(self, model: nn.Module) -> list[str]:
        """Raises unless each tensor of `model`, which may wrap or change the matched one, is stored
        or new on purpose. Returns sentences that say what is new, and what is stored but unused."""
        tensors = _saved_tensors(model)
        present = set(map(id, tensors.values()))
        for key in filter(present.__contains__, self._misfits):
            raise ValueError(self._misfits[key])
        if missing := [
            name for name in self.missing if name not in self.new and id(self._own[name]) in present
        ]:
            others = f" It does store {listed(self.unused, 3)}." if self.unused else ""
            raise ValueError(
                f"{self._source} stores no {listed(missing, 8)}, which would start from random "
                f"values.{others} Check that the files are complete, and belong to the config"
            )
        new = [name for name, tensor in tensors.items() if id(tensor) not in self._matches]
        kept = self._untrained.tensors
        read = {
            name
            for key in present & self._matches.keys()
            for name in self._matches[key].stored_names
        }
        parts = {
            f"New, since {self._source} does not give them": new,
            f"Not trained, but kept from {self._source} for the export": list(kept),
            f"In {self._source}, but not used or exported": [
                name for name in self._stored if name not in kept and name not in read
            ],
            f"Files of {self._source} that are not read": self._unread_files,
        }
        return [f"{title}: {listed(names)}." for title, names in parts.items() if names]

    def reader_for(self, model: nn.Module) -> Callable[[nn.Module, Collection[str]], None]:
        """Returns the function that fills `model`, which may wrap the matched one, once split."""
        # Splitting keeps the names, but may replace a buffer.
        matches = {
            name: self._matches[id(tensor)]
            for name, tensor in _saved_tensors(model).items()
            if id(tensor) in self._matches
        }
        return functools.partial(self._fill, matches)

    def _fill(self, matches: dict[str, _Match], model: nn.Module, unset: Collection[str]) -> None:
        if unstored := set(unset) - matches.keys():
            initialize(model, unstored)
        tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
        reader = WeightReader(self._stored)
        for name, match in matches.items():
            read = functools.partial(
                reader.read, name=match.name, conversion=match.conversion, boxes=match.boxes
            )
            if is_unread(tensor := tensors[name]):
                later = unread_tensor(Source(read, (tensor.dtype,)), tensor.shape, tensor.device)
                tensor.detach().copy_(later)
            elif tensor.numel() > 0:
                read(tensor)
                # A model that has run may have gathered copies, which are stale now.
                torch.autograd.graph.increment_version(tensor)
        for name in self._untrained.share_of(*place_in_job()):
            self._untrained.held[name] = reader.read_whole(name, self._specs[name].dtype)
