"""Finds out for the planner how a loss depends on the rows, by following it on shapes alone.

A step follows the loss again on real values, so these facts decide its price but not its result.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from shardwright import _C
from shardwright._model.batch import Batch, find_samples, map_samples, map_tensors, model_arguments
from shardwright._model.distributed_modules import distributed_modules, intercepting
from shardwright._model.entries import find_entries
from shardwright._model.loss_facts import LossFacts, LossKind
from shardwright._model.loss_state import LossState
from shardwright._model.loss_tracking import NotFollowedError
from shardwright._model.row_facts import OwnLoss, RowFacts
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._model.tracing import Tracing
from shardwright._model.tracked_loss import (
    DeclaredDivisorError,
    LossFunction,
    Rows,
    TrackedLoss,
    returns_pair,
)
from shardwright._tensor.nested import tensors_in

_PROBED_ROWS = 2


def joint_facts(inputs: Sequence[_C.TapeInput], rows: int) -> LossFacts:
    size = sum(math.prod(own.shape) * own.dtype.itemsize for own in inputs)
    sums_only = all(own.dim is None for own in inputs)
    reason = "is not linear in a sum over the rows" if sums_only else "joins rows"
    reader = next((own.reader for own in inputs if sums_only or own.dim is not None), "it")
    return LossFacts(LossKind.JOINT, f"{reader} {reason}", -(-size // rows))


def _refuse_call(*_: Any) -> None:
    raise RuntimeError("one rank cannot call a distributed model alone")


def probe_loss(
    tracing: Tracing, example: Batch, facts: RowFacts, loss_fn: LossFunction | None
) -> LossFacts:
    if loss_fn is None and facts.own_loss is not OwnLoss.OTHER:
        return LossFacts(LossKind.UNKNOWN if facts.own_loss is OwnLoss.NONE else LossKind.ROW_TERMS)
    if loss_fn is not None and returns_pair(loss_fn):
        return LossFacts()
    if facts.body is None:
        return LossFacts(LossKind.WHOLE, "the model computes it along with its layers")
    samples = find_samples(example, shared=facts.shared_inputs)
    rows = samples.rows if samples.rows > _PROBED_ROWS else 2 * _PROBED_ROWS
    positions = torch.arange(rows) % samples.rows
    example = map_samples(example, samples.rows, lambda own: own[positions], samples.names)
    example = map_tensors(example, lambda tensor: tensor.to(tracing.mesh.device))
    first = map_samples(example, rows, lambda own: own[:_PROBED_ROWS], samples.names)
    counts = [min(_PROBED_ROWS, rows - start) for start in range(0, rows, _PROBED_ROWS)]
    wholes = dict(find_entries(example, lambda name, _: name in samples.names))
    limit = max(tensor.numel() for tensor in tensors_in(wholes))
    loss = TrackedLoss(Rows(counts, 0, samples.names, wholes, limit), tracing.mesh, True)
    model, state = tracing.model, LossState(tracing.model, loss_fn)
    others = set(distributed_modules()) - set(modules_in(model))
    try:
        with (
            tracing.prepared(first, replace(samples, rows=_PROBED_ROWS)) as run,
            ParameterSlots(modules_in(model), with_buffers=True).substituted(run.state),
            intercepting(others, _refuse_call),
        ):
            inputs = model_arguments(model, run.inputs, loss_fn is not None)
            shown = {name: run.inputs[name] if loss_fn is None else first[name] for name in first}
            tape = loss.run(
                model, model, facts.body, inputs, shown, loss_fn, state, is_new=True
            ).tape
    except DeclaredDivisorError:
        return LossFacts()
    except NotFollowedError as error:
        if error.needs_whole_pass or loss_fn is None or facts.body[0].path:
            return LossFacts(LossKind.WHOLE, error.reason)
        size = sum(output.numel() * output.element_size() for output in loss.outputs)
        return LossFacts(LossKind.OPAQUE, error.reason, size // _PROBED_ROWS)
    except Exception:
        return LossFacts(LossKind.UNKNOWN)
    finally:
        state.restore()
    return LossFacts() if tape is None else joint_facts(tape.inputs(), rows)
