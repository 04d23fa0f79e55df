"""The calls of a model that a trainer holds. They take and give what they do in one process."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright._hosting.deferred import Seeded, call_in_micro_batches, call_twice, is_cut_up
from shardwright._hosting.fused_calls import is_fused
from shardwright._model.batch import Batch, count_rows
from shardwright._model.entries import map_nested_tensors
from shardwright._model.isolation import restoring_generators
from shardwright._model.row_facts import RowFacts
from shardwright._parallel.randomness import seed_plain_call
from shardwright._parallel.state import state_of
from shardwright._tensor.nested import tensors_in
from shardwright._tensor.random import generators_of
from shardwright._tensor.tensor import whole

# A result with more numbers than this for each of the input's, as logits have, stays distributed.
_MOST_GATHERED_PER_INPUT = 64


@contextmanager
def seeded_apart(device: torch.device, seed: int) -> Iterator[None]:
    """Leaves the script's random numbers, such as a collator's, as they are in one process."""
    with restoring_generators(device, False):
        for generator in generators_of(device):
            generator.manual_seed(seed)
        yield


def by_name(model: nn.Module, arguments: tuple[Any, ...], keywords: Batch) -> Batch:
    if not arguments:
        return keywords
    parameters = inspect.signature(model.forward).parameters.values()
    names = [own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD]
    if len(names) < len(arguments):
        raise TypeError(
            f"the forward of {type(model).__name__} has no names for its arguments; give it some"
        )
    return {**dict(zip(names, arguments, strict=False)), **keywords}


def call_as_in_one_process(
    model: nn.Module, call: Callable[..., Any], batch: Batch, seeded: Seeded, kept: list[object]
) -> Any:
    """`kept` gets what the call's backward pass needs besides its graph."""
    state = state_of(model)
    trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())
    if trains and is_cut_up(model, batch):
        return call_twice(model, call, batch, seeded)
    if state.pipeline:
        with seeded():
            # Joining other outputs, such as logits, would cost more than overlapping saves.
            if is_fused(batch):
                return call_in_micro_batches(model, call, batch)
            return map_nested_tensors(call(**batch), whole)
    if not model.training:
        output = call(**batch)
    else:
        device, facts = state.job_mesh.device, state.info.rows if state.info else RowFacts()
        with seeded(), restoring_generators(device, facts.draws_in_python):
            kept.append(seed_plain_call(device, count_rows(batch), facts))
            output = call(**batch)
    most = _MOST_GATHERED_PER_INPUT * max((own.numel() for own in tensors_in(batch)), default=1)
    return map_nested_tensors(output, lambda own: whole(own) if own.numel() <= most else own)
