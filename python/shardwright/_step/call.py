"""Calling a pipelined model: one batch through all stages, without a graph."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright import _C
from shardwright._model.batch import Batch, map_tensors
from shardwright._parallel.pipeline.pipeline import Pipeline
from shardwright._parallel.pipeline.stage_skip import OTHER_PATH
from shardwright._parallel.state import ParallelState, state_of
from shardwright._step import micro_batches
from shardwright._step.micro_batches import MicroBatch
from shardwright._step.work import Work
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


class _Call(Work):
    """All replicas run it as one program."""

    def __init__(
        self, model: nn.Module, pipeline: Pipeline, arguments: Sequence[Any], keywords: Batch
    ) -> None:
        rows = max([1, *(len(one) for one in tensors_in((arguments, keywords)) if one.dim() > 0)])
        batches = [MicroBatch(dict(keywords), range(rows))]
        super().__init__(model, pipeline, batches, micro_batches.agree_on_seed(pipeline.job))
        self.arguments = arguments
        self.outline = b""
        self.outputs: dict[int, torch.Tensor] = {}

    def inputs_of(self, micro: MicroBatch) -> tuple[Sequence[Any], Batch]:
        return self.arguments, micro.arguments

    def run_last_stage(self, micro: MicroBatch) -> list[torch.Tensor]:
        def describe(tensor: torch.Tensor) -> Any:
            if _C.is_shape_only(tensor):
                raise RuntimeError(f"the model returns a tensor of an earlier stage. {OTHER_PATH}")
            if id(tensor) not in self.outputs:
                self.outputs[id(tensor)] = whole(tensor)
            return id(tensor), tuple(tensor.shape), tensor.dtype

        output = self.pipeline.gathering("", self.call_model)(*self.arguments, **micro.arguments)
        self.outline = outline_of(output, describe)
        # Every rank of the stage made its own, and the first one's is what counts.
        self.outputs = dict(enumerate(self.outputs.values()))
        return []

    def output_for_all(self, anchor: torch.Tensor | None) -> Any:
        pipeline = self.pipeline
        share = functools.partial(
            pipeline.parameters.from_place, place=pipeline.split.rank_of_stage[-1]
        )
        outline = torch.zeros(int(share(torch.tensor(len(self.outline)))), dtype=torch.uint8)
        outline[: len(self.outline)] = torch.tensor(list(self.outline[: len(outline)]))
        made: dict[int, torch.Tensor] = {}

        def make(description: Any) -> torch.Tensor:
            name, shape, dtype = description
            if name not in made:
                own = self.outputs.get(len(made))
                plain = share(torch.empty((), dtype=dtype).expand(shape) if own is None else own)
                made[name] = _C.from_local(plain, pipeline.job, [_C.Replicate()], None, True, ())
                if anchor is not None and dtype.is_floating_point:
                    with torch.enable_grad():
                        made[name] = _NoBackward.apply(made[name], anchor)
            return made[name]

        return from_outline(bytes(share(outline).tolist()), make)


def call_pipelined(
    model: nn.Module, pipeline: Pipeline, /, *arguments: Any, **keywords: Any
) -> Any:
    """Stands in for the model's `__call__`. Every rank gets the last stage's output."""
    pipeline.check_arguments(keywords)
    if ParallelState.in_step is not None:
        raise RuntimeError("a pipelined model cannot be called inside forward_backward")
    anchor = torch.zeros((), requires_grad=True) if torch.is_grad_enabled() else None
    with torch.inference_mode(False), torch.no_grad():
        state = state_of(model)
        arguments, keywords = state.on_own_device(*state.whole_arguments(arguments, keywords))
        inputs = map_tensors({"arguments": arguments, "keywords": keywords}, whole)
        call = _Call(model, pipeline, inputs["arguments"], inputs["keywords"])
        buffers = pipeline.parameters.own_buffers()
        with pipeline.stages_apart(model):
            call.run(pipeline.program_for(None, False))
        pipeline.parameters.share_results(buffers)
        return call.output_for_all(anchor)
