"""Hugging Face models whose parameters have shapes, but no values yet."""

from typing import Any

import torch

from shardwright._hf.model_files import find_file
from shardwright._job.file_limits import read_limited
from shardwright._model.initialize import parameters_on_meta


def build_without_weights(config: Any, model_class: Any, dtype: torch.dtype) -> Any:
    import transformers

    if model_class is None:
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        named = [getattr(transformers, name, None) for name in config.architectures or ()]
        model_class = next(
            filter(None, named),
            transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel,
        )
    # A text-only class takes its part of a vision-language config, as the Auto classes do.
    text_config = getattr(config, "text_config", None)
    if getattr(model_class, "config_class", None) is type(text_config):
        config = text_config
    with parameters_on_meta():
        build = getattr(model_class, "from_config", None) or model_class._from_config
        return build(config, dtype=dtype)


def build_pretrained_without_weights(
    name: str, config: Any, model_class: Any, dtype: torch.dtype
) -> Any:
    """Builds the model of a folder or a Hub name, with its generation config."""
    import transformers

    model = build_without_weights(config, model_class, dtype)
    if model.can_generate() and (path := find_file(name, "generation_config.json")):
        read_limited(path, "a config")
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model
