"""from_pretrained: a Hugging Face model whose ranks each read only their own slices."""

import dataclasses
import os
import sys
from typing import Any

import torch

from shardwright import _C
from shardwright._checkpoint.preparation import Prepare, prepared
from shardwright._hf.empty_model import build_pretrained_without_weights
from shardwright._hf.model_files import read_config
from shardwright._hf.new_weights import added_by_class
from shardwright._hf.stored_weights import StoredWeights
from shardwright._hf.weight_folder import refuse_adapter
from shardwright._job.job import place_in_job
from shardwright._job.paths import local_path
from shardwright._model.batch import Batch
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._plan.options import Options
from shardwright._plan.plan import Plan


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
    prepare: Prepare | None = None,
    **options: Any,
) -> Any:
    """Loads a Hugging Face model and splits it, without any rank holding all of it.

    Each rank reads only its own slices of the safetensors files, also where transformers renames,
    fuses or splits their tensors. A weight that the files lack is an error, unless `prepare` or
    `model_class` has added it. The first rank prints which weights are new, and which stored
    tensors are not used.

    Args:
        name: A name on the Hub, or a folder.
        example_batch: As for `parallelize`. Language models need none, but only with one can "auto"
            plan for its size.
        parallel: As for `parallelize`.
        model_class: The class to build, such as `AutoModelForSequenceClassification`, if it is not
            the folder's own.
        config: A config to use in place of the folder's.
        dtype: The dtype of the weights that the optimizer updates.
        prepare: A function that adds to the model or wraps it before it is split, as
            `peft.get_peft_model` does.
        **options: Further keywords of `parallelize`.

    Returns:
        The parallelized model, in evaluation mode as transformers gives it.

    Example: docs/guides/own-loop.md#load-a-model-that-is-too-large-for-one-rank
    """
    name = os.fspath(name)
    local_path(name)
    if unknown := set(options) - {field.name for field in dataclasses.fields(Options)}:
        raise TypeError(
            f"from_pretrained has no argument '{min(unknown)}'. Give transformers' own settings "
            "through config=AutoConfig.from_pretrained(name, ...)."
        )
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is a torch.dtype, not {dtype!r}")
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise FileNotFoundError(f"there is no folder {name}")
    if prepare is None:  # Otherwise that may be what loads the adapter.
        refuse_adapter(name)
    is_config_given, config = config is not None, config or read_config(name)
    model = build_pretrained_without_weights(name, config, model_class, dtype)
    weights = StoredWeights(model, name)
    if model_class is None or type(model).__name__ in (config.architectures or ()):
        # Another config may have left out layers on purpose.
        if not (is_config_given and weights.unused):
            weights.keep_untrained(config)
    elif weights.missing:
        weights.new |= added_by_class(model, config, weights.missing)
    batch = _example_for(model) if example_batch is None else example_batch
    if prepare is not None:
        model = prepared(model, weights, prepare)
    for line in weights.account_for(model):
        if place_in_job()[0] == 0:
            print(f"shardwright: {line}", file=sys.stderr, flush=True)
    fill = weights.reader_for(model)
    parallelize_and_fill(model, batch, parallel, Options(**options), fill, example_batch is None)
    return model.eval()
