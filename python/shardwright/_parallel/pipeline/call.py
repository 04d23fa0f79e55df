"""Calling a pipelined model: one batch through all stages, without a graph."""

import functools
import inspect
from collections.abc import Sequence
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._model.batch import Batch, map_tensors
from shardwright._model.isolation import restoring_generators
from shardwright._parallel.pipeline.pipeline import Pipeline
from shardwright._parallel.pipeline.stage_skip import OTHER_PATH
from shardwright._parallel.randomness import MicroBatchSeed, draw_seed
from shardwright._parallel.state import state_in_step, state_of
from shardwright._tensor.nested import from_outline, outline_of, tensors_in
from shardwright._tensor.tensor import whole


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(
            "a call of a pipelined model keeps no graph; train it with "
            "shardwright.forward_backward, or rule pipelines out with parallel='auto,pp=1'"
        )


class _Call:
    """Runs one call, in which all replicas compute as one program."""

    def __init__(
        self, model: nn.Module, pipeline: Pipeline, arguments: Sequence[Any], keywords: Batch
    ) -> None:
        self._model, self._pipeline, self._inputs = model, pipeline, (arguments, keywords)
        self._outline = b""
        self._outputs: list[torch.Tensor] = []

    def run(self) -> None:
        pipeline, device = self._pipeline, self._pipeline.mesh.device
        rows = max([1, *(len(tensor) for tensor in tensors_in(self._inputs) if tensor.dim() > 0)])
        opening = pipeline.executor.open(draw_seed(pipeline.job))
        seed = MicroBatchSeed(device, opening.seed, 0, pipeline.info.rows)
        with restoring_generators(device, seed.facts.draws_in_python):
            pipeline.executor.run(
                pipeline.order_for(None, False),
                functools.partial(self._forward, seed),
                pipeline.mesh.grid.ranks,
                opening,
                [(0, rows, False)],
                **pipeline.parameters.callbacks(None),
            )

    def _forward(
        self, seed: MicroBatchSeed, action: _C.Action, tensors: list[torch.Tensor], note: bytes
    ) -> tuple[list[torch.Tensor], bytes, None]:
        seed.begin()
        arguments, keywords = self._inputs
        with self._pipeline.stage_pass(self._model, action.stage, (tensors, note), seed) as stage:
            if not stage.is_last:
                return *stage.run_up_to_next_stage(arguments, keywords), None
            self._keep(stage.model(*arguments, **keywords))
        return [], b"", None

    def _keep(self, output: Any) -> None:
        positions: dict[int, int] = {}

        def describe(tensor: torch.Tensor) -> Any:
            if _C.is_shape_only(tensor):
                raise RuntimeError(f"the model returns a tensor of an earlier stage. {OTHER_PATH}")
            if positions.setdefault(id(tensor), len(positions)) == len(self._outputs):
                self._outputs.append(whole(tensor))
            return positions[id(tensor)], tuple(tensor.shape), tensor.dtype

        self._outline = outline_of(output, describe)

    def output_for_all(self, anchor: torch.Tensor | None) -> Any:
        """Gives every rank the output of the last stage's first rank."""
        pipeline = self._pipeline
        share = functools.partial(
            pipeline.parameters.from_place, place=pipeline.split.rank_of_stage[-1]
        )
        outline = torch.zeros(int(share(torch.tensor(len(self._outline)))), dtype=torch.uint8)
        outline[: len(self._outline)] = torch.tensor(list(self._outline[: len(outline)]))
        made: dict[int, torch.Tensor] = {}

        def make(description: Any) -> torch.Tensor:
            index, shape, dtype = description
            if index not in made:
                is_here = index < len(self._outputs)
                own = (
                    self._outputs[index] if is_here else torch.empty((), dtype=dtype).expand(shape)
                )
                output = _C.from_local(share(own), pipeline.job, [_C.Replicate()], None, True, ())
                if anchor is not None and dtype.is_floating_point:
                    with torch.enable_grad():
                        output = _NoBackward.apply(output, anchor)
                made[index] = output
            return made[index]

        return from_outline(bytes(share(outline).tolist()), make)


def _by_name(model: nn.Module, arguments: Sequence[Any]) -> dict[str, Any]:
    """Names positional arguments, since an example and a step pass all by name."""
    return dict(zip(inspect.signature(model.forward).parameters, arguments, strict=False))


def call_pipelined(
    model: nn.Module, pipeline: Pipeline, /, *arguments: Any, **keywords: Any
) -> Any:
    """Replaces the model's `__call__`. Every rank gets the last stage's output."""
    if state_in_step() is not None:
        raise RuntimeError("a pipelined model cannot be called inside forward_backward")
    # A frozen model's outputs need no gradient, as in one process.
    trains = torch.is_grad_enabled() and any(
        tensor.requires_grad
        for tensor in chain(model.parameters(), tensors_in((arguments, keywords)))
    )
    anchor = torch.zeros((), requires_grad=True) if trains else None
    with torch.inference_mode(False), torch.no_grad():
        state = state_of(model)
        arguments, keywords = state.on_own_device(*state.whole_arguments(arguments, keywords))
        inputs = map_tensors({"arguments": arguments, "keywords": keywords}, whole)
        pipeline.check_arguments(_by_name(model, inputs["arguments"]) | inputs["keywords"])
        call = _Call(model, pipeline, inputs["arguments"], inputs["keywords"])
        with pipeline.running(model):
            call.run()
        return call.output_for_all(anchor)
