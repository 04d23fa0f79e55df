"""Finding and reading the configs, tokenizers and weights of causal language models.

Only the commands import this module, because the library must work without transformers.
"""

import copy
import inspect
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from transformers.quantizers import AutoQuantizationConfig

from shardwright._hf import model_files, weight_folder
from shardwright._hf.conversions import remember_source
from shardwright._hf.empty_model import build_pretrained_without_weights
from shardwright._hf.model_files import has_any_file
from shardwright._hf.safetensors import spec_of
from shardwright._hf.stored_weights import listed
from shardwright._job.errors import UsageError

MODEL_CLASS: Any = transformers.AutoModelForCausalLM
PICTURE_MODEL_CLASS: Any = transformers.AutoModelForImageTextToText
_SMALL_LLAMA = {
    "vocab_size": 257,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": 256,
}


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def byte_tokenizer(vocabulary_size: int) -> Any:
    """Makes a tokenizer with a token for each byte, and an end token if there is room."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = {"eos_token": "<|end|>"} if vocabulary_size > len(vocabulary) else {}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def llama_config(**settings: Any) -> Any:
    return transformers.LlamaConfig(**settings)


def _first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])


def takes_pictures(config: Any) -> bool:
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_known and not config.is_encoder_decoder


def text_model_class(config: Any) -> Any:
    """Returns the class that learns text alone. Some vision-language models have only the whole."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return MODEL_CLASS if is_causal else PICTURE_MODEL_CLASS


def class_for(config: Any) -> Any:
    return text_model_class(config)._model_mapping[type(config)]


def read_processor(place: str, tokenizer: Any) -> Any:
    try:
        processor = transformers.AutoProcessor.from_pretrained(place, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot read the processor in {place}: {_first_line(error)}") from error
    if not hasattr(processor, "image_processor"):
        raise UsageError(f"the data has pictures, but {place} has no processor for them.")
    processor.tokenizer = tokenizer
    return processor


def read_config(name: str) -> Any:
    if not os.path.exists(name) and (name.endswith(".json") or name.startswith((".", "/", "~"))):
        raise UsageError(f"cannot find the model {name}: there is no such file or folder.")
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise UsageError(f"the folder {name} is not a model: it has no config.json.")
    try:
        config = model_files.read_config(name)
    except Exception as error:
        if os.path.exists(name):
            raise UsageError(f"cannot read the model {name}: {_first_line(error)}") from error
        raise UsageError(
            f"cannot find the model {name}: it is no file or folder, and the Hugging Face Hub "
            f"did not give it ({_first_line(error)})"
        ) from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not takes_pictures(config):
        raise UsageError(f"{name} is a '{config.model_type}' model, not a causal language model.")
    return config


def find_config(name: str | None) -> Any:
    """Reads the config of a Hub name, a folder or a file. None gives a small Llama's."""
    silence_transformers()
    return llama_config(**_SMALL_LLAMA) if name is None else read_config(name)


def config_from_json(text: bytes) -> Any:
    return transformers.AutoConfig.for_model(**json.loads(text))


def stored_dtype(config: Any) -> torch.dtype:
    """Returns the dtype in which the config says that its weights are stored, or else bf16."""
    return config.dtype if isinstance(config.dtype, torch.dtype) else torch.bfloat16


def position_limit(config: Any) -> int | None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    # Some configs say by -1 that there is none.
    return limit if limit and limit > 0 else None


def takes_positions(config: Any) -> bool:
    return "position_ids" in inspect.signature(class_for(config).forward).parameters


def read_tokenizer(place: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        if not tokenizer.chat_template:
            tokenizer.chat_template = model_files.processor_chat_template(place)
    except Exception as error:
        raise UsageError(f"cannot read the tokenizer in {place}: {_first_line(error)}") from error
    # Without its vocabulary's file, transformers makes one of special tokens and at most a space.
    ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if len(ordinary) < 2 and not has_any_file(place, ("tokenizer.json",)):
        raise UsageError(
            f"the tokenizer in {place} has no vocabulary. Add its tokenizer.json, or name a whole "
            "one in --tokenizer."
        )
    return tokenizer


def tokenizer_from(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return read_tokenizer(folder)


def can_dequantize(config: Any) -> bool:
    """Returns whether transformers can make plain weights of those that the config says are
    quantized. A text part alone does not count, since its export would lack the rest."""
    try:
        settings = AutoQuantizationConfig.from_dict(config.quantization_config)
    except (ValueError, ImportError, TypeError):
        return False
    return hasattr(settings, "dequantize") and config.get_text_config() is config


def load_whole(config: Any, weights: str | None, model_class: Any) -> tuple[Any, list[str]]:
    """Has transformers build the plain model in fp32, with random weights unless `weights` says
    where some are. Also returns the names of the stored tensors that it has not used."""
    config = copy.deepcopy(config)
    if weights is None:
        return model_class.from_config(config, dtype=torch.float32), []
    if quantization := getattr(config, "quantization_config", None):
        config.quantization_config = {**quantization, "dequantize": True}
    empty = build_pretrained_without_weights(weights, config, model_class, torch.float32)
    stored = {
        weight_folder.without_wrappers(name): tensor
        for path in weight_folder.weight_files(weights)
        for name, tensor in weight_folder.load_file(path).items()
    }
    specs = {name: spec_of(tensor) for name, tensor in stored.items()}
    model, report = type(empty).from_pretrained(
        None, config=empty.config, state_dict=stored, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{weights} stores no {listed(missing, 8)}. Check that it is complete")
    model.generation_config = empty.generation_config
    remember_source(model, specs)
    # A quantizer may have chosen another dtype.
    return model.float(), sorted(report["unexpected_keys"])
