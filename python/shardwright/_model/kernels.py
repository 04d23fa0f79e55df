"""Running a model's own kernels, which read tensors' memory, on whole local tensors.

A kernel is reached through the `autograd.Function` that launches it, or else through the smallest
module that does. `kernel_search.py` finds out which those are.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from shardwright import _C
from shardwright._compat.autograd import nodes_before, version_of
from shardwright._compat.dynamo import trace_when_called
from shardwright._model import kernel_trials
from shardwright._model.boundaries import with_tensors_replaced
from shardwright._model.recording import record
from shardwright._model.slots import ParameterSlots, modules_in
from shardwright._tensor.nested import tensors_in

trace_when_called(__file__)


@dataclass(frozen=True)
class KernelCall:
    name: str
    tensors: list[torch.Tensor]
    run: Callable[[Sequence[torch.Tensor]], Any]
    """Makes the same call with other tensors in the place of `tensors`."""
    function_name: str | None = None
    """The qualified name of the `autograd.Function`, if it is one."""


class Recorder(Protocol):
    def record(self, call: KernelCall, run: Callable[[], Any]) -> Any: ...


# Set during a capture.
recorder: ContextVar[Recorder | None] = ContextVar("shardwright_kernel_recorder", default=None)
_local_function_names: set[str] = set()


def distinct_tensors(values: Any) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(values)}.values())


def mesh_among(tensors: Sequence[torch.Tensor]) -> _C.Mesh | None:
    """Returns the mesh of the first distributed tensor, or None if all are plain."""
    return next((_C.mesh_of(tensor) for tensor in tensors if _C.is_distributed(tensor)), None)


def _replaced(values: Any, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> Any:
    return with_tensors_replaced(values, dict(zip(map(id, old), new, strict=True)))


def _whole_local(tensor: torch.Tensor) -> torch.Tensor:
    """Gathers over the tensor's own mesh. A replicated tensor shares its memory with the result."""
    if not _C.is_distributed(tensor):
        return tensor
    mesh = _C.mesh_of(tensor)
    replicated = [_C.Replicate()] * len(mesh.grid.shape)
    if not _C.lies_as(tensor, replicated):
        tensor = _C.redistribute(tensor, mesh, replicated)
    return _C.local_of(tensor, False, None)


def _write_back(original: torch.Tensor, local: torch.Tensor) -> None:
    """Gives a distributed tensor what was written to its local form, which may be a copy."""
    if local.grad_fn is not None:
        _C.take_over_writes(original, local)
    elif _C.local_of(original.detach(), False, None).data_ptr() != local.data_ptr():
        original.detach().copy_(local.detach())


def _keep_unmarked_writes(original: torch.Tensor, local: torch.Tensor) -> None:
    """Writes back an argument that a kernel may have filled through its address, unnoticed."""
    may_be_filled = not (
        original.requires_grad or isinstance(original, nn.Parameter) or 0 in original.stride()
    )
    if may_be_filled and local is not original:
        _write_back(original.data, local)


def _results_as_shapes(call: KernelCall, mesh: _C.Mesh, context: Any) -> Any:
    """Returns results without data. Only running the kernel tells their shapes."""
    with torch.enable_grad():
        samples = kernel_trials.sample_operands(call.tensors)
        operands = [
            sample.requires_grad_().clone() if tensor.requires_grad else sample
            for sample, tensor in zip(samples, call.tensors, strict=True)
        ]
        versions = list(map(version_of, operands))
        output = call.run(operands)
    for tensor, operand, version in zip(call.tensors, operands, versions, strict=True):
        # A capture must learn that the call updates a buffer.
        if version_of(operand) != version:
            torch.autograd.graph.increment_version(tensor)
    results, originals = distinct_tensors(output), dict(zip(operands, call.tensors, strict=True))
    shapes = [
        originals[result]
        if result in originals
        else _C.make_shape_only(mesh, result.shape, result.stride(), result.dtype)
        for result in results
    ]
    if context is not None:
        pairs = list(zip(results, shapes, strict=True))
        # Autograd returns an operand itself only if it is dirty, and otherwise a view.
        context.mark_dirty(*(shape for result, shape in pairs if result in originals))
        context.mark_non_differentiable(
            *(shape for result, shape in pairs if not result.requires_grad)
        )
    return _replaced(output, results, shapes)


def _run_locally(call: KernelCall, mesh: _C.Mesh, run: Callable[[], Any], context: Any) -> Any:
    """Calls `run`, unless an operand has no data, as in a capture or a later pipeline stage."""
    if any(map(_C.is_shape_only, call.tensors)):
        run = functools.partial(_results_as_shapes, call, mesh, context)
    active = recorder.get()
    return active.record(call, run) if active else run()


def module_call(
    module: nn.Module, forward: Callable[..., Any], arguments: Any, keywords: Any
) -> KernelCall:
    """Describes a call of `forward`, whose operands include the module's weights and buffers."""
    slots = ParameterSlots(modules_in(module), with_buffers=True)
    tensors = distinct_tensors((arguments, keywords, slots.tensors()))

    def run(others: Sequence[torch.Tensor]) -> Any:
        changes = dict(zip(map(id, tensors), others, strict=True))
        own_arguments, own_keywords = with_tensors_replaced((arguments, keywords), changes)
        with slots.substituted(changes):
            return forward(*own_arguments, **own_keywords)

    return KernelCall(type(module).__name__, tensors, run)


class _LocalModule:
    """Wraps the `forward` of a module that launches a kernel, and gives it local tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.__wrapped__, self._module = module.forward, module

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*arguments, **keywords)
        call = module_call(self._module, self.__wrapped__, arguments, keywords)
        if (mesh := mesh_among(call.tensors)) is None:
            return self.__wrapped__(*arguments, **keywords)

        def run() -> Any:
            operands = list(map(_whole_local, call.tensors))
            versions = list(map(version_of, operands))
            output = call.run(operands)
            for original, local, version in zip(call.tensors, operands, versions, strict=True):
                if local is not original and version_of(local) != version:
                    _write_back(original, local)
                else:
                    _keep_unmarked_writes(original, local)
            results = distinct_tensors(output)
            return _replaced(
                output, results, [_C.replicated_alias(result, mesh) for result in results]
            )

        return _run_locally(call, mesh, run, None)


def localize_modules(model: nn.Module, paths: Collection[str]) -> None:
    for module in map(model.get_submodule, paths):
        module.forward = _LocalModule(module)


def _takes_context(kind: type[Function]) -> bool:
    return kind.setup_context is Function.setup_context


def function_call(kind: type[Function], arguments: Sequence[Any], keywords: Any) -> KernelCall:
    """Describes a call of `kind.apply`, given what its `forward` has received."""
    values = arguments[1:] if _takes_context(kind) else arguments, keywords
    tensors = distinct_tensors(values)

    def run(others: Sequence[torch.Tensor]) -> Any:
        own_arguments, own_keywords = _replaced(values, tensors, others)
        return kind.apply(*own_arguments, **own_keywords)

    return KernelCall(kind.__name__, tensors, run, kind.__qualname__)


def _leaves_for(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns whole local tensors that say, as the originals do, whether they need a gradient."""
    return [
        _whole_local(tensor).detach().requires_grad_(tensor.requires_grad)
        if _C.is_distributed(tensor)
        else tensor
        for tensor in tensors
    ]


def _move_marks(context: Any, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> None:
    """Moves `mark_dirty` and `mark_non_differentiable`, which go by identity, to new tensors."""
    for name in ("dirty_tensors", "non_differentiable"):
        if marked := getattr(context, name):
            setattr(context, name, _replaced(marked, old, new))


def _local_forward(kind: type[Function], forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def local_forward(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*arguments, **keywords)
        call = function_call(kind, arguments, keywords)
        if (mesh := mesh_among(call.tensors)) is None:
            return forward(*arguments, **keywords)

        context = arguments[0] if _takes_context(kind) else None

        def run() -> Any:
            operands = _leaves_for(call.tensors)
            for tensor in call.tensors:
                if tensor.requires_grad and not _C.is_distributed(tensor):
                    # This hooks it, so that its gradient arrives plain.
                    _C.local_for_work(tensor, mesh, [])
            own_arguments, own_keywords = _replaced((arguments, keywords), call.tensors, operands)
            output = forward(*own_arguments, **own_keywords)
            dirty = set(map(id, getattr(context, "dirty_tensors", None) or ()))
            originals = {}
            for original, local in zip(call.tensors, operands, strict=True):
                if id(local) in dirty:
                    originals[id(local)] = original
                    if local is not original:
                        _write_back(original, local)
                else:
                    _keep_unmarked_writes(original, local)
            results = distinct_tensors(output)
            wrapped = [
                originals.get(id(result), _C.replicated_alias(result.detach(), mesh))
                for result in results
            ]
            if context is not None:
                _move_marks(context, results, wrapped)
            return _replaced(output, results, wrapped)

        return _run_locally(call, mesh, run, context)

    return local_forward


def _local_setup(setup_context: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(setup_context)
    def local_setup(context: Any, inputs: Any, output: Any) -> Any:
        tensors = [] if torch.compiler.is_compiling() else distinct_tensors((inputs, output))
        if not tensors or any(map(_C.is_shape_only, tensors)):
            return setup_context(context, inputs, output)
        operands = _leaves_for(tensors)
        setup_context(context, *_replaced((inputs, output), tensors, operands))
        return _move_marks(context, operands, tensors)

    return local_setup


def _local_backward(name: str, backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def local_backward(context: Any, *gradients: Any) -> Any:
        tensors = [] if torch.compiler.is_compiling() else distinct_tensors(gradients)
        if not tensors or (mesh := mesh_among(tensors)) is None:
            return backward(context, *gradients)
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{name} runs its own kernel on local tensors, and so has no second derivative "
                "in a parallelized model; leave out create_graph=True"
            )
        operands = list(map(_whole_local, tensors))
        output = backward(context, *_replaced(gradients, tensors, operands))
        results = distinct_tensors(output)
        return _replaced(output, results, [_C.replicated_alias(result, mesh) for result in results])

    return local_backward


def function_classes(base: type[Function] = Function) -> Iterator[type[Function]]:
    """Yields every `autograd.Function` that exists and has a `forward` of its own."""
    for kind in base.__subclasses__():
        if "forward" in vars(kind):
            yield kind
        yield from function_classes(kind)


def _localize(kind: type[Function]) -> None:
    """Changes the class's methods, because `apply` is often stored in a variable at import."""
    if kind.__qualname__ not in _local_function_names or "_runs_locally" in vars(kind):
        return
    methods = {
        "forward": _local_forward(kind, kind.forward),
        "backward": _local_backward(kind.__name__, kind.backward),
    }
    if not _takes_context(kind):
        methods["setup_context"] = _local_setup(kind.setup_context)
    for name, method in methods.items():
        setattr(kind, name, staticmethod(method))
    kind._runs_locally = True  # type: ignore[attr-defined]


@functools.cache
def _watch_new_functions() -> None:
    """Localizes Functions that are defined later, as on a rank that has not run the model yet."""

    def localize_new(kind: type[Function], /, **keywords: Any) -> None:
        super(Function, kind).__init_subclass__(**keywords)
        _localize(kind)

    Function.__init_subclass__ = classmethod(localize_new)  # type: ignore[method-assign,assignment]


def localize_functions(names: Collection[str]) -> None:
    """Has the `autograd.Function`s with these qualified names run on local tensors from now on.

    Nothing changes for a call on plain tensors.
    """
    if names:
        _local_function_names.update(names)
        _watch_new_functions()
        for kind in list(function_classes()):
            _localize(kind)


@contextmanager
def recording_kernels(active: Recorder | None) -> Iterator[None]:
    token = recorder.set(active)
    try:
        yield
    finally:
        recorder.reset(token)


def launches_kernel(
    run: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[torch.dtype],
    mesh: _C.Mesh,
) -> bool:
    """Returns whether a function needs its operands' memory, or has a backward pass of its own."""
    with recording_kernels(None), record(mesh, False), torch.enable_grad(), suppress(Exception):
        operands = [
            _C.make_shape_only(mesh, shape, torch.empty(shape, device="meta").stride(), dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        results = run([own.requires_grad_(own.is_floating_point()) for own in operands])
        return any(isinstance(node, BackwardCFunction) for node in nodes_before(results))
    return True
