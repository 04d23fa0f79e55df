"""The example from which a trainer's model is planned, made of the first call that comes."""

from typing import Any

import torch
from torch import nn

from shardwright._hf.media import find_media
from shardwright._model.batch import Batch, count_rows, take_rows


def _longest_row(dataset: Any) -> int:
    """Returns the most tokens in a row of a tokenized `datasets.Dataset`, and otherwise 0."""
    table: Any = getattr(dataset, "data", None)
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


def with_longest_rows(example: Batch, dataset: Any, *limits: int | None) -> Batch | None:
    """Repeats the example's tokens up to the longest row to come, if that can be known."""
    ids = example.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2:
        return None
    length = min([_longest_row(dataset), *filter(None, limits)])
    shaped = [name for name, value in example.items() if torch.is_tensor(value) and value.dim()]
    if not length or any(example[name].shape != ids.shape for name in shaped):
        return None
    columns = torch.arange(max(length, ids.shape[1]), device=ids.device) % ids.shape[1]
    return {**example, **{name: example[name][:, columns] for name in shaped}}


def with_rows_scaled(model: nn.Module, example: Batch, factor: float) -> Batch:
    """Repeats or drops rows, for an example that has come from a batch of another size."""
    rows = count_rows(example)
    kept = [row % rows for row in range(max(round(rows * factor), 1))]
    return take_rows(example, kept, find_media(model, example))


def example_from_prompts(model: Any, arguments: tuple[Any, ...], keywords: Batch) -> Batch:
    """Returns a call of the model itself, with the tensors that its `generate` has been given."""
    given = {**dict(zip(["inputs"], arguments, strict=False)), **keywords}
    given.setdefault(model.main_input_name, given.pop("inputs", None))
    example = {name: value for name, value in given.items() if torch.is_tensor(value)}
    if model.config.is_encoder_decoder and not example.keys() & {"labels", "decoder_input_ids"}:
        first = next(iter(example.values()))
        example["decoder_input_ids"] = first.new_zeros(len(first), 2, dtype=torch.long)
    return example
