"""What a trainer's arguments and data add to the plan of its model."""

from typing import Any

import torch
from torch import nn

from shardwright._model.batch import Batch
from shardwright._model.blocks import find_blocks
from shardwright._plan.policies import MixedPrecisionPolicy

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# A narrower matrix is an adapter's or a router's, which models also use outside autocast.
_MOST_ASPECT_RATIO = 8


def _longest_row(dataset: Any) -> int:
    """Returns the most tokens in a row of a tokenized `datasets.Dataset`, and otherwise 0."""
    table = getattr(dataset, "data", None)
    if not hasattr(table, "schema"):
        return 0
    import pyarrow as pa
    import pyarrow.compute as pc

    lengths = {
        field.name: pc.max(pc.list_value_length(table.column(field.name))).as_py() or 0
        for field in table.schema
        if field.name.endswith("_ids") and isinstance(field.type, pa.ListType | pa.LargeListType)
    }
    prompt = lengths.pop("prompt_ids", 0)
    return int(prompt + max(lengths.values(), default=0))


def with_longest_rows(example: Batch, dataset: Any, *limits: int | None) -> Batch:
    """Repeats the example's tokens, so that the plan has room for the longest batch to come."""
    ids = example.get("input_ids")
    if not torch.is_tensor(ids) or ids.dim() != 2:
        return example
    length = min([_longest_row(dataset), *filter(None, limits)])
    shaped = [name for name, value in example.items() if torch.is_tensor(value) and value.dim()]
    if length <= ids.shape[1] or any(example[name].shape != ids.shape for name in shaped):
        return example
    columns = torch.arange(length, device=ids.device) % ids.shape[1]
    return {**example, **{name: example[name][:, columns] for name in shaped}}


def example_from_prompts(model: Any, arguments: tuple[Any, ...], keywords: Batch) -> Batch:
    """Returns a call of the model itself, with the tensors that its `generate` has been given."""
    given = {**dict(zip(["inputs"], arguments, strict=False)), **keywords}
    given.setdefault(model.main_input_name, given.pop("inputs", None))
    example = {name: value for name, value in given.items() if torch.is_tensor(value)}
    if model.config.is_encoder_decoder and not example.keys() & {"labels", "decoder_input_ids"}:
        first = next(iter(example.values()))
        example["decoder_input_ids"] = first.new_zeros(len(first), 2, dtype=torch.long)
    return example


def autocast_policy(model: nn.Module, mixed_precision: str) -> MixedPrecisionPolicy | None:
    """Gathers the blocks' matrices as autocast would cast them, which changes no product.

    Autograd would otherwise keep a cast copy of each, and so the whole model on every rank.
    """
    if (dtype := _AUTOCAST_TYPES.get(mixed_precision)) is None:
        return None
    matrices = {
        id(module.weight)
        for _, block in find_blocks(model)
        for module in block.modules()
        if type(module) is nn.Linear
        and module.weight.dtype == torch.float32
        and max(module.weight.shape) < _MOST_ASPECT_RATIO * min(module.weight.shape)
    }
    return MixedPrecisionPolicy(
        reduce_dtype=torch.float32,
        param_dtype_override_fn=lambda weight: dtype if id(weight) in matrices else None,
    )


def turn_checkpointing_off(model: nn.Module) -> bool:
    """Returns whether the model has had its own on. The plan recomputes in its place."""
    modules = [
        module for module in model.modules() if vars(module).get("gradient_checkpointing") is True
    ]
    for module in modules:
        vars(module)["gradient_checkpointing"] = False
    return bool(modules)
