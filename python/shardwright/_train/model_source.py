"""The model that a command names: its config, its tokenizer and where its weights are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwright._checkpoint.pretrained import from_pretrained
from shardwright._hf import causal_lm
from shardwright._hf.conversions import remember_source
from shardwright._hf.empty_model import build_without_weights
from shardwright._hf.model_files import TOKENIZER_FILES, tokenizer_files
from shardwright._hf.safetensors import TensorSpec, spec_of
from shardwright._hf.stored_weights import NotSliceableError, weight_files
from shardwright._job.errors import UsageError
from shardwright._model.batch import Batch
from shardwright._parallel.parallelize import parallelize
from shardwright._plan.plan import Plan


@dataclass(frozen=True)
class ModelSource:
    config: Any
    tokenizer: Any
    weights: str | None
    """Where from_pretrained finds them. None for random weights."""

    def load(self) -> Any:
        return causal_lm.load_whole(self.config, self.weights)

    def load_in_shards(self, example: Batch, parallel: str | Plan, **options: Any) -> Any:
        """Loads and parallelizes the model. No rank holds all of it, unless its files are pickles,
        or transformers must make up for weights that they lack."""
        model_class = causal_lm.MODEL_CLASS
        if self.weights is None:
            model = build_without_weights(self.config, model_class, torch.float32)
            return parallelize(model, example, parallel, **options)
        try:
            return from_pretrained(
                self.weights,
                example,
                parallel,
                model_class=model_class,
                config=self.config,
                **options,
            )
        except NotSliceableError:
            model = self.load()
            remember_source(model, self._stored_tensors())
            return parallelize(model, example, parallel, **options)

    def _stored_tensors(self) -> dict[str, TensorSpec]:
        if self.weights is None:
            return {}
        paths = weight_files(self.weights) or weight_files(self.weights, "pytorch_model.bin")
        return {
            name: spec_of(tensor)
            for path in paths
            for name, tensor in causal_lm.meta_tensors_in(path).items()
        }

    def takes_positions(self) -> bool:
        return causal_lm.takes_positions(self.config)


def example_for(rows: int, length: int) -> dict[str, Any]:
    """Returns a batch of this size for the planner, which takes one row's memory."""
    ids = torch.zeros(length, dtype=torch.long).expand(rows, length)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def _folder_of(name: str) -> str:
    return str(Path(name).parent) if os.path.isfile(name) else name


def _find_tokenizer(model: str | None, given: str | None, is_trained: bool, room: int) -> Any:
    """Reads the tokenizer that is given, or else the model's. Random weights may do with bytes."""
    if given == "bytes":
        return causal_lm.byte_tokenizer(room)
    if given is not None:
        if not causal_lm.has_any_file(given, TOKENIZER_FILES):
            raise UsageError(
                f"cannot find the tokenizer {given}: --tokenizer takes a folder or a Hub name "
                "that has a tokenizer's files, or the word bytes."
            )
        return causal_lm.read_tokenizer(given)
    if model is not None and causal_lm.has_any_file(_folder_of(model), TOKENIZER_FILES):
        return causal_lm.read_tokenizer(_folder_of(model))
    if is_trained:
        raise UsageError(
            f"{model} has trained weights, but no tokenizer. Name the one that they were trained "
            "with in --tokenizer, or pass --tokenizer bytes if each byte is a token."
        )
    return causal_lm.byte_tokenizer(room)


def find_model(name: str | None, tokenizer_name: str | None = None) -> ModelSource:
    """Resolves a Hub name, a folder or a config file. None gives a small Llama."""
    config = causal_lm.find_config(name)
    room = config.get_text_config().vocab_size
    weights = None
    if name is not None and not os.path.isfile(name):
        if causal_lm.has_any_file(name, causal_lm.WEIGHT_FILES):
            weights = name
        elif any(Path(name).glob("*.safetensors")):
            expected = " nor ".join(causal_lm.WEIGHT_FILES[:2])
            raise UsageError(f"{name} has weights, but neither {expected}.")
        elif not os.path.exists(name):
            raise UsageError(f"the model {name} has no PyTorch weights that could be downloaded.")
    tokenizer = _find_tokenizer(name, tokenizer_name, weights is not None, room)
    if len(tokenizer) > room:
        raise UsageError(
            f"the tokenizer has {len(tokenizer)} tokens, but {name or 'the default model'} has "
            f"room for {room}."
        )
    return ModelSource(config, tokenizer, weights)


def model_for_config(text: bytes) -> Any:
    """Builds a config's model without weights. Returns None if transformers does not know it."""
    try:
        return build_without_weights(causal_lm.config_from_json(text), None, torch.float32)
    except (ValueError, TypeError):
        return None


def files_for_weights(name: str, weights: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    """Returns the files of a model's config and tokenizer, provided that the weights fit it."""
    config = causal_lm.read_config(name)
    for key, parameter in build_without_weights(config, None, torch.float32).named_parameters():
        if key not in weights or weights[key].shape != parameter.shape:
            raise UsageError(
                f"the checkpoint has no {key} of shape {list(parameter.shape)}, as {name} does."
            )
    files = {"config.json": config.to_json_string().encode()}
    place = _folder_of(name)
    return files | (
        tokenizer_files(causal_lm.read_tokenizer(place))
        if causal_lm.has_any_file(place, TOKENIZER_FILES)
        else {}
    )
