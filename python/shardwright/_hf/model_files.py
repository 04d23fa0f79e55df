"""The files of a Hugging Face folder besides its weights: configs, tokenizers and adapters."""

import contextlib
import copy
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright._job.file_limits import read_limited

ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def find_file(place: str, name: str) -> str | None:
    """Returns the path of a folder's file, or downloads that of a Hub name. None if it has none."""
    from transformers.utils import hub

    return hub.cached_file(place, name, _raise_exceptions_for_missing_entries=False)


def has_any_file(place: str, names: tuple[str, ...]) -> bool:
    for name in names:
        with contextlib.suppress(OSError):
            if find_file(place, name):
                return True
    return False


def read_config(name: str) -> Any:
    """Reads the config of a Hub name, a folder or a file."""
    import transformers

    if path := name if os.path.isfile(name) else find_file(name, "config.json"):
        read_limited(path, "a config")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def processor_files(place: str) -> dict[str, str]:
    """Returns the files that say how images, video or sound become a model's inputs."""
    paths = {name: find_file(place, name) for name in _PROCESSOR_FILES}
    return {name: read_limited(path, "a config").decode() for name, path in paths.items() if path}


def processor_chat_template(place: str) -> str | None:
    """Reads the template that some vision-language models keep only for their processor."""
    path = find_file(place, "chat_template.json")
    return json.loads(read_limited(path, "a config"))["chat_template"] if path else None


def config_files(module: Any) -> dict[str, str]:
    """Returns a Hugging Face model's configs by file name, and nothing for any other module."""
    has_config = hasattr(getattr(module, "config", None), "to_json_string")
    return own_configs(module) if has_config and not hasattr(module, "peft_config") else {}


def own_configs(module: Any) -> dict[str, str]:
    config = copy.deepcopy(module.config)
    config.update({"architectures": [type(module).__name__], "dtype": module.dtype})
    texts = {"config.json": config.to_json_string()}
    if (generation := getattr(module, "generation_config", None)) is not None:
        texts["generation_config.json"] = generation.to_json_string()
    return texts


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        # Several templates go into the config, since as Jinja files they would need a subfolder.
        has_several = isinstance(getattr(tokenizer, "chat_template", None), dict)
        tokenizer.save_pretrained(folder, **({"save_jinja_files": False} if has_several else {}))
        return {
            path.name: path.read_bytes()
            for path in sorted(Path(folder).iterdir())
            if path.is_file()
        }


def is_tokenizer(value: Any) -> bool:
    return hasattr(value, "save_pretrained") and hasattr(value, "get_vocab")


def config_with_dtype(text: bytes, dtype: torch.dtype) -> bytes:
    """Sets the dtype in a config, and in those of the model's parts, such as a vision tower."""
    name = str(dtype).removeprefix("torch.")

    def changed(fields: dict[str, Any]) -> dict[str, Any]:
        return {**fields, "dtype": name} if "dtype" in fields and "model_type" in fields else fields

    config = {**json.loads(text, object_hook=changed), "dtype": name}
    return (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()


def if_from_transformers(model: nn.Module) -> Any:
    import transformers

    return model if isinstance(model, transformers.PreTrainedModel) else None


def own_tokenizer(model: Any) -> Any:
    """Loads the tokenizer that came with the model, if it is on this machine."""
    import transformers
    from transformers.utils import hub

    name = model.config.name_or_path
    try:
        if any(
            hub.cached_file(
                name, file, local_files_only=True, _raise_exceptions_for_missing_entries=False
            )
            for file in TOKENIZER_FILES
            if name
        ):
            return transformers.AutoTokenizer.from_pretrained(
                name, local_files_only=True, trust_remote_code=False
            )
    except (OSError, ValueError):
        pass
    return None


def adapter_config_of(model: Any) -> str:
    config = {**model.peft_config[model.active_adapter].to_dict(), "inference_mode": True}
    return json.dumps(config, indent=2, default=sorted)


def adapter_of(
    model: Any, state: dict[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], dict[str, bytes]]:
    """Returns the weights and the files of a peft model's active adapter."""
    import peft

    name = model.active_adapter
    weights = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers="auto")
    return weights, {ADAPTER_CONFIG: adapter_config_of(model).encode()}
