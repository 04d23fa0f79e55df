"""How a model's forward pass treats the rows of a batch.

The pass is a body, which treats rows apart and so can run on any micro-batch, and a tail, which is
the rest of the root's `forward` and may join rows.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import nn

from shardwright._model.batch import Batch
from shardwright._model.slots import modules_in

_SWITCH_TYPES = frozenset({bool, int, float})


class OwnLoss(Enum):
    """What the model's output has as its `loss`."""

    NONE = "none"
    CLASS_MEAN = "class_mean"
    CLASS_SUM = "class_sum"
    """The model's only `cross_entropy` or `nll_loss`, over integer targets and with this reduction.
    The tail has crossed no rows before it, and scales it only by what depends neither on the rows
    nor on their number."""
    OTHER = "other"


@dataclass(frozen=True)
class BodyCall:
    path: str
    """The module's, which is "" if the body is the whole model."""
    row_dims: tuple[int | None, ...]
    """For each of `tensors_in(output)`, the dim whose major factor is the rows, if it has any."""
    may_return_more: bool = False
    """Whether further tensors may follow, such as images' features, which the loss cannot read."""


@dataclass(frozen=True)
class RowFacts:
    """The facts about one way of calling a model. The defaults are those of one that never ran."""

    mixes_samples: str | None = None
    """Why the body, with any state that the model writes or stores, does not treat rows apart."""
    own_loss: OwnLoss = OwnLoss.OTHER
    body: tuple[BodyCall, ...] | None = None
    """Its calls in order, or None if the pass has no such cut."""
    shared_inputs: frozenset[str] = frozenset()
    """The inputs without a row for each sample, even if their first dim is as long."""
    stores_rows: bool = False
    """Whether modules keep tensors with rows in attributes, which are then one micro-batch's."""
    only_reads_values: bool = False
    """Whether the mixing is a read of the batch's values in Python, which may well be harmless."""
    draws_in_python: bool = True
    """Whether it uses the global generator of `random` or of NumPy."""
    media_inputs: frozenset[str] = frozenset()
    """The inputs with images or videos. These facts hold only if those follow their rows."""
    media_kinds: frozenset[frozenset[str]] = frozenset()
    """The `Media.kinds` of the call."""
    encoder_weights: frozenset[str] = frozenset()
    weights_before_experts: frozenset[str] = frozenset()
    """With images and experts: the parameters that only the images meet, and those that the text
    has met when it comes to the first experts."""


def _kind_of(value: Any, is_entry: bool = False) -> Hashable:
    if isinstance(value, torch.Tensor):
        is_real = value.is_floating_point() or value.is_complex()
        return value.dim(), "real" if is_real else "bool" if value.dtype == torch.bool else "int"
    if isinstance(value, Mapping):
        return frozenset((key, _kind_of(item, is_entry)) for key, item in value.items())
    if isinstance(value, list | tuple):
        # It may have an entry for each row.
        return frozenset(_kind_of(item, True) for item in value)
    is_setting = value is None or (isinstance(value, bool | str) and not is_entry)
    return (value,) if is_setting else type(value).__qualname__


def call_signature(arguments: Batch) -> Hashable:
    """Returns what two calls share if the same facts hold for both: all but sizes and numbers."""
    return _kind_of(arguments)


def switches_of(model: nn.Module, as_if_training: bool = False) -> Hashable:
    """Returns which of the modules' flags and coefficients are on, their modes among them."""
    return frozenset(
        (position, name)
        for position, module in enumerate(modules_in(model))
        for name, value in vars(module).items()
        if type(value) in _SWITCH_TYPES and (value or (as_if_training and name == "training"))
    )
