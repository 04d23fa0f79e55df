"""Finding a model's own kernels during a capture, and recording each call as one node.

When a capture fails, the calls that were running are tried again on made-up values, innermost
first. One that fails on distributed tensors and works on plain ones has launched a kernel.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks

from shardwright import _C
from shardwright._model import kernels
from shardwright._model.blocks import find_blocks
from shardwright._model.kernel_trials import RowDim, RowTrial, sample_operands
from shardwright._model.kernels import KernelCall
from shardwright._model.recording import record
from shardwright._tensor.nested import tensors_in, without_cache


@dataclass
class FoundKernels:
    """What the captures of one model have found so far."""

    functions: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    is_searching: bool = False
    blames_values: bool = False
    """Whether a failing call has worked once it had values, and so is no kernel."""

    def __len__(self) -> int:
        return len(self.functions) + len(self.modules)

    @contextmanager
    def searching(self) -> Iterator[None]:
        self.is_searching = True
        try:
            yield
        finally:
            self.is_searching = False


class KernelRecorder:
    """Records each call of a kernel as one node, during one run of the model."""

    def __init__(self, capture: _C.Capture, mesh: _C.Mesh, rows: int, found: FoundKernels) -> None:
        self._capture, self._mesh, self._rows, self._found = capture, mesh, rows, found
        self._places: dict[Any, list[RowDim | None]] = {}
        self._may_search, self._has_explained_failure = True, False
        self.is_apart = False

    @contextmanager
    def _apart(self, may_search: bool = False) -> Iterator[None]:
        """Keeps what runs out of the graph."""
        before = self.is_apart, self._may_search
        self.is_apart, self._may_search = True, may_search
        try:
            with kernels.recording_kernels(None), record(self._mesh, has_weights=True):
                yield
        finally:
            self.is_apart, self._may_search = before

    def _signature(self, call: KernelCall) -> _C.Signature | None:
        # This follows the batch through the whole graph, so repeated layers share the answer.
        key = call.name, *((tensor.shape, tensor.dtype) for tensor in call.tensors)
        if key not in self._places:
            values = list(map(self._capture.value_of, call.tensors))
            self._places[key] = [
                RowDim(*place) if place else None for place in self._capture.sample_dims(values)
            ]
        keeping = saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        # A kernel that refuses the made-up values counts as mixing rows.
        with self._apart(), keeping, torch.enable_grad(), suppress(Exception):
            return RowTrial(call.run, call.tensors, self._places[key], self._rows).signature()
        return None

    def record(self, call: KernelCall, run: Callable[[], Any]) -> Any:
        if call.function_name:
            self._found.functions.add(call.function_name)
        signature = self._signature(call)
        with self._apart():
            output = run()
        self._capture.add_kernel(call.name, signature, call.tensors, [*tensors_in(output)], False)
        return output

    def _works_distributed(self, call: KernelCall) -> bool:
        # With values a module may get further, and reach a kernel that is smaller than itself.
        with self._apart(call.function_name is None), torch.no_grad(), suppress(Exception):
            call.run(
                [
                    _C.replicated_alias(operand, self._mesh)
                    for operand in sample_operands(call.tensors)
                ]
            )
            return True
        return False

    def _works_plain(self, call: KernelCall) -> bool:
        with self._apart(), torch.no_grad(), suppress(Exception):
            output = call.run(sample_operands(call.tensors))
            return not any(map(_C.is_distributed, tensors_in(output)))
        return False

    def _watched(
        self,
        forward: Callable[..., Any],
        describe: Callable[..., KernelCall],
        note: Callable[[], None],
    ) -> Callable[..., Any]:
        """Returns `forward`, which now calls `note` if it fails because of a kernel."""

        @functools.wraps(forward)
        def run(*arguments: Any, **keywords: Any) -> Any:
            try:
                return forward(*arguments, **keywords)
            except Exception:
                if self._may_search and not self._has_explained_failure:
                    # A cache would keep what each trial puts in it.
                    call = describe(
                        tuple(map(without_cache, arguments)),
                        {name: without_cache(value) for name, value in keywords.items()},
                    )
                    if self._works_distributed(call):
                        self._has_explained_failure = self._found.blames_values = True
                    elif not self._has_explained_failure and self._works_plain(call):
                        self._has_explained_failure = True
                        note()
                raise

        return run

    def _watch_function(self, kind: type[Function], undoing: ExitStack) -> None:
        undoing.callback(setattr, kind, "forward", vars(kind)["forward"])
        watched = self._watched(
            kind.forward,
            functools.partial(kernels.function_call, kind),
            functools.partial(self._found.functions.add, kind.__qualname__),
        )
        kind.forward = staticmethod(watched)  # type: ignore[method-assign]

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        """Runs the known kernels of an `isolated` model locally, and may look for more."""
        found = self._found
        kernels.localize_functions(found.functions)
        kernels.localize_modules(model, found.modules)
        with kernels.recording_kernels(self), ExitStack() as undoing:
            for kind in set(kernels.function_classes()) if found.is_searching else ():
                self._watch_function(kind, undoing)
            for path, module in model.named_modules() if found.is_searching else ():
                # A trial of a module with blocks would take the memory of the whole model.
                if next(find_blocks(module), None) is None:
                    module.forward = self._watched(
                        module.forward,
                        functools.partial(kernels.module_call, module, module.forward),
                        functools.partial(found.modules.add, path),
                    )
            yield
