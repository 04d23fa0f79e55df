"""from_pretrained: a Hugging Face model whose ranks each read only their own slices."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._checkpoint.stored_weights import StoredWeights
from shardwright._job.job import place_in_job
from shardwright._model.batch import Batch
from shardwright._model.initialize import parameters_on_meta
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._plan.options import Options
from shardwright._plan.plan import Plan
from shardwright._tensor.parameters import replace_parameter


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
    # A text-only class takes its part of a vision-language config, as the Auto classes do.
    text_config = getattr(config, "text_config", None)
    if getattr(model_class, "config_class", None) is type(text_config):
        config = text_config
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

    Each rank reads only its own slices of the safetensors files, also where transformers renames,
    fuses or splits their tensors. `dtype` is that of the weights that the optimizer updates.
    Language models need no `example_batch`, but only with one can "auto" plan for its size.
    `prepare` may add to the model, or wrap it, before it is split, as `peft.get_peft_model` does.
    Other keywords go to parallelize.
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
    weights = StoredWeights(model, name)
    if model.can_generate():
        with contextlib.suppress(OSError):  # Not every model has one.
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    batch = _example_for(model) if example_batch is None else example_batch
    if prepare is not None:
        model = _prepared(model, prepare)
    fill = weights.reader_for(model)
    parallelize_and_fill(model, batch, parallel, Options(**options), fill, example_batch is None)
    return model.eval()
