"""from_pretrained: a Hugging Face model whose ranks each read only their own slices."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._hf.empty_model import build_pretrained_without_weights
from shardwright._hf.stored_weights import StoredWeights
from shardwright._job.job import place_in_job
from shardwright._model.batch import Batch
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._plan.options import Options
from shardwright._plan.plan import Plan
from shardwright._tensor.parameters import replace_parameter


def _prepared(model: nn.Module, prepare: Callable[[Any], nn.Module | None]) -> nn.Module:
    """Calls `prepare` with the stored parameters on the host, as one NaN each. New modules follow
    the old ones' device, and on meta would lose their initial values."""
    stored = dict(model.named_parameters())
    for name, parameter in stored.items():
        replace_parameter(
            name,
            parameter,
            lambda old: torch.full((), torch.nan, dtype=old.dtype).expand(old.shape),
        )
    model = prepare(model) or model
    known = set(map(id, stored.values()))
    for name, parameter in model.named_parameters():
        if id(parameter) in known:
            replace_parameter(
                name, parameter, lambda old: torch.empty(old.shape, dtype=old.dtype, device="meta")
            )
        elif parameter.isnan().any():
            raise ValueError(
                f"prepare made {name} from stored weights, which are not read yet. Load the model "
                "with transformers, change it, and call parallelize."
            )
    return model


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
    model = build_pretrained_without_weights(name, config, model_class, dtype)
    weights = StoredWeights(model, name)
    batch = _example_for(model) if example_batch is None else example_batch
    if prepare is not None:
        model = _prepared(model, prepare)
    fill = weights.reader_for(model)
    parallelize_and_fill(model, batch, parallel, Options(**options), fill, example_batch is None)
    return model.eval()
