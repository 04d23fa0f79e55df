"""from_pretrained: a Hugging Face model whose ranks each read only their own slices."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._checkpoint.stored_experts import Pieces, stored_pieces
from shardwright._job import place_in_job
from shardwright._parallel.batch import Batch
from shardwright._parallel.initialize import parameters_on_meta
from shardwright._parameters import replace_parameter
from shardwright._planner.options import Options
from shardwright._plans.plan import Plan
from shardwright._safetensors import Stored, are_equal, read_index
from shardwright._training.model import parallelize_and_fill

_WEIGHTS = "model.safetensors"


class NotSliceableError(ValueError):
    """The stored weights are not the model's parameters, one for one, in safetensors."""


def _stored_tensors(name: str) -> dict[str, Stored]:
    from transformers.utils.hub import cached_file

    find = functools.partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    if path := find(_WEIGHTS):
        return read_index(path)
    if not (index := find(f"{_WEIGHTS}.index.json")):
        raise NotSliceableError(
            f"{name} has no {_WEIGHTS}. Load it with transformers, and call parallelize."
        )
    try:
        files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not an index of safetensors files: {error!r}") from error
    stored = {}
    for file in files:
        if not (path := find(file)):
            raise ValueError(f"{index} lists {file}, which is missing")
        stored.update(read_index(path))
    return stored


def _entries_of(
    stored: Mapping[str, Stored], pieces: Pieces, prefix: str, source: str
) -> list[Stored]:
    """Empty unless all pieces are there."""
    entries = []
    for name in pieces.names:
        # A base model's files have no prefix, and those of a model with a head do.
        entry = (
            stored.get(name) or stored.get(name.removeprefix(prefix)) or stored.get(prefix + name)
        )
        if entry is None:
            return []
        if entry.shape != pieces.shape:
            raise NotSliceableError(
                f"{name} has the shape {entry.shape} in {source}, but {pieces.shape} by its config"
            )
        entries.append(entry)
        if entry.dtype != entries[0].dtype:
            raise NotSliceableError(f"{name} has another dtype in {source} than {pieces.names[0]}")
    return entries


def _match(
    model: Any, stored: Mapping[str, Stored], source: str
) -> list[tuple[torch.Tensor, list[Stored]]]:
    """A tied weight may be stored under any of its names."""
    prefix, pieces = f"{model.base_model_prefix}.", stored_pieces(model)
    found: dict[int, list[Stored]] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        entries = _entries_of(stored, Pieces([name], tuple(tensor.shape)), prefix, source)
        if not entries and name in pieces:
            entries = _entries_of(stored, pieces[name], prefix, source)
        if entries and not all(map(are_equal, found.setdefault(id(tensor), entries), entries)):
            raise NotSliceableError(
                f"{name} is tied by its config, but has values of its own in {source}. Pass a "
                "config with tie_word_embeddings=False."
            )
    if missing := [name for name, one in model.named_parameters() if id(one) not in found]:
        raise NotSliceableError(
            f"{source} stores no {missing[:3]}, at least by those names. Load it with "
            "transformers, and call parallelize."
        )
    tensors = {id(tensor): tensor for tensor in state.values()}
    return [(tensors[key], entry) for key, entry in found.items()]


def _read(entries: Mapping[str, list[Stored]], model: nn.Module, unset: Collection[str]) -> None:
    state = model.state_dict(keep_vars=True)
    for name, pieces in entries.items():
        _C.read_own_slices(state[name], [(one.path, one.offset) for one in pieces], pieces[0].dtype)


def _prepared(model: nn.Module, prepare: Callable[[Any], nn.Module | None]) -> nn.Module:
    """New modules follow the old ones' device, and on meta would lose their initial values. So for
    now the old ones are on the host, as one NaN each."""
    stored = dict(model.named_parameters())
    for name, parameter in stored.items():
        replace_parameter(
            name,
            parameter,
            lambda one: torch.full((), torch.nan, dtype=one.dtype).expand(one.shape),
        )
    model = prepare(model) or model
    known = set(map(id, stored.values()))
    for name, parameter in model.named_parameters():
        if id(parameter) in known:
            replace_parameter(
                name, parameter, lambda one: torch.empty(one.shape, dtype=one.dtype, device="meta")
            )
        elif parameter.isnan().any():
            raise ValueError(
                f"prepare made {name} from stored weights, which are not read yet. Load the model "
                "with transformers, change it, and call parallelize."
            )
    return model


def build_without_weights(config: Any, model_class: Any, dtype: torch.dtype) -> Any:
    import transformers

    if model_class is None:
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        named = [getattr(transformers, name, None) for name in config.architectures or ()]
        model_class = next(
            filter(None, named),
            transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel,
        )
    with parameters_on_meta():
        build = getattr(model_class, "from_config", None) or model_class._from_config
        return build(config, dtype=dtype)


def _example_for(model: Any) -> Batch:
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(
            f"from_pretrained cannot guess the inputs of a {type(model).__name__}; pass an "
            "example_batch"
        )
    # Plans are made for the example's size, and a tiny one would show nothing but overhead.
    rank_count = _C.Settings()["device_num"] or place_in_job()[1]
    shape = (
        max(16, 2 * rank_count),
        min(256, getattr(model.config, "max_position_embeddings", None) or 256),
    )
    ids = torch.zeros(shape, dtype=torch.long)
    return (
        {"input_ids": ids, "labels": ids, "use_cache": False}
        if model.can_generate()
        else {"input_ids": ids}
    )


def from_pretrained(
    name: str | os.PathLike[str],
    example_batch: Batch | None = None,
    parallel: str | Plan = "auto",
    *,
    model_class: Any = None,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    prepare: Callable[[Any], nn.Module | None] | None = None,
    **options: Any,
) -> Any:
    """A parallelized model from a Hub name or a folder, in evaluation mode as transformers gives
    it.

    Each rank reads only its own slices of the safetensors files. `dtype` is that of the weights
    that the optimizer updates. Language models need no `example_batch`, but only with one
    can "auto" plan for its size. `prepare` may add to the
    model, or wrap it, before it is split, as `peft.get_peft_model` does. Other keywords go to
    parallelize.
    """
    import transformers

    name = os.fspath(name)
    if unknown := set(options) - {field.name for field in dataclasses.fields(Options)}:
        raise TypeError(
            f"from_pretrained has no argument '{min(unknown)}'. Give transformers' own settings "
            "through config=AutoConfig.from_pretrained(name, ...)."
        )
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is a torch.dtype, not {dtype!r}")
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise FileNotFoundError(f"there is no folder {name}")
    config = config or transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    model = build_without_weights(config, model_class, dtype)
    matches = _match(model, _stored_tensors(name), name)
    if model.can_generate():
        with contextlib.suppress(OSError):  # Not every model has one.
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    batch = _example_for(model) if example_batch is None else example_batch
    if prepare is not None:
        model = _prepared(model, prepare)
    names = {id(one): key for key, one in reversed(model.state_dict(keep_vars=True).items())}
    entries = {names[id(tensor)]: entry for tensor, entry in matches if id(tensor) in names}
    del matches
    fill = functools.partial(_read, entries)
    parallelize_and_fill(model, batch, parallel, Options(**options), fill, example_batch is None)
    return model.eval()
