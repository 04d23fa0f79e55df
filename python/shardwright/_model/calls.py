"""Which module called which during a capture, and with what values."""

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils import checkpoint

from shardwright import _C
from shardwright._model.blocks import find_blocks
from shardwright._tensor.nested import tensors_in

# An argument's position or name, and which of the tensors in it.
InputKey: TypeAlias = tuple[int | str, int]


def inputs_of(
    arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[InputKey, torch.Tensor]:
    inputs: dict[InputKey, torch.Tensor] = {}
    named: list[tuple[int | str, Any]] = [*enumerate(arguments), *keywords.items()]
    for name, value in named:
        if isinstance(value, torch.Tensor):
            inputs[name, 0] = value
        elif value is not None:
            inputs.update({(name, index): one for index, one in enumerate(tensors_in(value))})
    return inputs


@dataclass
class Call:
    """Its values and nodes are those of the graph."""

    path: str
    parent: int
    nodes: range
    inputs: dict[InputKey, int]
    has_state: bool
    is_block: bool
    is_checkpointed: bool
    outputs: list[int] = field(default_factory=list)

    def to_handle(self) -> _C.ModuleCall:
        return _C.ModuleCall(
            self.path,
            self.parent,
            (self.nodes.start, self.nodes.stop),
            list(self.inputs.values()),
            self.outputs,
            self.has_state,
            self.is_block,
            self.is_checkpointed,
        )


def stored_buffers(module: nn.Module) -> list[torch.Tensor]:
    return [
        buffer
        for inner in module.modules()
        for name, buffer in inner.named_buffers(recurse=False)
        if name not in inner._non_persistent_buffers_set
    ]


def _is_checkpointed(module: nn.Module) -> bool:
    # Hugging Face's layers checkpoint only while gradients are on.
    if getattr(module, "gradient_checkpointing", False) is True:
        return True
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals is vars(checkpoint) for frame in frames)


def tensor_attributes(model: nn.Module) -> dict[tuple[str, str], list[torch.Tensor]]:
    """By module and name, those that hold tensors other than parameters and buffers."""
    return {
        (path, name): tensors
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in ("_parameters", "_buffers") and (tensors := list(tensors_in(value)))
    }


def follow_calls(
    model: nn.Module, capture: _C.Capture, is_hidden: Callable[[], bool]
) -> list[Call]:
    """The list fills while the model runs, except while `is_hidden` says so. The caller must
    restore the modules' attributes."""
    calls: list[Call] = []
    running = [-1]
    blocks = {id(block) for _, block in find_blocks(model)}

    def followed(module: nn.Module, path: str) -> Callable[..., Any]:
        forward, is_block = module.forward, id(module) in blocks
        has_state = next(module.parameters(), None) is not None or bool(stored_buffers(module))

        @functools.wraps(forward)
        def run(*arguments: Any, **keywords: Any) -> Any:
            if is_hidden():
                return forward(*arguments, **keywords)
            first = capture.node_count()
            inputs = inputs_of(arguments, keywords)
            values = {key: capture.value_of(tensor) for key, tensor in inputs.items()}
            call = Call(
                path,
                running[-1],
                range(first, first),
                values,
                has_state,
                is_block,
                _is_checkpointed(module),
            )
            running.append(len(calls))
            calls.append(call)
            try:
                output = forward(*arguments, **keywords)
            finally:
                running.pop()
                call.nodes = range(first, capture.node_count())
            call.outputs = [capture.value_of(tensor) for tensor in tensors_in(output)]
            return output

        return run

    for path, module in model.named_modules():
        module.forward = followed(module, path)
    return calls
