"""Finding, loading and saving Hugging Face models."""

import contextlib
import inspect
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from transformers.modeling_utils import load_state_dict
from transformers.utils import hub

from shardwright._checkpoint.pretrained import from_pretrained
from shardwright._hf.conversions import remember_source
from shardwright._hf.empty_model import build_without_weights
from shardwright._hf.model_files import TOKENIZER_FILES, tokenizer_files
from shardwright._hf.safetensors import TensorSpec, spec_of
from shardwright._hf.stored_weights import NotSliceableError, weight_files
from shardwright._job.errors import UsageError
from shardwright._model.batch import Batch
from shardwright._parallel.parallelize import parallelize
from shardwright._plan.plan import Plan

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class ModelSource:
    config: Any
    tokenizer: Any
    weights: str | None
    """Where from_pretrained finds them. None for random weights."""

    def load(self) -> Any:
        model_class: Any = transformers.AutoModelForCausalLM
        if self.weights is None:
            return model_class.from_config(self.config, dtype=torch.float32)
        return model_class.from_pretrained(self.weights, config=self.config, dtype=torch.float32)

    def load_in_shards(self, example: Batch, parallel: str | Plan, **options: Any) -> Any:
        """No rank holds the whole model, unless its files are pickles, or transformers must make up
        for weights that they lack."""
        model_class = transformers.AutoModelForCausalLM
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
            for name, tensor in load_state_dict(path, map_location="meta").items()
        }

    def takes_positions(self) -> bool:
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        return "position_ids" in inspect.signature(model_class.forward).parameters


def _byte_tokenizer(vocabulary_size: int) -> Any:
    """One token for each byte, and one for the end of a document if there is room."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = {"eos_token": "<|end|>"} if vocabulary_size > len(vocabulary) else {}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def _small_llama() -> Any:
    settings: dict[str, Any] = {
        "vocab_size": 257,
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "bos_token_id": None,
        "eos_token_id": 256,
    }
    return transformers.LlamaConfig(**settings)


def _first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])


def _read_config(name: str) -> Any:
    if not os.path.exists(name) and (name.endswith(".json") or name.startswith((".", "/", "~"))):
        raise UsageError(f"cannot find the model {name}: there is no such file or folder.")
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise UsageError(f"the folder {name} is not a model: it has no config.json.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if os.path.exists(name):
            raise UsageError(f"cannot read the model {name}: {_first_line(error)}") from error
        raise UsageError(
            f"cannot find the model {name}: it is no file or folder, and the Hugging Face Hub "
            f"did not give it ({_first_line(error)})"
        ) from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"{name} is a '{config.model_type}' model, not a causal language model.")
    return config


def _has_any(place: str, files: tuple[str, ...]) -> bool:
    for file in files:
        with contextlib.suppress(OSError):
            if hub.cached_file(place, file):
                return True
    return False


def find_config(name: str | None) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return _small_llama() if name is None else _read_config(name)


def example_for(rows: int, length: int) -> dict[str, Any]:
    """A batch of this size for the planner, in one row's memory."""
    ids = torch.zeros(length, dtype=torch.long).expand(rows, length)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def find_model(name: str | None) -> ModelSource:
    config = find_config(name)
    vocabulary_size = config.get_text_config().vocab_size
    weights = None
    tokenizer = _byte_tokenizer(vocabulary_size)
    if name is not None:
        is_config = os.path.isfile(name)
        place = str(Path(name).parent) if is_config else name
        if not is_config and _has_any(place, WEIGHT_FILES):
            weights = name
        elif not is_config and any(Path(name).glob("*.safetensors")):
            raise UsageError(f"{name} has weights, but neither {' nor '.join(WEIGHT_FILES[:2])}.")
        elif not os.path.exists(name):
            raise UsageError(f"the model {name} has no PyTorch weights that could be downloaded.")
        if _has_any(place, TOKENIZER_FILES):
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    place, trust_remote_code=False
                )
            except Exception as error:
                raise UsageError(f"cannot read {name}'s tokenizer: {_first_line(error)}") from error
    if len(tokenizer) > vocabulary_size:
        raise UsageError(
            f"the tokenizer has {len(tokenizer)} tokens, but {name} has room for {vocabulary_size}."
        )
    return ModelSource(config, tokenizer, weights)


def model_for_config(text: bytes) -> Any:
    """It has no weights. None for a model that transformers does not know."""
    try:
        config = transformers.AutoConfig.for_model(**json.loads(text))
        return build_without_weights(config, None, torch.float32)
    except (ValueError, TypeError):
        return None


def files_for_weights(name: str, weights: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    """A model's config, and its tokenizer if it has one, provided that the weights fit it."""
    config = _read_config(name)
    for key, parameter in build_without_weights(config, None, torch.float32).named_parameters():
        if key not in weights or weights[key].shape != parameter.shape:
            raise UsageError(
                f"the checkpoint has no {key} of shape {list(parameter.shape)}, as {name} does."
            )
    files = {"config.json": config.to_json_string().encode()}
    place = str(Path(name).parent) if os.path.isfile(name) else name
    return files | (
        tokenizer_files(find_model(name).tokenizer) if _has_any(place, TOKENIZER_FILES) else {}
    )
