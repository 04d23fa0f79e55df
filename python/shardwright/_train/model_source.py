"""The model that a command names: its config, its tokenizer and where its weights are."""

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwright._checkpoint.preparation import prepared
from shardwright._data.pictured import PictureEncoder
from shardwright._hf import causal_lm, weight_folder
from shardwright._hf.empty_model import build_pretrained_without_weights, build_without_weights
from shardwright._hf.model_files import (
    TOKENIZER_FILES,
    has_any_file,
    processor_files,
    tokenizer_files,
)
from shardwright._hf.stored_weights import PackedWeightsError, StoredWeights, listed
from shardwright._job.errors import UsageError
from shardwright._job.launcher import is_in_job
from shardwright._model.initialize import initialize
from shardwright._parallel.parallelize import Fill
from shardwright._train import adapters
from shardwright._train.options import LoraOptions, Notify
from shardwright._train.resumed_run import stored_tokenizer


def _match_weights(name: str, config: Any, model_class: Any) -> tuple[Any, StoredWeights] | None:
    """Builds the model without weights, and matches it with its files. Returns None if only
    transformers can read those, by dequantizing them."""
    model = build_pretrained_without_weights(
        name, copy.deepcopy(config), model_class, torch.float32
    )
    try:
        return model, StoredWeights(model, name)
    except PackedWeightsError:
        if causal_lm.can_dequantize(config):
            return None
        raise


@dataclass(frozen=True)
class ModelSource:
    config: Any
    tokenizer: Any
    weights: str | None
    """The folder or the Hub name that has them. None for random weights."""
    model_class: Any

    def load(self, lora: LoraOptions) -> Any:
        """Loads the plain model in fp32."""
        model = causal_lm.load_whole(self.config, self.weights, self.model_class)[0]
        if lora.lora_rank:
            model = adapters.adapter_adder(lora)(model)
        if lora.quantize:
            adapters.round_as_quantized(model)
        return model

    def unsplit(self, lora: LoraOptions, notify: Notify) -> tuple[Any, Fill]:
        """Returns the model, and what fills it once it is split. No rank holds all of it, unless it
        is dequantized."""
        if self.weights is None:
            return build_without_weights(self.config, self.model_class, torch.float32), initialize
        if (matched := _match_weights(self.weights, self.config, self.model_class)) is None:
            return self._dequantized(lora, notify)
        model, weights = matched
        weights.keep_untrained(self.config)
        for line in weights.account_for(model):
            notify(line)
        if not lora.lora_rank:
            return model, weights.reader_for(model)
        if os.path.isdir(self.weights):
            # The adapter's config names its base by this.
            model.name_or_path = os.path.abspath(self.weights)
        model = prepared(model, weights, adapters.adapter_adder(lora))
        adapters.cast_frozen(model, weights.dtype_of)
        replaced = adapters.quantize_layers(model) if lora.quantize else {}
        fill = weights.reader_for(model)
        return model, adapters.filling_quantized(fill, replaced, weights.values_of)

    def _dequantized(self, lora: LoraOptions, notify: Notify) -> tuple[Any, Fill]:
        model, unused = causal_lm.load_whole(self.config, self.weights, self.model_class)
        notify(f"The weights of {self.weights} are dequantized.")
        if unused:
            notify(f"In {self.weights}, but not used or exported: {listed(unused)}.")
        if not lora.lora_rank:
            return model, initialize
        model = adapters.adapter_adder(lora)(model)
        adapters.cast_frozen(model, lambda _: causal_lm.stored_dtype(self.config))
        replaced = adapters.quantize_layers(model) if lora.quantize else {}
        return model, adapters.filling_quantized(lambda *_: None, replaced, torch.Tensor.detach)

    def takes_positions(self) -> bool:
        return causal_lm.takes_positions(self.config)

    def picture_encoder(self, name: str | None) -> PictureEncoder | None:
        """Returns what encodes pictures, if the model of this name takes any."""
        if name is None or not causal_lm.takes_pictures(self.config):
            return None
        load = functools.partial(causal_lm.read_processor, _folder_of(name), self.tokenizer)
        placeholder = getattr(self.config, "image_token_id", None)
        return PictureEncoder(load, processor_files(_folder_of(name)), placeholder)


def example_for(rows: int, length: int) -> dict[str, Any]:
    """Returns a batch of this size for the planner, which takes one row's memory."""
    ids = torch.zeros(length, dtype=torch.long).expand(rows, length)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def _folder_of(name: str) -> str:
    return str(Path(name).parent) if os.path.isfile(name) else name


def _find_tokenizer(
    model: str | None, given: str | None, checkpoints: Sequence[Path], is_trained: bool, room: int
) -> Any:
    """Reads the tokenizer that is given, or else the model's, or else that of the run which goes
    on. Random weights may do with bytes."""
    if given == "bytes":
        return causal_lm.byte_tokenizer(room)
    if given is not None:
        if not has_any_file(given, TOKENIZER_FILES):
            raise UsageError(
                f"cannot find the tokenizer {given}: --tokenizer takes a folder or a Hub name "
                "that has a tokenizer's files, or the word bytes."
            )
        return causal_lm.read_tokenizer(given)
    if model is not None and has_any_file(_folder_of(model), TOKENIZER_FILES):
        return causal_lm.read_tokenizer(_folder_of(model))
    plain, files = causal_lm.byte_tokenizer(room), stored_tokenizer(checkpoints)
    # Read back from its files, the same tokenizer would have another entry in the cache.
    if files and files.get("tokenizer.json") != tokenizer_files(plain)["tokenizer.json"]:
        return causal_lm.tokenizer_from(files)
    if is_trained and not files:
        raise UsageError(
            f"{model} has trained weights, but no tokenizer. Name the one that they were trained "
            "with in --tokenizer, or pass --tokenizer bytes if each byte is a token."
        )
    return plain


def _has_weights(name: str, config: Any, is_resumed: bool) -> bool:
    """Returns whether a folder or a Hub name has weights. Raises if they are not the model's."""
    if weight_folder.weight_files(name):
        # Ranks find the same when they load, but a launcher says it before it starts any.
        model_class = causal_lm.text_model_class(config)
        if not is_in_job() and (matched := _match_weights(name, config, model_class)):
            matched[1].account_for(matched[0])
        return True
    if not os.path.exists(name):
        raise ValueError(f"the model {name} has no PyTorch weights that could be downloaded")
    # The run's own files may lie in that folder by now.
    if not is_resumed and (others := weight_folder.what_looks_like_weights(name)):
        raise ValueError(
            f"{name} has {others[0]}, but no readable {' or '.join(weight_folder.WEIGHT_FILES)}. "
            "Save the model with save_pretrained, or pass its config.json for random weights"
        )
    return False


def find_model(
    name: str | None, tokenizer_name: str | None = None, checkpoints: Sequence[Path] = ()
) -> ModelSource:
    """Resolves a Hub name, a folder or a config file. None gives a small Llama.

    `checkpoints` are those that the run may go on from, the newest first.
    """
    place = None if name is None or os.path.isfile(name) else name
    try:
        if place is not None:
            weight_folder.refuse_adapter(place)
        config = causal_lm.find_config(name)
        weights = place if place and _has_weights(place, config, bool(checkpoints)) else None
    except UsageError:
        raise
    except Exception as error:  # A model's constructor can raise anything for a wrong config.
        text = str(error) if isinstance(error, ValueError | OSError) else repr(error)
        reason = " ".join(text.split()).rstrip(".")
        raise UsageError(f"cannot load the model {name}: {reason}.") from error
    room = config.get_text_config().vocab_size
    tokenizer = _find_tokenizer(name, tokenizer_name, checkpoints, weights is not None, room)
    if len(tokenizer) > room:
        raise UsageError(
            f"the tokenizer has {len(tokenizer)} tokens, but {name or 'the default model'} has "
            f"room for {room}."
        )
    return ModelSource(config, tokenizer, weights, causal_lm.text_model_class(config))


def model_for_config(text: bytes) -> Any:
    """Builds a config's model without weights. Returns None if transformers does not know it."""
    try:
        return build_without_weights(causal_lm.config_from_json(text), None, torch.float32)
    except (ValueError, TypeError):
        return None


def files_for_weights(name: str, weights: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    """Returns the files of a model's config and tokenizer, provided that the weights fit it."""
    config = causal_lm.read_config(name)
    # A checkpoint of train holds the causal language model, which may be a part of the config's.
    for model_class in (None, causal_lm.text_model_class(config)):
        model = build_without_weights(config, model_class, torch.float32)
        lacking = [
            f"{key} of shape {list(parameter.shape)}"
            for key, parameter in model.named_parameters()
            if key not in weights or weights[key].shape != parameter.shape
        ]
        if not lacking:
            break
    else:
        raise UsageError(f"the checkpoint has no {lacking[0]}, as {name} does.")
    if type(model.config) is not type(config):
        model.config.architectures = [type(model).__name__]
    files = {"config.json": model.config.to_json_string().encode()}
    place = _folder_of(name)
    return files | (
        tokenizer_files(causal_lm.read_tokenizer(place))
        if has_any_file(place, TOKENIZER_FILES)
        else {}
    )
