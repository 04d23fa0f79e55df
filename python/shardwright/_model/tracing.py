"""Setting a model up for one run on tracing tensors.

A tracing tensor is a distributed tensor on a mesh of this rank alone, whose operators are recorded.
A parameter's has only a shape, while ids and masks keep their values.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._model.annotations import Use, recording_uses
from shardwright._model.batch import Batch, Samples
from shardwright._model.calls import tensor_attributes
from shardwright._model.entries import map_entries
from shardwright._model.isolation import isolated
from shardwright._model.kernel_search import FoundKernels, KernelRecorder
from shardwright._model.recording import Recording, record
from shardwright._model.slots import ParameterSlots, Slot, dressed_as, modules_in
from shardwright._tensor.unread import read_now

# Makes a library's models traceable for one run. Changes to the modules are undone for it.
Adaptation: TypeAlias = Callable[[nn.Module, Recording], AbstractContextManager[None]]


def _as_type(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)


class Outcome(NamedTuple):
    output: Any
    stored: dict[tuple[str, str], list[torch.Tensor]]
    """The tensors that the model has put in attributes, by the module's path and the name."""
    reassigned: list[Slot]
    """The parameters and buffers that it has replaced."""


@dataclass(frozen=True)
class Run:
    """A model that is ready to be called on tracing tensors."""

    model: nn.Module
    recording: Recording
    kernels: KernelRecorder
    uses: list[Use]
    state: Mapping[int, torch.Tensor]
    """A tracing tensor for the id of each parameter and buffer."""
    inputs: dict[str, Any]

    def call(self, watching: AbstractContextManager[Any]) -> Outcome:
        before = tensor_attributes(self.model)
        slots = ParameterSlots(modules_in(self.model), with_buffers=True)
        with slots.substituted(self.state):
            with watching:
                output = self.model(**self.inputs)
            reassigned = slots.reassigned(self.state)
        stored = {
            key: tensors
            for key, tensors in tensor_attributes(self.model).items()
            if list(map(id, tensors)) != list(map(id, before.get(key, ())))
        }
        return Outcome(output, stored, reassigned)


@dataclass(frozen=True)
class Tracing:
    """One way to run a model on tracing tensors."""

    model: nn.Module
    mesh: _C.Mesh
    adapted: Adaptation
    dtype: torch.dtype | None
    """The type of its floating-point numbers, if it is not to keep its own."""
    trains: bool
    """Whether it is put in training mode. Otherwise each module keeps its mode."""
    with_weights: bool
    kernels: FoundKernels
    casts_buffers: bool = False

    def _tracing_state(self, capture: _C.Capture) -> dict[int, torch.Tensor]:
        state, device = {}, self.mesh.device
        for parameter in self.model.parameters():
            if self.with_weights:
                read_now(parameter)
            data = parameter.detach().to(device if self.with_weights else "meta")
            data = _as_type(data.requires_grad_(parameter.requires_grad), self.dtype)
            traced = capture.tracing_tensor(data, _C.Role.PARAMETER, self.with_weights)
            state[id(parameter)] = dressed_as(parameter, traced)
        for buffer in self.model.buffers():
            data = buffer if buffer.is_meta else buffer.to(device)
            data = _as_type(data, self.dtype if self.casts_buffers else None)
            state[id(buffer)] = capture.tracing_tensor(data, _C.Role.OTHER, True)
        return state

    @contextmanager
    def prepared(self, arguments: Batch, samples: Samples) -> Iterator[Run]:
        """Yields the run, and then leaves the model as it was."""
        model = self.model
        with ExitStack() as stack:
            stack.enter_context(isolated(model, self.mesh.device))
            stack.enter_context(torch.enable_grad())
            recording = stack.enter_context(record(self.mesh, self.with_weights))
            capture = recording.capture
            uses = stack.enter_context(recording_uses(capture, len(list(model.parameters()))))
            if self.trains:
                model.train()
            stack.enter_context(self.adapted(model, recording))
            recorder = KernelRecorder(capture, self.mesh, samples.rows, self.kernels)
            stack.enter_context(recorder.recording(model))
            state = self._tracing_state(capture)

            def traced(_: str, entry: Any) -> Any:
                if not isinstance(entry, torch.Tensor):
                    return entry
                return capture.tracing_tensor(_as_type(entry, self.dtype), _C.Role.BATCH, True)

            inputs = map_entries(dict(arguments), samples.names, traced)
            yield Run(model, recording, recorder, uses, state, inputs)
