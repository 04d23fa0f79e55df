"""Which module called which during a capture, and with what values."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn

from shardwright import _C
from shardwright._compat.autograd import is_in_checkpoint
from shardwright._compat.modules import TENSOR_TABLES, stored_buffers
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
            inputs.update({(name, index): tensor for index, tensor in enumerate(tensors_in(value))})
    return inputs


@dataclass
class Call:
    """One call of a module. Its values and nodes are indices into the graph."""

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


def tensor_attributes(model: nn.Module) -> dict[tuple[str, str], list[torch.Tensor]]:
    """Returns the tensors in plain attributes, by the module's path and the attribute's name."""
    return {
        (path, name): tensors
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in TENSOR_TABLES and (tensors := list(tensors_in(value)))
    }


def follow_calls(
    model: nn.Module,
    capture: _C.Capture,
    is_hidden: Callable[[], bool],
    on_return: Callable[[Any], None] = lambda _: None,
) -> list[Call]:
    """Returns a list that fills while an `isolated` model runs, except while `is_hidden()`.

    `on_return` gets each call's output, as the last thing within that call.
    """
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
                is_in_checkpoint(),
            )
            running.append(index := len(calls))
            calls.append(call)
            try:
                on_return(output := forward(*arguments, **keywords))
            finally:
                running.pop()
                call.nodes = range(first, capture.node_count())
            call.outputs = [capture.value_of(tensor) for tensor in tensors_in(output)]
            # Hugging Face's layers begin their checkpoint within `forward`.
            inner = [other for other in calls[index + 1 :] if other.parent == index]
            if is_block and inner and all(other.is_checkpointed for other in inner):
                call.is_checkpointed = True
            return output

        return run

    for path, module in model.named_modules():
        module.forward = followed(module, path)
    return calls
