"""A batch is a dict of a model's keyword arguments. Its entries' first dimension counts samples."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from shardwright._compat import dynamo
from shardwright._compat.pytree import tree_map
from shardwright._model.entries import find_entries, is_array, is_list, map_entries
from shardwright._model.media import Media

Batch: TypeAlias = Mapping[str, Any]
# The label of a token that counts in no loss.
IGNORED_LABEL = -100
# By the convention of `transformers`, these only describe the main input.
_SIDE_INPUTS = ("attention_mask", "position_ids", "token_type_ids")


@dataclass(frozen=True)
class Samples:
    """Where a batch has its samples."""

    rows: int
    names: frozenset[str]
    """The tensors, NumPy arrays, lists and tuples that have an entry for each row."""
    ambiguous: tuple[str, ...] = ()
    """The lists that have a tensor for each row, and whose tensors each have the rows too.
    `names` has their tensors."""
    media: Media | None = None
    """The images and videos that follow the rows. They are not among `names`."""

    def expect_unambiguous(self) -> None:
        if self.ambiguous and self.rows > 1:
            raise ValueError(
                f"{self.ambiguous[0]} has {self.rows} items, and so has the first dimension of "
                f"each, so either could count the batch's {self.rows} rows. Give parallelize an "
                "example batch that has this entry and another number of rows, or stack the items "
                "into one tensor whose first dimension counts the rows."
            )


def _expect_dict(batch: Batch) -> None:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a batch is a dict of the model's keyword arguments, not a {type(batch).__name__}"
        )


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _array_lengths(value: Any) -> list[int]:
    return [len(array) for _, array in find_entries([value], lambda _, part: is_array(part), "")]


def _lengths_in_each_item(items: Any) -> list[int]:
    """Returns the lengths for which every item that holds arrays has one."""
    each = [lengths for lengths in map(_array_lengths, items) if lengths]
    return [length for length in each[0] if all(length in own for own in each)] if each else []


def _readings_of(entry: Any) -> list[int]:
    """Returns the numbers of rows that an array or a list could have, the likeliest first."""
    if is_array(entry):
        return [len(entry)]
    return [*(length for length in _lengths_in_each_item(entry) if length != 1), len(entry)]


def _guess_rows(entries: Mapping[str, Any]) -> int:
    """Returns the rows of the ids, or of the labels if another entry agrees, or of the first."""
    for name in ("input_ids", "inputs_embeds"):
        if _has_rows(entries.get(name)):
            return len(entries[name])
    readings = {name: _readings_of(entry) for name, entry in entries.items()}

    def support(name: str, rows: int) -> int:
        return sum(rows in own for other, own in readings.items() if other != name)

    if is_array(entries.get("labels")) and support("labels", len(entries["labels"])):
        return len(entries["labels"])
    counts = [
        max([*readings[name], *lengths], key=functools.partial(support, name))
        for name, entry in entries.items()
        if (lengths := _array_lengths(entry))
    ]
    # A tensor of one row, such as shared position_ids, is broadcast against the others.
    return next((rows for rows in counts if rows != 1), min(len(counts), 1))


def find_samples(
    batch: Batch,
    per_sample: Collection[str] = (),
    shared: Collection[str] = (),
    rows: int | None = None,
) -> Samples:
    """Finds the entries that are as long as the batch. It has no rows if it holds no array.

    `per_sample` and `shared` are what the example batch has shown, which goes before any length.
    """
    _expect_dict(batch)
    if rows is None:
        known = {
            name: entry if is_array(entry) else np.empty((len(entry), 0))
            for name, entry in find_entries(batch, lambda name, _: name in per_sample)
        }
        entries = find_entries(batch, lambda _, __: True)
        rows = _guess_rows(known or {name: entry for name, entry in entries if name not in shared})
    ambiguous = []

    def is_settled(name: str, entry: Any) -> bool:
        if name in shared or len(entry) != rows or is_array(entry) or name in per_sample:
            return name in shared or len(entry) == rows
        if any(other.startswith(f"{name}[") for other in per_sample):
            return False
        if is_ambiguous := rows in _lengths_in_each_item(entry):
            ambiguous.append(name)
        return not is_ambiguous

    names = frozenset(name for name, _ in find_entries(batch, is_settled) if name not in shared)
    return Samples(rows, names, tuple(ambiguous))


def expect_rows(samples: Samples) -> int:
    if samples.rows == 0:
        raise ValueError("the batch holds no tensor with at least one row")
    return samples.rows


def count_rows(batch: Batch) -> int:
    return expect_rows(find_samples(batch))


def argument_order_of(model: torch.nn.Module) -> list[str]:
    """Returns the input that the model declares as its main one, and then those of `forward`."""
    return [getattr(model, "main_input_name", ""), *inspect.signature(model.forward).parameters]


def find_samples_in_order(batch: Batch, order: Sequence[str]) -> Samples:
    """Finds them without an example. Where lengths leave it open, the first in order decides."""
    _expect_dict(batch)
    return find_samples({name: batch[name] for name in (*order, *batch) if name in batch})


def with_samples_first(model: torch.nn.Module, example: Batch) -> dict[str, Any]:
    """Puts the entries that have samples first, so that no table is taken for the batch."""
    samples = find_samples_in_order(example, argument_order_of(model))
    holders = {name.partition("[")[0] for name in samples.names}
    return dict(sorted(example.items(), key=lambda item: item[0] not in holders))


def per_sample_inputs(batch: Batch) -> list[str]:
    """Returns the entries that this batch shows to have a row for each sample."""
    samples = find_samples(batch)
    open_questions = tuple(f"{name}[" for name in samples.ambiguous)
    return sorted(name for name in samples.names if not name.startswith(open_questions))


def shared_inputs(batch: Batch) -> set[str]:
    """Returns the entries that this batch shows to have no row for each sample."""
    samples = find_samples(batch)

    def is_settled(name: str, entry: Any) -> bool:
        if name in samples.names or is_array(entry):
            return True
        holds_samples = any(other.startswith(f"{name}[") for other in samples.names)
        return len(entry) > 0 and not holds_samples and 1 not in _array_lengths(entry)

    return {
        name
        for name, entry in find_entries(batch, is_settled)
        if name not in samples.names and (is_list(entry) or len(entry) != 1)
    }


def choose_main_input(
    model: torch.nn.Module, batch: Batch, find_embedded: Callable[[], Collection[str]] = tuple
) -> str | None:
    """Returns the argument to split: the one that the model declares, as Hugging Face's do, or
    else the first that it embeds, or else the largest.

    `find_embedded` returns the inputs that a capture has seen meet a weight on their own.
    """
    per_sample = find_samples(batch).names - {"labels"}
    names = [name for name, value in batch.items() if name in per_sample and _has_rows(value)]
    for declared in (getattr(model, "main_input_name", None), "inputs_embeds"):
        if declared in names:
            return declared
    names = [name for name in names if name not in _SIDE_INPUTS] or names
    embedded = find_embedded() if len(names) > 1 else names
    largest = max(names, key=lambda name: batch[name].numel(), default=None)
    return next((name for name in names if name in embedded), largest)


def _items_at(entry: Any, positions: list[int]) -> Any:
    if is_array(entry):
        return entry[positions]
    items = [entry[position] for position in positions]
    return tuple(items) if isinstance(entry, tuple) else items


def map_samples(
    batch: Batch,
    rows: int,
    pick: Callable[[torch.Tensor], torch.Tensor],
    names: Collection[str] | None = None,
) -> dict[str, Any]:
    """Has `pick` choose rows from each entry that has one for each sample.

    A list or a NumPy array gets the items whose positions `pick` chooses. `names` are those of the
    whole batch's `Samples`, since a part of it may be as long as a table.
    """

    @functools.cache
    def positions() -> list[int]:
        return pick(torch.arange(rows, device="cpu")).tolist()

    def change(_: str, entry: Any) -> Any:
        return pick(entry) if isinstance(entry, torch.Tensor) else _items_at(entry, positions())

    names = find_samples(batch, rows=rows).names if names is None else names
    changed: dict[str, Any] = map_entries(dict(batch), names, change)
    return changed


def take_rows(batch: Batch, rows: list[int], media: Media | None) -> dict[str, Any]:
    """Returns these rows, in this order, each with its images."""
    samples = find_samples(batch, shared=media.names if media else ())
    taken = map_samples(batch, samples.rows, lambda tensor: tensor[rows], samples.names)
    return media.take(taken, rows) if media else taken


def repeat_one_row(batch: Batch, samples: Samples, count: int, varies: bool) -> dict[str, Any]:
    """Returns `count` copies of the first row.

    With `varies`, lists and NumPy arrays repeat another item if they have one. Python may reduce
    them, as in `max(lengths)`, and that shows only in what the model then does differently.
    """

    def change(_: str, entry: Any) -> Any:
        others = (row for row in range(len(entry)) if repr(entry[row]) != repr(entry[0]))
        row = next(others, 0) if varies and not isinstance(entry, torch.Tensor) else 0
        return _items_at(entry, [row] * count)

    changed: dict[str, Any] = map_entries(dict(batch), samples.names, change)
    return changed


def map_tensors(batch: Batch, change: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
    changed: dict[str, Any] = tree_map(
        lambda value: change(value) if isinstance(value, torch.Tensor) else value, dict(batch)
    )
    return changed


@functools.lru_cache(maxsize=64)
def _parameters_of(forward: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    parameters = inspect.signature(forward).parameters
    return frozenset(parameters), any(own.kind is own.VAR_KEYWORD for own in parameters.values())


def model_arguments(model: torch.nn.Module, batch: Batch, has_loss_fn: bool) -> Batch:
    """Keeps from the model what is for `loss_fn` alone: `labels`, and all that it does not take."""
    if not has_loss_fn:
        return batch
    forward = dynamo.uncompiled(model).forward
    # The cache must not keep a model alive, as its bound method would.
    read = _parameters_of if inspect.ismethod(forward) else _parameters_of.__wrapped__
    names, takes_any = read(getattr(forward, "__func__", forward))
    return {
        name: value
        for name, value in batch.items()
        if name != "labels" and (takes_any or name in names)
    }
