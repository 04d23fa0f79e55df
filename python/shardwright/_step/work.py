"""A rank's stages of a pipelined model, as the executor calls them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardwright import _C
from shardwright._model.batch import Batch
from shardwright._parallel.pipeline.pipeline import Pipeline
from shardwright._parallel.pipeline.stage_skip import StagePass
from shardwright._step import micro_batches
from shardwright._step.micro_batches import MicroBatch, Randomness

Parcel = tuple[list[torch.Tensor], bytes]


@contextlib.contextmanager
def _explaining_ghosts() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, NotImplementedError) as error:
        if "meta tensor" not in str(error).lower():
            raise
        raise RuntimeError(
            "a stage reads a tensor that stayed in another stage. A loss_fn has the model's output "
            "and the batch, but no other stage's weights or activations. If the model itself reads "
            "it, give parallelize an example batch that takes the same path."
        ) from error


class Work:
    """What the executor calls. The last stage's part is left to subclasses."""

    runs_apart = False
    """Whether replicas have their own samples."""

    def __init__(
        self, model: nn.Module, pipeline: Pipeline, batches: Sequence[MicroBatch], seed: int
    ) -> None:
        self.model, self.pipeline, self.batches, self.seed = model, pipeline, batches, seed
        self._randomness: dict[tuple[int, int], Randomness] = {}
        self._active: Randomness | None = None
        pipeline.parameters.send_tied_weights()

    def begin(self, action: _C.Action) -> None:
        self.pipeline.activity.stage = action.stage
        key, rows = (action.stage, action.micro_batch), self.batches[action.micro_batch].rows
        if rows and key not in self._randomness:
            self._randomness[key] = Randomness(
                self.pipeline.mesh, self.seed, rows, self.pipeline.split.draws_in_python
            )
            self._randomness[key].reseed(0)
        # Recomputation needs the forward pass's keys.
        self._active = self._randomness.get(key)
        if self._active:
            self._active.keys.activate()

    def end(self, action: _C.Action) -> None:
        self._rest()

    def _rest(self) -> None:
        self.pipeline.activity.stage = self.pipeline.activity.forward = None
        if self._active:
            self._active.keys.deactivate()

    def totals(self) -> list[float]:
        return []

    def forward(self, action: _C.Action, tensors: list[torch.Tensor], note: bytes) -> Parcel:
        micro, pipeline = self.batches[action.micro_batch], self.pipeline
        if not micro.rows:
            return [], b""
        is_last = action.stage == len(pipeline.split.ports)
        stage_pass = pipeline.activity.forward = StagePass(
            action.stage,
            None if is_last else pipeline.split.ports[action.stage],
            pipeline.mesh,
            self._randomness[action.stage, action.micro_batch],
            (tensors, note),
        )

        def run_early_stage(*arguments: Any, **keywords: Any) -> list[torch.Tensor]:
            return stage_pass.run_up_to_next_stage(lambda: self.call_model(*arguments, **keywords))

        with stage_pass.among(pipeline.gates), _explaining_ghosts():
            if is_last:
                return self.run_last_stage(micro), b""
            arguments, keywords = self.inputs_of(micro)
            sent = pipeline.gathering("", run_early_stage)(*arguments, **keywords)
            return sent, stage_pass.note()

    def call_model(self, *arguments: Any, **keywords: Any) -> Any:
        return nn.Module._call_impl(self.model, *arguments, **keywords)

    def inputs_of(self, micro: MicroBatch) -> tuple[Sequence[Any], Batch]:
        raise NotImplementedError

    def run_last_stage(self, micro: MicroBatch) -> list[torch.Tensor]:
        raise NotImplementedError

    def run(self, program: _C.RankProgram) -> list[float]:
        mesh = self.pipeline.mesh
        try:
            with micro_batches.restoring_generators(mesh, self.pipeline.split.draws_in_python):
                in_step = _C.ranks_in_step(mesh, self.pipeline.degrees, self.runs_apart)
                return self.pipeline.executor.run(program, self, in_step)
        finally:
            self._rest()
